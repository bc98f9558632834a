"""How a conversation listens and answers. Its caller may change any of this in mid-call."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import asdict

from ..graph.validation import Invalid, convert
from ..stages import RequestError, Settings

Milliseconds = Annotated[int, Meta(ge=0, le=10_000)]


class TurnDetection(Settings, frozen=True):
    """When a turn ends. The names are those of OpenAI's `turn_detection`."""

    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: Annotated[float, Meta(ge=0, le=1)] = 0.5
    prefix_padding_ms: Milliseconds = 300
    silence_duration_ms: Milliseconds = 500
    eagerness: Literal["auto", "low", "medium", "high"] = "auto"
    create_response: bool = True
    interrupt_response: bool = True


class ConversationSettings(Settings, frozen=True):
    instructions: str | None = None
    voice: str | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    speaks: bool = True  # where the graph can
    speed: Annotated[float, Meta(ge=0.25, le=4)] = 1
    sample_rate: Annotated[int, Meta(ge=8000, le=48_000)] = 24_000  # of the answers
    language: str | None = None  # of the speaker
    turn_detection: TurnDetection | None = TurnDetection()
    params: dict[str, dict[str, Any]] = {}

    def changed(self, changes: Mapping[str, Any]) -> "ConversationSettings":
        try:
            return convert(asdict(self) | dict(changes), ConversationSettings, "setting")
        except Invalid as error:
            raise RequestError(f"the conversation {error}") from None
