"""A graph's `serve` key."""

from typing import Annotated

from msgspec import Meta

from .stages import Settings


class ServeOptions(Settings, frozen=True):
    name: Annotated[str, Meta(min_length=1)] | None = None  # of the model, as clients see it; None takes the graph's
    voices: dict[str, str] = {}  # a client's name for a voice, to the model's. OpenAI's other names get the default.
    body_mib: Annotated[int, Meta(ge=1)] = 48  # holds the largest sound that a stage takes, as base64
    speech_characters: Annotated[int, Meta(ge=1)] = 4096
    # The stage params that a request may set. A list of what is safe, since a stage's own param may name a file.
    params: tuple[str, ...] = (
        *("temperature", "top_k", "top_p", "repetition_penalty", "stop", "max_tokens", "max_frames"),
        *("predictor_temperature", "predictor_top_k", "predictor_top_p", "variation", "language"),
    )
