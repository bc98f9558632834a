"""Works out how a graph reads a given text aloud, so that no stage answers the text on its way to the voice."""

import contextlib
from typing import NamedTuple

from ..stages import RequestError, Role
from .entry import enter
from .graph import REQUEST, Graph

_KEEPS_WORDS = (Role.READS_ALOUD, Role.REWRITES)


class Reading(NamedTuple):
    enter_at: str | None  # None if the whole graph only reads aloud
    takes_pieces: bool  # the text may come in pieces
    has_words: bool  # the graph's word times are made for such a request too


def find_reading(graph: Graph, audio: str, text: str | None, words: str | None, *, converses: bool) -> Reading | None:
    """Returns None if the audio can only be an answer. The strings name the graph's outputs.

    `converses` says that the graph is known to answer, so a stage with no role that writes its text does so.
    """
    nodes, path = graph.nodes, graph.upstream(graph.outputs[audio].source)
    answering = {stage for stage in path if nodes[stage].kind.role in (Role.ANSWERS, Role.LISTENS)}
    if text:
        writers, unmarked = graph.upstream(graph.outputs[text].source), unmarked_writers(graph, audio)
        # A stage with no inputs reads the whole request, with its history.
        readers = {stage for stage in path if not (nodes[stage].kind.role or graph.inputs_of(stage))}
        answering |= readers & {*writers, *unmarked}
        answering |= writers.intersection(unmarked) if converses else set()
    if not answering:
        return whole_graph(graph, words)
    talker = next((stage for stage in reversed(nodes) if stage in path and _reads_only_text(graph, stage)), None)
    if talker is None or answering & graph.downstream(talker):
        return None
    if text is None and nodes[talker].kind.role not in _KEEPS_WORDS:  # the text may be a model's codes, for this codec
        return None
    while (source := graph.inputs_of(talker)[0].source) != REQUEST and nodes[source].kind.role in _KEEPS_WORDS:
        if not _reads_only_text(graph, source):
            break
        talker = source
    with contextlib.suppress(RequestError):
        outputs = {edge.target_port for edge in enter(graph, talker) if edge.target == REQUEST}
        if audio in outputs:
            return Reading(talker, takes_pieces=True, has_words=words in outputs)
    return None


def whole_graph(graph: Graph, words: str | None) -> Reading:
    return Reading(None, any(edge.source == REQUEST for edge in graph.edges), words is not None)


def unmarked_writers(graph: Graph, audio: str) -> list[str]:
    """Returns the stages with no role whose text leads to the audio. Each may answer the text, or only rewrite it."""
    path = graph.upstream(graph.outputs[audio].source)
    spoken = {edge.source for edge in graph.edges if edge.target in path and edge.payload is str}
    return [name for name, node in graph.nodes.items() if name in spoken and node.kind.role is None]


def _reads_only_text(graph: Graph, stage: str) -> bool:
    return {edge.payload for edge in graph.inputs_of(stage)} == {str}
