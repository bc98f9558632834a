"""`omni-orchestrate download`: fetches the models of graphs, without loading them."""

import argparse
import sys

from ..errors import PipelineError, StageError
from ..graph.capabilities import REALTIME, Capabilities
from ..graph.graph import Graph
from ..graph.validation import convert
from ..stages import SetupError
from .graph_argument import load_graphs
from .standard_output import show


def main(arguments: argparse.Namespace) -> int:
    graphs = load_graphs(arguments)
    for name, graph in graphs.items():
        label = f"{name} " if len(graphs) > 1 else ""
        _download_stages(graph, label)
        _download_turn_model(graph, label)
    return 0


def _download_stages(graph: Graph, label: str) -> None:
    for name, node in graph.nodes.items():
        if node.model:
            try:
                is_here = node.kind.download(node.model, convert(node.options, node.kind.Options, "option"))
            except SetupError as error:
                raise StageError(name, f"cannot be downloaded: {error}") from error
            if is_here or node.kind.needs_model or node.config.model:
                state = "is here" if is_here else "is left to the stage, which has no download"
                show(f"{label}{name}: {node.model} {state}")


def _download_turn_model(graph: Graph, label: str) -> None:
    from ..stages.turn_taking.smart_turn import find_model

    capabilities, model = Capabilities(graph), graph.conversation.turn_model
    if REALTIME in capabilities.routes and capabilities.takes_speech:
        try:
            find_model(model)
        except SetupError as error:
            if "turn_model" in graph.document.data.get("conversation", {}):
                raise PipelineError(f"`conversation.turn_model` cannot be downloaded: {error}") from error
            print(f"warning: `semantic_vad` will end turns by silence alone: {error}", file=sys.stderr)
        else:
            show(f"{label}conversation.turn_model: {model} is here")
