"""Mimi on its released weights, with real speech of over 10 s, which is longer than its attention window."""

import os
import signal

import numpy as np
import pytest
import torch
import transformers
import yaml
from support import harness
from support.listening import transcribe, word_error_rate
from support.questions import QUESTIONS, RATE, spoken
from support.running import replica
from support.speech import audio, codec

from omni_orchestrate import Pipeline
from omni_orchestrate.stages import Frames, kit
from omni_orchestrate.stages.families.mimi.config import MimiConfig
from omni_orchestrate.stages.families.mimi.encoder import MimiEncoder

pytestmark = pytest.mark.slow

MIMI = "kyutai/mimi"
SOURCE = """
from collections.abc import Iterator
from omni_orchestrate.stages import Frames, Request, resumable

@resumable
def source(request: Request) -> Iterator[Frames]:
    yield from (Frames(frame[None]) for frame in request.additional_information["codes"])
"""


@pytest.fixture(scope="module")
def speech():
    """The texts, their sound, and transformers' codes and decode of it."""
    texts = [text.replace("/ ", "") for text in QUESTIONS[:5]]
    sound = torch.from_numpy(np.concatenate([np.pad(spoken(text, "ljspeech"), RATE // 5) for text in texts]))
    reference = transformers.MimiModel.from_pretrained(MIMI)
    with torch.inference_mode():
        expected = reference.encode(sound[None, None]).audio_codes[0].T.numpy()
        whole = reference.decode(torch.from_numpy(expected.T[None].copy())).audio_values.flatten().numpy()
    return texts, sound, expected, whole


def test_the_fastest_codec_is_within_50_decibels_of_transformers(speech):
    *_, codes, whole = speech
    job = harness.start(stage := codec(MIMI, dtype="fastest"), inputs=["frames"], chunk_frames=[1, 2, 7, 25])
    stage.receive(job, "frames", Frames(codes))
    stage.end(job, "frames")
    harness.run(stage, job)
    assert np.linalg.norm(audio(job) - whole) < 10 ** (-50 / 20) * np.linalg.norm(whole)


def test_speech_is_encoded_and_streamed_as_by_transformers_across_a_kill_and_is_understood(cluster, tmp_path, speech):
    texts, sound, expected, whole = speech
    with torch.inference_mode():
        weights = kit.Weights(kit.Checkpoint(MIMI), torch.device("cpu"), torch.float32)
        codes = MimiEncoder(weights, weights.checkpoint.section("", MimiConfig), 32)(sound)
    assert len(codes) > 130 and np.array_equal(codes, expected)

    (tmp_path / "source.py").write_text(SOURCE)
    stage = {"uses": "codec", "model": MIMI, "inputs": ["source"], "params": {"chunk_frames": [1, 2, 7, 25]}}
    graph = {"stages": {"source": {"uses": "source.py:source"}, "codec": stage}, "outputs": {"audio": "codec"}}
    (tmp_path / "graph.yaml").write_text(yaml.safe_dump(graph))
    with Pipeline.from_yaml(tmp_path / "graph.yaml") as pipeline:
        stream = pipeline.stream({"text": "-", "additional_information": {"codes": codes}})
        pieces = [next(stream).data for _ in range(3)]
        os.kill(replica(pipeline, "codec").pid, signal.SIGKILL)
        streamed = np.concatenate([*pieces, *(event.data for event in stream)])
        assert stream.result.earlier_timeline
    np.testing.assert_allclose(streamed, whole, rtol=0, atol=1e-4)
    assert word_error_rate([" ".join(texts)], [transcribe(streamed, RATE)]) < 0.1
