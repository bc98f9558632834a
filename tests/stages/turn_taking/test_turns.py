"""Where turns begin and end, on real speech and the real detector."""

import asyncio
import random
import re

import numpy as np
import pytest
from scipy.signal import resample_poly
from support.questions import RATE, silence, spoken

from omni_orchestrate import RequestError
from omni_orchestrate.stages.turn_taking import voice_activity
from omni_orchestrate.stages.turn_taking.turns import TurnDetection, TurnDetector
from omni_orchestrate.stages.turn_taking.voice_activity import FRAME, SpeechDetector

FIRST, SECOND = "Can you tell me why", "the sky is blue?"


def marks(pieces, detection=None, verdicts=(), turns=None, sound_seconds=600):
    verdicts = iter(verdicts)

    async def has_finished(samples):
        return next(verdicts)

    async def run():
        own = turns or TurnDetector(60, sound_seconds, has_finished)
        return [mark for piece in pieces async for mark in own.push(piece, RATE, TurnDetection(**detection or {}))]

    return asyncio.run(run())


def hesitating(pause, level=0.0):
    sound = np.concatenate([silence(2), spoken(FIRST), silence(pause), spoken(SECOND), silence(5)])
    return sound + silence(len(sound) / RATE, level=level)


def times(found, kind):
    return [mark.seconds for mark in found if mark.kind == kind]


@pytest.mark.parametrize("level", [0, 0.003])
def test_a_pause_of_400_ms_begins_the_work_but_not_the_answer_however_the_sound_is_cut(level):
    found = marks([sound := hesitating(0.4, level)])
    assert re.fullmatch("started (paused resumed )+paused ended", " ".join(mark.kind for mark in found))
    end = len(sound) / RATE - 5
    assert found[0].seconds == pytest.approx(2 - 0.3, abs=0.1) and found[-1].seconds == pytest.approx(
        end + 0.55, abs=0.1
    )
    assert found[-2].seconds < end + 0.25
    again = marks(np.split(sound, sorted(random.Random(0).sample(range(len(sound)), 300))))
    assert [mark[:2] for mark in again] == [mark[:2] for mark in found]


@pytest.mark.parametrize(
    ("eagerness", "verdicts", "silences"),
    [("auto", [False, True], [0.44]), ("high", [True, False], [0.2, 2]), ("auto", [None, None], [0.5, 0.5])],
)
def test_smart_turn_is_asked_once_a_pause_and_silence_decides_without_it(eagerness, verdicts, silences):
    sound = hesitating(1)
    ends = [2 + len(spoken(FIRST)) / RATE, len(sound) / RATE - 5][-len(silences) :]
    found = marks([sound], {"type": "semantic_vad", "eagerness": eagerness}, verdicts)
    assert times(found, "ended") == pytest.approx(np.add(ends, silences) + 0.05, abs=0.1)


@pytest.mark.parametrize("level", [0, 0.003])
def test_silence_is_hardly_judged_and_not_kept(monkeypatch, level):
    judged, judge = [], voice_activity.judge
    monkeypatch.setattr(voice_activity, "judge", lambda *given: judged.append(len(given[0]) // FRAME) or judge(*given))
    turns = TurnDetector(60, 600, None)
    assert marks([silence(60, level=level)], turns=turns) == []
    assert sum(judged) < 60 and turns.held_seconds < 10.5


def test_quiet_pieces_that_wait_to_be_resampled_are_part_of_a_turn_that_the_caller_ends():
    turns = TurnDetector(60, 600, None)
    assert marks(np.split(silence(0.2), 10), turns=turns) == []
    assert len(turns.commit().samples) / 16_000 == pytest.approx(0.2, abs=0.005)


def test_a_click_is_no_turn_and_endless_speech_is_ended_at_the_limit():
    assert marks([silence(1), silence(0.02, level=0.5), silence(1)]) == []
    found = marks([np.tile(spoken(FIRST), 6)], sound_seconds=2)
    assert len(times(found, "ended")) >= 2
    assert all(end - start <= 2 for start, end in zip(times(found, "started"), times(found, "ended"), strict=False))


def test_with_no_detection_sound_past_the_limit_is_refused_and_none_is_lost():
    async def run():
        turns = TurnDetector(60, 2, None)
        assert await anext(turns.push(silence(1.5), RATE, None), None) is None
        with pytest.raises(RequestError, match="sound_seconds"):
            await anext(turns.push(silence(1), RATE, None))
        return len(turns.commit().samples) / 16_000

    assert asyncio.run(run()) == pytest.approx(1.5, abs=0.005)


def test_a_quiet_word_is_a_turn_late_in_a_call_as_it_is_at_the_start():
    words = [spoken(word) for word in ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "no")]
    # A faint caller, on a telephone line that sends pure silence between the words.
    turns = [np.r_[resample_poly(resample_poly(word, 1, 3), 3, 1) * 0.03, silence(1.5)] for word in words]
    assert [len(times(marks([turn]), "ended")) for turn in turns] == [1] * 10
    assert len(times(marks(turns * 2), "ended")) == 20


def test_skipping_the_silence_between_words_hardly_changes_what_the_detector_finds():
    words = [np.r_[spoken(word), silence(0.7)] for word in ("four", "one", "five", "five", "nine", "two")]
    frames = np.concatenate(words).astype(np.float32)[::3].repeat(2)  # at 16 kHz, and as dull as a telephone
    skipping, judging = SpeechDetector(), SpeechDetector()
    gaps = []
    for frame in frames[: len(frames) // FRAME * FRAME].reshape(-1, FRAME):
        probability = judging.step(frame)
        if frame.any():
            gaps.append(abs(skipping.step(frame) - probability))
        else:
            skipping.skip(frame)
    assert np.mean(gaps) < 0.01
