"""Where Qwen3-Omni and Qwen3-TTS keep their talkers' parts and special ids."""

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


class SpeechConfig:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.is_omni = is_omni = check_checkpoint(checkpoint) == OMNI
        self.kind: str | None = checkpoint.config.get("tts_model_type")  # custom_voice, base or voice_design
        self.ids, self.talker = checkpoint.section("", TextIds), checkpoint.section("talker_config", TalkerConfig)
        self.decoder = checkpoint.section("talker_config.text_config" if is_omni else "talker_config", DecoderConfig)
        self.predictor = checkpoint.section("talker_config.code_predictor_config", DecoderConfig)
        self.projection_width = self.decoder.intermediate_size if is_omni else self.talker.text_hidden_size
        self.fewest_frames = 1 if is_omni else 2  # transformers lets Omni end at once, and then raises
        self.sampling = Sampling(temperature=0.9, top_k=50, repetition_penalty=1.05)
        if is_omni:
            thinker = checkpoint.section("thinker_config.text_config", DecoderConfig)
            self.text_table = "thinker.model.embed_tokens.weight"
            self.text_shape = thinker.vocab_size, thinker.hidden_size
            self.predictor_sampling = Sampling(temperature=1, top_k=50, top_p=0.8)
        else:
            self.text_table = "talker.model.text_embedding.weight"
            self.text_shape = self.talker.text_vocab_size, self.talker.text_hidden_size
            generation = {key.replace("dosample", "do_sample"): value for key, value in checkpoint.generation.items()}
            self.sampling = self.sampling.overridden(generation)
            self.predictor_sampling = Sampling(temperature=0.9, top_k=50).overridden(generation, "subtalker_")
