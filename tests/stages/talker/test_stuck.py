"""The watch for silences and loops, and what the talker does about them, on a tiny Qwen3-TTS that never ends."""

import numpy as np
import pytest
from support import harness, tiny_tts
from support.harness import outcome, pieces, playing, recorded, run
from support.running import TESTS
from support.speech import SMALL, codes, speak, spoken
from support.stuck_talker import StuckTalker

from omni_orchestrate import Pipeline, StageError
from omni_orchestrate.stages.talker.stuck import StuckWatch

FRAMES = 40
PARAMS = {"stuck_seconds": 1.3, "max_frames": FRAMES, "temperature": 5}
STUCK_AT = 24  # after 6 frames of speech: the first check with a whole window of silence
SILENCE, LOOP = [7], [1, 2, 3, 4, 5, 6]


def speech(frames, seed=0):
    return np.random.default_rng(seed).integers(10, 2048, frames).tolist()


def silence(frames):
    return np.random.default_rng(0).choice([1, 2, 3], frames, p=[0.8, 0.1, 0.1]).tolist()


def first_alarm(first_codes):
    watch = StuckWatch(5, 0.08)
    alarms = ((watch.check(first_codes[:count]), count) for count in range(len(first_codes) + 1))
    return next(((kind, count) for kind, count in alarms if kind), None)


@pytest.mark.parametrize("before", [0, 13, 100])
def test_a_silence_is_noticed_within_a_second_of_its_limit(before):
    kind, frame = first_alarm(speech(before) + silence(200))
    assert kind == "silence" and 4.5 < (frame - before) * 0.08 < 6


@pytest.mark.parametrize("period", [5, 8, 31, 32, 62])
def test_a_loop_is_noticed_by_its_third_copy_although_some_codes_stray(period):
    looped = np.resize(speech(period, 1), 400)
    looped[::23] = speech(18, 2)
    kind, frame = first_alarm(speech(50) + looped.tolist())
    assert kind == "loop" and (frame - 50) * 0.08 < max(8, 4 * period * 0.08, 13 * (period > 31))


@pytest.mark.parametrize("period", [9, 25, 50])
def test_a_loop_in_which_a_sixth_of_the_codes_stray_is_noticed_later(period):
    looped = np.where(np.random.default_rng(3).random(400) < 1 / 6, speech(400, 2), np.resize(speech(period, 1), 400))
    kind, frame = first_alarm(speech(50) + looped.tolist())
    assert kind == "loop" and (frame - 50) * 0.08 < 15


@pytest.mark.parametrize(
    "first_codes",
    [
        speech(2000),
        [code for seed in range(10) for code in speech(5, seed) + silence(37)],
        [code for seed in range(10) for code in speech(5, seed) + [1] * 37],
        speech(20) + speech(50, 1) * 2 + speech(50, 2),
        speech(20) + speech(62, 1) * 2 + speech(150, 2),
        speech(20) + silence(55) + speech(6, 1) * 3 + silence(55) + speech(20, 2),
        speech(20) + speech(6, 1) * 8 + speech(50, 2),
    ],
    ids=["speech", "pauses of 3 s", "digital silence", "said twice", "5 s said twice", "3 words", "a word 8 times"],
)
def test_pauses_and_repeats_that_end_raise_no_alarm(first_codes):
    assert first_alarm(first_codes) is None


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_tts.make_tts(tmp_path_factory.mktemp("tts"), eos_gain=0)


@pytest.fixture(scope="module", params=[{"mtp": "eager", "overlap": True}, {"mtp": "deferred"}], ids=str)
def talker(request, model):
    return harness.build(StuckTalker, model, ["text"], first_audio=True, **SMALL | request.param)


def ask(seeds, loop=SILENCE, **params):
    return {"text": "Hello.", "params": {"talker": PARAMS | params | {"stuck_seeds": seeds, "loop": loop}}}


def failure(job):
    return job.outbox[-1][1].failure


@pytest.mark.parametrize(("loop", "kind"), [(SILENCE, "silence"), (LOOP, "loop")])
def test_a_stream_that_is_stuck_ends_early_and_is_not_made_again(talker, loop, kind):
    job = spoken(talker, ask(1, loop), playback=playing())
    assert (len(pieces(job, "frames")), len(pieces(job, "first_audio")), job.warnings) == (STUCK_AT, 1, [])
    assert (
        failure(job).code == "speech_stuck"
        and f"cut at 1.9 s, because it was stuck in a {kind}" in failure(job).message
    )
    again = spoken(talker, ask(1, loop), playback=playing(), journal=recorded(job))
    assert (codes(again), failure(again)) == (codes(job), failure(job))


def test_a_reply_that_nobody_plays_is_made_again_as_its_next_seed_would_make_it(talker):
    jobs = [speak(talker, ask(seeds), seed=5) for seeds in (0, 1, 2, 3)]
    seeds = [set() for _ in jobs]
    while talker.step():
        for job, own in zip(jobs, seeds, strict=True):
            own.add(talker._sequences[job].seed)
    run(talker, *jobs)
    assert [len(own) for own in seeds] == [1, 2, 3, 3]
    assert [(outcome(job), len(codes(job)), len(job.warnings)) for job in jobs] == [
        *[("length", FRAMES, 0), ("length", FRAMES, 1), ("length", FRAMES, 1)],
        ("error", STUCK_AT, 1),
    ]
    (second,) = seeds[1] - seeds[0]
    assert codes(jobs[1]) == codes(spoken(talker, ask(0, stuck_seconds=0), seed=second)) != codes(jobs[0])
    assert not any(pieces(job, "first_audio") for job in jobs) and not talker.gauges().cache_use


def test_from_any_point_of_its_journal_a_reply_that_is_made_again_gives_the_same_frames(talker):
    original = spoken(talker, ask(1))
    journal = recorded(original)
    assert (journal.index("retry"), journal.index("sent")) == (STUCK_AT, STUCK_AT + 1 + FRAMES)
    cuts = [5, STUCK_AT, STUCK_AT + 1, STUCK_AT + 20, len(journal) - 1, len(journal)]
    run(talker, *(jobs := [speak(talker, ask(1), journal=journal[:cut]) for cut in cuts]))
    for job in jobs:
        assert (codes(job), len(recorded(job)), job.warnings) == (codes(original), len(journal), original.warnings)


def test_frames_that_were_sent_before_a_crash_are_never_followed_by_another_seeds(talker):
    sent = [*recorded(spoken(talker, ask(1)))[:10], "sent"]  # as if other rounding had ended the speech there
    job = spoken(talker, ask(1), journal=sent)
    assert (len(codes(job)), failure(job).code, "retry" in recorded(job)) == (STUCK_AT, "speech_stuck", False)


def test_greedy_speech_is_watched_but_not_made_again_and_max_frames_alone_turns_the_watch_off(talker):
    settings = [{"temperature": 0}, {"stuck_retries": 0}, {"stuck_seconds": None, "max_frames": 80}]
    settings += [{"stuck_seconds": None, "max_frames": None, "stuck_retries": 0}]
    run(talker, *(jobs := [speak(talker, ask(1, **params)) for params in settings]))
    assert [(outcome(job), len(pieces(job, "frames"))) for job in jobs] == [
        *[("error", STUCK_AT)] * 2,
        ("length", 80),
        ("error", 72),
    ]


@pytest.mark.slow
def test_a_talker_that_is_killed_while_it_makes_a_reply_again_gives_the_same_audio(cluster, model, tmp_path):
    uses = f"{TESTS}/support/stuck_talker.py:StuckTalker"
    overrides = {"model": str(model), "device": "cpu", "stages.talker.uses": uses, "stages.talker.cache_tokens": 4096}
    with Pipeline.from_yaml("qwen3_tts", overrides, progress=False) as pipeline:
        (fuse := tmp_path / "fuse").touch()
        expected, result = (pipeline.generate(ask(1, fuse=file) | {"seed": 1}) for file in (None, str(fuse)))
        assert result.earlier_timeline and (result.codes.tolist(), len(result.codes)) == (
            expected.codes.tolist(),
            FRAMES,
        )
        np.testing.assert_allclose(result.audio, expected.audio, atol=1e-4)
        (stuck,) = pipeline.generate_many([ask(3)])
        assert (stuck.finish_reason, stuck.ended_by, len(stuck.audio)) == ("stuck", "talker", STUCK_AT * 1920)
        with pytest.raises(StageError, match="stuck in a silence"):
            list(pipeline.stream(ask(1)))
