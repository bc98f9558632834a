"""The shipped graphs behind a real server."""

import asyncio
import base64
import io
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from PIL import Image
from scipy.io import wavfile
from scipy.signal import resample_poly
from support.calling import calling, sound_of
from support.questions import spoken
from support.serving import Server, decode, eventually

from omni_orchestrate import Pipeline

TEXT = "The sky is blue. The grass is green."


@pytest.fixture(scope="module")
def piper(cluster, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("piper"), "piper_tts") as server:
        yield server


@pytest.fixture(scope="module", params=["fixed chunks", "as shipped"])
def piper_within(request, cluster, tmp_path_factory):
    """A server, and by how many steps of 16 bits two answers may differ. Chunks that follow slack change rounding."""
    if request.param == "as shipped":
        yield request.getfixturevalue("piper"), 1
        return
    with Server(tmp_path_factory.mktemp("fixed"), "piper_tts", "--set=stages.codec.first_chunk=192") as server:
        yield server, 0


def distance(one, other):
    assert len(one) == len(other)
    return np.abs(np.frombuffer(one, "<i2").astype(int) - np.frombuffer(other, "<i2")).max()


def speech(server, text, seed=1):
    options = {"model": "gpt-4o-mini-tts", "voice": "alloy", "response_format": "pcm", "extra_body": {"seed": seed}}
    return server.openai.audio.speech.with_streaming_response.create(input=text, **options)


def whole(server, text, seed=1):
    with speech(server, text, seed) as reply:
        return reply.read()


def test_piper_over_http_is_the_pipelines_audio_at_24_khz(piper):
    with Pipeline.from_yaml("piper_tts", progress=False) as pipeline:
        result = pipeline.generate({"text": TEXT, "seed": 1})
    expected, heard = resample_poly(result.audio, 160, 147), decode(whole(piper, TEXT), "pcm")
    assert result.sample_rate == 22050 and abs(len(heard) - len(expected)) <= 1
    assert np.corrcoef(heard[: len(expected) - 1], expected[:-1])[0, 1] > 0.999


def test_a_voice_that_piper_lacks_gets_the_list(piper):
    with pytest.raises(openai.BadRequestError, match=r"ljspeech.*alloy"):
        piper.openai.audio.speech.create(model="tts-1", voice="bass", input=TEXT)


@pytest.mark.slow
def test_a_killed_piper_codec_leaves_a_stream_unchanged(piper_within):
    piper, steps = piper_within
    pid = piper.replicas()["codec"]["pid"]
    with speech(piper, " ".join([TEXT] * 8)) as reply:
        os.kill(pid, signal.SIGKILL)
        heard = reply.read()
    eventually(lambda: piper.replicas()["codec"]["restarts"] == 1)
    assert distance(heard, whole(piper, " ".join([TEXT] * 8))) <= steps


@pytest.mark.slow
def test_32_piper_clients_of_which_half_leave_do_not_disturb_each_other(piper_within):
    piper, steps = piper_within

    def client(n):
        with speech(piper, f"Number {n}." if n % 2 else "Go on. " * 500, n) as reply:
            return reply.read() if n % 2 else reply.headers["x-request-id"]

    with ThreadPoolExecutor(32) as pool:
        outcomes = list(pool.map(client, range(32)))
    assert {piper.timeline(id)["finish_reason"] for id in outcomes[::2]} == {"abort"}
    eventually(lambda: piper.active() == 0)
    assert max(distance(outcomes[n], whole(piper, f"Number {n}.", n)) for n in range(1, 32, 2)) <= steps


@pytest.fixture(scope="module")
def omni(cluster, endless_omni_checkpoint, tmp_path_factory):
    settings = [f"model={endless_omni_checkpoint}", "stages.thinker.params.max_tokens=6"]
    settings += ["stages.talker.params.max_frames=5", "stages.talker.threads=1", "stages.codec.threads=1"]
    settings += ["stages.codec.params.chunk_frames=[1, 2, 4]"]  # fixed, so that answers are equal to the byte
    arguments = [f"--set={setting}" for setting in settings]
    with Server(tmp_path_factory.mktemp("omni_server"), "qwen3_omni", *arguments) as server:
        yield server


def ask(server, content, **options):
    return server.openai.chat.completions.create(
        model="any", messages=[{"role": "user", "content": content}], **options
    )


@pytest.mark.slow
def test_omni_hears_and_speaks_the_same_whole_and_streamed_within_the_graphs_limits(omni):
    wavfile.write(file := io.BytesIO(), 16000, np.sin(np.arange(8000, dtype=np.float32)))
    wav = file.getvalue()
    assert omni.openai.models.retrieve("any").takes_sound is True
    sound = [{"type": "input_audio", "input_audio": {"data": base64.b64encode(wav).decode(), "format": "wav"}}]
    options = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}, "seed": 3}
    options |= {"max_completion_tokens": 500, "extra_body": {"params": {"talker": {"max_frames": 500}}}}
    reply = ask(omni, sound, **options)
    (choice,) = reply.choices
    assert (choice.finish_reason, reply.usage.completion_tokens) == ("length", 6) and reply.usage.prompt_tokens > 6
    assert 4 * 1920 < len(base64.b64decode(choice.message.audio.data)) // 2 <= 5 * 1920
    deltas = [chunk.to_dict()["choices"][0]["delta"]["audio"] for chunk in ask(omni, sound, stream=True, **options)]
    assert "".join(delta.get("data", "") for delta in deltas) == choice.message.audio.data
    assert "".join(delta.get("transcript", "") for delta in deltas) == choice.message.audio.transcript


@pytest.mark.slow
def test_omni_holds_a_call_and_hears_the_earlier_turn_again(omni):
    async def two_turns():
        async with calling(omni.url) as call:
            for _ in range(2):
                await call.say(spoken("How far away is the moon?"))
                events = await call.until("response.done")
                assert len(sound_of(events)) == 5 * 1920 - 555
                yield events[-1]["response"]["usage"]["input_tokens"]

    async def counts():
        return [count async for count in two_turns()]

    first, second = asyncio.run(counts())
    assert 13 * 2 < first < second / 2 + 3  # a second of sound takes 13 positions


@pytest.mark.slow
def test_a_text_only_request_leaves_the_talker_and_the_codec_idle(omni):
    reply = ask(omni, "Hello", max_tokens=2)
    assert reply.usage.completion_tokens == 2 and reply.choices[0].message.audio is None
    assert {span["stage"] for span in omni.timeline(reply._request_id)["spans"]} == {"thinker"}


@pytest.mark.slow
def test_no_message_makes_the_server_read_a_file_or_fetch_a_url(omni, tmp_path):
    Image.new("RGB", (64, 64)).save(path := tmp_path / "picture.png")
    for picture, says in [
        ({"path": str(path)}, "required"),
        ({"url": "", "path": str(path)}, "empty"),
        ({"url": str(path)}, "base64"),
        ({"url": path.as_uri()}, "not fetched"),
        ({"url": f"{omni.url}/page/icon.svg"}, "not fetched"),
    ]:
        with pytest.raises(openai.BadRequestError, match=says):
            ask(omni, [{"type": "image_url", "image_url": picture}])
    inline = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
    assert ask(omni, [{"type": "image_url", "image_url": {"url": inline}}]).usage.completion_tokens == 6


@pytest.mark.slow
def test_voice_chat_answers_aloud_through_the_sdks_stream_helper(cluster, tmp_path):
    with Server(tmp_path, "voice_chat", "--set", "stages.thinker.model=HuggingFaceTB/SmolLM2-135M-Instruct") as server:
        with server.openai.chat.completions.stream(
            model="gpt-audio",
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            modalities=["text", "audio"],
            audio={"voice": "alloy", "format": "pcm16"},
            stop=".",
        ) as stream:
            audio = stream.get_final_completion().choices[0].message.audio
        heard = decode(base64.b64decode(audio.data), "pcm")
        assert "Paris" in audio.transcript and 1 < len(heard) / 24000 < 6 and heard.std() > 0.01
        assert "France" not in server.log
        assert server.openai.models.retrieve("any").takes_sound is False
        with pytest.raises(openai.BadRequestError) as refusal:
            ask(server, "word " * 9000)
        assert refusal.value.code == "context_length_exceeded"


@pytest.mark.slow
def test_embed_puts_texts_of_like_meaning_closest(cluster, tmp_path):
    with Server(tmp_path, "embed") as server:
        texts = ["A cat sleeps.", "A kitten is napping.", "Interest rates rose."]
        reply = server.openai.embeddings.create(model="text-embedding-3-small", input=texts)
    cat, kitten, rates = (np.array(item.embedding) for item in reply.data)
    assert cat @ cat == pytest.approx(1, abs=1e-5) and cat @ kitten > cat @ rates + 0.3
    assert reply.usage.prompt_tokens > 10


def test_word_times_follow_the_routes_speed_and_what_is_left_out_is_reported(piper):
    def post(**fields):
        body = {"input": "SQL costs $5 出口.", "seed": 1, "response_format": "pcm", "word_timestamps": True}
        return piper.http.post("/v1/audio/speech", json=body | fields)

    slow, fast = post().json(), post(speed=2).json()
    assert [word["text"] for word in slow["words"]] == ["SQL", "costs", "$5"] and "出口" in slow["warnings"][0]
    assert [(word["text_start"], word["text_end"]) for word in fast["words"]] == [(0, 3), (4, 9), (10, 12)]
    assert [2 * word["end"] for word in fast["words"]] == pytest.approx([w["end"] for w in slow["words"]], abs=0.002)
    assert len(base64.b64decode(fast["audio"])) / 48000 == pytest.approx(fast["duration"], abs=1e-3)
    events = [json.loads(line[6:]) for line in post(speed=2, stream_format="sse").text.split("\n\n") if line]
    assert (events[0]["words"], events[-1]["warnings"]) == (fast["words"], slow["warnings"])
    assert json.loads(post(word_timestamps=False, stream=False).headers["x-warnings"]) == slow["warnings"]
    longer = post(params={"talker": {"lexicon": {"SQL": "structured query language, as they say"}}}).json()
    assert longer["words"][0]["end"] > slow["words"][0]["end"] + 0.5
    assert post(input="<speak>Hi</s>").status_code == 400
