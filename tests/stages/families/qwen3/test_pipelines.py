"""The shipped Qwen graphs on real Ray actors, with tiny checkpoints."""

import asyncio
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import omni_reference, tiny_tts
from support.running import TESTS
from support.speech import assert_same_sound

from omni_orchestrate import Pipeline, Request
from omni_orchestrate.errors import GraphError
from omni_orchestrate.graph.graph import Graph
from omni_orchestrate.stages import RequestError

pytestmark = pytest.mark.usefixtures("cluster")

SPEECH = ["text", "codes", "audio"]
STREAM = tiny_tts.REQUESTS["1b7"]["stream"]


def launch(graph, model, chunk, extra=None, **talker):
    engine = {"prefill_chunk": chunk, "max_batch": 4, "cache_tokens": 4096}
    overrides = {f"stages.talker.{name}": value for name, value in (engine | talker).items()}
    if graph == "qwen3_omni":
        overrides |= {f"stages.thinker.{name}": value for name, value in engine.items()}
        overrides |= {"outputs.thinking": "thinker.probe", "outputs.probe": "talker.probe"}
    return Pipeline.from_yaml(
        graph, {"model": str(model), "device": "cpu", **overrides, **(extra or {})}, progress=False
    )


@pytest.fixture(scope="module")
def omni(cluster, omni_checkpoint):
    with launch("qwen3_omni", omni_checkpoint, 7) as pipeline:  # eager and with first audio, as shipped
        yield pipeline


@pytest.fixture(scope="module")
def tts_checkpoint(tmp_path_factory):
    return tiny_tts.make_tts(tmp_path_factory.mktemp("tts"))


@pytest.fixture(scope="module")
def tts(cluster, tts_checkpoint):
    with launch("qwen3_tts", tts_checkpoint, 1, mtp="deferred", first_audio=False) as pipeline:
        yield pipeline


def assert_equals_transformers(pipeline, checkpoint):
    requests = [request | {"outputs": SPEECH} for request in omni_reference.REQUESTS.values()]
    for concurrency in (len(requests), 1):
        results = pipeline.generate_many(requests, concurrency=concurrency)
        for name, result in zip(omni_reference.REQUESTS, results, strict=True):
            expected = omni_reference.answer(checkpoint, name)
            assert result.error is None
            assert (result.token_ids, result.codes.tolist()) == (expected.tokens, expected.codes), name
            assert_same_sound(result.audio, expected.audio)


def assert_is_recorded(result, name):
    frames, samples = tiny_tts.recorded_answer("1b7", name)
    assert (result.error, result.sample_rate) == (None, 24_000)
    assert (result.codes.tolist(), len(result.audio)) == (frames.tolist(), 1920 * len(frames)), name
    assert_same_sound(result.audio[:: tiny_tts.AUDIO_STRIDE], samples)


def assert_equals_the_makers(pipeline):
    requests = tiny_tts.REQUESTS["1b7"]
    for concurrency in (len(requests), 1):
        for name, result in zip(
            requests, pipeline.generate_many(requests.values(), concurrency=concurrency), strict=True
        ):
            assert_is_recorded(result, name)


def test_omni_equals_transformers_alone_and_all_at_once(omni, omni_checkpoint):
    assert_equals_transformers(omni, omni_checkpoint)


@pytest.mark.slow
@pytest.mark.parametrize(("chunk", "mtp", "first_audio"), [(1, "deferred", False), (None, "deferred", True)])
def test_omni_equals_transformers_in_the_other_modes(omni_checkpoint, chunk, mtp, first_audio):
    with launch("qwen3_omni", omni_checkpoint, chunk, mtp=mtp, first_audio=first_audio) as pipeline:
        assert_equals_transformers(pipeline, omni_checkpoint)


def test_the_probe_shows_each_rows_phase_and_codes_and_changes_nothing(omni):
    request = sampled(0, max_tokens=5, max_frames=3, text="Why not?")  # 13 rows, and nine more
    quiet, probed = omni.generate(request | {"outputs": SPEECH}), omni.generate(request)
    rows = probed.outputs["probe"]
    assert [(row.prompt_length, row.computed, row.span, row.is_prefill) for row in rows] == [
        *[(22, computed, 7, True) for computed in (0, 7, 14)],
        (22, 21, 1, True),
        (22, 22, 1, False),
        (22, 23, 1, False),
    ]
    assert [row.codes for row in rows] == [None] * 3 + quiet.codes.tolist()
    assert (probed.text, probed.codes.tolist()) == (quiet.text, quiet.codes.tolist())


def test_first_audio_comes_before_the_codecs_first_chunk_and_no_sample_comes_twice(omni, omni_checkpoint):
    request = omni_reference.REQUESTS["text"]
    request = request | {"outputs": ["audio"], "params": request["params"] | {"codec": {"chunk_frames": 25}}}
    chunks = [event.data for event in omni.stream(request)]
    assert (len(chunks), len(chunks[0])) == (2, 1920 - 555)
    assert_same_sound(np.concatenate(chunks), omni_reference.answer(omni_checkpoint, "text").audio)


def test_first_audio_is_refused_unless_the_codecs_audio_is_an_output():
    with pytest.raises(GraphError, match="Set `first_audio: false`"):
        Graph.load("qwen3_tts", {"outputs.audio": None})


def test_nothing_to_say_ends_normally_with_no_audio(omni):
    result = omni.generate({"text": "Hi.", "params": {"thinker": {"max_tokens": 1}}})
    assert (len(result.token_ids), len(result.codes), len(result.audio), result.sample_rate) == (1, 0, 0, 24_000)


def sampled(seed, max_tokens=24, max_frames=8, **fields):
    thinker = {"temperature": 1, "max_tokens": max_tokens, "ignore_eos": True}
    talker = {"temperature": 5, "top_k": 0, "max_frames": max_frames}  # so that the end code is rare
    return {
        "text": "Tell me" + " more" * (seed % 4),
        "seed": seed,
        "params": {"thinker": thinker, "talker": talker},
    } | fields


def test_sampled_requests_that_arrive_at_different_times_share_batches_and_equal_their_solo_runs(omni):
    requests, streams, speaking = [sampled(seed) for seed in range(16)], [], threading.Semaphore(0)

    def read(stream):
        pieces = {name: [] for name in [*SPEECH, "thinking", "probe"]}
        for event in stream:
            pieces[event.output].append(event.data)
            if event.output == "codes" and len(pieces["codes"]) == 1:
                speaking.release()
        return stream.result.token_ids, pieces

    with ThreadPoolExecutor(16) as pool:
        for index, request in enumerate(requests):
            if index >= 6:  # each later one arrives when another has begun to speak
                assert speaking.acquire(timeout=120)
            streams.append(pool.submit(read, omni.stream(request)))
        results = [stream.result() for stream in streams]
    for port in ("thinking", "probe"):
        sharing = Counter(row.step for _, pieces in results for row in pieces[port])
        assert 1 < max(sharing.values()) <= 4
    for request, (ids, pieces) in zip(requests, results, strict=True):
        solo = omni.generate(request)
        assert {row.batch_size for row in solo.outputs["probe"]} == {1}
        assert (ids, "".join(pieces["text"])) == (solo.token_ids, solo.text)
        assert np.concatenate(pieces["codes"]).tolist() == solo.codes.tolist()
        assert_same_sound(np.concatenate(pieces["audio"]), solo.audio)
    assert len({tuple(ids) for ids, _ in results}) == 16


def test_two_seeds_give_two_outputs_and_a_seed_on_the_thinker_does_not_seed_the_talker(omni):
    first, second = omni.generate_many([sampled(0), sampled(4)])
    assert first.token_ids != second.token_ids
    request = sampled(0) | {"seed": None}
    request["params"]["thinker"]["seed"] = 5
    first, second = omni.generate_many([request, request])
    assert first.token_ids == second.token_ids
    assert first.codes.tolist() != second.codes.tolist()


@pytest.mark.slow
def test_more_stalled_readers_than_slots_block_no_one(omni):
    request = sampled(2, max_tokens=70, max_frames=50, outputs=["codes", "thinking"])
    expected, stalled = omni.generate(request), [omni.stream(request) for _ in range(6)]
    # Each of them has held a slot in both stages, and none can end, as it has more to send than a channel holds.
    frames = [[next(event.data for event in stream if event.output == "codes")] for stream in stalled]
    assert len(expected.codes) == 50
    assert len(omni.generate(sampled(1)).codes) == 8
    assert next(replica.active_requests for replica in omni.status() if replica.stage == "talker") == 6
    for stream, first in zip(stalled, frames, strict=True):
        rest = [event.data for event in stream if event.output == "codes"]
        assert np.concatenate(first + rest).tolist() == expected.codes.tolist()


# Qwen3-TTS


def test_tts_equals_the_makers_alone_and_all_at_once(tts):
    assert_equals_the_makers(tts)


def test_an_unknown_voice_or_language_fails_that_request_alone(tts):
    voice, good, language = tts.generate_many([STREAM | {"voice": "zed"}, STREAM, STREAM | {"language": "Elvish"}])
    assert "Choose from: ryan, eric." in voice.error
    assert "Choose from: auto, english, chinese" in language.error
    assert_is_recorded(good, "stream")


def fed(pieces):
    """With no `text_mode`, which pieces imply."""
    return Request(text=pieces, language="english", params={"talker": {"temperature": 0, "max_frames": 16}})


async def slowly(pieces):
    for piece in pieces:
        await asyncio.sleep(0.01)
        yield piece


def test_text_in_pieces_gives_the_same_speech_wherever_it_is_cut(tts):
    text = STREAM["text"]
    cuts = [[text], list(text), [text[:1], "", text[1:6], text[6:]]]
    requests = [fed(iter(pieces)) for pieces in cuts] + [fed(slowly(text))]

    async def on_a_loop():
        return await asyncio.gather(tts.agenerate(fed(slowly(cuts[2]))), tts.agenerate(fed(iter(text))))

    for result in [*tts.generate_many(requests), *asyncio.run(on_a_loop())]:
        assert_is_recorded(result, "stream")


def test_a_bare_iterator_is_a_request(tts):
    (bare,) = tts.generate_many([iter(["H", "i"])])  # with some seeds, random weights talk past their budget
    (whole,) = tts.generate_many([{"text": "Hi", "seed": bare.seed, "params": {"talker": {"text_mode": "stream"}}}])
    assert bare.error_code in (None, "speech_cut") and len(bare.codes)
    assert bare.codes.tolist() == whole.codes.tolist()


def stalling(text, go_on):
    yield text[:6]
    go_on.wait(200)
    yield text[6:]


def test_more_stalled_feeders_than_slots_hold_up_no_one(tts):
    go_on = threading.Event()
    try:
        streams = [tts.stream(fed(stalling(STREAM["text"], go_on))) for _ in range(6)]
        firsts = [next(event.data for event in stream if event.output == "codes") for stream in streams]
        assert_is_recorded(tts.generate(STREAM), "stream")
    finally:
        go_on.set()
    for stream, first in zip(streams, firsts, strict=True):
        frames = [first, *(event.data for event in stream if event.output == "codes")]
        assert np.concatenate(frames).tolist() == tiny_tts.recorded_answer("1b7", "stream")[0].tolist()


@pytest.mark.slow
def test_tts_as_shipped_equals_the_makers_even_when_first_audio_is_lost(tts_checkpoint):
    uses = f"{TESTS}/support/forgetful_talker.py:ForgetfulTalker"
    with launch("qwen3_tts", tts_checkpoint, None, uses=uses) as pipeline:
        assert_equals_the_makers(pipeline)
        assert_is_recorded(pipeline.generate(STREAM | {"additional_information": {"lose_first_audio": []}}), "stream")


@pytest.mark.slow
def test_a_stalled_feeder_times_out_and_the_next_utterance_may_outlast_300_frames(tmp_path):
    go_on, model = threading.Event(), tiny_tts.make_tts(tmp_path, eos_gain=0)
    with launch("qwen3_tts", model, 7, {"limits.feed_seconds": 0.5}) as pipeline:
        with pytest.raises(RequestError, match=r"`limits\.feed_seconds`"):
            pipeline.generate(fed(stalling(STREAM["text"], go_on)))
        go_on.set()
        (result,) = pipeline.generate_many([{"text": "x" * 22, "params": {"talker": {"temperature": 0}}}])
    assert (len(result.codes), len(result.audio), result.finish_reason) == (314, 314 * 1920, "error")
    assert (result.error_code, result.ended_by) == ("speech_cut", "talker")
