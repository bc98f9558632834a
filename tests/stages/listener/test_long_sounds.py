"""The listener's windows, journal and lanes. A stand-in for Whisper names each window by its checksum."""

import io
import itertools
import tracemalloc
import zlib
from functools import cache

import numpy as np
import pytest
import soundfile
from scipy.signal import resample_poly
from support.harness import build, outcome, pieces, recorded, run, start, whole
from support.questions import QUESTIONS, spoken

from omni_orchestrate.stages import Audio, Request
from omni_orchestrate.stages.listener import cutter, whisper
from omni_orchestrate.stages.listener.stage import Listener
from omni_orchestrate.stages.loading.checkpoint import Weights

RATE = 16_000


class Checksums:
    batch_size, window_samples = 8, 30 * RATE

    def __init__(self, *_):
        self.batches, self.slices, self.tokens = [], [], self

    warm_up = check = lambda *_: None

    def language(self, name):
        return "en"

    def hearing(self, windows):
        self.batches.append(len(windows))
        for window in windows:
            self.slices.append(window)
            if window.prompt == "raise":
                raise ValueError("a bad window")
            yield
        names = [f"{zlib.crc32(window.samples.tobytes()):08x}" for window in windows]
        places = [list(range(0, len(window.samples), RATE // 2)) for window in windows]
        return [whisper.Heard(name, "en", at, [(name, 0)]) for name, at in zip(names, places, strict=True)]


@pytest.fixture
def listener(monkeypatch):
    monkeypatch.setattr(whisper, "Whisper", Checksums)
    monkeypatch.setattr(Weights, "of", lambda setup: None)
    return lambda **options: build(Listener, "none", threads=1, **options)


@cache
def talk():
    """Lone sentences, a long silence, and 50 s with no pause. Returns it with the middle of each sentence."""
    sentences = [resample_poly(spoken(text), 2, 3).astype(np.float32) for text in QUESTIONS[:3]]
    sound, middles = [], []
    for sentence, pause in zip(itertools.cycle(sentences), [2] * 14 + [70] + [0.1] * 24):
        middles.append((sum(map(len, sound)) + len(sentence) / 2) / RATE)
        sound += [sentence, np.zeros(int(pause * RATE), np.float32)]
    return np.round(np.concatenate(sound) * 32768) / 32768, middles


def asking(samples, **fields):
    soundfile.write(file := io.BytesIO(), samples, RATE, "FLOAT", format="WAV")
    part = {"type": "input_audio", "input_audio": {"data": file.getvalue()}}
    return Request(messages=[{"role": "user", "content": [part]}], **fields)


def feed(stage, job, sounds):
    for sound in sounds:
        while not stage.wants_input(job):
            assert stage.step()
        stage.receive(job, "audio", Audio(sound, RATE))
    stage.end(job, "audio")
    run(stage, job)


def test_all_speech_is_heard_once_however_it_arrives_and_wherever_a_crash_falls(listener):
    (sound, middles), stage = talk(), listener()
    run(stage, job := start(stage, asking(sound)))
    segments, journal, heard = pieces(job, "segments"), recorded(job), stage._whisper.slices
    assert all(one.end <= other.start for one, other in itertools.pairwise(segments))
    assert [sum(abs(at - one.start) < 1.5 for one in segments) for at in middles[:15]] == [1] * 15
    assert sum(np.square(window.samples).sum() for window in heard) == pytest.approx(np.square(sound).sum(), rel=1e-4)
    assert stage._whisper.batches[:3] == [2, 4, 8] and max(len(window.samples) for window in heard) <= 30 * RATE
    assert whole(job, "text") == pieces(job, "transcription")[0].text
    for count in (2, 3, len(journal)):
        stage = listener(inputs=["audio"])
        again = start(stage, inputs=["audio"], journal=journal[:count])
        feed(stage, again, np.array_split(sound, 7 * count))
        assert pieces(again, "segments") == segments
        assert len(stage._whisper.slices) == len(heard) - sum([2, 4, 8, len(heard) - 14][:count])


def test_speech_after_a_sample_that_is_not_a_number_is_heard(listener):
    stage, sound = listener(inputs=["audio"]), talk()[0][: 2 * RATE].copy()
    sound[100] = np.nan
    feed(stage, job := start(stage, inputs=["audio"]), [sound])
    assert len(pieces(job, "segments")) == 1


def test_a_job_with_no_sound_yet_has_no_work_so_its_timeline_shows_a_wait_for_input(listener):
    stage = listener(inputs=["audio"])
    job = start(stage, inputs=["audio"])
    assert not stage.has_work(job)
    stage.end(job, "audio")
    assert stage.has_work(job)


def test_memory_does_not_grow_with_the_sound(listener, monkeypatch):
    stage = listener(inputs=["audio"])
    monkeypatch.setattr(cutter, "find_speech", lambda *_: [])
    job = start(stage, inputs=["audio"])
    tracemalloc.start()
    try:
        feed(stage, job, (np.zeros(10 * RATE, np.float32) for _ in range(120)))
        assert tracemalloc.get_traced_memory()[1] < 600 * RATE * 4
    finally:
        tracemalloc.stop()
    assert pieces(job, "transcription")[0].seconds == 1200


def test_short_sounds_share_a_batch_that_goes_before_a_long_one_and_a_bad_one_fails_alone(listener):
    sound, stage = talk()[0], listener()
    long = start(stage, asking(sound[: 60 * RATE]), prompt="long")
    while not stage._whisper.slices:
        stage.step()
    assert stage.gauges().queued == 0
    shorts = [start(stage, asking(sound[: 2 * RATE + extra])) for extra in range(3)]
    while not all(job.done for job in shorts):
        stage.step()
    assert [window.prompt for window in stage._whisper.slices] == ["long", "", "", ""]
    assert stage._whisper.batches == [2, 3]
    good, bad = (start(stage, asking(sound[: 3 * RATE]), prompt=prompt) for prompt in ("", "raise"))
    run(stage, long, good, bad, *shorts)
    assert [outcome(job) for job in (long, good, bad)] == ["stop", "stop", "ValueError: a bad window"]
    assert not stage._scheduler.tasks and not stage._scheduler._batches
