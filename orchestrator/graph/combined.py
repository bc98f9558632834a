"""The stages of several graphs as one set for a fleet to run, in which identical stages occur once."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import asdict, replace

from .document import Document
from .graph import Graph, StageNode
from .registry import find_object
from .schema import Limits, ServeOptions
from .validation import convert

S = TypeVar("S", bound=Struct)
T = TypeVar("T")

_OWN_LIMITS = ("request_seconds", "text_characters", "feed_seconds")  # a request follows those of its own graph
_SERVER_KEYS = ("body_mib", "upload_mib", "upload_seconds", "cors_origins")  # they apply before `model` is read
# If one of these outputs is connected, a thinker or a pooler loads differently, or may refuse to load.
_LOADED_FOR = frozenset({"hidden", "probe", "embedding", "scores"})


class CombinedGraph(Graph):
    """It takes no request itself: one is planned on its own graph, and its stages are then renamed by `names`."""

    def __init__(self, graphs: Mapping[str, Graph]) -> None:
        first, *others = graphs.values()
        self.document, self.loads_apart = copy(first.document), bool(others)
        self.cpu_hint = next((graph.cpu_hint for graph in graphs.values() if graph.cpu_hint), None)
        shared_limits = [key for key in Limits.__struct_fields__ if key not in _OWN_LIMITS]
        self.limits = _agreed(graphs, "limits", Limits(), shared_limits, self.document)
        self.serve = _agreed(graphs, "serve", ServeOptions(), _SERVER_KEYS, self.document)
        self.nodes, self.edges, self.last_speakers = {}, [], set()
        self.outputs, self.taps = {}, {}
        self.names: dict[str, dict[str, str]] = {}  # by graph, what each of its stages is called here
        self._workers: list[tuple[list[Any], list[str]]] = []  # the identity of each, and its stages
        for name, graph in graphs.items():
            self.names[name] = names = self._add_stages(name, graph)
            self.edges += [edge.renamed(names) for edge in graph.edges]
            self.last_speakers |= {names[stage] for stage in graph.last_speakers}

    def _add_stages(self, prefix: str, graph: Graph) -> dict[str, str]:
        """Adds the workers that no earlier graph has. Two stages of one graph never become one."""
        names: dict[str, str] = {}
        earlier, free_names = list(self._workers), self._free_names(prefix, graph)
        for stages in dict.fromkeys(tuple(graph.sharing(stage)) for stage in graph.nodes):
            identity = [_identity(graph, graph.nodes[stage]) for stage in stages]
            if twin := next((worker for worker in earlier if worker[0] == identity), None):
                earlier.remove(twin)
                for stage, name in zip(stages, twin[1], strict=True):
                    names[stage], shared = name, self.nodes[name]
                    other_options = (*shared.other_options, graph.nodes[stage].options)
                    self.nodes[name] = dataclasses.replace(shared, other_options=other_options)
                continue
            for node in (graph.nodes[stage] for stage in stages):
                names[node.name] = name = free_names[node.name]
                config = replace(node.config, worker=node.config.worker and free_names[node.worker])
                self.nodes[name] = dataclasses.replace(node, name=name, config=config)
                self.document.adopt(("stages", name), graph.document, ("stages", node.name))
            self._workers.append((identity, [names[stage] for stage in stages]))
        return {stage: names[stage] for stage in graph.nodes}

    def _free_names(self, prefix: str, graph: Graph) -> dict[str, str]:
        """Returns a name for each stage and worker: its own if that is free, or else one after the graph's."""
        taken, own = _names_in(self), _names_in(graph)
        names = {name: name for name in own - taken}
        for name in sorted(own & taken):
            new = re.sub(r"[^\w-]", "_", f"{prefix}-{name}")
            while new in taken or new in names.values():
                new += "_"
            names[name] = new
        return names


class RenamedView(Mapping[str, T]):
    """Shows a mapping by stage under the names that one graph has for its stages."""

    def __init__(self, by_stage: Mapping[str, T], names: Mapping[str, str]) -> None:
        self._by_stage, self._names = by_stage, names

    def __getitem__(self, stage: str) -> T:
        return self._by_stage[self._names[stage]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _names_in(graph: Graph) -> set[str]:
    return {*graph.nodes, *(node.worker for node in graph.nodes.values())}


def _identity(graph: Graph, node: StageNode) -> dict[str, Any]:
    """Returns all that a stage is loaded and placed with, but for `threads`.

    Each request brings the rest: the stage's name, its params and `request_options`, and the sources of its inputs.
    """
    config = node.config
    options = {key: value for key, value in node.options.items() if key not in node.kind.request_options}
    ports = {edge.target_port for edge in graph.inputs_of(node.name)}
    return {
        "code": find_object(config.uses, node.folder) if ":" in config.uses else config.uses,
        "model": node.model,
        "options": asdict(convert(options, node.kind.Options, "option")),
        "given": set(options) if config.gpus or node.device == "cuda" else None,  # a GPU has other defaults
        "inputs": ports - {"transcripts"} if config.uses == "thinker" else ports,  # it loads the same without them
        "outputs": _LOADED_FOR.intersection(edge.source_port for edge in graph.edges if edge.source == node.name),
        "device": "cpu" if node.device == "auto" and not config.gpus else node.device,
        "room": (config.gpus, config.cpus, config.card, config.resources, config.labels),
        "replicas": (config.replicas, node.scaling),
        "worker": None if node.worker in graph.nodes else node.worker,
    }


def _agreed(graphs: Mapping[str, Graph], section: str, defaults: S, keys: Iterable[str], document: Document) -> S:
    """Returns the settings that hold for the whole server. Raises `GraphError` if two graphs set one differently."""
    values: dict[str, Any] = {}
    setters: dict[str, str] = {}
    for name, graph in graphs.items():
        settings = asdict(graph.limits if section == "limits" else graph.serve)
        for key in (key for key in keys if key in graph.document.data.get(section, ())):
            if values.setdefault(key, settings[key]) != settings[key]:
                raise graph.document.error(
                    (section, key),
                    f"`{section}.{key}` holds for the whole server, and '{setters[key]}' sets it to {values[key]}. "
                    "Set it in one graph, or to the same value in both.",
                )
            setters.setdefault(key, name)
            document.adopt((section, key), graph.document, (section, key))
    return replace(defaults, **values)
