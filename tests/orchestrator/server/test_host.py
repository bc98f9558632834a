"""Which graph a request with no known `model` gets, and what is said of each, before and after its stages load."""

import asyncio
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from omni_orchestrate import OverloadedError, StageError
from omni_orchestrate.graph.capabilities import CHAT, REALTIME, SPEECH
from omni_orchestrate.graph.graph import Graph
from omni_orchestrate.server.host import Host
from omni_orchestrate.server.middleware import ApiMiddleware
from omni_orchestrate.server.model import ServedModel
from omni_orchestrate.server.routes.chat import suits_chat
from omni_orchestrate.server.routes.client_secrets import suits_session
from omni_orchestrate.server.routes.models import get_model
from omni_orchestrate.server.schemas import ChatBody
from omni_orchestrate.transport.messages import NOT_LOADED

REPORTS = {
    "first": {"voices": ["ada"]},
    "broken": None,
    "nameless": {},  # it would take any voice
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
        ("tts-1", "BO", False, "third", ["first", "broken", "nameless", "third"]),
        ("tts-1", "bo(2)+bo", False, "third", ["first", "broken", "nameless", "third"]),
        ("tts-1", "nobody", False, "broken", REPORTS),  # it may be one of that graph's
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


def host_of(names, report):
    host = Host([ServedModel(Graph.load(name), name) for name in names])
    for service in host.services:
        service.model.loaded = dict.fromkeys(service.model.graph.nodes, replace(NOT_LOADED))
        service.model.loaded |= {"thinker": report} if service.model.answers else {}
    return host


@pytest.mark.parametrize("report", [NOT_LOADED, replace(NOT_LOADED, takes_sound=False)])
def test_a_call_and_a_chat_with_a_sound_go_to_the_first_graph_that_listens_and_answers(report):
    host = host_of(["transcribe", "voice_chat", "voice_agent", "speech_to_speech"], report)

    def chatting(part):
        body = ChatBody(messages=[{"role": "user", "content": [part]}])
        return host.find(CHAT, "gpt-4o", suits_chat(body)).model.name

    assert host.find(REALTIME, "gpt-realtime", suits_session(None)).model.name == "voice_agent"
    assert host.find(REALTIME, "gpt-realtime", suits_session("transcription")).model.name == "transcribe"
    assert chatting({"type": "input_audio", "input_audio": {"data": "UklGRg==", "format": "wav"}}) == "voice_agent"
    assert chatting({"type": "text", "text": "Hi"}) == "voice_chat"


@pytest.mark.parametrize(("report", "is_promised"), [(NOT_LOADED, False), (replace(NOT_LOADED), True)])
def test_the_list_of_models_promises_no_tools_or_sounds_before_the_thinker_has_loaded(report, is_promised):
    listed = asyncio.run(get_model(host_of(["voice_chat"], report), "voice_chat"))
    promises = [listed[key] for key in ("takes_tools", "takes_sound", "takes_calls")]
    assert [*promises, listed["info"]["meta"]["capabilities"]["builtin_tools"]] == [is_promised] * 4


def test_the_requests_that_wait_for_a_graphs_first_load_are_bounded():
    host = Host([ServedModel(Graph.load("piper_tts", {"limits.requests": 2}), "slow")])

    async def ask():
        done = asyncio.Event()
        host.services[0].attach(SimpleNamespace(capabilities=SimpleNamespace(loaded={}), load=lambda _: done.wait()))
        asyncio.get_running_loop().call_later(0.01, done.set)
        return await asyncio.gather(*(host.choose(SPEECH) for _ in range(3)), return_exceptions=True)

    assert [isinstance(outcome, OverloadedError) for outcome in asyncio.run(ask())] == [False, False, True]


def test_a_request_that_still_waits_for_a_load_when_the_drain_ends_gets_503():
    host, sent = Host([ServedModel(Graph.load("piper_tts"), "slow")]), []
    scope = {"type": "http", "method": "POST", "path": SPEECH, "headers": []}

    async def send(message):
        sent.append(message)

    async def ask():
        waiting = asyncio.create_task(ApiMiddleware(None, host, None, None, None)(scope, None, send))
        await asyncio.sleep(0)
        waiting.cancel()  # as uvicorn does
        await waiting

    asyncio.run(ask())
    assert sent[0]["status"] == 503 and b"shutting down" in sent[1]["body"]
