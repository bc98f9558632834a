"""Qwen3-TTS Base and VoiceDesign, against the recorded answers of qwen-tts."""

import numpy as np
import pytest
from support import harness
from support.speech import assert_same_sound, audio, codec, codes, speak, spoken, tts_talker
from support.tiny_csm import clip
from support.tiny_tts import AUDIO_STRIDE, OTHER_VOICES, make_tts, recorded_answer

from omni_orchestrate.stages import Request, RequestError, kit

CLONED = OTHER_VOICES["base"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: make_tts(tmp_path_factory.mktemp(kind), kind=kind) for kind in OTHER_VOICES}


@pytest.fixture(scope="module")
def talkers(models):
    return {kind: tts_talker(model, first_audio=True) for kind, model in models.items()}


@pytest.fixture(scope="module")
def voice(models):
    return codec(models["base"])


def heard(stage, job):
    decoding = harness.start(stage, inputs=["frames"], chunk_frames=3)
    for piece in harness.pieces(job, "frames"):
        stage.receive(decoding, "frames", piece)
    stage.end(decoding, "frames")
    harness.run(stage, decoding)
    return audio(decoding)


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind, requests in OTHER_VOICES.items() for name in requests]
)
def test_codes_and_audio_equal_the_makers(talkers, voice, kind, name):
    expected, sound = recorded_answer(kind, name)
    for _ in range(2):  # the second time, the voice and the codec's state after it are kept
        job = spoken(talkers[kind], OTHER_VOICES[kind][name])
        assert codes(job) == expected.tolist()
        assert_same_sound(heard(voice, job)[::AUDIO_STRIDE], sound)
    context = harness.whole(job, "frames").context
    assert bool(harness.pieces(job, "first_audio")) == (context is None)
    assert context is None or len(np.unique(context)) > 50


def test_text_in_pieces_waits_for_as_many_tokens_as_the_clip_has_frames(talkers):
    request, talker = CLONED["stream, longer than the clip"], talkers["base"]
    job = harness.start(talker, Request(**request), inputs=["text"], **request["params"]["talker"])
    for letter in request["text"]:
        talker.receive(job, "text", letter)
        harness.run(talker)
        if job.done:
            break
    assert codes(job) == recorded_answer("base", "stream, longer than the clip")[0].tolist()
    talker.remove(job)


def test_the_frame_budget_counts_no_transcript_and_a_voice_is_encoded_once(tmp_path):
    talker = tts_talker(make_tts(tmp_path, kind="base", eos_gain=0))
    request = {"text": "Hi", "reference": {"audio": clip(1.2), "text": "A rather long transcript of it."}}
    assert len(codes(spoken(talker, request))) == 50 + 12 * 2
    talker._family._voice_encoder = lambda _: pytest.fail("it was encoded again")
    assert harness.pieces(spoken(talker, request, max_frames=2), "probe")[0].computed == 32


@pytest.mark.parametrize(
    ("kind", "fields", "cause"),
    [
        ("base", {}, "no voice of its own"),
        ("base", {"reference": {"audio": clip(0.9)}}, r"`reference\.audio` is too short: it lasts 0\.9 s"),
        ("base", {"reference": {"audio": clip(30.1, rate=8000)}}, "too long"),
        ("base", {"reference": {"audio": clip(2)[:44] + bytes(96000)}}, "is silent"),
        ("base", {"reference": {"audio": clip(2)[:9000]}}, "cut off"),
        ("base", {"reference": {"audio": "https://example.com/a.wav"}}, "not fetched"),
        ("base", {"reference": {"audio": clip(1), "txt": "a"}}, "Did you mean 'text'"),
        ("voice_design", {"voice": "ryan"}, "Describe one"),
        ("voice_design", {"reference": {"audio": clip(1)}}, "cannot clone"),
    ],
)
def test_a_voice_that_cannot_be_had_is_refused_with_the_cause(talkers, kind, fields, cause):
    with pytest.raises(RequestError, match=cause):
        speak(talkers[kind], {"text": "Hi", **fields})


def test_it_conforms(models):
    kit.check_family(models["base"], [CLONED[name] for name in ("x-vector", "whole", "stream, longer than the clip")])
