"""What a graph's outputs and stages mean to a caller that knows nothing of its names."""

from typing import Any

from ..stages import Audio, Embedding, Role, Scores, Words
from ..stages.payloads import Transcription
from .graph import REQUEST, Graph


class Interface:
    """Each attribute names an output or a stage, or is None if the graph has none."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.text, self.audio = self._output("text", str), self._output("audio", Audio)
        self.embedding, self.scores = self._output("embedding", Embedding), self._output("scores", Scores)
        self.words = self._output("words", Words, or_untyped=False)
        self.takes_messages = not any(edge.source == REQUEST for edge in graph.edges)
        source = graph.outputs[self.text].source if self.text else None
        self.writer = next(reversed(self.stages(Role.ANSWERS)), source)
        self.listener = next(iter(self.stages(Role.LISTENS)), None)
        # A listener of the user's own may give only text.
        heard = self.listener and (graph.output_of(Transcription, self.listener) or graph.output_of(str, self.listener))
        self.heard = heard.target_port if heard else None
        self.answers = source is not None and source != self.listener

    def stages(self, role: Role) -> list[str]:
        return [name for name, node in self.graph.nodes.items() if node.kind.role is role]

    def listener_params(self, language: str | None) -> dict[str, dict[str, Any]]:
        if not (language and self.listener):
            return {}
        takes_it = "language" in self.graph.nodes[self.listener].kind.Params.__struct_fields__
        return {self.listener: {"language": language}} if takes_it else {}

    def _output(self, name: str, payload: type, *, or_untyped: bool = True) -> str | None:
        """The output of that name, or else the first of that type."""
        if name in self.graph.outputs and self.graph.outputs[name].payload in (payload, Any if or_untyped else payload):
            return name
        return next((name for name, edge in self.graph.outputs.items() if edge.payload is payload), None)
