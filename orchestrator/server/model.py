"""A graph as HTTP clients see it: its name, its voices, and the params that a request may set."""

import re
import time
from collections.abc import Mapping
from typing import Any

from ..audio.encoding import OPUS_RATES
from ..graph.capabilities import (
    CHAT,
    CLASSIFY,
    EMBEDDINGS,
    REALTIME,
    SPEECH,
    SPEECH_ROUTES,
    TRANSCRIPTIONS,
    TRANSLATIONS,
    Capabilities,
)
from ..graph.graph import Graph
from ..stages.errors import suggest
from .api_errors import ApiError

VOICES = "/v1/audio/voices"

OPENAI_VOICES = (
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"),
    *("marin", "nova", "onyx", "sage", "shimmer", "verse"),
)
_LISTED_VOICES = 64  # in an error. A Piper voice may have 900 speakers.
_NEEDS = dict.fromkeys(SPEECH_ROUTES, "reads text aloud, such as piper_tts or qwen3_tts") | {
    CHAT: "answers in text, such as voice_chat, speech_to_speech or qwen3_omni",
    EMBEDDINGS: "makes embeddings, such as embed",
    CLASSIFY: "scores labels, such as classify",
    REALTIME: "answers or listens, such as voice_agent or qwen3_omni",
    TRANSCRIPTIONS: "has a listener, such as transcribe or voice_agent",
    TRANSLATIONS: "has the built-in listener, such as transcribe",
}


def check_rate(format: str, rate: int, param: str) -> None:
    if format == "opus" and rate not in OPUS_RATES:
        raise ApiError(f"`{param}`: opus takes {', '.join(map(str, OPUS_RATES))} Hz, not {rate}", param)
    if format in ("ulaw", "alaw") and rate != 8000:
        raise ApiError(f"`{param}`: {format} is G.711, which has 8000 Hz, not {rate}", param)


class ServedModel(Capabilities):
    def __init__(self, graph: Graph, name: str) -> None:
        super().__init__(graph)
        self.name, self.created = name, int(time.time())
        self._aliases = {alias.casefold(): voice for alias, voice in graph.serve.voices.items()}

    @property
    def surely_takes_sound(self) -> bool:
        """`takes_sound` gives a stage that has never loaded the benefit of the doubt. This does not."""
        readers = [stage for stage in self.graph.nodes if stage != self.listener and not self.graph.inputs_of(stage)]
        return self.takes_sound and not self.never_loaded(readers)

    @property
    def surely_takes_tools(self) -> bool:
        return self.takes_tools and not self.never_loaded(filter(None, [self.thinker]))

    @property
    def takes_calls(self) -> bool:
        return REALTIME in self.routes and self.answers and (self.surely_takes_sound or self.transcript is not None)

    def why_no_routes(self) -> str:
        if self.audio:
            return (
                "Its audio seems to answer the text, and it has no text output. If the audio is the text read aloud, "
                f"set `serve.routes: [{SPEECH}]`. For {CHAT}, add a text output."
            )
        return "A route needs an output that is audio or text or an embedding or scores."

    def require(self, route: str) -> None:
        if route not in self.routes:
            instead = f"This one serves {', '.join(self.routes)}." if self.routes else self.why_no_routes()
            why = "is not in its `serve.routes`" if self.graph.serve.routes else f"needs a graph that {_NEEDS[route]}"
            message = f"'{self.name}' cannot serve {route}, which {why}. {instead}"
            raise ApiError(message, "model", code="unsupported_route")

    def check_words(self, asked: bool, has_words: bool) -> None:
        if asked and not has_words:
            message = f"'{self.name}' has no `words` output. Add `codec.words` for Piper, or else an `aligner` stage."
            raise ApiError(message, "word_timestamps")

    def check_aliases(self) -> None:
        """Raises `GraphError` if `serve.voices` names a voice that the loaded stages do not have."""
        voices = self.voices
        for alias, voice in self.graph.serve.voices.items():
            if voices and not self.graph.voice_folder and voice.casefold() not in map(str.casefold, voices):
                message = f"`serve.voices` maps '{alias}' to '{voice}', which the model does not have. "
                raise self.graph.document.error(("serve", "voices", alias), message + suggest(voice, voices))

    def own_voice(self, asked: str | None) -> str | None:
        """Returns the model's name for a voice, or None (the model's default) if it is unknown."""
        if asked and self.graph.voice_folder and asked in self.graph.voice_folder:
            return asked
        own = {voice.casefold(): voice for voice in self.voices}
        return (own | self._aliases).get((asked or "").casefold())

    def has_voice(self, asked: str) -> bool:
        """True if it is one of the graph's voices, or a mix of them."""
        parts = set(re.split(r" *[+,] *", re.sub(r" *\([^()]*\)", "", asked[:4096])))
        return bool(self.own_voice(asked)) or all(map(self.own_voice, parts))

    @property
    def knows_no_voice(self) -> bool:
        """True if only its stages can refuse a voice, since they name none or have never loaded."""
        return bool(self.never_loaded(self.speakers)) or not (self.voices or self.takes_reference)

    def voice(self, asked: str | None, param: str) -> str | None:
        """Returns `own_voice`, but raises `ApiError` for an unknown voice that is not one of OpenAI's."""
        if asked is None:
            return None
        if voice := self.own_voice(asked):
            return voice
        if self.never_loaded(self.speakers):  # `Service.run` asks again, after the load
            return asked
        if asked.casefold() in OPENAI_VOICES:
            return None
        if self.has_voice(asked) or self.knows_no_voice:
            return asked
        stored = f" GET {VOICES} lists the stored ones." if self.graph.voice_folder else ""
        names = ", ".join(dict.fromkeys([*self.voices[:_LISTED_VOICES], *self._aliases, *OPENAI_VOICES]))
        raise ApiError(f"there is no voice {asked[:64]!r}. Choose from: {names}.{stored}", param, code="unknown_voice")

    def params(
        self, asked: Mapping[str, Mapping[str, Any]], sampling: Mapping[str, Any] | None = None
    ) -> dict[str, dict[str, Any]]:
        """Returns a request's params, within the graph's limits. `sampling` holds the chat body's own fields."""
        params = {stage: dict(values) for stage, values in asked.items()}
        for stage, values in params.items():
            if stage not in self.graph.nodes:
                raise ApiError(f"`params` names no stage {stage[:64]!r}. {suggest(stage, self.graph.nodes)}", "params")
            for name, value in values.items():
                self._check_allowed(stage, name, value)
        if sampling and self.thinker:
            # Clients send these unasked, so those that do not apply are passed over.
            usable = {name for name in self.graph.serve.params if self.has_param(self.thinker, name)}
            given = {name: value for name, value in sampling.items() if name in usable and value is not None}
            params[self.thinker] = given | params.get(self.thinker, {})
        return {
            stage: {name: self._capped(stage, name, value) for name, value in values.items()}
            for stage, values in params.items()
        }

    def _check_allowed(self, stage: str, name: str, value: Any) -> None:
        allowed, param = self.graph.serve.params, f"params.{stage}.{name[:64]}"
        if name == "lora":
            if value not in (adapters := list(self.graph.nodes[stage].options.get("loras", ()))):
                named = ", ".join(adapters) or "none"
                raise ApiError(f"`{param}` must be an adapter that the graph names in `loras`: {named}", param)
        elif name not in allowed:
            named = ", ".join(allowed) or "none"
            raise ApiError(f"`{param}` cannot be set over HTTP. The graph's `serve.params` allows: {named}.", param)

    def _capped(self, stage: str, name: str, value: Any) -> Any:
        limit = (self.graph.nodes[stage].config.params or {}).get(name)
        if not name.startswith("max_") or not isinstance(limit, int | float):
            return value
        if value is None:
            return limit
        if not isinstance(value, int | float) or not value > 0:  # to some stages, 0 or -1 means no limit
            raise ApiError(f"`params.{stage}.{name}` must be a number above 0", f"params.{stage}.{name}")
        return min(value, limit)
