"""/tts/websocket, /tts/bytes and G.711, on the voice that piper_tts ships with."""

import base64
import io
import json
import os
import signal
import warnings

import numpy as np
import pytest
import soundfile
from support.serving import Server, eventually
from support.spoken import Reader
from websockets.sync.client import connect

from omni_orchestrate.server.routes.tts_text import ContextText
from omni_orchestrate.stages.text.locales import find_locale

with warnings.catch_warnings(action="ignore"):
    import audioop

TEXT = "It costs $3.50 today. Is that all right?"
VOICE = {"mode": "id", "id": "f786b574-daa5-4673-aa0c-cbe3e8534c02"}


@pytest.fixture(scope="module")
def server(cluster, tmp_path_factory):
    settings = ["--set=stages.talker.params.variation=0", "--set=limits.text_characters=20000"]
    with Server(tmp_path_factory.mktemp("tts"), "piper_tts", *settings, key="secret") as server:
        yield server


class Socket:
    def __init__(self, socket):
        self.socket = socket

    def send(self, id, transcript="", goes_on=False, **fields):
        usual = {"voice": VOICE, "language": "en", "add_timestamps": True, "model_id": "sonic-3"}
        self.socket.send(json.dumps({"context_id": id, "transcript": transcript, "continue": goes_on} | usual | fields))

    def until(self, type):
        replies = []
        while not replies or replies[-1]["type"] != type:
            replies.append(json.loads(self.socket.recv(120)))
            assert replies[-1]["type"] != "error" or type == "error", replies[-1]
        return replies


@pytest.fixture
def socket(server):
    url = server.url.replace("http", "ws") + "/tts/websocket?cartesia_version=2025-04-16"
    with connect(url, additional_headers={"X-API-Key": "secret"}, proxy=None) as socket:
        yield Socket(socket)
    eventually(lambda: server.active() == 0)
    assert "Traceback" not in server.log


def audio_of(replies, id=None):
    chunks = [reply["data"] for reply in replies if reply["type"] == "chunk" and id in (None, reply["context_id"])]
    return np.frombuffer(b"".join(map(base64.b64decode, chunks)), "<i2") / 32768


def timed(replies, key):
    return [value for reply in replies if reply["type"] == "timestamps" for value in reply["word_timestamps"][key]]


def speech(server, text, **fields):
    return server.http.post("/v1/audio/speech", json={"input": text, "response_format": "pcm"} | fields)


def assert_same(given, data):
    np.testing.assert_allclose(given, np.frombuffer(data, "<i2") / 32768, atol=1e-4)


def test_pieces_of_two_contexts_join_into_running_utterances(server, socket):
    pieces = ["It costs $3.", "50 to", "day. ", "Is that", " all right?"]
    for piece in pieces[:3]:
        socket.send("a", piece, True)
    replies = socket.until("chunk")  # before its text has ended
    socket.send("b", "Another one.", add_timestamps=False)
    for piece in [*pieces[3:], " "]:
        socket.send("a", piece, piece != " ")
    replies += socket.until("done") + socket.until("done")
    assert_same(audio_of(replies, "a"), speech(server, TEXT).content)
    assert_same(audio_of(replies, "b"), speech(server, "Another one.").content)
    assert timed(replies, "words") == TEXT.split()
    assert all(reply["done"] == (reply["type"] == "done") and reply["status_code"] in (200, 206) for reply in replies)


def test_a_flush_or_a_delay_of_0_voices_what_is_held_and_times_count_from_the_contexts_start(socket):
    socket.send("a", "Hold on", True, flush=True, max_buffer_delay_ms=0)
    first = socket.until("flush_done")
    assert (timed(first, "words"), first[-1]["flush_id"]) == (["Hold", "on"], 1)
    socket.send("a", "One moment please.", True)
    second = socket.until("timestamps")
    socket.send("a")
    second += socket.until("done")
    assert (timed(second, "text_start"), timed(second, "text_end")) == ([7, 11, 18], [10, 17, 25])
    before, after = len(audio_of(first)) / 24000, len(audio_of(second)) / 24000
    assert before <= timed(second, "start")[0] < before + 0.2 and before + after - 0.5 < timed(second, "end")[-1]


def test_a_cancel_or_a_bad_message_ends_its_context_alone(server, socket):
    socket.send("long", "Go on. " * 2000, True)
    socket.until("chunk")
    socket.send("more", "Go on. " * 2000)
    assert "text_characters" in socket.until("error")[-1]["message"]
    socket.socket.send(json.dumps({"context_id": "long", "cancel": True}))
    assert socket.until("done")[-1]["finish_reason"] == "abort"
    eventually(lambda: server.active() == 0)
    for fields, says in [
        ({"voice": {"id": "bass"}}, "no voice 'bass'"),
        ({"output_format": {"container": "wav"}}, "must be raw"),
        ({"output_format": {"sample_rate": 7}}, "output_format.sample_rate"),
        ({"transcript": "<speak>Hi</s>"}, "SSML"),
    ]:
        socket.send("bad", **{"transcript": "Hi"} | fields)
        (error,) = socket.until("error")
        assert says in error["message"] and (error["context_id"], error["done"]) == ("bad", False)
    socket.socket.send("{")
    assert "not JSON" in socket.until("error")[0]["message"]
    for n in range(65):
        socket.send(str(n), "", True)
    assert socket.until("error")[0]["context_id"] == "64"


def test_an_emoji_that_is_cut_in_two_loses_no_word_and_warnings_come_with_done(server, socket):
    for piece in ["Please do ", "not \ud83d", "\ude00 ever ", "\ud83d take 出口."]:
        socket.send("a", piece, True)
    socket.send("a")
    replies = socket.until("done")
    assert_same(audio_of(replies), speech(server, "Please do not 😀 ever   take 出口.").content)
    assert ["出口" in warning for warning in replies[-1]["warnings"]] == [True, False]
    assert "finish_reason" not in replies[-1]


def test_a_flush_inside_a_think_block_says_what_came_before_it_and_none_of_the_block(socket):
    socket.send("a", "One moment <think>My plan is ", True, flush=True)
    assert timed(socket.until("flush_done"), "words") == ["One", "moment"]
    socket.send("a", "to bluff.</think> Hello.")
    replies = socket.until("done")
    assert (timed(replies, "words"), timed(replies, "text_start"), replies[-1].get("warnings")) == (
        ["Hello."],
        [47],
        None,
    )


def test_a_pause_inside_ssml_does_not_end_the_document(socket):
    socket.send("a", "<speak>Wait here. ", True, max_buffer_delay_ms=0)
    replies = socket.until("chunk")
    socket.send("a", "<sub alias='now'>N</sub></speak>")
    assert timed(replies + socket.until("done"), "words") == ["Wait", "here.", "N"]


@pytest.mark.parametrize(
    "hidden",
    [
        "<think>one. Two.</think>",
        "<!-- one. Two. -->",
        "<script>a = 1.</script>",
        "\n```py\nx = 1\n```\n",
        "~~old one~~",
    ],
)
def test_wherever_a_request_ends_no_hidden_text_is_said_and_no_other_is_lost(hidden):
    def said(*texts):
        readers = [Reader(find_locale("en-US")) for _ in texts]
        words = [word for reader, text in zip(readers, texts, strict=True) for word in reader.feed(text) + reader.end()]
        return [word.text for word in words if word.text]

    whole = f"Yes. {hidden} 😀 No."
    units = whole.encode("utf-16-le")
    for cut in range(10, len(units) - 6, 2):  # as JavaScript counts
        text, halves = ContextText(), (part.decode("utf-16-le", "surrogatepass") for part in (units[:cut], units[cut:]))
        released = [text.add(next(halves), last=False), text.add(next(halves), last=True)]
        assert "".join(released) == whole and said(*released) == said(whole) and not text.warnings


@pytest.mark.parametrize("lost", ['{"context_id": "a", "transcript": 7, "continue": true}', '{"context_id": "a", "tr'])
def test_a_context_that_lost_a_piece_says_no_more_and_never_done_until_its_id_is_used_afresh(socket, lost):
    socket.send("a", "Please do ", True)
    socket.socket.send(lost)
    socket.send("a", "take the pills.", True)
    socket.send("a")
    socket.send("a", "Again.")
    replies = []
    while not replies or replies[-1]["type"] != "done":
        replies.append(json.loads(socket.socket.recv(120)))
    errors = [reply["error_code"] for reply in replies if reply["type"] == "error" and reply["context_id"] == "a"]
    assert errors == ["invalid_request", "context_ended"] and timed(replies, "words") == ["Again."]


@pytest.mark.parametrize("container", ["raw", "wav"])
@pytest.mark.parametrize(
    ("encoding", "subtype"), [("s16le", "PCM_16"), ("f32le", "FLOAT"), ("mulaw", "ULAW"), ("alaw", "ALAW")]
)
def test_bytes_come_in_each_encoding_at_the_speed_and_volume_asked(server, container, encoding, subtype):
    output = {"container": container, "encoding": f"pcm_{encoding}", "sample_rate": 16000}
    body = {
        "transcript": "Hello.",
        "voice": VOICE,
        "output_format": output,
        "generation_config": {"speed": 1.5, "volume": 0.5},
    }
    raw = {"format": "RAW", "subtype": subtype, "samplerate": 16000, "channels": 1} if container == "raw" else {}
    samples, rate = soundfile.read(io.BytesIO(server.http.post("/tts/bytes", json=body).content), **raw)
    expected = np.frombuffer(speech(server, "Hello.", sample_rate=16000, speed=1.5).content, "<i2") / 65536
    assert rate == 16000 and len(samples) == len(expected) and np.corrcoef(samples, expected)[0, 1] > 0.95
    assert samples.std() == pytest.approx(expected.std(), rel=0.05)


@pytest.mark.parametrize(("format", "decode"), [("ulaw", audioop.ulaw2lin), ("alaw", audioop.alaw2lin)])
def test_the_speech_route_gives_g711_at_8_khz_with_no_header(server, format, decode):
    samples = np.frombuffer(decode(speech(server, TEXT, response_format=format).content, 2), "<i2")
    expected = np.frombuffer(speech(server, TEXT, sample_rate=8000).content, "<i2")
    np.testing.assert_allclose(samples, expected, rtol=0.05, atol=20)
    assert "8000 Hz" in speech(server, TEXT, response_format=format, sample_rate=24000).text


@pytest.mark.slow
def test_a_context_outlives_a_killed_talker(server, socket):
    socket.send("a", "It costs $3.50 today. Is", True)
    replies = socket.until("chunk")
    os.kill(server.replicas()["talker"]["pid"], signal.SIGKILL)
    socket.send("a", " that all right?")
    replies += socket.until("done")
    assert_same(audio_of(replies), speech(server, TEXT).content)
    assert timed(replies, "words") == TEXT.split()
