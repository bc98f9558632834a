"""The verifier, on transcripts that are written here, and once on Piper's speech as Whisper hears it."""

import os
import random
import signal

import jiwer
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import harness
from support.running import TESTS, replica

from omni_orchestrate import Pipeline
from omni_orchestrate.stages import Request, RequestError, SetupError, Verdict, Word, Words
from omni_orchestrate.stages.verifier.comparison import WINDOW
from omni_orchestrate.stages.verifier.stage import Verifier

TEXT = "The ferry leaves the north pier as soon as the fog has lifted."
PASSED = Verdict(True, 1)


@pytest.fixture(scope="module")
def stage():
    return harness.build(
        Verifier,
        inputs=["text", "heard"],
        lexicon={"WHO": "World Health Organization", "Nguyen": {"phonemes": "ŋwˈɪn"}},
    )


def verify(stage, text, heard, language=None, **params):
    job = harness.start(stage, Request(text=text, language=language), own_text=True, **params)
    for port, piece in (("text", text), ("heard", heard)):
        stage.receive(job, port, piece)
        stage.end(job, port)
    harness.run(stage, job)
    assert harness.outcome(job) == "stop"
    return harness.whole(job, "verdict")


def book(words):
    chance = random.Random(0)
    return ["".join(chance.choices("bdfgklmnprst", k=2)) + chance.choice(["ana", "elo", "ur"]) for _ in range(words)]


@pytest.mark.parametrize(
    ("text", "heard"),
    [
        ("It costs $3.50.", "it costs three dollars and fifty cents"),
        ("It was nineteen eighty-four.", "It was 1984."),
        ("We sold one thousand nine hundred and eighty-four.", "We sold 1984."),
        ("In 2005 it had 105 rooms.", "In twenty oh five it had one hundred and five rooms."),
        ("Call five five five one two one two.", "Call 5,551,212."),
        ("It is twelve hundred metres, or 75 per cent.", "It is 1,200 metres or seventy-five percent."),
        ("She came twenty-first.", "She came 21st."),
        ("# The **café**\n\n- isn't [open](https://example.com/a?b=1)", "the cafe isn’t open"),
        ('<speak>Go <break time="1s"/><sub alias="north by west">NbW</sub>.</speak>', "Go north by west."),
        ("The WHO agrees.", "The World Health Organization agrees."),
        ("It has two and a half million.", "It has 2.5 million."),
        ("It is nought point five.", "It is 0.5."),
        ("It rose from five to ten percent.", "It rose from 5% to 10%."),
        ("It costs five to ten dollars.", "It costs $5 to $10."),
        ("We meet at seven.", "We meet at 7:00."),
        ("A week-end e-mail.", "A weekend email."),
        ("", ""),
    ],
)
def test_what_differs_only_in_writing_has_the_full_score(stage, text, heard):
    assert verify(stage, text, heard) == PASSED


@pytest.mark.parametrize(
    ("text", "heard", "language"),
    [
        ("It is three dollars fifty.", "It is $3.50.", None),
        ("Ask Arafat about it today.", "Ask air effect about it today.", None),
        ("It costs 50 cents a day.", "It costs fifty sense a day.", None),
        ("That is quite right, hmm.", "That is quite right.", None),
        ("Nguyen", "Win.", None),
        ('<speak><phoneme ph="ʃəvˈɔːn">Siobhan</phoneme></speak>', "Shivon", None),
        ("Es sind einundzwanzig Grad.", "Es sind 21 Grad.", "de"),
        ("今天天气很好，我们去公园。", "今天天汽很好我们去公园", "zh"),
    ],
)
def test_a_misheard_name_phonemes_and_figures_in_another_language_pass(stage, text, heard, language):
    assert verify(stage, text, heard, language).passed


@pytest.mark.parametrize(
    ("heard", "reason"),
    [
        ("The ferry leaves as soon as the fog has lifted.", 'skipped "the north pier"'),
        ("The ferry leaves the north pier north pier as soon as the fog has lifted.", 'added "north pier"'),
        ("The ferry leaves the north pier as soon as the fog has", 'cut off before "lifted"'),
        (f"{TEXT} In 1984, 2000.", 'added "in 19842000"'),
        ("The ferry mumbles a jumbled word as the fog has lifted.", 'heard "mumbles a jumbled word'),
        ("", 'cut off before "the ferry leaves'),
    ],
)
def test_a_fault_is_rejected_and_quoted(stage, heard, reason):
    verdict = verify(stage, TEXT, heard)
    assert not verdict.passed and verdict.reason.startswith(reason) and verdict.score < 1


def test_a_unit_that_is_missing_or_repeated_with_its_number_is_a_fault(stage):
    assert verify(stage, "It costs $5 a day.", "It costs 5 a day.").reason == 'skipped "dollars"'
    assert verify(stage, "It costs $5 a day.", "It costs $5, $5 a day.").reason.startswith("added")


def test_a_skip_in_chinese_and_another_word_for_a_short_text_are_rejected(stage):
    assert verify(stage, "今天天气很好，我们去公园。", "今天我们去公园", "zh").reason == 'skipped "天气很好"'
    assert verify(stage, "Yes.", "No.") == Verdict(False, 0, "the score is under 0.5")


def test_the_score_is_one_less_the_letter_error_rate_and_params_move_the_limits(stage):
    heard = "The fairy leaves the pier as soon as the fog has lifted."
    rate = jiwer.cer(*("".join(filter(str.isalpha, text)) for text in (TEXT, heard)))
    assert verify(stage, TEXT, heard) == Verdict(False, round(1 - rate, 4), 'skipped "north"')
    assert verify(stage, TEXT, heard, max_letters=5).passed
    assert not verify(stage, TEXT, heard, max_letters=5, min_score=0.9).passed


@pytest.mark.parametrize(("seconds", "reason"), [(0.02, ""), (0.2, 'added "office of"')])
def test_words_in_a_row_that_take_no_time_were_not_said(stage, seconds, reason):
    lengths = {"The": 0.1, "office": seconds, "of": seconds, "Foreign": 0.3, "Minister": 0.4, "is": 0, "in.": 0.2}
    words = [Word(text, start, start + length) for start, (text, length) in enumerate(lengths.items())]
    job = harness.start(stage)
    stage.receive(job, "text", "The Foreign Minister is in.")
    for piece in (words[:4], words[4:]):
        stage.receive(job, "words", Words(piece))
    for port in ("text", "words"):
        stage.end(job, port)
    harness.run(stage, job)
    assert harness.whole(job, "verdict") == Verdict(not reason, 0.7333 if reason else 1, reason)


@pytest.mark.parametrize("inputs", [["text"], ["text", "words", "heard"]])
def test_it_takes_one_listeners_output(inputs):
    with pytest.raises(SetupError, match="one of the inputs `words` and `heard`"):
        harness.build(Verifier, inputs=inputs)


def test_bad_ssml_is_refused(stage):
    with pytest.raises(RequestError, match="SSML"):
        verify(stage, "<speak><b></speak>", "")


@settings(max_examples=15, deadline=None, derandomize=True)
@given(at=st.integers(0, 3 * WINDOW - 2) | st.integers(WINDOW - 4, WINDOW + 2), repeats=st.booleans())
def test_two_words_are_caught_anywhere_in_a_long_text_among_misheard_ones(stage, at, repeats):
    words = book(3 * WINDOW)
    heard = [f"{word[:-1]}x" if index % 9 == 0 else word for index, word in enumerate(words)]
    assert verify(stage, " ".join(words), " ".join(heard)).passed
    heard[at : at + 2] = heard[at : at + 2] * 2 * repeats
    verdict = verify(stage, " ".join(words), " ".join(heard))
    assert not verdict.passed and verdict.score > 0.95 and ";" not in verdict.reason


def test_a_long_text_is_compared_as_it_is_heard_in_bounded_memory_however_it_is_cut(stage):
    text = " ".join(book(6000))
    heard = text[:9000] + text[9100:]
    job, most = harness.start(stage), 0
    stage.receive(job, "text", text)
    stage.end(job, "text")
    for start in range(0, len(heard), 333):
        stage.receive(job, "heard", heard[start : start + 333])
        harness.run(stage)
        intake, comparison = stage._checks[job]
        most = max(most, len(comparison.text.words) + len(comparison.heard.words) + intake.backlog)
    stage.end(job, "heard")
    harness.run(stage, job)
    assert most < 4 * WINDOW and not stage._checks
    assert harness.whole(job, "verdict") == verify(stage, text, heard) and not verify(stage, text, heard).passed


def test_speech_that_runs_away_has_a_short_reason(stage):
    verdict = verify(stage, TEXT, f"{TEXT} {' '.join(book(3000))}")
    assert verdict.score < 0.01 and verdict.reason.endswith("more") and len(verdict.reason) < 400


@pytest.mark.slow
def test_the_shipped_graph_passes_whole_speech_and_rejects_spoiled_speech_also_after_a_kill(cluster):
    spoiler = {"uses": f"{TESTS}/support/spoiler.py:spoil", "inputs": ["codec.audio"]}
    overrides = {"stages.spoiler": spoiler, "stages.listener.inputs": ["spoiler"]}
    text = "**NB:** the 21 boats cost $3.50 each, and leave the north pier as soon as the fog has lifted."
    request = {"text": text, "seed": 0, "params": {"talker": {"lexicon": {"NB": "please take note"}}}}
    with Pipeline.from_yaml("checked_tts", overrides, progress=False) as pipeline:
        whole = pipeline.generate(request)
        assert whole.verdict.passed and whole.verdict.score > 0.9 and whole.outputs["verdict"] == whole.verdict
        spoiled = request | {"additional_information": {"without_seconds": [6, 7]}}
        assert not (expected := pipeline.generate(spoiled).verdict).passed
        with pipeline.stream(spoiled) as stream:
            next(iter(stream))
            os.kill(replica(pipeline, "verifier").pid, signal.SIGKILL)
            assert [event.data for event in stream if event.output == "verdict"] == [expected]
        assert stream.result.earlier_timeline
