"""The requests that Open WebUI 0.12.4 makes, against one server that is set up as the manual's page says."""

import io
import json

import av
import httpx2
import numpy as np
import pytest
from support.serving import PATIENCE, Server, decode

pytestmark = pytest.mark.slow

CHAT, KEY, QUESTION = "/v1/chat/completions", "my-key", "What is the capital of France?"
GRAPHS = "voice_agent", "piper_tts", "transcribe"
# How a browser's recorder writes as it goes: the muxer, the codec, and the options that leave the length unstated.
WEBM = ("webm", "libopus", {"live": "1"})
FRAGMENTED_MP4 = ("mp4", "aac", {"movflags": "frag_keyframe+empty_moov+default_base_moof"})


@pytest.fixture(scope="module")
def server(cluster, tmp_path_factory):
    thinker = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "quantization": "none", "params.max_tokens": 16}
    settings = [f"--set=voice_agent:stages.thinker.{key}={value}" for key, value in thinker.items()]
    with Server(tmp_path_factory.mktemp("webui"), *GRAPHS, *settings, key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def question(server):
    """The question, read aloud with Open WebUI's default model and voice. Without a seed, each run would differ."""
    return read_aloud(server, QUESTION, model="tts-1", voice="alloy", seed=0)


def read_aloud(server, text, **fields):
    reply = server.http.post("/v1/audio/speech", json={"input": text, **fields})
    assert (reply.status_code, reply.headers["content-type"]) == (200, "audio/mpeg")  # any other it must convert
    return decode(reply.content, "mp3")


def recording(samples, muxer, codec, options):
    with av.open(file := io.BytesIO(), "w", muxer, container_options=options) as container:
        stream = container.add_stream(codec, 48_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate = 24_000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def dictate(server, name, sound, **fields):
    """Uploads in chunks of no stated length or type, and with the empty model name that is Open WebUI's default."""
    files = {"file": (name, sound, "application/octet-stream")}
    form = httpx2.Request("POST", server.url, data={"model": "", **fields}, files=files)
    headers = {"content-type": form.headers["content-type"]}
    reply = server.http.post("/v1/audio/transcriptions", content=iter([form.read()]), headers=headers)
    assert reply.status_code == 200, reply.text
    return reply.json()["text"]


def test_the_list_of_models_turns_off_the_tools_that_a_chat_would_be_refused_for(server):
    models = {model["id"]: model["info"]["meta"] for model in server.http.get("/v1/models").json()["data"]}
    assert {name: meta["hidden"] for name, meta in models.items()} == {name: name != "voice_agent" for name in GRAPHS}
    assert models["voice_agent"]["capabilities"] == {"builtin_tools": False}
    tools = [{"type": "function", "function": {"name": "now", "parameters": {"type": "object", "properties": {}}}}]
    body = {"model": "voice_agent", "messages": [{"role": "user", "content": QUESTION}], "tools": tools}
    assert server.http.post(CHAT, json=body).json()["error"]["param"] == "tools"


def test_the_audio_menus_need_the_key_and_every_entry_that_they_can_show_speaks(server):
    for path in ("/v1/audio/models", "/v1/audio/voices"):  # it sends no key, and then shows OpenAI's names
        assert httpx2.get(server.url + path, trust_env=False, timeout=PATIENCE).status_code == 401
    models = [model["id"] for model in server.http.get("/v1/audio/models").json()["models"]]
    voices = {voice["id"]: voice["name"] for voice in server.http.get("/v1/audio/voices").json()["voices"]}
    assert models == ["voice_agent", "piper_tts"]
    choices = [(model, "alloy") for model in (*models, "tts-1-hd")]
    choices += [("tts-1", voice) for voice in (*voices, "echo", "fable", "onyx", "nova", "shimmer")]
    assert all(np.abs(read_aloud(server, "Yes.", model=model, voice=voice)).max() > 0.05 for model, voice in choices)


def test_a_chat_streams_with_the_settings_of_its_panel(server):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    panel = {"temperature": 0, "top_k": 40, "min_p": 0, "seed": 0, "frequency_penalty": 0, "reasoning_effort": "low"}
    body = {"model": "voice_agent", "messages": messages, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, usage, end = server.http.post(CHAT, json=body | panel).text.strip().split("\n\n")
    deltas = [json.loads(chunk.removeprefix("data: "))["choices"][0]["delta"] for chunk in chunks]
    assert "Paris" in "".join(delta.get("content", "") for delta in deltas)
    assert (json.loads(usage.removeprefix("data: "))["usage"]["completion_tokens"] > 0, end) == (True, "data: [DONE]")


def test_a_title_task_is_answered_although_its_limit_is_above_the_graphs(server):
    task = (
        f'Name this chat, as {{"title": "..."}}.\n<chat_history>\nUSER: {QUESTION}\nASSISTANT: Paris.\n</chat_history>'
    )
    body = {"model": "voice_agent", "messages": [{"role": "user", "content": task}], "stream": False}
    (choice,) = server.http.post(CHAT, json=body | {"max_tokens": 1000}).json()["choices"]
    assert choice["message"]["content"]


@pytest.mark.parametrize("piece", ["😀", "...", "1."])
def test_a_piece_with_no_words_is_still_a_file_that_plays(server, piece):
    assert len(read_aloud(server, piece, model="tts-1", voice="alloy"))  # it cuts an answer at each mark


@pytest.mark.parametrize(
    ("name", "coding", "fields"),
    [
        ("chrome.webm", WEBM, {}),
        ("firefox.ogg", ("ogg", "libopus", {}), {"language": "en"}),
        ("safari.mp4", FRAGMENTED_MP4, {}),
        ("call.wav", WEBM, {}),  # its call mode gives every recording this extension
        ("converted.mp3", ("mp3", "libmp3lame", {}), {"model": "whisper-1"}),  # as its full install sends them all
    ],
)
def test_dictation_hears_the_question_that_was_read_aloud_and_not_an_answer(server, question, name, coding, fields):
    assert dictate(server, name, recording(question, *coding), **fields).lower() == QUESTION.lower()


def test_dictation_of_silence_is_empty(server):
    assert dictate(server, "chrome.webm", recording(np.zeros(24_000, np.float32), *WEBM)) == ""
