"""`omni-orchestrate check`: validates graphs, and shows where their replicas would run and which routes they serve."""

import argparse

from ..cluster.launcher import names_a_cluster
from ..cluster.placement import Assignment, Bundle, Machine, Placement, check_fit, place, place_locally
from ..graph.capabilities import Capabilities
from ..graph.combined import CombinedGraph
from ..graph.graph import Graph
from .graph_argument import load_graphs
from .standard_output import show


def main(arguments: argparse.Namespace) -> int:
    graphs = load_graphs(arguments)
    combined = CombinedGraph(graphs)
    lines = [preview(combined, arguments.gpus, on_cluster=names_a_cluster())]
    for name, graph in graphs.items():
        names, label = combined.names[name], f"{name} " if len(graphs) > 1 else ""
        outputs = [f"{output} = {names[edge.source]}.{edge.source_port}" for output, edge in graph.outputs.items()]
        lines.append(f"{label}outputs: {', '.join(outputs)}")
        capabilities = Capabilities(graph)
        lines.append(f"{label}routes: {', '.join(capabilities.routes) or 'none'}")
        if warning := capabilities.role_warning():
            lines.append(f"{label}warning: {warning}")
    show("\n".join(lines))
    return 0


def describe(graph: Graph, placement: Placement) -> str:
    rows = [("replica", "uses", "device", "inputs")]
    for assignment in placement.assignments:
        config, device = graph.nodes[assignment.stage].config, "cpu"
        if assignment.gpus:
            first = sum(int(bundle.resources.get("GPU", 0)) for bundle in placement.bundles[: assignment.bundle])
            cards = ",".join(str(first + card) for card in range(max(1, int(assignment.gpus))))
            device = f"gpu {cards} ({assignment.gpus:g})"
        others = {name: f"{amount:g}" for name, amount in assignment.resources.items() if name != "GPU"} | config.labels
        device += "".join(f" {name}={value}" for name, value in others.items())
        device += f" worker={graph.nodes[assignment.stage].worker}" * (len(graph.sharing(assignment.stage)) > 1)
        device += " on demand" * graph.nodes[assignment.stage].on_demand
        sources = (f"{edge.source}.{edge.source_port}" for edge in graph.inputs_of(assignment.stage))
        inputs = ", ".join(dict.fromkeys(sources))  # a shared stage has those of each graph
        rows.append((assignment.name, config.uses, device, inputs or "request"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, *filter(None, [placement.notice])])


def preview(graph: Graph, gpus: int | None, *, on_cluster: bool) -> str:
    """Returns the table for this machine, for one with `gpus` GPUs, or for a large enough cluster."""
    if gpus is None and not on_cluster:
        return describe(graph, place_locally(graph))
    placement = place(graph, has_gpus=gpus is None or gpus > 0)
    if gpus is None:
        placement.notice = "RAY_ADDRESS is set, so this assumes a cluster that has all the graph asks for."
    else:
        cards = [
            Bundle([Assignment(s.stage, s.index, {"GPU": s.gpus}) for s in b.assignments], {})
            for b in placement.bundles
            if b.share
        ]
        check_fit(graph, Placement(placement.assignments, cards), [Machine({"GPU": gpus})])
    return describe(graph, placement)
