"""A validated graph: its stages in order, and the typed edges between them."""

import graphlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ..files.voices import VoiceFolder
from ..stages import Audio, Role, Stage
from ..stages.contract import Shortcut
from ..stages.errors import suggest
from ..stages.payloads import DIVISIBLE
from .document import Document, Keys
from .registry import NotAStage, find_object, find_stage
from .schema import (
    NO_AGENT,
    VERSION,
    AgentOptions,
    ConversationOptions,
    Device,
    GraphFile,
    Limits,
    ReplicaRange,
    Routing,
    ServeOptions,
    StageConfig,
    ToolOptions,
)
from .tools import Tool
from .validation import Invalid, convert

REQUEST = "request"  # the source of `request.text`, and the reader of the graph's outputs

S = TypeVar("S", bound=Struct)


@dataclass(frozen=True)
class StageNode:
    name: str
    kind: type[Stage]
    config: StageConfig
    folder: Path
    model: str | None
    device: Device
    options: dict[str, Any]
    scaling: ReplicaRange | None
    other_options: tuple[dict[str, Any], ...] = ()  # of the later graphs that share it

    @property
    def worker(self) -> str:
        return self.config.worker or self.name

    @property
    def on_demand(self) -> bool:
        """True if it is loaded only while it is needed."""
        return self.scaling is not None and self.scaling.min == 0

    @property
    def hears_audio(self) -> bool:
        """True for a listener that takes a stream of audio: another stage's, or else a request's long recording."""
        return self.kind.role is Role.LISTENS and self.kind.inputs.get("audio") is Audio

    @property
    def loads_alone(self) -> bool:
        return self.kind.loads_alone(convert(self.options, self.kind.Options, "option"))

    def params(self, overrides: Mapping[str, Any]) -> tuple[dict[str, Any], Routing]:
        """Applies a request's params over the graph's, and checks them. Raises `Invalid`."""
        params = {**(self.config.params or {}), **overrides}
        shared = [key for key in Routing.__struct_fields__ if key not in self.kind.Params.__struct_fields__]
        routing = convert({key: params.pop(key) for key in shared if key in params}, Routing, "param")
        if routing.replica is not None and routing.replica > (last := self.config.replicas - 1):
            raise Invalid(
                "replica", f"has no replica {routing.replica} that can be named: those of the start are 0 to {last}"
            )
        convert(params, self.kind.Params, "param", shared)
        return params, routing


@dataclass(frozen=True)
class Edge:
    id: int
    source: str
    source_port: str
    target: str
    target_port: str
    payload: Any

    @property
    def type_name(self) -> str:
        """The name of a built-in payload type. It is empty for a user's type, whose name may clash with those."""
        return _name(self.payload) if self.payload in DIVISIBLE else ""

    def renamed(self, names: Mapping[str, str]) -> "Edge":
        source, target = (names.get(stage, stage) for stage in (self.source, self.target))
        return Edge(self.id, source, self.source_port, target, self.target_port, self.payload)


def reachable(stage: str, links: list[tuple[str, str]]) -> set[str]:
    """Returns the stage, and those that a chain of links leads to. No chain passes through the request."""
    found = {stage}
    while added := {end for start, end in links if start in found} - found - {REQUEST}:
        found |= added
    return found


class Graph:
    loads_apart = False  # True if a stage that cannot load is given up, and the others start without it

    def __init__(self, document: Document) -> None:
        self.document = document
        if (version := document.data.get("version", VERSION)) != VERSION:
            raise document.error(("version",), f"this release reads graphs of version {VERSION}, not {version!r}")
        # A key that starts with x- is free, to hold YAML anchors.
        top = {key: value for key, value in document.data.items() if not key.startswith("x-")}
        file = self._convert(top, GraphFile, (), "the graph", "key")
        self.limits = self._convert(file.limits, Limits, ("limits",), "`limits`", "key")
        self.serve = self._convert(file.serve, ServeOptions, ("serve",), "`serve`", "key")
        options = self._convert(file.conversation, ConversationOptions, ("conversation",), "`conversation`", "key")
        self.conversation = replace(options, turn_model=self._model(options.turn_model, ("conversation", "turn_model")))
        voices = file.voice_folder and document.folder(("voice_folder",)) / Path(file.voice_folder).expanduser()
        if voices and voices.exists() and not voices.is_dir():
            raise document.error(("voice_folder",), f"`voice_folder` names {voices}, which is a file")
        self.voice_folder = VoiceFolder(voices.resolve()) if voices else None
        self.cpu_hint = file.cpu_hint
        self.agent = NO_AGENT if file.agent is None else self._agent(file.agent)
        self.tools: dict[str, Tool] = {}
        for index, tool in enumerate(self.agent.tools):
            self._add_tool({"uses": tool} if isinstance(tool, str) else tool, ("agent", "tools", index))
        self.nodes = {name: self._node(name, data, file) for name, data in file.stages.items()}
        self.edges: list[Edge] = []
        for node in self.nodes.values():
            self._connect(node)
        for name, source in file.outputs.items():
            if source is not None and not self._is_absent(source):  # an override removes an output with null
                self._add_edge(source.removesuffix("?"), REQUEST, name, Any, ("outputs", name))
        self.outputs = {edge.target_port: edge for edge in self.inputs_of(REQUEST)}
        if not self.outputs:
            raise document.error(("outputs",), "the graph needs at least one output")
        for node in self.nodes.values():
            for shortcut in node.kind.shortcuts(convert(node.options, node.kind.Options, "option")):
                self._add_shortcut(node, shortcut)
        self._sort()
        self._check_workers()
        # The stage whose audio counts as made. Of several it is the last: an earlier one may only start that one's.
        sources = {edge.source for edge in self.outputs.values() if edge.payload is Audio}
        self.last_speakers = set([name for name in self.nodes if name in sources][-1:])
        self.taps = self._taps()  # what a request may name as STAGE.PORT, although it is not among `outputs`

    @classmethod
    def load(cls, source: str | Path, overrides: Mapping[str, Any] | None = None) -> "Graph":
        return cls(Document.open(source, overrides))

    def default_outputs(self, enter_at: str | None = None) -> list[str]:
        """Returns the outputs of a request that names none."""
        stages = self.downstream(enter_at) if isinstance(enter_at, str) else self.nodes
        outputs = {name: edge for name, edge in self.outputs.items() if edge.source in stages}
        usual = [
            name for name, edge in outputs.items() if edge.source_port not in self.nodes[edge.source].kind.on_request
        ]
        return usual or list(outputs)

    def output_of(self, payload: type, stage: str | None = None) -> Edge | None:
        """Returns the first output of that type, or else the last stage's tap."""
        edges = [*self.outputs.values(), *reversed(self.taps.values())]
        return next((edge for edge in edges if edge.payload is payload and stage in (None, edge.source)), None)

    def inputs_of(self, stage: str) -> list[Edge]:
        return [edge for edge in self.edges if edge.target == stage]

    def sharing(self, stage: str) -> list[str]:
        """Returns the stages in the same worker, this one included, sources first."""
        return [name for name, node in self.nodes.items() if node.worker == self.nodes[stage].worker]

    def downstream(self, stage: str) -> set[str]:
        """Returns the stage and all the stages that depend on it."""
        return reachable(stage, [(edge.source, edge.target) for edge in self.edges])

    def upstream(self, stage: str) -> set[str]:
        """Returns the stage and all the stages that it depends on."""
        return reachable(stage, [(edge.target, edge.source) for edge in self.edges])

    def _convert(self, data: Any, kind: type[S], keys: Keys, owner: str, noun: str, also: Any = ()) -> S:
        try:
            return convert(data, kind, noun, also)
        except Invalid as error:
            raise self.document.error((*keys, *error.keys), f"{owner} {error}") from None

    def _model(self, name: str, keys: Keys) -> str:
        """Returns the path if a file or folder of that name is beside the graph, or else the name."""
        local = self.document.folder(keys) / Path(name).expanduser()
        return str(local.resolve()) if local.exists() else name

    def _agent(self, data: dict[str, Any]) -> AgentOptions:
        agent, keys = self._convert(data, AgentOptions, ("agent",), "`agent`", "key"), ("agent", "record_folder")
        if not agent.record_folder:
            return agent
        folder = (self.document.folder(keys) / Path(agent.record_folder).expanduser()).resolve()
        if folder.exists() and not folder.is_dir():
            raise self.document.error(keys, f"`agent.record_folder` names {folder}, which is a file")
        return replace(agent, record_folder=str(folder))

    def _add_tool(self, data: dict[str, Any], keys: Keys) -> None:
        options = self._convert(data, ToolOptions, keys, "a tool of `agent`", "key")
        try:
            if ":" not in options.uses:
                raise TypeError("a tool is written as file.py:function")
            tool = Tool(find_object(options.uses, self.document.folder(keys)), options)
        except (NotAStage, TypeError, NameError) as cause:
            raise self.document.error(keys, f"`agent.tools` has '{options.uses}', but {cause}") from cause.__cause__
        if self.tools.setdefault(tool.name, tool) is not tool:
            raise self.document.error(keys, f"`agent.tools` has two functions called '{tool.name}'")

    def _node(self, name: str, data: Any, file: GraphFile) -> StageNode:
        keys, owner, error = ("stages", name), f"stage '{name}'", self.document.error
        if name == REQUEST or not re.fullmatch(r"\w[\w-]*", name):
            raise error(keys, f"a stage cannot be called '{name}'. Use letters, digits, - and _, but not '{REQUEST}'.")
        if not isinstance(data, dict):
            raise error(keys, f"{owner} must be a mapping, such as {{uses: {name}}}")
        if "uses" not in data and (typos := get_close_matches("uses", data, n=1, cutoff=0.7)):
            raise error((*keys, typos[0]), f"{owner} has no option '{typos[0]}'. Did you mean 'uses'?")
        common, scaling = StageConfig.__struct_fields__, None
        if isinstance(given := data.get("replicas", _range_on_demand(name, file.stages)), dict):
            given = {"max": 1} | given if given.get("min") == 0 else given
            scaling = self._convert(given, ReplicaRange, (*keys, "replicas"), f"`replicas` of {owner}", "key")
            data = data | {"replicas": max(scaling.min, 1)}
        config = self._convert({key: data[key] for key in data if key in common}, StageConfig, keys, owner, "option")
        folder = self.document.folder((*keys, "uses"))
        try:
            kind = find_stage(config.uses, folder, data.get("engine"))
        except NotAStage as cause:
            raise error((*keys, "uses"), f"{owner} uses '{config.uses}', but {cause}") from cause.__cause__
        if taken := sorted(set(kind.Options.__struct_fields__) & set(common)):
            raise error((*keys, "uses"), f"{owner} has an option '{taken[0]}', a name that the graph uses. Rename it.")
        options = {key: data[key] for key in data if key not in common}
        self._convert(options, kind.Options, keys, owner, "option", common)
        options |= {key: self._model(options[key], (*keys, key)) for key in kind.path_options if options.get(key)}
        if config.gpus > 1 and config.gpus % 1:
            raise error((*keys, "gpus"), f"{owner} asks for {config.gpus:g} GPUs. Use a share of one, or whole ones.")

        model = config.model or file.model
        if model:
            model = self._model(model, (*keys, "model") if config.model else ("model",))
        elif kind.needs_model:
            raise error(keys, f"{owner} needs a `model`: a hub name or a folder, here or at the top of the graph")
        node = StageNode(name, kind, config, folder, model, config.device or file.device, options, scaling)
        try:
            node.params({})
        except Invalid as cause:
            raise error((*keys, "params", *cause.keys), f"{owner} {cause}") from None
        return node

    def _connect(self, node: StageNode) -> None:
        keys, ports, given = ("stages", node.name, "inputs"), node.kind.inputs, node.config.inputs
        required = [port for port in ports if port not in node.kind.optional]
        bound: dict[str, tuple[str, Keys]] = {}
        if isinstance(given, dict):
            bound = {port: (source, (*keys, port)) for port, source in given.items()}
        elif given:
            # A source goes to the input of its port's name if that is unambiguous, else to the next free one.
            sources = [given] if isinstance(given, str) else given
            names = [source.rpartition(".")[2] for source in sources]
            named = [name for name in names if name in ports and names.count(name) == 1]
            free = [port for port in ports if port not in named]
            for index, (source, name) in enumerate(zip(sources, names, strict=True)):
                if name not in named and not free:
                    has = ", ".join(ports) or "none"
                    raise self.document.error(keys, f"stage '{node.name}' has no input for '{source}'. It has: {has}.")
                bound[name if name in named else free.pop(0)] = (source, (*keys, index))
        elif len(required) == 1 and ports[required[0]] in (str, Any):
            bound = {required[0]: (f"{REQUEST}.text", keys)}
        for port, (source, where) in bound.items():
            if port not in ports:
                raise self.document.error(where, f"stage '{node.name}' has no input '{port}'. {suggest(port, ports)}")
            self._add_edge(source, node.name, port, ports[port], where)
        for port in required:
            if port not in bound:
                raise self.document.error(
                    keys, f"stage '{node.name}' needs an input for '{port}' ({_name(ports[port])})"
                )

    def _is_absent(self, source: str) -> bool:
        """True if the source is STAGE.PORT? and the stage has no such port, as after an override of `uses`."""
        stage, _, port = source.partition(".")
        return port.endswith("?") and stage in self.nodes and port[:-1] not in self.nodes[stage].kind.outputs

    def _add_edge(self, source: str, target: str, target_port: str, wanted: Any, keys: Keys) -> None:
        stage, _, port = source.partition(".")
        offers = {name: node.kind.outputs for name, node in self.nodes.items()} | {REQUEST: {"text": str}}
        if stage not in offers:
            raise self.document.error(keys, f"there is no stage '{stage}'. {suggest(stage, self.nodes)}")
        if stage == target == REQUEST:
            raise self.document.error(keys, "an output must come from a stage")
        ports = offers[stage]
        usual = ports.keys() - (self.nodes[stage].kind.on_request if stage in self.nodes else ()) or ports
        if not port and len(usual) == 1:
            (port,) = usual
        if port not in ports:
            raise self.document.error(keys, f"stage '{stage}' has no output port '{port}'. {suggest(port, ports)}")
        if Any not in (wanted, ports[port]) and wanted != ports[port]:
            raise self.document.error(
                keys,
                f"{stage}.{port} gives {_name(ports[port])}, but {target}.{target_port} takes {_name(wanted)}",
            )
        payload = wanted if ports[port] is Any else ports[port]
        self.edges.append(Edge(len(self.edges), stage, port, target, target_port, payload))

    def _add_shortcut(self, node: StageNode, shortcut: Shortcut) -> None:
        keys = ("stages", node.name, shortcut.port)
        readers = [
            reader.name
            for reader in self.nodes.values()
            if issubclass(reader.kind, shortcut.reader) and reader.model == node.model
            if any(
                (edge.source, edge.source_port) == (node.name, shortcut.through) for edge in self.inputs_of(reader.name)
            )
        ]
        outputs = [name for name, edge in self.outputs.items() if edge.source in readers]
        if not outputs:
            raise self.document.error(
                keys,
                f"stage '{node.name}' can have `{shortcut.port}` only if {node.name}.{shortcut.through} feeds a "
                f"{shortcut.reader.__name__.lower()} of the same model, whose own port is an output of the graph. "
                f"Set `{shortcut.port}: false`.",
            )
        for name in outputs:
            self._add_edge(f"{node.name}.{shortcut.port}", REQUEST, name, Any, keys)
            self._follow(node, shortcut, self.nodes[self.outputs[name].source])

    def _follow(self, node: StageNode, shortcut: Shortcut, reader: StageNode) -> None:
        if not shortcut.follow:
            return
        may_get_gpu = reader.device == "cuda" or (reader.device == "auto" and reader.config.gpus > 0)
        for key, value in shortcut.follow(convert(reader.options, reader.kind.Options, "option"), may_get_gpu).items():
            if node.options.setdefault(key, value) != value:
                raise self.document.error(
                    ("stages", node.name, shortcut.port),
                    f"stage '{node.name}' has `{key}: {node.options[key]}`, but its `{shortcut.port}` must match stage "
                    f"'{reader.name}', which needs {value}. Set `{shortcut.port}: false`.",
                )

    def _taps(self) -> dict[str, Edge]:
        taps: dict[str, Edge] = {}
        for stage, node in self.nodes.items():
            for port in sorted(node.kind.on_request & node.kind.outputs.keys()):
                name = f"{stage}.{port}"
                taps[name] = Edge(len(self.edges) + len(taps), stage, port, REQUEST, name, node.kind.outputs[port])
        return taps

    def _check_workers(self) -> None:
        for node in (node for node in self.nodes.values() if node.config.worker):
            keys = ("stages", node.name, "worker")
            if (host := self.nodes.get(node.worker)) and host.worker != node.worker:
                raise self.document.error(keys, f"stage '{host.name}' is itself in worker '{host.worker}'. Name that.")
            for other in (self.nodes[name] for name in self.sharing(node.name)):
                if len({(stage.config.replicas, stage.scaling, stage.config.card) for stage in (node, other)}) > 1:
                    raise self.document.error(
                        keys,
                        f"stages '{other.name}' and '{node.name}' share a worker, so they need the same `replicas` "
                        "and `card`",
                    )

    def _sort(self) -> None:
        sources = {
            name: [edge.source for edge in self.inputs_of(name) if edge.source != REQUEST] for name in self.nodes
        }
        try:
            self.nodes = {name: self.nodes[name] for name in graphlib.TopologicalSorter(sources).static_order()}
        except graphlib.CycleError as error:
            cycle = error.args[1]
            raise self.document.error(
                ("stages", cycle[0], "inputs"), f"the stages form a cycle: {' -> '.join(cycle)}"
            ) from None


def _range_on_demand(stage: str, stages: dict[str, Any]) -> Any:
    """Returns the `replicas` of a stage in the same worker, if that has `min: 0`: a process is loaded as a whole."""
    worker = stages[stage].get("worker") or stage
    for name, other in stages.items():
        match other:
            case {"replicas": {"min": 0} as given} if (other.get("worker") or name) == worker:
                return given
    return None


def _name(kind: Any) -> str:
    return kind.__name__ if isinstance(kind, type) else str(kind)
