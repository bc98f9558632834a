"""Requests that enter a graph at a later stage, and the stage at which speech enters."""

import pytest
import yaml
from support.serving import GRAPHS

from omni_orchestrate import GraphError, RequestError
from omni_orchestrate.cli.entry import main
from omni_orchestrate.driver.request_plan import plan_request
from omni_orchestrate.graph.capabilities import CHAT, SPEECH, TRANSCRIPTIONS, Capabilities
from omni_orchestrate.graph.graph import Graph
from omni_orchestrate.stages import role

VOICE = {
    "talker": {"uses": "piper_talker", "inputs": "before.text"},
    "codec": {"uses": "piper_codec", "inputs": "talker"},
}
THINKER, ECHO = {"uses": "thinker"}, {"uses": f"{GRAPHS}/toys.py:echo"}
OWN = """
from omni_orchestrate.stages import Role, Stage, role

@role(Role.ANSWERS)
def reply(text: str) -> str: ...

@role(Role.REWRITES)
class Redact:
    def __call__(self, text: str) -> str: ...

@role(Role.ANSWERS)
class Oracle(Stage):
    inputs = outputs = {"text": str}
"""
REPLY, REDACT = {"uses": "own.py:reply"}, {"uses": "own.py:Redact"}
SHOUT = f"{GRAPHS.parents[2]}/examples/shout.py:shout"


def wiring(graph, **fields):
    plan = plan_request(Graph.load(graph) if isinstance(graph, str) else graph, fields)
    return list(plan.stages), {f"{edge.source} > {edge.target}.{edge.target_port}" for edge in plan.edges}


def spoken(tmp_path, stages, text=None, **top):
    (tmp_path / "own.py").write_text(OWN)
    outputs = {"audio": "codec.audio", "text": text}
    (path := tmp_path / "graph.yaml").write_text(
        yaml.dump({"model": "m", "stages": VOICE | stages, "outputs": outputs} | top)
    )
    return Graph.load(path)


@pytest.mark.parametrize("text", ["Hi.", iter(["H", "i."])])
def test_a_request_runs_only_the_stages_from_its_entry_on(text):
    edges = {"request > talker.text", "talker > codec.frames", "codec > request.audio"}
    assert wiring("voice_agent", text=text, enter_at="talker") == (["talker", "codec"], edges)


def test_a_sound_that_enters_at_the_thinker_skips_the_listener():
    content = [{"type": "input_audio", "input_audio": {"data": b"RIFF", "format": "wav"}}]
    asked = {"messages": [{"role": "user", "content": content}]}
    assert wiring("voice_agent", **asked)[0] == ["listener", "thinker", "talker", "codec"]
    assert wiring("voice_agent", **asked, enter_at="thinker")[0] == ["thinker", "talker", "codec"]


def test_every_reader_of_the_skipped_text_gets_the_requests_text():
    aligner = {"uses": "aligner", "model": "m", "inputs": ["thinker.text", "codec.audio"]}
    graph = Graph.load("voice_chat", {"stages.aligner": aligner, "outputs.words": "aligner.words"})
    stages, edges = wiring(graph, text="Hi.", enter_at="talker", outputs=["words"])
    assert stages == ["talker", "codec", "aligner"] and "request > aligner.text" in edges


@pytest.mark.parametrize(
    ("graph", "fields", "says"),
    [
        ("voice_agent", {"enter_at": "taker"}, "no stage 'taker'. Did you mean 'talker'"),
        ("voice_agent", {"enter_at": ""}, "no stage ''"),
        ("voice_agent", {"enter_at": "codec"}, "needs talker.frames"),
        ("qwen3_omni", {"enter_at": "talker"}, "needs thinker.tokens"),
        ("voice_agent", {"enter_at": "talker", "outputs": ["text"]}, "'text' needs a stage before 'talker'"),
        ("voice_agent", {"enter_at": "talker", "text": None, "token_ids": [1]}, "stage 'talker' reads `text`"),
    ],
)
def test_an_entry_that_cannot_work_is_refused_with_its_cause(graph, fields, says):
    with pytest.raises(RequestError, match=says):
        wiring(graph, **{"text": "Hi."} | fields)


@pytest.mark.parametrize(
    ("stages", "text", "first"),
    [
        ({"before": THINKER}, "before.text", "talker"),
        ({"before": THINKER}, None, "talker"),
        ({"before": ECHO}, "before.text", "talker"),  # it reads the whole request, and writes chat's answer
        ({"before": REPLY}, None, "talker"),
        ({"before": REPLY}, "before.text", "talker"),
        ({"before": {"uses": "own.py:Oracle"}}, None, "talker"),
        ({"before": REDACT}, "before.text", "before"),
        ({"llm": REPLY, "before": REDACT | {"inputs": "llm"}}, "before.text", "before"),
        ({"before": {"uses": "speakable"}}, "before.text", "before"),
        ({"llm": THINKER, "before": {"uses": "speakable", "inputs": "llm.text"}}, "llm.text", "before"),
        ({"llm": THINKER, "before": {"uses": SHOUT, "inputs": "llm.text"}}, "llm.text", "talker"),
        ({"ear": {"uses": "listener"}, "before": {"uses": SHOUT, "inputs": "ear.text"}}, "ear.text", "talker"),
    ],
)
def test_speech_enters_after_every_stage_that_may_answer(tmp_path, stages, text, first):
    model = Capabilities(graph := spoken(tmp_path, stages, text))
    assert SPEECH in model.routes and not model.role_warning()
    assert wiring(graph, text="What is the capital of France?", **model.read_aloud())[0][0] == first


@pytest.mark.parametrize(("stage", "text"), [({"uses": SHOUT}, None), ({"uses": SHOUT}, "before.text"), (ECHO, None)])
def test_a_function_with_no_role_is_run_as_a_filter_and_check_warns_of_it(tmp_path, capsys, monkeypatch, stage, text):
    model = Capabilities(graph := spoken(tmp_path, {"before": stage}, text))
    assert wiring(graph, text="My number is 55512.", **model.read_aloud())[0] == ["before", "talker", "codec"]
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["check", str(tmp_path / "graph.yaml")]) == 0
    assert "warning: the speech routes say what stage 'before' makes of the text" in capsys.readouterr().out


def test_in_a_conversation_or_an_agent_the_writer_of_the_text_output_answers(tmp_path):
    stages = {"llm": {"uses": SHOUT}, "before": {"uses": "speakable", "inputs": "llm"}}
    plain, agent = (Capabilities(spoken(tmp_path, stages, "before.text", **top)) for top in ({}, {"agent": {}}))
    assert plain.says_text and plain.read_aloud(in_conversation=True)["enter_at"] == "before"
    assert (agent.read_aloud()["enter_at"], agent.role_warning()) == ("before", None)


def test_a_role_that_is_left_out_is_refused():
    with pytest.raises(TypeError, match=r"as in @role\(Role.ANSWERS\)"):
        role(print)


def test_a_thinker_and_its_codec_serve_speech_only_if_the_graph_says_so():
    assert Capabilities(Graph.load(GRAPHS / "replier.yaml")).routes == []
    named = Capabilities(Graph.load(GRAPHS / "replier.yaml", {"serve.routes": [SPEECH]}))
    assert (named.routes, named.read_aloud()["enter_at"]) == ([SPEECH], None)


def test_check_refuses_a_speech_route_that_would_answer_the_text(capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["check", "qwen3_omni", "--set", f"serve.routes=[{SPEECH}]"]) == 2
    assert "would answer the text, and not read it aloud" in capsys.readouterr().err
    assert main(["check", "voice_agent", "--set", f"serve.routes=[{SPEECH}]"]) == 0
    assert f"routes: {SPEECH}\n" in capsys.readouterr().out
    with pytest.raises(GraphError, match="would answer"):
        assert Capabilities(Graph.load("qwen3_omni", {"serve.routes": ["/tts/websocket"]})).routes


def test_speech_and_transcriptions_wait_only_for_their_own_stages():
    agent = Capabilities(Graph.load("voice_agent"))
    assert [agent.stages_for(route) for route in (SPEECH, TRANSCRIPTIONS, CHAT)] == [
        {"talker", "codec"},
        {"listener"},
        {"listener", "thinker", "talker", "codec"},
    ]
