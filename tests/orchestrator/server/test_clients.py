"""The stock clients, against real servers. .ci/clients installs them and runs this."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from scipy.signal import resample_poly
from support.questions import QUESTIONS, pcm, spoken
from support.running import GUARD
from support.served.toys import tone
from support.serving import GRAPHS, Server, decode
from support.upstream import Upstream, agent_settings, weather_call

from omni_orchestrate.stages.turn_taking.smart_turn import FILE, SmartTurn

pytestmark = pytest.mark.clients


@pytest.fixture(scope="module")
def toys(cluster, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("toys"), GRAPHS / "toys.yaml") as server:
        yield server


def run_client(folder, script, *arguments):
    """Runs it in the clients' own environment, where it can reach nothing but loopback."""
    if not (python := os.environ.get("CLIENTS_PYTHON")):
        pytest.skip("CLIENTS_PYTHON does not name a Python with pipecat, LiveKit and LangChain")
    guard = {"PYTHONPATH": str(GUARD), "CONTACT_LOG": str(folder / "contacts")}
    quiet = {"OTEL_SDK_DISABLED": "true", "ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
    command = [python, GRAPHS / script, *arguments]
    ended = subprocess.run(command, env=guard | quiet, cwd=folder, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr[-5000:]
    assert "refused" not in (folder / "contacts").read_text()
    return ended.stdout


# An MP3 stream starts with 1,105 samples of silence, and LiveKit drops its first frame of 576.
@pytest.mark.parametrize(("framework", "delay"), [("pipecat", 0), ("livekit", 1105 - 576)])
def test_a_frameworks_plugin_hears_every_sample_on_its_default_settings(toys, tmp_path, framework, delay):
    notes = [300, 400, 500, 600, 700, 800, 1500]
    run_client(tmp_path, "speakers.py", framework, f"{toys.url}/v1", " ".join(map(str, notes)), tmp_path / "pcm")
    expected = np.concatenate([tone(hertz, 24000) for hertz in notes])
    heard = decode((tmp_path / "pcm").read_bytes(), "pcm")[delay:]
    assert 0 <= len(heard) - len(expected) <= 2400
    errors = np.square(heard[: len(expected)] - expected).reshape(-1, 2400).mean(axis=1)
    assert np.sqrt(errors.max()) < 0.05


def test_livekit_takes_pcm_for_text_with_nothing_to_say(toys, tmp_path):
    run_client(tmp_path, "speakers.py", "livekit_pcm", f"{toys.url}/v1", "...", tmp_path / "pcm")
    heard = decode((tmp_path / "pcm").read_bytes(), "pcm")
    assert len(heard) >= 2400 and not heard.any()


def test_langchain_replays_a_spoken_turn_and_embeds_text_but_not_tiktokens_ids(toys, tmp_path):
    seen = json.loads(run_client(tmp_path, "chains.py", f"{toys.url}/v1"))
    assert seen["replayed"] == "one two " and seen["embedding"][:2] == [2, 97]
    assert "check_embedding_ctx_length=False" in seen["refusal"]


def test_the_frameworks_stream_text_into_the_speech_socket_and_get_its_words_back(cluster, tmp_path):
    text = "The ticket costs $3.50 today. Dr. Jones will see you now!"
    with (
        Server(tmp_path, "piper_tts", "--set=stages.talker.params.variation=0") as server,
        ThreadPoolExecutor() as pool,
    ):
        whole = server.http.post("/v1/audio/speech", json={"input": text, "response_format": "pcm"}).content
        names = ["pipecat_socket", "livekit_socket"]
        said = pool.map(
            lambda name: run_client(tmp_path, "speakers.py", name, server.url, text, tmp_path / name), names
        )
        for name, words in zip(names, said, strict=True):
            assert words.split() == text.split()
            assert (tmp_path / name).stat().st_size == pytest.approx(len(whole), rel=0.1)


@pytest.fixture(scope="module")
def turn_model():
    """Smart Turn's makers ship it in pipecat's package."""
    if not (python := os.environ.get("CLIENTS_PYTHON")):
        pytest.skip("CLIENTS_PYTHON does not name a Python with pipecat")
    return next(Path(python).parents[1].glob(f"lib/*/site-packages/pipecat/audio/turn/smart_turn/data/{FILE}"))


def test_smart_turn_gives_the_probabilities_that_it_gives_in_pipecat(turn_model, tmp_path):
    whole = [resample_poly(spoken(text, "ljspeech"), 2, 3).astype(np.float32) for text in QUESTIONS[8:18]]
    sounds = [np.pad(sound, (4800, 6000)) for each in whole for sound in (each, each[: len(each) // 2])]
    np.savez(tmp_path / "sounds.npz", *sounds)
    expected = json.loads(run_client(tmp_path, "turn_judge.py", tmp_path / "sounds.npz"))
    assert min(expected) < 0.5 < max(expected)
    assert list(map(SmartTurn(str(turn_model)).has_finished, sounds)) == pytest.approx(expected, abs=0.1)


STORY = "Once upon a time there was a fox. It lived in a wood beside the sea. " * 3 + "The end."


@pytest.fixture(scope="module")
def agent(cluster, turn_model, tmp_path_factory):
    def answer(body):
        last = body["messages"][-1]
        if "week" in last["content"] and "tools" in body:
            return ["One moment please.", *weather_call(f"call_{len(upstream.asked)}")]
        if "week" in last["content"] or last["role"] == "tool":
            return ["Seven days."]
        return [STORY] if "France" in last["content"] else []

    with Upstream() as upstream:
        upstream.answer = answer
        arguments = agent_settings(upstream, **{"conversation.turn_model": turn_model})
        with Server(tmp_path_factory.mktemp("agent"), "voice_agent", *arguments, key="secret") as server:
            yield server, upstream


@pytest.mark.parametrize("client", ["sdk", "agents", "pipecat", "livekit"])
def test_a_stock_client_holds_two_spoken_turns_with_an_interruption_and_a_tool(agent, tmp_path, client):
    (server, upstream), questions = agent, ["What is the capital of France?", "How many days are there in a week?"]
    for n, question in enumerate(questions):
        (tmp_path / f"{n}.pcm").write_bytes(pcm(spoken(question)))
    seen = json.loads(run_client(tmp_path, "callers.py", client, server.url, tmp_path))
    assert [text.lower() for text in seen["heard"]] == [text.lower() for text in questions]
    assert seen["errors"] == [] and seen["interrupted"] and "warning" not in server.log
    first, (_, heard), second, *rest = [each for each in upstream.conversation if each[0] != "system"]
    assert [first[1], second[1]] == seen["heard"] and heard.startswith("Once upon") and len(heard) < len(STORY) / 2
    assert [role for role, _ in rest] == ([] if client == "sdk" else ["assistant", "tool"])
    assert client == "sdk" or "Sun in Oslo" in rest[1][1]
