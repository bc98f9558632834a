"""Tiny Qwen3-TTS checkpoints in the released file layout, and the makers' recorded answers on them.

qwen-tts cannot be installed beside transformers 5. So fixtures/record_tts.py records each tensor's name, shape, mean
and spread, and the weights are made from those by integer draws, which give the same bits on any CPU.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from support.random_weights import CODEC_IDS, write_tokenizer
from support.tiny_csm import clip

FIXTURES = Path(__file__).parents[1] / "fixtures"
AUDIO_STRIDE = 53  # the fixtures keep one sample in so many; it is prime, so every phase of each upsampler is seen


def _request(text, voice="ryan", language="english", instructions=None, **params):
    talker = {"temperature": 0, "max_frames": 8, **params}
    return {
        "text": text,
        "voice": voice,
        "language": language,
        "instructions": instructions,
        "params": {"talker": talker},
    }


# By model size. The 1.7B layout has a predictor narrower than its talker; the 0.6B one takes no instructions.
REQUESTS = {
    "1b7": {
        "plain": _request("River stone."),
        "longer": _request("Seven quick clouds, 你好 café."),
        "stream": _request("It's up, 你。", text_mode="stream", max_frames=16),
        "auto": _request("Amber.", language="auto"),
        "dialect": _request("Paper.", voice="Eric", language="Chinese"),
        "dialect_in_english": _request("Paper.", voice="eric"),
        "instructed": _request("Garden.", instructions="Whisper it."),
        "penalty": _request("Window.", repetition_penalty=2.0, max_frames=30),
        "spaces": _request(" Cloud  jump "),
    },
    "0b6": {"plain": _request("River stone."), "instructed": _request("Garden.", instructions="Whisper it.")},
}


def _cloned(text, seconds, transcript, **params):
    return _request(text, None, **params) | {"reference": {"audio": clip(seconds), "text": transcript}}


# By the kind of checkpoint, each in the 1.7B layout. No clip is a whole count of frames.
OTHER_VOICES = {
    "base": {
        "x-vector": _cloned("River stone.", 1.1, None),
        "x-vector, stream": _cloned("River stone.", 1.3, None, text_mode="stream", language="auto"),
        "whole": _cloned("Amber.", 1.3, "Seven clouds."),
        "stream, shorter than the clip": _cloned("Go on.", 1.7, "Hi.", text_mode="stream"),
        "stream, longer than the clip": _cloned("It is up to you, as ever.", 1.1, "Well now.", text_mode="stream"),
        "past Mimi's window": _cloned("Paper.", 10.9, "A long one."),
    },
    "voice_design": {
        "whole": _request("Garden.", None, instructions="An old man."),
        "stream": _request("Garden path.", None, "auto", "A child.", text_mode="stream"),
    },
}

LONG = np.random.RandomState(0).randint(0, 2048, (80, 16))  # more frames than the codec's attention sees at once


def tts_config(ids, size, kind="custom_voice"):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "rope_theta": 1e6}
    predictor = {"vocab_size": 2048, "hidden_size": 48 if size == "1b7" else 64, "intermediate_size": 80}
    return {
        "model_type": "qwen3_tts",
        "tokenizer_type": "qwen3_tts_tokenizer_12hz",
        "tts_model_size": size,
        "tts_model_type": kind,
        **({"speaker_encoder_config": SPEAKER_CONFIG} if kind == "base" else {}),
        "assistant_token_id": ids["assistant"],
        "im_start_token_id": ids["<|im_start|>"],
        "im_end_token_id": ids["<|im_end|>"],
        "tts_pad_token_id": ids["<tts_pad>"],
        "tts_bos_token_id": ids["<tts_text_bos>"],
        "tts_eos_token_id": ids["<tts_text_eod>"],
        "talker_config": {
            **CODEC_IDS,
            **heads,
            "num_code_groups": 16,
            "codec_think_id": 2154,
            "vocab_size": 3072,
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_hidden_layers": 2,
            "text_vocab_size": 512,
            "text_hidden_size": 80,
            "rope_scaling": {"rope_type": "default", "interleaved": True, "mrope_section": [6, 5, 5]},
            "spk_id": {"ryan": 3061, "eric": 2875} if kind == "custom_voice" else {},
            "spk_is_dialect": {"ryan": False, "eric": "sichuan_dialect"},
            "codec_language_id": {"english": 2050, "chinese": 2055, "sichuan_dialect": 2062},
            "code_predictor_config": {**heads, **predictor, "num_code_groups": 16, "num_hidden_layers": 1},
        },
    }


SPEAKER_CONFIG = {
    "enc_dim": 64,
    "enc_channels": [16, 16, 16, 16, 48],
    "enc_attention_channels": 8,
    "enc_se_channels": 8,
}
CODEC_CONFIG = {
    "model_type": "qwen3_tts_tokenizer_12hz",
    "encoder_valid_num_quantizers": 16,
    "input_sample_rate": 24000,
    "output_sample_rate": 24000,
    "decode_upsample_rate": 1920,
    "encode_downsample_rate": 1920,
    "encoder_config": {
        "hidden_size": 16,
        "num_filters": 2,
        "num_hidden_layers": 1,
        "upsample_groups": 16,
        "intermediate_size": 24,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "codebook_dim": 8,
        "vector_quantization_hidden_dimension": 8,
        "num_quantizers": 18,
    },
    "decoder_config": {
        "codebook_size": 2048,
        "codebook_dim": 32,
        "latent_dim": 40,
        "hidden_size": 24,
        "intermediate_size": 48,
        "head_dim": 16,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "num_hidden_layers": 2,
        "num_quantizers": 16,
        "rope_theta": 1e4,
        "sliding_window": 72,
        "decoder_dim": 64,
        "upsample_rates": [8, 5, 4, 3],
        "upsampling_ratios": [2, 2],
    },
}


def _tensors(part):
    tensors = {}
    for line in (FIXTURES / "tts_tensors.txt").read_text().splitlines():
        parts, name, mean, spread, *shape = line.split()
        if part in parts.split(","):
            steps = np.random.RandomState(zlib.crc32(name.encode())).randint(-110, 111, [*map(int, shape)], np.int32)
            tensors[name] = torch.from_numpy(float(mean) + steps * (float(spread) / 64)).float()
    return tensors


def make_tts(out, size="1b7", eos_gain=1.2, kind="custom_voice"):
    """`eos_gain` scales the end code's row. At 0 the talker never stops by itself."""
    ids = write_tokenizer(out, "Qwen3TTSProcessor")
    talker = _tensors(size) | (_tensors("speaker") if kind == "base" else {})
    talker["talker.codec_head.weight"][CODEC_IDS["codec_eos_token_id"]] *= eos_gain
    (out / "speech_tokenizer").mkdir(exist_ok=True)
    save_file({name: value.bfloat16() for name, value in talker.items()}, out / "model.safetensors", {"format": "pt"})
    save_file(
        _tensors("codec") | (_tensors("clip") if kind == "base" else {}),
        out / "speech_tokenizer/model.safetensors",
        {"format": "pt"},
    )
    sampling = {"top_k": 50, "top_p": 1.0, "temperature": 0.9}
    files = {
        "config.json": tts_config(ids, size, kind),
        "generation_config.json": {"do_sample": True, "subtalker_dosample": True, "repetition_penalty": 1.05}
        | sampling
        | {f"subtalker_{name}": value for name, value in sampling.items()},
        "preprocessor_config.json": {"processor_class": "Qwen3TTSProcessor"},
        "speech_tokenizer/config.json": CODEC_CONFIG,
        "speech_tokenizer/preprocessor_config.json": {"feature_extractor_type": "EncodecFeatureExtractor"},
    }
    for name, content in files.items():
        (out / name).write_text(json.dumps(content, indent=1))
    return out


def recorded_answer(size, name):
    """The codes, and one sample of the audio in `AUDIO_STRIDE`."""
    with np.load(FIXTURES / "tts_answers.npz") as answers:
        return answers[f"{size}/{name}/codes"].astype(np.int64), answers[f"{size}/{name}/audio"]
