"""Where Qwen3-Omni and Qwen3-TTS keep their talkers' parts and special ids."""

from dataclasses import dataclass, replace

from msgspec import Struct

from ... import SetupError
from ...kit import Checkpoint, DecoderConfig, Sampling

OMNI, TTS = "qwen3_omni_moe", "qwen3_tts"
FRAME_SECONDS = 0.08


class TextIds(Struct):
    im_start_token_id: int
    assistant_token_id: int
    tts_pad_token_id: int
    tts_bos_token_id: int
    tts_eos_token_id: int
    user_token_id: int = -1


class TalkerConfig(Struct):
    num_code_groups: int
    codec_pad_id: int
    codec_bos_id: int
    codec_eos_token_id: int
    codec_nothink_id: int
    codec_think_bos_id: int
    codec_think_eos_id: int

    # Qwen3-Omni's:
    speaker_id: dict[str, int] = {}
    accept_hidden_layer: int = 0
    audio_token_id: int = -1
    image_token_id: int = -1
    video_token_id: int = -1

    # Qwen3-TTS's:
    spk_id: dict[str, int] = {}
    spk_is_dialect: dict[str, bool | str] = {}
    codec_language_id: dict[str, int] = {}
    codec_think_id: int = -1
    text_vocab_size: int = 0
    text_hidden_size: int = 0


@dataclass(frozen=True)
class SpeechConfig:
    is_omni: bool
    kind: str | None  # Qwen3-TTS's: custom_voice, base or voice_design
    ids: TextIds
    talker: TalkerConfig
    decoder: DecoderConfig
    predictor: DecoderConfig
    text_table: str
    text_shape: tuple[int, int]
    projection_width: int
    fewest_frames: int
    sampling: Sampling
    predictor_sampling: Sampling


def check_checkpoint(checkpoint: Checkpoint) -> str:
    name, config = f"model '{checkpoint.model}'", checkpoint.config
    if checkpoint.model_type == OMNI and not config.get("enable_audio_output", True):
        raise SetupError(f"{name} has no talker. Use Qwen3-Omni's Instruct checkpoint, not Thinking or Captioner.")
    if checkpoint.model_type == TTS:
        kind, tokenizer = config.get("tts_model_type"), config.get("tokenizer_type")
        if kind not in ("custom_voice", "base", "voice_design") or tokenizer != "qwen3_tts_tokenizer_12hz":
            raise SetupError(
                f"{name} is a {kind} ({tokenizer}) checkpoint, which is not supported. "
                "Use a 12Hz one, such as Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice."
            )
    return checkpoint.model_type


def read_config(checkpoint: Checkpoint) -> SpeechConfig:
    is_omni = check_checkpoint(checkpoint) == OMNI
    talker = checkpoint.section("talker_config", TalkerConfig)
    decoder = checkpoint.section("talker_config.text_config" if is_omni else "talker_config", DecoderConfig)
    sampling = Sampling(temperature=0.9, top_k=50, repetition_penalty=1.05)
    if is_omni:
        thinker = checkpoint.section("thinker_config.text_config", DecoderConfig)
        table, shape = "thinker.model.embed_tokens.weight", (thinker.vocab_size, thinker.hidden_size)
        predictor_sampling = Sampling(temperature=1, top_k=50, top_p=0.8)
    else:
        table, shape = "talker.model.text_embedding.weight", (talker.text_vocab_size, talker.text_hidden_size)
        generation = checkpoint.generation
        sampling = sampling.overridden(generation)
        predictor_sampling = Sampling(temperature=0.9, top_k=50).overridden(generation, "subtalker_")
        if not generation.get("do_sample", True):
            sampling = replace(sampling, temperature=0)
        if not generation.get("subtalker_dosample", True):
            predictor_sampling = replace(predictor_sampling, temperature=0)
    return SpeechConfig(
        is_omni=is_omni,
        kind=checkpoint.config.get("tts_model_type"),
        ids=checkpoint.section("", TextIds),
        talker=talker,
        decoder=decoder,
        predictor=checkpoint.section("talker_config.code_predictor_config", DecoderConfig),
        text_table=table,
        text_shape=shape,
        projection_width=decoder.intermediate_size if is_omni else talker.text_hidden_size,
        fewest_frames=1 if is_omni else 2,  # transformers lets Omni end at once, and then raises
        sampling=sampling,
        predictor_sampling=predictor_sampling,
    )
