"""The graph that a voice or a clip chooses does not depend on which talkers have been loaded before."""

import asyncio
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from omni_orchestrate import StageError
from omni_orchestrate.graph.capabilities import SPEECH
from omni_orchestrate.graph.graph import Graph
from omni_orchestrate.server.host import Host
from omni_orchestrate.server.model import ServedModel
from omni_orchestrate.transport.messages import NOT_LOADED

REPORTS = {
    "first": {"voices": ["ada"]},
    "broken": None,
    "third": {"voices": ["bo"]},
    "cloner": {"takes_reference": True},
}


class OnDemand:
    """Stands in for a graph's part of the pipeline."""

    def __init__(self, name, graph, loads):
        self.name, self.loads = name, loads
        self.capabilities = SimpleNamespace(loaded=dict.fromkeys(graph.nodes, NOT_LOADED))

    async def load(self, stages):
        for stage in stages:
            self.loads.add(self.name)
            if REPORTS[self.name] is None:
                raise StageError(stage, "could not start.")
            self.capabilities.loaded[stage] = replace(NOT_LOADED, **REPORTS[self.name])


@pytest.mark.parametrize(
    ("name", "voice", "clones", "chosen", "loaded"),
    [
        ("tts-1", "alloy", False, "first", []),
        ("tts-1", None, False, "first", []),
        ("third", "ada", False, "third", []),
        ("tts-1", "ada", False, "first", ["first"]),
        ("tts-1", "BO", False, "third", ["first", "broken", "third"]),
        ("tts-1", "alloy", True, "cloner", REPORTS),
    ],
)
def test_talkers_on_demand_are_loaded_until_one_suits(name, voice, clones, chosen, loaded):
    graph = Graph.load("piper_tts", {f"stages.{stage}.replicas": {"min": 0} for stage in ("talker", "codec")})
    host, loads = Host([ServedModel(graph, name) for name in REPORTS]), set()
    for service in host.services:
        service.attach(OnDemand(service.model.name, graph, loads))
    for _ in range(2):
        assert asyncio.run(host.choose_speaker(SPEECH, name, voice, clones=clones)).model.name == chosen
    assert loads == set(loaded)
