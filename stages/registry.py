"""Where the built-in stages, their engines and the model families are. Each is imported only when it is used."""

from contextlib import nullcontext
from importlib.metadata import entry_points
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

from .contract import Setup, Stage
from .errors import SetupError

# By the name that a graph's `uses` gives.
STAGES = {
    "thinker": f"{__package__}.thinker.stage:Thinker",
    "talker": f"{__package__}.talker.stage:Talker",
    "codec": f"{__package__}.codec.stage:Codec",
    "listener": f"{__package__}.listener.stage:Listener",
    "pooler": f"{__package__}.pooler.stage:Pooler",
    "speakable": f"{__package__}.text.stage:Speakable",
    "aligner": f"{__package__}.aligner.stage:Aligner",
    "verifier": f"{__package__}.verifier.stage:Verifier",
    "kokoro_talker": f"{__package__}.families.kokoro.talker:KokoroTalker",
    "kokoro_codec": f"{__package__}.families.kokoro.codec:KokoroCodec",
    "piper_talker": f"{__package__}.families.piper.talker:PiperTalker",
    "piper_codec": f"{__package__}.families.piper.codec:PiperCodec",
}

REMOTE_THINKER = f"{__package__}.thinker.remote:RemoteThinker"  # it has other ports, and another journal

# By stage, then by the `model_type` in a checkpoint's config.json: a name in families/.
FAMILIES = {
    "thinker": {  # each is a `ThinkerFamily`
        "llama": "llama:LLAMA",
        "mistral": "llama:VLLM_ONLY",
        "qwen2": "llama:QWEN2",
        "qwen2_moe": "llama:VLLM_ONLY",
        "qwen3": "qwen3.thinker:QWEN3",
        "qwen3_moe": "qwen3.thinker:QWEN3",
        "qwen3_omni_moe": "qwen3.thinker:OMNI",
    },
    "talker": {  # each is a `TalkerFamily`
        "csm": "csm.talker:CsmTalker",
        "pocket_tts": "pocket.talker:PocketTalker",
        "qwen3_omni_moe": "qwen3.talker:QwenTalker",
        "qwen3_tts": "qwen3.talker:QwenTalker",
    },
    "codec": {  # each is a `StreamingVocoder`
        "csm": "mimi.vocoder:MimiVocoder",
        "mimi": "mimi.vocoder:MimiVocoder",
        "pocket_tts": "pocket.codec:PocketVocoder",
        "pocket_tts_audio_tokenizer": "pocket.codec:PocketVocoder",
        "qwen3_omni_moe": "qwen3.vocoder:QwenVocoder",
        "qwen3_tts": "qwen3.vocoder:QwenVocoder",
    },
}

FAMILY_POINTS = "omni_orchestrate.families"

_ENGINES = {
    "thinker": {"native": "thinker.native:NativeThinker", "vllm": "vllm.thinker:VllmThinker"},
    "talker": {"native": "talker.native:NativeTalker"},
    "pooler": {"native": "pooler.native:NativePooler", "vllm": "vllm.pooler:VllmPooler"},
}


class Family(NamedTuple):
    """What an entry point of the group `omni_orchestrate.families` names. The point's name is the `model_type`."""

    talker: type | None = None
    codec: type | None = None


def find_family(stage: Literal["thinker", "talker", "codec"], model: str, model_type: str) -> Any:
    if model_type in FAMILIES[stage]:
        return resolve_name(f"{__package__}.families.{FAMILIES[stage][model_type]}")
    installed = entry_points(group=FAMILY_POINTS)
    if model_type not in installed.names:
        raise SetupError(
            f"model '{model}' is of type '{model_type}', but the {stage} runs: "
            f"{', '.join([*FAMILIES[stage], *sorted(installed.names)])}. For a Piper voice, use piper_talker and "
            "piper_codec, and for Kokoro, kokoro_talker and kokoro_codec. "
            f"For any other, install a package that has it as an entry point of {FAMILY_POINTS}."
        )
    family = installed[model_type].load()
    if not isinstance(family, Family) or (kind := family._asdict().get(stage)) is None:
        raise SetupError(f"the entry point {installed[model_type].value} is not a `kit.Family` with a {stage}")
    return kind


def build_family(kind: type, *arguments: Any) -> Any:
    """Builds a family, or names the abstract members that its author left out."""
    _refuse_missing(kind, sorted(getattr(kind, "__abstractmethods__", ())))
    return kind(*arguments)


def require_members(family: object, *names: str) -> None:
    _refuse_missing(type(family), [name for name in names if not hasattr(family, name)])


def _refuse_missing(kind: type, missing: list[str]) -> None:
    if missing:
        names = ", ".join(f"`{name}`" for name in missing)
        raise SetupError(f"{kind.__name__} lacks {names}. docs/extending/families.md lists what a family must have.")


def choose_engine(setup: Setup) -> Literal["native", "vllm"]:
    """Chooses the engine of a stage that has the options `engine` and `engine_args`."""
    engine: str = setup.options.engine
    if engine == "native" and setup.options.engine_args:
        raise SetupError("`engine_args` are vLLM's, but the stage has `engine: native`")
    automatic = engine == "auto" and setup.device == "cuda" and find_spec("vllm") is not None
    return "vllm" if engine == "vllm" or automatic else "native"


def load_on_engine(stage: str, engine: str, setup: Setup) -> Stage:
    starting = resolve_name(f"{__package__}.vllm.startup:starting_vllm") if engine == "vllm" else nullcontext
    with starting():
        loaded: Stage = resolve_name(f"{__package__}.{_ENGINES[stage][engine]}")(setup)
    return loaded
