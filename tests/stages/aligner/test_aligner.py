"""The aligner finds words in speech, judged by Piper's own durations."""

import json

import numpy as np
import pytest
import torch
from support.harness import build, outcome, pieces, run, start, whole

from omni_orchestrate.stages import Audio, Request, RequestError, SetupError
from omni_orchestrate.stages.aligner.alignment import best_path
from omni_orchestrate.stages.aligner.stage import Aligner
from omni_orchestrate.stages.families.piper.codec import PiperCodec
from omni_orchestrate.stages.families.piper.talker import PiperTalker

TEXT = "The old lighthouse stood at the end of a narrow road. Dr. Lee paid $3.50 for the key, and **nobody** asked why."


def test_the_best_path_is_the_one_that_ctc_loss_finds_when_one_path_dominates():
    scores = (torch.randn(30, 5, generator=torch.Generator().manual_seed(0)) * 200).log_softmax(1)
    letters = [1, 2, 2, 4, 3]
    path = best_path(scores.numpy(), letters, 0, 1e6)
    states = np.array([0, *(state for letter in letters for state in (letter, 0))])
    loss = torch.nn.functional.ctc_loss(scores, torch.tensor(letters), (30,), (5,), reduction="sum")
    assert scores[range(30), states[path]].sum().item() == pytest.approx(-loss.item(), abs=1)


@pytest.mark.parametrize(
    "vocabulary", [{"eng": {"a": 1, "|": 2}}, {"a": 1, " ": 2}, {"ж": 1, "|": 2}], ids=["MMS", "no bar", "Russian"]
)
def test_a_model_that_cannot_spell_english_is_refused_at_start_up(tmp_path, vocabulary):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["Wav2Vec2ForCTC"], "pad_token_id": 0}))
    (tmp_path / "vocab.json").write_text(json.dumps(vocabulary))
    with pytest.raises(SetupError, match="with English letters"):
        build(Aligner, tmp_path)


def feed(stage, inputs, **settings):
    job = start(stage, **settings)
    for port, data in inputs.items():
        for piece in data:
            stage.receive(job, port, piece)
            run(stage)
        stage.end(job, port)
    run(stage, job)
    assert outcome(job) == "stop"
    return job


@pytest.mark.slow
def test_its_times_agree_with_pipers_however_its_inputs_come():
    voice = "rhasspy/piper-voices"
    frames = pieces(feed(build(PiperTalker, voice), {"text": [TEXT]}, timed=True), "frames")
    spoken = feed(build(PiperCodec, voice), {"frames": frames})
    audio, expected = pieces(spoken, "audio"), whole(spoken, "words").words
    aligner = build(Aligner, "facebook/wav2vec2-base-960h")

    first = feed(aligner, {"text": [TEXT], "audio": audio})
    words = whole(first, "words").words
    assert [word.text for word in words] == TEXT.split() and len(pieces(first, "words")) > 1
    assert [TEXT[word.text_start : word.text_end] for word in words] == TEXT.split()
    errors = np.abs(
        [[one.start - other.start, one.end - other.end] for one, other in zip(words, expected, strict=True)]
    )
    assert np.median(errors, axis=0).max() < 0.06
    assert pieces(feed(aligner, {"audio": audio, "text": TEXT}), "words") == pieces(first, "words")

    cut = Audio(whole(spoken, "audio").samples[: int(expected[6].start * 22050)], 22050)
    short = feed(aligner, {"text": [TEXT], "audio": [cut]})
    assert 5 <= len(whole(short, "words").words) <= 9 and "audio ends before the text" in short.warnings[0]
    assert not pieces(feed(aligner, {"text": [], "audio": [Audio(np.zeros(0, np.float32), 8000)]}), "words")
    with pytest.raises(RequestError, match="only in English"):
        start(aligner, Request(language="Chinese"))
