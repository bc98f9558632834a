"""A tiny random CSM in the released file layout, and transformers' answers on it."""

import io
import json
from functools import cache

import numpy as np
import torch
import transformers
from scipy.io import wavfile

from support.random_weights import randomise, write_tokenizer

BOOKS, CODES, RATE = 6, 64, 24_000


def clip(seconds, pitch=200, rate=RATE):
    """A WAV file of a tone that glides and swells, with a little noise."""
    time = np.arange(round(seconds * rate)) / rate
    noise = np.random.RandomState(pitch).randint(-1500, 1501, len(time))
    samples = 9000 * np.sin(2 * np.pi * pitch * time * (1 + time)) * np.sin(7 * time) + noise
    wavfile.write(file := io.BytesIO(), rate, samples.astype(np.int16))
    return file.getvalue()


def samples_of(file):
    return wavfile.read(io.BytesIO(file))[1] / np.float32(32768)


@torch.no_grad()
def make_csm(out):
    ids = write_tokenizer(out, "CsmProcessor")
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 0.125, "high_freq_factor": 0.5}
    shared = {"num_codebooks": BOOKS, "vocab_size": CODES + 3, "num_attention_heads": 4, "num_key_value_heads": 2}
    shared |= {"intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
    mimi = {"model_type": "mimi", "hidden_size": 32, "num_filters": 4, "num_hidden_layers": 2, "intermediate_size": 48}
    mimi |= {"codebook_size": CODES, "codebook_dim": 16, "vector_quantization_hidden_dimension": 16, "head_dim": 16}
    mimi |= {"num_quantizers": BOOKS, "upsample_groups": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.CsmConfig(
        **shared,
        hidden_size=64,
        text_vocab_size=len(ids),
        bos_token_id=ids["<|im_start|>"],
        pad_token_id=None,
        audio_token_id=ids["<|audio_pad|>"],
        audio_eos_token_id=ids["<|audio_end|>"],
        codebook_pad_token_id=CODES + 2,
        rope_parameters=rope | {"original_max_position_embeddings": 32},
        depth_decoder_config=shared | {"hidden_size": 48, "backbone_hidden_size": 64},
        codec_config=mimi | {"sliding_window": 10},
    )
    model = transformers.CsmForConditionalGeneration(config)
    randomise(model, 0)
    for name, buffer in model.codec_model.named_buffers():
        generator = torch.Generator().manual_seed(sum(name.encode()))
        if name.endswith("embed_sum"):  # left at zero, every code of a clip would be 0
            buffer.normal_(0, 0.3, generator=generator)
        elif name.endswith("cluster_usage"):
            buffer.uniform_(0.7, 1.4, generator=generator)
    last = [
        layer for layer in model.codec_model.modules() if isinstance(layer, torch.nn.Conv1d) and layer.out_channels == 1
    ]
    last[0].weight.mul_(0.05)
    # transformers does not mask the three ids that Mimi lacks, so they must never win.
    model.lm_head.weight[CODES:] = model.depth_decoder.codebooks_head.weight[..., CODES:] = 0
    model.save_pretrained(out, max_shard_size="500KB")
    # As released: the usual name holds the makers' own layout, which must not be read.
    (out / "model.safetensors.index.json").rename(out / (index := "transformers.safetensors.index.json"))
    (out / "model.safetensors").write_bytes(b"the makers' own layout")
    (out / "config.json").write_text(
        json.dumps(json.loads((out / "config.json").read_text()) | {"transformers_weights": index})
    )
    return out


@cache
def model_of(folder):
    return transformers.CsmForConditionalGeneration.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def answer(folder, text, speaker=0, context=(), frames=8):
    """The greedy codes and their audio. `context` has a speaker, a transcript and a file for each earlier turn."""
    tokenizer, prompt, inputs = transformers.AutoTokenizer.from_pretrained(folder), "", {}
    sounds = [samples_of(file) for _, _, file in context]
    for (who, said, _), sound in zip(context, sounds, strict=True):
        prompt += f"<|im_start|>[{who}]{said}<|im_end|>" + "<|audio_pad|>" * -(-len(sound) // 1920) + "<|audio_end|>"
    if sounds:
        inputs["input_values"] = torch.from_numpy(np.concatenate(sounds))[None, None]
        inputs["input_values_cutoffs"] = torch.tensor([np.cumsum([len(sound) for sound in sounds]).tolist()])
    ids = torch.tensor([tokenizer.encode(f"{prompt}<|im_start|>[{speaker}]{text}<|im_end|>")])
    settings = {"do_sample": False, "depth_decoder_do_sample": False, "max_new_tokens": frames}
    output = model_of(folder).generate(
        ids, attention_mask=torch.ones_like(ids), output_audio=True, return_dict_in_generate=True, **inputs, **settings
    )
    return output.sequences[0].tolist(), output.audio[0].numpy()
