"""`replicas: {min: 0}`: first with no Ray and no real time, and then with real processes."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import yaml
from support.fleets import Simulation
from support.running import alive, toy_graph, until
from support.serving import GRAPHS, Server, decode, pitch

from omni_orchestrate import Conversation, GraphError, Pipeline, StageError
from omni_orchestrate.cluster.placement import Machine, check_fit, place
from omni_orchestrate.driver.load_wait import load_wait
from omni_orchestrate.errors import ScalingConflict
from omni_orchestrate.fleet.replica import State
from omni_orchestrate.graph.capabilities import Capabilities
from omni_orchestrate.graph.graph import Graph

ON_DEMAND = {"replicas": {"min": 0}}


def graph_of(folder, **stages):
    stages = {name: {"uses": "Dice", **keys} for name, keys in stages.items()}
    return Graph.load(toy_graph(folder, stages, {name: name for name in stages}, limits={"restarts": 2}))


@pytest.fixture
def sim(tmp_path):
    return Simulation(graph_of(tmp_path, one=ON_DEMAND | {"cpus": 1}, other=ON_DEMAND | {"cpus": 1}))


def used_once(sim, stage):
    request = sim.request(stage)
    sim.run(1)
    assert request.attempt.running == {stage}
    sim.dispatcher.abort(request)
    sim.pass_time(0)


def test_only_a_stage_that_a_request_needs_is_loaded_and_holds_room_until_it_has_been_idle(sim):
    assert (sim.fleet.started, sim.running, sim.held) == (True, {}, set())
    used_once(sim, "one")
    sim.run(100)
    sim.dispatcher.add(short := sim.state("one"))  # it begins and ends between two ticks
    sim.dispatcher.abort(short)
    sim.run(110)
    assert (sim.places("one"), sim.places("other"), len(sim.held)) == ([(0, "READY")], [], 1)
    sim.run(12)
    assert (sim.places("one"), sim.running, sim.held, sim.warnings) == ([], {}, set(), [])


@pytest.mark.parametrize(("state", "is_kept"), [(State.DRAINING, True), (State.STOPPING, False)])
def test_a_request_that_comes_during_the_unloading_is_served(sim, state, is_kept):
    used_once(sim, "one")
    sim.pass_time(120)
    if state is State.STOPPING:
        sim.pass_time(0)
    (old,) = sim.processes(state)
    request = sim.request("one")
    sim.run(1)
    assert (request.attempt.running, sim.processes() == [old], len(sim.held)) == ({"one"}, is_kept, 1)


def test_a_failed_load_fails_those_who_wait_and_the_next_request_tries_again(sim):
    held = sim.hold("one")
    for _ in range(2):
        sim.request("one")
    sim.crash(*sim.processes(State.LOADING), "could not start.")
    assert [(result.error_code, result.ended_by) for result in sim.results] == [("stage_unavailable", "one")] * 2
    assert "could not start" in str(held.exception(0))
    sim.run(5)
    assert (sim.processes(), sim.held) == ([], set())  # the hold does not load it again and again
    used_once(sim, "one")


@pytest.mark.parametrize(("crashes", "errors"), [(2, []), (3, ["stage_unavailable"])])
def test_a_load_that_is_killed_is_tried_again_up_to_the_limit_of_restarts(sim, crashes, errors):
    request = sim.request("one")
    for _ in range(crashes):
        sim.pass_time(1)
        sim.crash(*sim.processes(State.LOADING))
    sim.run(2)
    assert ([result.error_code for result in sim.results], bool(request.attempt.running)) == (errors, not errors)


def test_a_load_outlasts_the_request_that_gave_up_on_it(sim):
    sim.dispatcher.abort(sim.request("one"))
    sim.pass_time(0)
    sim.greet(*sim.processes())
    sim.pass_time(500)
    sim.run(100)
    assert sim.places("one") == [(0, "READY")]


def test_a_load_that_hangs_fails_those_who_wait_and_the_next_request_tries_again(sim):
    sim.request("one")
    sim.pass_time(0)
    sim.greet(*sim.processes(State.LOADING))
    sim.pass_time(899)
    assert not sim.results
    sim.pass_time(2)
    assert [(result.error_code, "`limits.load_seconds`" in result.error) for result in sim.results] == [
        ("stage_unavailable", True)
    ]
    assert (sim.running, sim.held) == ({}, set())
    used_once(sim, "one")


def test_an_idle_stage_makes_room_for_one_that_is_awaited(sim):
    sim.room = 1
    used_once(sim, "one")
    request = sim.request("other")
    sim.run(14)
    assert (request.attempt.running, sim.places("one")) == ({"other"}, [])
    sim.request("one")  # but one that is in use does not
    sim.run(140)
    assert ["has no room for one/0" in result.error for result in sim.results[1:]] == [True]


def test_scale_loads_and_unloads_but_not_what_is_in_use(sim):
    loading = sim.change("one", 1)
    sim.run(1)
    request = sim.request("one")
    with pytest.raises(StageError, match="cannot be unloaded while a request or a conversation uses it"):
        sim.change("one", 0).result(0)
    sim.dispatcher.abort(request)
    unloading = sim.change("one", 0)
    sim.run(2)
    assert (loading.result(0), unloading.result(0), sim.change("one").result(0), sim.running) == (None, None, None, {})


def test_a_refused_unloading_leaves_a_load_and_the_call_that_awaits_it_alone(sim):
    held, loading = sim.hold("one"), sim.change("one", 1)
    (process,) = sim.processes()
    assert isinstance(sim.change("one", 0).exception(0), ScalingConflict)
    sim.run(1)
    assert (held.result(0), loading.result(0), sim.processes(State.READY)) == (None, None, [process])


@pytest.mark.parametrize("first", [{}, ON_DEMAND])
def test_it_gets_its_share_of_the_card_on_which_it_was_placed(tmp_path, first):
    half = {"gpus": 0.5, "cpus": 1}
    sim = Simulation(graph_of(tmp_path, one=half | first, other=half | ON_DEMAND), room=1)
    used_once(sim, "one")
    used_once(sim, "other")
    assert (len(sim.running), len(sim.held), sim.asked) == (2, 1, [])


def test_stages_on_demand_need_only_fit_one_at_a_time(tmp_path):
    def fit(**stages):
        graph = graph_of(tmp_path, **stages)
        check_fit(graph, place(graph, has_gpus=True), [Machine({"GPU": 1})])

    fit(one=ON_DEMAND | {"gpus": 1}, other=ON_DEMAND | {"gpus": 1})
    with pytest.raises(GraphError, match="stage 'one' asks for 1 GPU, which does not fit"):
        fit(one=ON_DEMAND | {"gpus": 1}, other={"gpus": 1})


@pytest.fixture(scope="module")
def flag(tmp_path_factory):
    return tmp_path_factory.mktemp("on_demand") / "flag"


@pytest.fixture(scope="module")
def pipeline(cluster, flag):
    """Its one worker takes over a second to load, which is more than any of its limits allows."""
    stages = {
        "slow": {"uses": "Slow", "how": "advise", "flag": str(flag), "seconds": 1.2},
        "loud": {"uses": "upper", "inputs": "slow", "worker": "slow", "replicas": {"min": 0, "shrink_seconds": 1}},
    }
    top = {"limits": {"request_seconds": 1, "step_seconds": 1}, "agent": {"answer_seconds": 1}}
    with Pipeline.from_yaml(toy_graph(flag.parent, stages, {"text": "loud"}, **top)) as pipeline:
        yield pipeline


def test_requests_wait_for_a_load_that_fails_or_is_killed_and_the_process_ends_when_idle(pipeline, flag):
    assert pipeline.status() == []
    flag.touch()
    assert [(result.error_code, "plug it in" in result.error) for result in pipeline.generate_many(["a", "b"])] == [
        ("stage_unavailable", True)
    ] * 2
    flag.unlink()
    with pipeline.stream("hello") as stream:
        os.kill(until(lambda: next((replica.pid for replica in pipeline.status()), None)), signal.SIGKILL)
        assert "".join(event.data for event in stream) == "HELLO"
        loading, waiting, _ = (span for span in stream.result.timeline if span.stage == "loud")
        assert loading.name == "loading" and 1.2 < loading.end <= waiting.start
        (process,) = {psutil.Process(replica.pid) for replica in pipeline.status()}
    until(lambda: not alive(process) and pipeline.status() == [])


def test_a_conversation_waits_for_the_load_and_keeps_its_stages_until_it_closes(pipeline):
    waits = []

    def run(request, speed):
        waits.append(load_wait.get())  # from which the server begins the answer's timeline
        return pipeline.astream(request)

    async def talk():
        async with Conversation(pipeline, run_request=run) as conversation:
            conversation.send_text("hello")
            response = await anext(event.response async for event in conversation if event.type == "response_done")
            before = pipeline.status()[0].pid
            await asyncio.sleep(1.5)
            assert (response.status, response.items[0].text, pipeline.status()[0].pid) == ("completed", "HELLO", before)
        return conversation  # so that it is not collected

    closed = asyncio.run(talk())
    until(lambda: pipeline.status() == [])
    assert closed.history and [wait.stages for wait in waits] == [["slow", "loud"]]


@pytest.mark.slow
def test_a_server_is_ready_with_nothing_loaded_and_checks_voices_after_the_load(tmp_path):
    flag = tmp_path / "flag"
    settings = ("replicas={min: 0, shrink_seconds: 1}", f"loads_after={flag}")
    arguments = [f"--set=stages.singer.{setting}" for setting in settings] + ["--set=limits.requests=3"]
    with Server(tmp_path, GRAPHS / "singer.yaml", *arguments) as server, ThreadPoolExecutor() as pool:

        def speak(voice):
            return server.http.post("/v1/audio/speech", json={"input": "300", "voice": voice, "response_format": "pcm"})

        assert server.http.get("/v1/models").json()["data"][0]["voices"] == []
        assert server.http.get("/ready").json() == {
            "ready": True,
            "waiting_for": [],
            "unloaded": ["singer"],
            "graphs": {"singer": "ready"},
            "replicas": [],
        }
        replies = pool.map(speak, ["HIGH", "alloy", "nobody"])
        process = psutil.Process(until(lambda: server.replicas().get("singer", {}).get("pid")))
        assert [server.http.get(path).status_code for path in ("/ready", "/health", "/metrics")] == [200] * 3
        assert speak("low").status_code == 429
        flag.touch()
        high, default, unknown = replies
        assert [pitch(decode(reply.content, "pcm")) for reply in (high, default)] == pytest.approx([600, 300], abs=10)
        assert (unknown.status_code, unknown.json()["error"]["code"]) == (400, "unknown_voice")
        timeline = server.timeline(high.headers["x-request-id"])
        loading, waiting, _ = timeline["spans"]
        assert loading["name"] == "loading" and loading["end"] <= waiting["start"] < timeline["timings"]["first_audio"]
        until(lambda: not alive(process) and not server.replicas())
        assert [voice["id"] for voice in server.http.get("/v1/audio/voices").json()["voices"]] == ["low", "high"]
        assert (server.replicas(), server.http.get("/health").status_code) == ({}, 200)


@pytest.mark.slow
def test_loads_that_hang_hold_up_neither_their_requests_nor_the_other_graphs_for_ever(cluster, tmp_path):
    flag, singer = tmp_path / "flag", {"uses": f"{GRAPHS}/toys.py:Singer"}
    hanging = singer | {"loads_after": str(flag)}
    for name, stage in {"sound": singer, "stuck": hanging, "lazy": hanging | ON_DEMAND}.items():
        graph = {"stages": {name: stage}, "outputs": {"audio": f"{name}.audio"}, "limits": {"load_seconds": 4}}
        (tmp_path / f"{name}.yaml").write_text(yaml.dump(graph))
    arguments = "sound.yaml", "stuck.yaml", "lazy.yaml", "--admin-key=admin"
    with Server(tmp_path, *arguments, wait=False) as server, ThreadPoolExecutor() as pool:

        def speak(model):
            return server.http.post("/v1/audio/speech", json={"model": model, "input": "300"})

        def unload():
            admin = {"Authorization": "Bearer admin"}
            return server.http.post("/admin/stages/lazy/scale", json={"replicas": 0}, headers=admin)

        assert speak("sound").status_code == 200
        waiting = pool.submit(speak, "lazy")
        until(lambda: "lazy" in server.replicas())
        assert ((refusal := unload()).status_code, refusal.json()["error"]["code"]) == (409, "scaling_conflict")
        pid = until(lambda: server.replicas().get("lazy", {}).get("pid") or waiting.done())
        assert waiting.result().status_code == 503 and "`limits.load_seconds`" in waiting.result().text
        until(lambda: pid is True or not psutil.pid_exists(pid))
        ready = server.http.get("/ready")
        assert (ready.status_code, ready.json()["graphs"]) == (
            200,
            {"sound": "ready", "stuck": "loading", "lazy": "ready"},
        )
        assert server.http.get("/v1/audio/voices?model=stuck").json() == {"voices": []}
        flag.touch()
        assert speak("stuck").status_code == 200
        until(lambda: speak("lazy").status_code == 200)  # a busy machine may need more than one try
        until(lambda: unload().status_code == 200)
        assert "lazy" not in server.replicas() and "Traceback" not in server.log


def test_a_conversation_that_only_transcribes_holds_only_the_listener():
    async def held(**settings):
        asked = []

        def hold(stages):
            asked.extend(stages)
            return SimpleNamespace(is_loading=False, release=list)

        pipeline = SimpleNamespace(capabilities=Capabilities(Graph.load("voice_agent")), hold=hold)
        async with Conversation(pipeline, **settings):
            return set(asked)

    assert asyncio.run(held(answers=False)) == {"listener"}
    assert asyncio.run(held()) == {"listener", "thinker", "talker", "codec"}
