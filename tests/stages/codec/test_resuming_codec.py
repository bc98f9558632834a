"""A codec that starts in mid-stream gives the rest of an undisturbed decode, from only the context that it needs."""

import json

import numpy as np
import pytest
from support import harness, one_codebook
from support.released import released_tts
from support.speech import assert_same_sound, audio, codec
from support.tiny_csm import make_csm
from support.tiny_tts import make_tts

from omni_orchestrate.stages import Frames
from omni_orchestrate.stages.codec import streaming

FRAMES = 60


@pytest.fixture(autouse=True)
def _short_steps(monkeypatch):
    """So that a context takes several steps, as a released model's does."""
    monkeypatch.setattr("omni_orchestrate.stages.codec.stage.LONGEST_CHUNK", 3)


def shorten_window(file, section):
    """So that the codec looks back by less than `FRAMES`."""
    config = json.loads(file.read_text())
    config[section]["sliding_window"] = 6
    file.write_text(json.dumps(config))


@pytest.fixture(scope="module", params=["qwen3-tts", "qwen3-omni", "mimi", "look-ahead"])
def stage(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("codec")
    if request.param == "look-ahead":
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(streaming, "find_family", lambda *_: one_codebook.Codec)
            return codec(one_codebook.MODEL, weights="random")
    if request.param == "mimi":
        return codec(make_csm(folder))
    if request.param == "qwen3-tts":
        shorten_window(make_tts(folder) / "speech_tokenizer/config.json", "decoder_config")
    else:
        for file in request.getfixturevalue("omni_checkpoint").iterdir():
            (folder / file.name).write_bytes(file.read_bytes())
        shorten_window(folder / "config.json", "code2wav_config")
    return codec(folder)


def speech(stage, frames=FRAMES):
    vocoder = stage._vocoder
    return np.random.default_rng(0).integers(0, vocoder.codebook_size, (frames, vocoder.codebooks))


def start(stage, pieces, sample=0):
    job = harness.start(stage, inputs=["frames"], output_starts={"audio": sample})
    for piece in pieces:
        while not stage.wants_input(job):
            assert stage.step()
        stage.receive(job, "frames", piece)
    stage.end(job, "frames")
    return job


@pytest.mark.parametrize("context", [0, 7], ids=["plain", "cloned"])
def test_the_rest_equals_an_undisturbed_decode_from_any_sample(stage, context):
    codes = speech(stage)
    whole = [Frames(codes[context:], codes[:context])]
    singly = [Frames(codes[context:][:1], codes[:context]), *(Frames(frame[None]) for frame in codes[context + 1 :])]
    harness.run(stage, job := start(stage, whole))
    length = len(expected := audio(job))
    samples = [1, length // 7, length * 4 // 5, length - 1, length]
    jobs = [start(stage, singly if index % 2 else whole, sample) for index, sample in enumerate(samples)]
    harness.run(stage, *jobs)
    for job, sample in zip(jobs, samples, strict=True):
        assert harness.outcome(job) == "stop"
        assert_same_sound(np.concatenate([expected[:sample], audio(job)]), expected)


def test_an_old_stream_costs_no_more_than_a_young_one(stage, monkeypatch):
    def columns(frames):
        counts.clear()
        sample = (frames - 1) * round(vocoder.frame_seconds * vocoder.sample_rate) - vocoder.late
        harness.run(stage, start(stage, [Frames(speech(stage, frames))], sample))
        return sum(counts)

    vocoder, counts = stage._vocoder, []
    vocoder.seek(0, 0)
    counted = [lambda x, at, layer=layer: counts.append(x.shape[1]) or layer(x, at) for layer in vocoder._layers]
    monkeypatch.setattr(vocoder, "_layers", counted)
    assert 0 < columns(22_500) == columns(125)


@pytest.mark.parametrize("frames", [0, 10])
def test_a_stream_that_comes_back_shorter_fails_aloud(stage, frames):
    with pytest.raises(ValueError, match="fewer frames than it had before"):
        start(stage, [Frames(speech(stage, frames))] if frames else [], 10**6)


def test_the_released_qwen_codec_runs_its_costly_layers_on_few_frames(tmp_path):
    contexts = codec(released_tts(tmp_path), device="meta", weights="random")._vocoder._reach.layers
    assert contexts[0] - contexts[3] == 2 + 8 * 71  # one convolution, and eight windows
    assert contexts[3] <= 11 and contexts[-1] == 1
