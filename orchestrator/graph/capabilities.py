"""What a graph can do: what it takes, which of its outputs is which, and the routes that it serves."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, get_args

from ..stages import Audio, Embedding, Role, Scores, Stage, Tokens, ToolCall, Words
from ..stages.payloads import Phrase, Transcription
from ..stages.registry import STAGES
from ..transport.messages import NOT_LOADED, Ready
from .entry import enter
from .graph import REQUEST, Graph
from .reading_aloud import Reading, find_reading, unmarked_writers, whole_graph
from .schema import NO_AGENT, Route

SPEECH, CHAT, EMBEDDINGS, CLASSIFY, REALTIME, TRANSCRIPTIONS, TRANSLATIONS, TTS_SOCKET, TTS_BYTES = get_args(Route)
SPEECH_ROUTES = (SPEECH, TTS_SOCKET, TTS_BYTES)


class Capabilities:
    """`loaded` holds what each stage reported after it had loaded. Without it, only the graph file counts."""

    def __init__(self, graph: Graph, loaded: Mapping[str, Ready] | None = None) -> None:
        self.graph, self.loaded = graph, {} if loaded is None else loaded
        speakers = [edge.source for edge in graph.outputs.values() if edge.payload is Audio]
        spoken = {name for stage in [*speakers, *self._stages(Role.READS_ALOUD)] for name in graph.downstream(stage)}
        # A listener that hears the graph's own speech transcribes no request, and its outputs answer none.
        self._checkers = {name for name in spoken if graph.nodes[name].hears_audio and graph.inputs_of(name)}
        # The names of outputs. Each is None if the graph has no such output.
        self.text, self.audio = self._output("text", str), self._output("audio", Audio)
        self.embedding, self.scores = self._output("embedding", Embedding), self._output("scores", Scores)
        self.words = self._output("words", Words, or_untyped=False)
        self.other_texts = [name for name, edge in graph.outputs.items() if edge.payload is str and name != self.text]
        text_source = graph.outputs[self.text].source if self.text else None
        # The names of stages.
        self.thinker = next(reversed(self._stages(Role.ANSWERS)), text_source)
        self.listener = next((name for name in self._stages(Role.LISTENS) if name not in self._checkers), None)
        # A user's own listener may give plain text.
        edge = self.listener and (graph.output_of(Transcription, self.listener) or graph.output_of(str, self.listener))
        self.transcript = edge.target_port if edge else None  # the name of the listener's output
        edge = self.listener and graph.output_of(Phrase, self.listener)
        self.segments = edge.target_port if edge else None
        self.answers = text_source not in (None, self.listener)
        self.only_transcribes = bool(self.listener and self.listener == text_source and len(graph.nodes) == 1)
        self.takes_messages = not any(edge.source == REQUEST for edge in graph.edges)  # or else only `text`

    @property
    def voices(self) -> list[str]:
        return list(dict.fromkeys(voice for stage in self.loaded.values() for voice in stage.voices))

    @cached_property
    def speakers(self) -> list[str]:
        """The stages that may have voices, or take a reference."""
        return [
            name
            for name, node in self.graph.nodes.items()
            if node.kind.role is Role.READS_ALOUD
            or (node.kind.voices, node.kind.takes_reference) != (Stage.voices, Stage.takes_reference)
        ]

    def never_loaded(self, stages: Iterable[str]) -> list[str]:
        """Returns those of the stages that are on demand, and have not yet said what they take."""
        return [stage for stage in stages if self.loaded.get(stage) is NOT_LOADED]

    @property
    def takes_sound(self) -> bool:
        """True if a request's `messages` may hold a sound."""
        readers = (ready for stage, ready in self.loaded.items() if not self.graph.inputs_of(stage))
        return self.takes_messages and all(ready.takes_sound for ready in readers)

    @property
    def takes_speech(self) -> bool:
        """True if a conversation can use the caller's speech, as a sound or as its transcript."""
        return self.takes_sound or self.transcript is not None

    @property
    def takes_tools(self) -> bool:
        calls = self.graph.output_of(ToolCall)
        return calls is not None and calls.source in self.loaded and self.loaded[calls.source].takes_tools

    @property
    def takes_reference(self) -> bool:
        return any(stage.takes_reference for stage in self.loaded.values())

    @property
    def answer_needs_sound(self) -> bool:
        """True if a transcript cannot replace the sound: there is no listener, or a user's stage reads the listener."""
        readers = [edge for edge in self.graph.edges if edge.source == self.listener and edge.target != REQUEST]
        return self.answers and (not self.transcript or any(edge.target_port != "transcripts" for edge in readers))

    @property
    def has_local_thinker(self) -> bool:
        """True if only the built-in thinker, on its own engine, writes the text. A request then has no side effect."""
        if not (self.text and self.thinker):
            return False
        node = self.graph.nodes[self.thinker]
        return (
            (node.config.uses, node.kind.journal_entry) == ("thinker", Tokens)
            and self.graph.outputs[self.text].source == node.name
            and all(edge.target_port == "transcripts" for edge in self.graph.inputs_of(node.name))
        )

    @cached_property
    def reading(self) -> Reading | None:
        """How the speech routes read a given text aloud. It is None if the graph cannot."""
        if not self.audio:
            return None
        is_agent = self.graph.agent is not NO_AGENT
        if reading := find_reading(self.graph, self.audio, self.text, self.words, converses=is_agent):
            return reading
        # A thinker and a codec may be a text-to-speech model. The graph says so by naming a speech route.
        is_named = not set(self.graph.serve.routes or ()).isdisjoint(SPEECH_ROUTES)
        converses = self.listener or self._stages(Role.READS_ALOUD) or (self.text and self._stages(Role.ANSWERS))
        return whole_graph(self.graph, self.words) if is_named and not converses else None

    @cached_property
    def _saying(self) -> Reading | None:
        """How a conversation says given words."""
        return find_reading(self.graph, self.audio, self.text, self.words, converses=True) if self.audio else None

    @property
    def says_text(self) -> bool:
        """True if the graph both answers, and can say given words in place of an answer."""
        return bool(self._saying and self._saying.enter_at)

    def read_aloud(self, *, words: bool = False, in_conversation: bool = False) -> dict[str, Any]:
        """Returns the fields of a request whose `text` is to be said as it is, with word times if there are any."""
        reading = self._saying if in_conversation else self.reading
        assert reading
        timed = [self.words] if words and reading.has_words else []
        return {"enter_at": reading.enter_at, "outputs": [self.audio, *timed]}

    def role_warning(self) -> str | None:
        """Returns a warning if the speech routes run a stage that, for all that the graph says, may answer the text."""
        if not (self.audio and self.reading) or self.reading.enter_at or set(self.routes).isdisjoint(SPEECH_ROUTES):
            return None
        if not (stages := unmarked_writers(self.graph, self.audio)):
            return None
        return (
            f"the speech routes say what stage {' and '.join(map(repr, stages))} makes of the text. Mark a stage that "
            "answers with @role(Role.ANSWERS), and they skip it. Mark one that only rewrites with @role(Role.REWRITES)."
        )

    @cached_property
    def speculates_transcript(self) -> bool:
        return self._may_speculate([self.listener])

    @cached_property
    def speculates_answer(self) -> bool:
        outputs = filter(None, [self.text, self.audio, self.words])
        return self._may_speculate([self.graph.outputs[name].source for name in outputs])

    @cached_property
    def routes(self) -> list[str]:
        """Raises `GraphError` if `serve.routes` names one that the graph cannot serve rightly."""
        needs = {  # the output that each route needs, and how an error names it
            SPEECH: (self.audio, "audio"),
            CHAT: (self.text, "text"),
            EMBEDDINGS: (self.embedding, "an embedding"),
            CLASSIFY: (self.scores, "scores"),
            REALTIME: (self.text or self.transcript, "text"),
            TRANSCRIPTIONS: (self.transcript, "a listener's"),
            TRANSLATIONS: (self.listener_has("task") and self.transcript, "a listener's"),
        } | dict.fromkeys(SPEECH_ROUTES, (self.audio, "audio"))
        possible = [route for route, (output, _) in needs.items() if output]
        if (named := self.graph.serve.routes) is None:
            return [route for route in possible if route not in SPEECH_ROUTES or self.reading]
        for route in named:
            if route not in possible:
                message = f"`serve.routes` names {route}, but none of the graph's `outputs` is {needs[route][1]}"
                raise self.graph.document.error(("serve", "routes"), message)
            if route in SPEECH_ROUTES and not self.reading:
                message = (
                    f"`serve.routes` names {route}, but the graph would answer the text, and not read it aloud: "
                    "no stage after the one that answers makes the audio from text alone"
                )
                raise self.graph.document.error(("serve", "routes"), message)
        return [route for route in possible if route in named]

    def stages_for(self, route: str | None) -> set[str]:
        """Returns the stages that a request on the route may need. With None, it returns all."""
        graph = self.graph
        if route in SPEECH_ROUTES and self.reading and self.reading.enter_at:
            remaining = {edge.source for edge in enter(graph, self.reading.enter_at)}
            outputs = [graph.outputs[name] for name in self.read_aloud(words=True)["outputs"]]
            return {stage for output in outputs for stage in graph.upstream(output.source)} & remaining
        if route in (TRANSCRIPTIONS, TRANSLATIONS) and self.listener:
            return graph.upstream(self.listener)
        return set(graph.nodes)

    def has_param(self, stage: str, name: str) -> bool:
        return name in self.graph.nodes[stage].kind.Params.__struct_fields__

    def listener_has(self, param: str) -> bool:
        return self.listener is not None and self.has_param(self.listener, param)

    def listener_params(self, language: str | None, **others: Any) -> dict[str, dict[str, Any]]:
        """Returns those that have a value, and that the listener has."""
        given = {"language": language, **others}
        params = {name: value for name, value in given.items() if value and self.listener_has(name)}
        return {str(self.listener): params} if params else {}

    def _may_speculate(self, stages: list[str | None]) -> bool:
        """True if these may get a half-spoken turn. Another server may charge, and a user's stage may have effects."""
        if (chosen := self.graph.conversation.speculate) is not None:
            return chosen
        nodes = self.graph.nodes.values()
        costly = [node for node in nodes if node.config.uses not in STAGES or node.options.get("engine") == "openai"]
        return all(self.graph.downstream(node.name).isdisjoint(stages) for node in costly)

    def _stages(self, role: Role) -> list[str]:
        return [name for name, node in self.graph.nodes.items() if node.kind.role is role]

    def _output(self, name: str, payload: type, *, or_untyped: bool = True) -> str | None:
        """Returns the output of that name, or else the first of that type."""
        outputs = {name: edge for name, edge in self.graph.outputs.items() if edge.source not in self._checkers}
        if name in outputs and outputs[name].payload in (payload, Any if or_untyped else payload):
            return name
        return next((name for name, edge in outputs.items() if edge.payload is payload), None)
