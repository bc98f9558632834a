"""The `thinker` stage: a language model that streams text, tokens and hidden states."""

from typing import Annotated, Literal

from msgspec import Meta

from .contract import Setup, Stage
from .options import Count, EngineOptions, SamplingParams
from .payloads import Hidden, Probe, Tokens, Transcripts

StopString = Annotated[str, Meta(min_length=1, max_length=256)]


class ThinkerOptions(EngineOptions, frozen=True):
    engine: Literal["auto", "native"] = "auto"
    hidden_layers: Annotated[tuple[int, ...], Meta(min_length=1)] = (-1,)  # for a reader of `hidden` that does not ask


class ThinkerParams(SamplingParams, frozen=True):
    max_tokens: Count | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=32)] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    system: str | None = None
    lora: str | None = None


class Thinker(Stage):
    inputs = {"text": str, "transcripts": Transcripts}
    optional = frozenset(inputs)
    outputs = {"text": str, "tokens": Tokens, "hidden": Hidden, "probe": Probe}
    Options = ThinkerOptions
    Params = ThinkerParams
    needs_model = True
    resumable = True
    journal_entry = Tokens

    @classmethod
    def load(cls, setup: Setup) -> Stage:
        from .thinking.native import NativeThinker

        return NativeThinker(setup)
