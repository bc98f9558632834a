"""What a graph can do over HTTP: its routes, its voices, and the params that a request may set."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

from ..audio_encoding import OPUS_RATES
from ..graph.graph import REQUEST, Graph
from ..graph.schema import Route
from ..stages import Audio, Embedding, Role, Scores, Words
from ..stages.errors import suggest
from .api_errors import ApiError

SPEECH, CHAT, EMBEDDINGS, CLASSIFY = get_args(Route)

OPENAI_VOICES = (
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"),
    *("marin", "nova", "onyx", "sage", "shimmer", "verse"),
)
_LISTED_VOICES = 64  # in an error. A Piper voice may have 900 speakers.
_GIVES = {SPEECH: "audio", CHAT: "text", EMBEDDINGS: "an embedding", CLASSIFY: "scores"}
_NEEDS = {
    SPEECH: "reads text aloud, such as piper_tts or qwen3_tts",
    CHAT: "answers in text, such as voice_chat, speech_to_speech or qwen3_omni",
    EMBEDDINGS: "makes embeddings, such as embed",
    CLASSIFY: "scores labels, such as classify",
}


def check_rate(format: str, rate: int, param: str) -> None:
    if format == "opus" and rate not in OPUS_RATES:
        raise ApiError(f"`{param}`: opus takes {', '.join(map(str, OPUS_RATES))} Hz, not {rate}", param)


class Capabilities:
    def __init__(self, graph: Graph, name: str) -> None:
        self.graph, self.name = graph, graph.serve.name or name
        self.voices: list[str] = []  # known once the stages have loaded, and only if they say
        self._aliases = {alias.casefold(): voice for alias, voice in graph.serve.voices.items()}
        self.text, self.audio = self._output("text", str), self._output("audio", Audio)
        self.embedding, self.scores = self._output("embedding", Embedding), self._output("scores", Scores)
        self.words = self._output("words", Words, or_untyped=False)
        self.other_texts = [name for name, edge in graph.outputs.items() if edge.payload is str and name != self.text]
        self.takes_messages = not any(edge.source == REQUEST for edge in graph.edges)
        self.takes_sound = self.takes_messages  # until a stage that has loaded says otherwise
        answering = [name for name, node in graph.nodes.items() if node.kind.role is Role.ANSWERS]
        self._writer = answering[-1] if answering else graph.outputs[self.text].source if self.text else None
        self.routes = self._routes()

    def _routes(self) -> list[str]:
        outputs = {SPEECH: self.audio, CHAT: self.text, EMBEDDINGS: self.embedding, CLASSIFY: self.scores}
        if (named := self.graph.serve.routes) is None:
            return [route for route, output in outputs.items() if output and (route != SPEECH or self._reads_aloud())]
        for route in named:
            if not outputs[route]:
                message = f"`serve.routes` names {route}, but none of the graph's `outputs` is {_GIVES[route]}"
                raise self.graph.document.error(("serve", "routes"), message)
        return [route for route in outputs if route in named]

    def why_no_routes(self) -> str:
        if self.audio:
            return (
                "Its audio seems to answer the text, and it has no text output. If the audio is the text read aloud, "
                f"set `serve.routes: [{SPEECH}]`. For {CHAT}, add a text output."
            )
        return f"A route needs an output that is {' or '.join(_GIVES.values())}."

    def _reads_aloud(self) -> bool:
        """Whether the graph's audio is the request's own text, and not an answer to it."""
        roles = {name: node.kind.role for name, node in self.graph.nodes.items()}
        if Role.ANSWERS in roles.values() or Role.LISTENS in roles.values():
            return False
        if any(role is Role.READS_ALOUD and not self.graph.inputs_of(name) for name, role in roles.items()):
            return True
        return not (self.text and self.takes_messages)  # a stage that writes text from the request is answering it

    def _output(self, name: str, payload: type, *, or_untyped: bool = True) -> str | None:
        """The output of that name, or else the first of that type."""
        if name in self.graph.outputs and self.graph.outputs[name].payload in (payload, Any if or_untyped else payload):
            return name
        return next((name for name, edge in self.graph.outputs.items() if edge.payload is payload), None)

    def require(self, route: str) -> None:
        if route not in self.routes:
            instead = f"This one serves {' and '.join(self.routes)}." if self.routes else self.why_no_routes()
            why = "is not in its `serve.routes`" if self.graph.serve.routes else f"needs a graph that {_NEEDS[route]}"
            message = f"'{self.name}' cannot serve {route}, which {why}. {instead}"
            raise ApiError(message, "model", code="unsupported_route")

    def timed(self, asked: bool) -> list[str]:
        """The outputs that a request's `word_timestamps` adds."""
        if asked and not self.words:
            message = f"'{self.name}' has no `words` output. Add `codec.words` for Piper, or else an `aligner` stage."
            raise ApiError(message, "word_timestamps")
        return [self.words] if asked and self.words else []

    def learn_voices(self, voices: Sequence[str]) -> None:
        self.voices = list(voices)
        for alias, voice in self.graph.serve.voices.items():
            if voices and voice.casefold() not in map(str.casefold, voices):
                message = f"`serve.voices` maps '{alias}' to '{voice}', which the model does not have. "
                raise self.graph.document.error(("serve", "voices", alias), message + suggest(voice, voices))

    def voice(self, asked: str | None, param: str) -> str | None:
        """The model's name for it. None is the model's default."""
        if asked is None:
            return None
        own = {voice.casefold(): voice for voice in self.voices}
        if voice := (own | self._aliases).get(asked.casefold()):
            return voice
        if asked.casefold() in OPENAI_VOICES:
            return None
        if not own:  # then it is for the stage to refuse
            return asked
        names = ", ".join(dict.fromkeys([*self.voices[:_LISTED_VOICES], *self._aliases, *OPENAI_VOICES]))
        raise ApiError(f"there is no voice {asked[:64]!r}. Choose from: {names}.", param, code="unknown_voice")

    def params(
        self, asked: Mapping[str, Mapping[str, Any]], sampling: Mapping[str, Any] | None = None
    ) -> dict[str, dict[str, Any]]:
        """A request's params, within the graph's limits. `sampling` holds the chat body's own fields."""
        params = {stage: dict(values) for stage, values in asked.items()}
        for stage, values in params.items():
            if stage not in self.graph.nodes:
                raise ApiError(f"`params` names no stage {stage[:64]!r}. {suggest(stage, self.graph.nodes)}", "params")
            for name, value in values.items():
                self._check_allowed(stage, name, value)
        if sampling and self._writer:
            # Clients send these unasked, so those that do not apply are passed over.
            usable = set(self.graph.nodes[self._writer].kind.Params.__struct_fields__) & set(self.graph.serve.params)
            given = {name: value for name, value in sampling.items() if name in usable and value is not None}
            params[self._writer] = given | params.get(self._writer, {})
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
