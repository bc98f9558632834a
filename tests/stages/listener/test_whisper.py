"""Whisper on batches of windows, against transformers' own, on the real openai/whisper-base."""

from functools import cache, partial

import numpy as np
import pytest
import torch
from scipy.signal import resample_poly
from support import listening
from support.harness import hear_windows
from support.questions import spoken

from omni_orchestrate.stages import RequestError
from omni_orchestrate.stages.listener.hallucinations import Repetition, echoed_words, find_repetition
from omni_orchestrate.stages.listener.whisper import Whisper
from omni_orchestrate.stages.listener.whisper import Window as FullWindow
from omni_orchestrate.stages.listener.whisper_decoder import TorchBatch
from omni_orchestrate.stages.listener.word_times import group_words
from omni_orchestrate.stages.loading.checkpoint import Checkpoint, Weights

RATE = 16_000
QUESTION, LONGER = "What is the capital of France?", "The bridge was closed for repairs, so we took the longer road."

Window = partial(FullWindow, pad_seconds=15)


@cache
def whisper(quantization):
    return Whisper(Weights(Checkpoint(listening.MODEL), torch.device("cpu"), torch.float32), quantization)


def said(*texts, voice="ljspeech"):
    margin = np.zeros(RATE * 3 // 10, np.float32)
    return np.concatenate([margin, *(np.r_[resample_poly(spoken(text, voice), 2, 3), margin] for text in texts)])


def hear(samples, **settings):
    return hear_windows(whisper("int8"), [Window(samples, **settings)])[0]


def mixed():
    """Windows of different lengths and openings, which end at different steps."""
    return [
        Window(said(QUESTION), "en", prompt="Paris, Lyon"),
        Window(np.zeros(RATE, np.float32)),
        Window(said(LONGER, QUESTION, LONGER, "Thank you very much.", LONGER)),
        Window(said(LONGER), "en", prefix="The bridge"),
    ]


@pytest.mark.slow
def test_float32_gives_the_tokens_of_transformers_with_a_prompt_and_in_translation():
    processor, model = listening._whisper()
    windows = [FullWindow(said(LONGER), "en", "Roadworks, detour."), FullWindow(said(QUESTION), "de", task="translate")]
    for window, heard in zip(windows, hear_windows(whisper("none"), windows), strict=True):
        prompt = {"prompt_ids": processor.get_prompt_ids(window.prompt, return_tensors="pt")} if window.prompt else {}
        inputs = processor(window.samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True)
        assert heard.ids == model.generate(**inputs, **prompt, language=window.language, task=window.task)[0].tolist()


@pytest.mark.parametrize("quantization", [pytest.param("none", marks=pytest.mark.slow), "int8"])
def test_a_window_is_heard_to_the_same_bits_in_a_batch_and_between_the_slices_of_another(quantization):
    model, windows = whisper(quantization), mixed()
    together, alone = model.hearing(windows), []
    for window in windows:
        next(together)
        alone += hear_windows(model, [window])
    with pytest.raises(StopIteration) as done:
        while True:
            next(together)
    assert done.value.value == alone
    assert [heard.text for heard in alone[:2]] == [QUESTION, ""]


@pytest.mark.slow
def test_int8_and_the_joint_batch_of_a_gpu_hear_what_float32_does(monkeypatch):
    model, windows = whisper("none"), mixed()
    exact = hear_windows(model, windows)
    decoder = model._decoder(15)
    monkeypatch.setattr(decoder, "batch", lambda lengths: TorchBatch(decoder, lengths, is_joint=True))
    for joint, int8, heard in zip(
        hear_windows(model, windows), hear_windows(whisper("int8"), windows), exact, strict=True
    ):
        assert (joint.words, joint.logprob) == (heard.words, pytest.approx(heard.logprob, abs=1e-4))
        assert (int8.text, int8.logprob) == (heard.text, pytest.approx(heard.logprob, abs=0.03))
        assert np.median([abs(a[1] - b[1]) for a, b in zip(int8.words, heard.words, strict=True)] or [0]) < RATE / 20


def test_windows_of_two_paddings_share_the_encoder_and_each_is_heard_as_it_is_alone():
    model, windows = whisper("int8"), [kind(said(QUESTION), "en") for kind in (Window, FullWindow, Window)]
    short, full, again = hear_windows(model, windows)
    assert [short, full] == [hear_windows(model, [window])[0] for window in windows[:2]] and short == again
    assert short.text == full.text == QUESTION and short.logprob != full.logprob
    assert [model._decoder(window.pad_seconds).weights.bits for window in windows] == [8, 16, 8]


def test_a_prefix_is_kept_and_its_words_have_their_times():
    free, forced = (hear(said(LONGER), language="en", prefix=prefix) for prefix in ("", "The Bridge was"))
    assert forced.text.startswith("The Bridge was closed")
    assert [start for _, start in forced.words] == pytest.approx([start for _, start in free.words], abs=RATE / 5)


def test_a_prompt_gives_the_spelling_and_is_not_echoed_over_noise():
    sound, prompt = said("Please call Shivawn Kowalchick today."), "Siobhan Kowalczyk, Kubernetes, Grafana"
    assert "Siobhan Kowalczyk" not in hear(sound, language="en").text
    assert "Siobhan Kowalczyk" in hear(sound, language="en", prompt=prompt).text
    noises = [np.random.default_rng(0).normal(0, level, RATE).astype(np.float32) for level in (0, 0.1)]
    assert [hear(noise, language="en", prompt=prompt).text for noise in noises] == ["", ""]


def test_noise_gives_no_words_on_a_model_that_cannot_tell_silence(monkeypatch):
    model, silence = whisper("int8"), Window(np.zeros(RATE, np.float32), "en")
    monkeypatch.setattr(model.tokens, "no_speech", 0)  # an id whose probability is near 0, as in large-v3-turbo
    monkeypatch.setattr(model, "_tells_silence", True)
    assert hear_windows(model, [silence])[0].text
    model.warm_up(15)
    assert [heard.text for heard in hear_windows(model, [silence, Window(said("Yes."), "en")])] == ["", "Yes."]


def test_words_of_the_prompt_that_are_really_said_are_kept():
    assert hear(said(QUESTION), language="en", prompt=QUESTION).text == QUESTION
    assert (echoed_words("Six, seven!", "five six seven"), echoed_words("six", "sixty"), echoed_words("", "")) == (
        2,
        0,
        0,
    )
    assert [echoed_words(text, "It was, it was shut.") for text in ("It was shut", "Was, was shut", "shut it")] == [
        3,
        3,
        0,
    ]


def test_a_prompt_is_text_and_has_limits():
    model = whisper("int8")
    assert max(model.tokens.encode("<|endoftext|><|de|><|0.00|> \ud800\0")) < model.tokens.end
    assert "only the last 223" in model.tokens.check(long := "word " * 300, "transcribe")
    assert listening.word_error_rate([QUESTION], [hear(said(QUESTION), language="en", prompt=long).text]) == 0
    with pytest.raises(RequestError, match="the most is 16,384"):
        model.tokens.check("a" * 20_000, "transcribe")


@pytest.mark.parametrize(
    ("written", "longest", "count"),
    [(" 大家好 我们今天用 Python 写一个很小的程序", 6, None), ("안녕하세요 여러분", 5, 2)],
)
def test_chinese_is_timed_by_the_token_after_a_space_too_and_korean_by_the_word(written, longest, count):
    tokens = whisper("int8").tokens
    ids = tokens._tokenizer.encode(written, add_special_tokens=False).ids
    words = [word for word, _ in group_words(ids, tokens.decode)]
    assert "".join(words) == written.replace(" ", "")
    assert max(map(len, words)) == longest and count in (None, len(words))


def test_a_browsers_tag_names_a_language_for_which_whisper_has_another_code():
    assert [whisper("int8").tokens.language(tag) for tag in ("nb-NO", "fil", "jv_ID")] == ["no", "tl", "jw"]


def test_a_clear_language_replaces_the_usual_one():
    assert hear(said(LONGER), usual_language="fr")[:2] == (LONGER, "en")


def test_a_loop_does_not_reach_the_caller(monkeypatch):
    """The decoder is made to repeat the first sentence for ever, as a wrong language can make it."""
    model, sound = whisper("int8"), said("Good morning.")
    ids, allowed, steps = model.tokens.encode("Good morning."), model.tokens.allowed, []

    def repeating(logits, is_first):
        steps[:] = [] if is_first[0] else [*steps, 1]
        return allowed(logits, is_first).index_fill(1, torch.tensor(ids[len(steps) % len(ids)]), 1)

    monkeypatch.setattr(model.tokens, "allowed", repeating)
    assert hear_windows(model, [Window(sound, "en")])[0].text == "Good morning."


@pytest.mark.parametrize(
    ("ids", "tenths", "expected"),
    [
        ([8, 0] * 6, [3] * 12, Repetition(2, is_certain=True)),
        ([8, 0] * 2, [3, 4, 99, 99], Repetition(2, is_certain=False)),  # 99 is in the padding
        ([5] * 7, [1, 4, 7, 10, 13, 16, 19], None),  # a telephone number
        ([5] * 7, [1, 4, 7, 7, 7, 7, 7], Repetition(3, is_certain=True)),
        ([1] + [2, 3] * 4, [1] + [5] * 8, None),  # 1,000,000,000,000
        (list(range(9)) * 3, list(range(9)) * 3, Repetition(9, is_certain=True)),
    ],
)
def test_only_copies_that_the_sound_does_not_have_are_a_loop(ids, tenths, expected):
    assert find_repetition(ids, [tenth * RATE // 10 for tenth in tenths], 3 * RATE) == expected
