"""The `talker` stage of Qwen3-Omni and Qwen3-TTS: text in, codec frames out."""

from collections.abc import Sequence
from typing import Literal

from .codec import Codec
from .contract import Setup, Shortcut, Stage
from .cores import spin_briefly
from .options import Count, EngineOptions, SamplingParams, Temperature, TopK, TopP
from .payloads import Audio, Frames, Hidden, Probe, Tokens


class TalkerOptions(EngineOptions, frozen=True):
    mtp: Literal["eager", "deferred"] = "eager"
    first_audio: bool = False


class TalkerParams(SamplingParams, frozen=True):
    max_frames: Count | None = None
    predictor_temperature: Temperature | None = None
    predictor_top_k: TopK | None = None
    predictor_top_p: TopP | None = None
    text_mode: Literal["whole", "stream"] = "whole"  # Qwen3-TTS only


class Talker(Stage):
    inputs = {"tokens": Tokens, "hidden": Hidden, "text": str}
    optional = frozenset(inputs)  # which it needs depends on the model
    outputs = {"frames": Frames, "first_audio": Audio, "probe": Probe}
    Options = TalkerOptions
    Params = TalkerParams
    needs_model = True
    reads_prompt = False
    resumable = True
    journal_entry = Frames

    @classmethod
    def load(cls, setup: Setup) -> Stage:
        spin_briefly(setup.device)
        from .speaking.stage import QwenTalker

        return QwenTalker(setup)

    @classmethod
    def shortcuts(cls, options: TalkerOptions) -> Sequence[Shortcut]:
        return [Shortcut("first_audio", "frames", Codec)] if options.first_audio else []
