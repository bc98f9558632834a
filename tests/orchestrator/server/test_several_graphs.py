"""One server with several graphs, of which one cannot load and one dies."""

import json
import os
import signal

import pytest
import yaml
from support.serving import GRAPHS, Server, decode, eventually, pitch
from websockets.sync.client import connect

SPEECH, CHAT = "/v1/audio/speech", "/v1/chat/completions"
SINGER = f"{GRAPHS}/toys.py:Singer"
ADMIN = {"Authorization": "Bearer admin"}
STAGES = """
from pathlib import Path

from omni_orchestrate.stages import Request, Scores, SetupError, Stage


def answer(request: Request) -> str:
    return "600"


class Fragile(Stage):
    outputs = {"scores": Scores}

    def __init__(self, setup):
        if not Path(__file__).with_name("mended").exists():
            raise SetupError("its weights are missing")

    def add(self, job):
        job.emit("scores", Scores({"fine": 1.0}))
        job.finish()
"""
FILES = {
    "broken": {"stages": {"voice": {"uses": "own.py:Fragile"}}, "outputs": {"scores": "voice"}},
    "agent": {
        "limits": {"restarts": 1},
        "stages": {"thinker": {"uses": "own.py:answer"}, "singer": {"uses": SINGER, "inputs": "thinker"}},
        "outputs": {"text": "thinker", "audio": "singer.audio"},
    },
    "reader": {  # its stage is the agent's singer
        "limits": {"request_seconds": 5},
        "stages": {"voice": {"uses": SINGER, "params": {"max_frames": 1}}},
        "outputs": {"audio": "voice.audio"},
    },
    "mute": {  # it shares the broken stage and the singer
        "stages": {
            "judge": {"uses": "own.py:Fragile"},
            "thinker": {"uses": "own.py:answer"},
            "singer": {"uses": SINGER, "inputs": "thinker"},
        },
        "outputs": {"text": "thinker", "audio": "singer.audio", "scores": "judge"},
    },
    "opera": {
        "serve": {"name": "org/opera-1.5", "voices": {"diva": "high"}},
        "stages": {"singer": {"uses": SINGER, "loras": {"opera": "somewhere"}}},
        "outputs": {"text": "singer.text", "audio": "singer.audio"},
    },
}
OPERA, OPERA_SINGER = "org/opera-1.5", "org_opera-1_5-singer"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("several")).joinpath("own.py").write_text(STAGES)
    for name, graph in FILES.items():
        (folder / f"{name}.yaml").write_text(yaml.dump(graph))
    return folder


@pytest.fixture(scope="module")
def server(cluster, folder):
    with Server(folder, *(f"{name}.yaml" for name in FILES), "--admin-key=admin", key="key") as server:
        yield server


def speak(server, model, text="400", **fields):
    return server.http.post(SPEECH, json={"model": model, "input": text, "response_format": "pcm"} | fields)


def tone(reply):
    return round(pitch(decode(reply.raise_for_status().content, "pcm")))


def stages(server, reply):
    return {span["stage"] for span in server.timeline(reply.headers["x-request-id"])["spans"]}


def socket(server, path, key="key"):
    return connect(f"ws{server.url[4:]}{path}", additional_headers={"Authorization": f"Bearer {key}"}, proxy=None)


def test_an_agent_reads_the_text_aloud_and_answers_only_chat(server):
    assert tone(reply := speak(server, "agent")) == 400 and stages(server, reply) == {"singer"}
    body = {"model": "gpt-4o", "messages": [{"role": "user", "content": "400"}]}
    answer = server.http.post(CHAT, json=body).json()
    assert (answer["model"], answer["choices"][0]["message"]["content"]) == ("agent", "600")


def test_a_shared_stage_is_one_process_and_takes_each_graphs_params(server):
    assert set(server.replicas()) == {"voice", "thinker", "singer", OPERA_SINGER}
    cut, whole = speak(server, "Reader", "400 400"), speak(server, "agent", "400 400")
    assert len(whole.content) == 2 * len(cut.content) and stages(server, cut) == {"singer"}
    assert speak(server, "reader", params={"voice": {"max_frames": 1}}).status_code == 200


def test_model_chooses_and_an_unknown_one_gets_the_first_that_has_the_route_and_the_voice(server):
    assert stages(server, speak(server, OPERA)) == {OPERA_SINGER}
    assert stages(server, speak(server, "tts-1", voice="alloy")) == {"singer"}
    assert tone(reply := speak(server, "tts-1", voice="diva")) == 800 and stages(server, reply) == {OPERA_SINGER}
    assert speak(server, "agent", voice="diva").json()["error"]["code"] == "unknown_voice"
    refusal = server.http.post(CHAT, json={"model": "reader", "messages": [{"role": "user", "content": "a"}]})
    assert refusal.json()["error"]["code"] == "unsupported_route"


def test_the_lists_and_the_metrics_cover_every_graph(server):
    def ids(path, key):
        return [item["id"] for item in server.http.get(path).json()[key]]

    assert ids("/v1/models", "data") == ["broken", "agent", "reader", "mute", OPERA]
    assert server.openai.models.retrieve(OPERA).id == OPERA
    assert ids("/v1/audio/models", "models") == ["agent", "reader", "mute", OPERA]
    assert ids("/v1/audio/voices", "voices") == ["low", "high", "diva"]
    assert ids("/v1/audio/voices?model=reader", "voices") == ["low", "high"]
    before = {name: server.metric("omni_requests_total", model=name) for name in ("reader", OPERA)}
    speak(server, "reader")
    eventually(lambda: server.metric("omni_requests_total", model="reader") == before["reader"] + 1)
    assert server.metric("omni_requests_total", model=OPERA) == before[OPERA]
    assert server.metric("omni_stage_ready", stage=OPERA_SINGER) == 1


def test_realtime_chooses_by_its_query_and_a_client_secret_opens_only_its_graph(server):
    def model(query, key="key"):
        with socket(server, f"/v1/realtime?model={query}", key) as call:
            return json.loads(call.recv())["session"]["model"]

    assert (model("gpt-realtime"), model(OPERA)) == ("agent", OPERA)
    secret = server.http.post("/v1/realtime/client_secrets", json={"session": {"model": OPERA}}).json()["value"]
    assert model("agent", secret) == OPERA


def test_each_context_of_a_speech_socket_chooses_its_graph(server):
    def ending(model):
        tts.send(json.dumps({"model_id": model, "transcript": "400", "voice": "diva", "context_id": model}))
        return next(reply for reply in map(json.loads, tts) if reply["type"] != "chunk")

    with socket(server, "/tts/websocket") as tts:
        assert ending("agent")["error_code"] == "unknown_voice"
        assert ending("broken")["error_code"] == "unsupported_route"
        assert ending(OPERA)["type"] == "done"


@pytest.mark.clients
def test_the_page_asks_the_chosen_model(server, page):
    page.goto(server.url)
    page.fill("#key", "key")
    page.keyboard.press("Enter")
    page.wait_for_selector("#composer")
    assert page.locator("#model option").all_inner_texts() == ["broken", "agent", "reader", "mute", OPERA]
    assert page.input_value("#model") == "agent"
    page.select_option("#model", "reader")
    page.wait_for_selector("#hint:has-text('read aloud')", state="attached")
    page.fill("#prompt", "400")
    with page.expect_response(f"**{SPEECH}") as asked:
        page.click("#send")
    assert asked.value.ok and asked.value.request.post_data_json["model"] == "reader"


def test_a_graph_that_cannot_load_fails_alone_until_a_restart_mends_it(server, folder):
    assert "'broken' did not start: stage 'voice' could not start: its weights are missing" in server.log
    reply = server.http.post("/v1/classify", json={"input": "a"})
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "stage_unavailable")
    assert server.metric("omni_requests_total", model="broken", status="503") == 1
    ready, health = server.http.get("/ready"), server.http.get("/health")
    assert ready.status_code == 200 and ready.json()["graphs"].items() >= {("broken", "failed"), ("agent", "ready")}
    assert (health.status_code, list(health.json()["failed"])) == (200, ["broken", "mute"])
    assert tone(speak(server, "mute")) == 400  # it needs only the singer
    (folder / "mended").touch()
    server.http.post("/admin/stages/voice/restart", headers=ADMIN).raise_for_status()
    assert server.http.post("/v1/classify", json={"input": "a"}).json()["data"][0]["label"] == "fine"


def test_a_stream_outlives_the_crash_of_a_renamed_stage(server, tmp_path):
    body = {"model": OPERA, "input": f"400 wait:{tmp_path}/go 400", "response_format": "pcm"}
    with server.http.stream("POST", SPEECH, json=body) as reply:
        os.kill(server.replicas()[OPERA_SINGER]["pid"], signal.SIGKILL)
        (tmp_path / "go").touch()
        assert reply.read() == speak(server, OPERA, "400 400").content
    assert server.replicas()[OPERA_SINGER]["restarts"] == 1


def test_a_graph_that_dies_for_good_leaves_the_others_and_its_own_speech_serving(server):
    os.kill(first := server.replicas()["thinker"]["pid"], signal.SIGKILL)
    second = eventually(lambda: (pid := server.replicas()["thinker"]["pid"]) != first and pid)
    os.kill(second, signal.SIGKILL)
    eventually(lambda: server.http.get("/ready").json()["graphs"]["agent"] == "failed")
    body = {"messages": [{"role": "user", "content": "400"}]}
    assert server.http.post(CHAT, json=body | {"model": "agent"}).status_code == 503
    assert server.http.post(CHAT, json=body | {"model": OPERA}).status_code == 200
    assert [tone(speak(server, model)) for model in ("agent", "reader", OPERA)] == [400] * 3
    assert server.http.get("/health").status_code == server.http.get("/ready").status_code == 200
