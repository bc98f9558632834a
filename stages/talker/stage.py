"""The `talker` stage: its ports, options and params. Text goes in, and codec frames come out."""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta

from ..codec.stage import Codec, CodecOptions
from ..contract import Role, Setup, Shortcut, Stage
from ..engine.cores import spin_briefly
from ..loading.download import ModelStage
from ..options import CodecDType, Count, EngineOptions, Quantization, SamplingParams, Temperature, TopK, TopP
from ..payloads import Audio, Frames, Hidden, Probe, Tokens
from ..registry import load_on_engine

STUCK_SECONDS = 5


class TalkerOptions(EngineOptions, frozen=True):
    mtp: Literal["eager", "deferred"] = "eager"  # when multi-token prediction runs: see model.py
    first_audio: bool = False
    first_audio_dtype: CodecDType | None = None  # the graph sets it to the codec's
    predictor_quantization: Quantization | None = None  # None: as `quantization`


class TalkerParams(SamplingParams, frozen=True):
    max_frames: Count | None = None
    predictor_temperature: Temperature | None = None
    predictor_top_k: TopK | None = None
    predictor_top_p: TopP | None = None
    text_mode: Literal["whole", "stream"] = "whole"  # for a talker that reads `text`
    # The longest silence or loop, or 0 for any. None is `STUCK_SECONDS`, or 0 with `max_frames`.
    stuck_seconds: Annotated[float, Meta(ge=0, le=60)] | None = None
    stuck_retries: Annotated[int, Meta(ge=0, le=10)] = 2


class Talker(ModelStage):
    inputs = {"tokens": Tokens, "hidden": Hidden, "text": str}
    optional = frozenset(inputs)  # which it needs depends on the model
    outputs = {"frames": Frames, "first_audio": Audio, "probe": Probe}
    Options = TalkerOptions
    Params = TalkerParams
    gpu_defaults = {6: {"max_batch": 64, "prefill_chunk": 512}, 20: {"max_batch": 256, "prefill_chunk": 512}}
    role = Role.READS_ALOUD
    reads_prompt = False
    resumable = True
    replay_cost = 0.1  # a prefill of its journal
    journal_entry = Frames | Literal["retry", "sent"]  # see reply.py

    @classmethod
    def load(cls, setup: Setup) -> Stage:
        spin_briefly(setup.device)
        return load_on_engine("talker", "native", setup)

    @classmethod
    def shortcuts(cls, options: TalkerOptions) -> Sequence[Shortcut]:
        return [Shortcut("first_audio", "frames", Codec, _as_the_codec)] if options.first_audio else []


def _as_the_codec(codec: CodecOptions, may_get_gpu: bool) -> dict[str, str]:
    return {"first_audio_dtype": "float32" if codec.dtype == "auto" and not may_get_gpu else codec.dtype}
