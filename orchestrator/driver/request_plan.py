"""The request plan: checks a request against a graph, and works out which stages and edges it needs."""

import dataclasses
import secrets
from collections.abc import AsyncIterable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from ..graph.entry import enter
from ..graph.graph import REQUEST, Edge, Graph, reachable
from ..graph.schema import Limits
from ..graph.validation import Invalid, convert
from ..stages import Audio, Request, RequestError, Role, ToolCall
from ..stages.errors import suggest
from ..stages.inputs.tools import read_tools
from ..stages.playback import Playback
from ..stages.request import derive_seed
from ..transport.messages import Data
from ..transport.tensors import is_tensor
from ..transport.wire import Malformed, MessageDecoder, MessageEncoder, Unsendable
from .local_files import read_files
from .recording import Recording, take_recording

RequestLike = Request | Mapping[str, Any] | str | Iterable[str] | AsyncIterable[str]

_PROMPTS = ("text", "messages", "token_ids", "prompt_embeds")


@dataclass(frozen=True)
class StagePlan:
    """One stage's part of a request plan."""

    params: dict[str, Any]
    seed: int
    replica: int | None
    affinity: int | None
    spoken: frozenset[str]  # its output ports that reach a talker


@dataclass(frozen=True)
class RequestPlan:
    """A checked request, with the stages and edges that it needs."""

    id: str
    seed: int
    request: Request
    feed: Iterable[str] | AsyncIterable[str] | None  # text that is still to come
    stages: dict[str, StagePlan]
    edges: list[Edge]
    playback: Playback | None  # None if nobody plays its audio as it comes
    limits: Limits  # those of its graph
    recording: Recording | None = None  # a sound that was taken out of the request, to be streamed

    def outputs_after(self, stage: str) -> set[str]:
        """Returns the request's outputs that depend on the stage."""
        found = reachable(stage, [(edge.source, edge.target) for edge in self.edges])
        return {edge.target_port for edge in self.edges if edge.target == REQUEST and edge.source in found}

    def renamed(self, names: Mapping[str, str]) -> "RequestPlan":
        """Returns the plan for a fleet in which its stages have these names."""
        stages = {names[stage]: stage_plan for stage, stage_plan in self.stages.items()}
        return dataclasses.replace(self, stages=stages, edges=[edge.renamed(names) for edge in self.edges])


def fields_of(request: RequestLike) -> dict[str, Any]:
    if isinstance(request, Request):
        return asdict(request)
    return dict(request) if isinstance(request, Mapping) else {"text": request}


def plan_request(
    graph: Graph, given: RequestLike, *, local_files: bool = True, playback_speed: float | None = None
) -> RequestPlan:
    """Raises `RequestError`, naming the field. The plan shares no list or dict with what was given."""
    fields = {name: _copy(name, value) for name, value in fields_of(given).items() if value is not None}
    prompts = [name for name in _PROMPTS if name in fields]
    feed = None
    if isinstance(text := fields.get("text"), Iterable | AsyncIterable) and not isinstance(
        text, str | bytes | list | dict
    ):
        feed = fields.pop("text")
    if local_files:
        read_files(fields, Path())
    if graph.voice_folder and isinstance(voice := fields.get("voice"), str) and voice in graph.voice_folder:
        del fields["voice"]
        fields.setdefault("reference", graph.voice_folder.reference(voice))
    if type(fields.get("id")) is int:
        fields["id"] = str(fields["id"])
    try:
        request = convert(fields, Request, "field")
    except Invalid as error:
        raise RequestError(f"the request {error}") from None
    if len(prompts) != 1:
        has = " and ".join(prompts) or "none"
        raise RequestError(f"a request needs exactly one of {', '.join(_PROMPTS)}. This one has {has}.")
    if isinstance(request.text, str):
        check_text_length(graph.limits, len(request.text))
    seed = secrets.randbits(31) if request.seed is None else request.seed
    if not 0 <= seed < 2**63:
        raise RequestError(f"`seed` must be from 0 to 2**63 - 1, not {seed}")
    read_tools(request)

    edges = _needed_edges(graph, request)
    reads_text = any(edge.source == REQUEST for edge in edges)
    streamed = take_recording(graph, request.messages, {edge.source for edge in edges} - {REQUEST})
    recording, edges = (streamed[0], [*edges, streamed[1]]) if streamed else (None, edges)
    _check_sendable(graph, fields)
    if reads_text and prompts != ["text"]:
        reader = f"stage '{request.enter_at}'" if request.enter_at else "this graph"
        raise RequestError(f"{reader} reads `text`, not `{prompts[0]}`")
    if feed is not None and not reads_text:
        raise RequestError("`text` can come in pieces only for a graph that reads `request.text`, such as piper_tts")
    for stage in request.params:
        if stage not in graph.nodes:
            raise RequestError(f"`params` names no stage '{stage}'. {suggest(stage, graph.nodes)}")
    stages = {stage: _stage_plan(graph, stage, request, seed, edges) for stage in graph.nodes}
    working = {edge.source for edge in edges}
    id = request.id or secrets.token_hex(6)
    stages = {stage: stage_plan for stage, stage_plan in stages.items() if stage in working}
    speaks = any(edge.target == REQUEST and edge.payload is Audio for edge in edges)
    playback = Playback(float(playback_speed)) if speaks and playback_speed else None
    request = replace(request, id=id, seed=seed)
    return RequestPlan(id, seed, request, feed, stages, edges, playback, graph.limits, recording)


def check_text_length(limits: Limits, characters: int) -> None:
    if characters > (limit := limits.text_characters):
        raise RequestError(f"`text` is longer than {limit} characters, the graph's `limits.text_characters`")


def _copy(name: str, value: Any, depth: int = 0) -> Any:
    if depth > 32:
        raise RequestError(f"`{name}` is nested more than 32 deep")
    if isinstance(value, dict):
        return {key: _copy(name, item, depth + 1) for key, item in value.items()}
    return [_copy(name, item, depth + 1) for item in value] if isinstance(value, list | tuple) else value


def _check_sendable(graph: Graph, fields: dict[str, Any]) -> None:
    extras = {f"additional_information.{key}": item for key, item in fields.get("additional_information", {}).items()}
    for name, item in extras.items():
        if not (isinstance(item, list) or is_tensor(item)):
            raise RequestError(f"{ascii(f'`{name}`')[1:-1]} must be a tensor or a list, not {type(item).__name__}")
    encoder, size = MessageEncoder(), 0
    for name, value in {**fields, "additional_information": list(extras), **extras}.items():
        try:
            frames, length = encoder.encode(Data(0, 0, 0, value))
            MessageDecoder().decode(frames)  # a dict may have keys that can be written, but not read
            size += length
        except (Unsendable, Malformed) as error:
            raise RequestError(f"{ascii(f'`{name}`')[1:-1]} cannot be used: {error}") from None
    if size > graph.limits.request_mib << 20:
        raise RequestError(f"the request is larger than {graph.limits.request_mib} MiB, `limits.request_mib`")


def _output_names(graph: Graph, request: Request, wiring: list[Edge]) -> list[str]:
    made = {edge.target_port for edge in wiring if edge.target == REQUEST}
    usual = [name for name in graph.default_outputs(request.enter_at) if name in made]
    if request.outputs is None and not usual:
        raise RequestError(f"every output after '{request.enter_at}', the `enter_at`, also needs a stage before it")
    names = usual if request.outputs is None else list(dict.fromkeys(request.outputs))
    if not names:
        raise RequestError(f"`outputs` is empty. Choose from: {', '.join(graph.outputs)}.")
    for name in names:
        if name not in graph.outputs and name not in graph.taps:
            raise RequestError(f"`outputs`: the graph has no output '{name}'. {suggest(name, graph.outputs)}")
        if name not in made:
            raise RequestError(f"`outputs`: '{name}' needs a stage before '{request.enter_at}', the `enter_at`")
    return names


def _needed_edges(graph: Graph, request: Request) -> list[Edge]:
    wiring = [*graph.edges, *graph.taps.values()] if request.enter_at is None else enter(graph, request.enter_at)
    names = _output_names(graph, request, wiring)
    if request.tools and (calls := graph.output_of(ToolCall)):
        names = [*names, calls.target_port]
    edges = [edge for edge in wiring if edge.target == REQUEST and edge.target_port in names]
    for stage, node in reversed(graph.nodes.items()):
        readers = [edge for edge in edges if edge.source == stage]
        inputs = [edge for edge in wiring if edge.target == stage]
        if readers and (node.kind.takes(request) or (node.hears_audio and inputs)):
            edges += inputs
            continue
        for edge in readers:
            if edge.target != REQUEST and edge.target_port not in graph.nodes[edge.target].kind.optional:
                raise RequestError(f"stage '{stage}' does not take this request, and '{edge.target}' needs it")
            edges.remove(edge)
    if not edges:
        raise RequestError(f"no stage that makes {' or '.join(names)} takes this request")
    return edges


def _stage_plan(graph: Graph, stage: str, request: Request, seed: int, edges: list[Edge]) -> StagePlan:
    node = graph.nodes[stage]
    try:
        params, routing = node.params(request.params.get(stage, {}))
    except Invalid as error:
        raise RequestError(f"`params`: stage '{stage}' {error}") from None
    params = {key: value for key, value in node.options.items() if key in node.kind.request_options} | params
    own_seed = derive_seed(seed if routing.seed is None else routing.seed, stage)
    return StagePlan(params, own_seed, routing.replica, routing.affinity, _spoken_ports(graph, stage, edges))


def _spoken_ports(graph: Graph, stage: str, edges: list[Edge]) -> frozenset[str]:
    links = [(edge.target, edge.source) for edge in edges]
    talkers = [name for name, node in graph.nodes.items() if node.kind.role is Role.READS_ALOUD]
    speaking = {name for talker in talkers for name in reachable(talker, links)}  # with the stages that feed them
    return frozenset(edge.source_port for edge in edges if edge.source == stage and edge.target in speaking)
