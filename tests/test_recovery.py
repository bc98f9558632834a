"""Kill or freeze a speaking stage in mid-sentence: the listener hears the same after a pause."""

import io
import os
import signal
import wave
from collections import defaultdict

import numpy as np
import pytest
from running import idle, replica, until

from omni_orchestrate import Pipeline

STAGES = ["thinker", "talker", "codec"]


def sound(seconds, pitch):
    file = io.BytesIO()
    with wave.open(file, "wb") as wav:
        wav.setparams((1, 2, 16000, 0, "NONE", ""))
        wav.writeframes((9000 * np.sin(pitch * np.arange(int(16000 * seconds)))).astype("<i2").tobytes())
    return {"type": "input_audio", "input_audio": {"data": file.getvalue(), "format": "wav"}}


def omni_request(index):
    content = [{"type": "text", "text": f"Question {index}."}, *([sound(1.2, index / 20)] if index % 2 else [])]
    params = {"thinker": {"temperature": 0.8, "max_tokens": 80}, "talker": {"max_frames": 40}}
    return {"messages": [{"role": "user", "content": content}], "seed": index, "params": params}


class Listener:
    def __init__(self, stream):
        self.stream, self.pieces = stream, defaultdict(list)

    def until(self, output=None, count=1):
        while output is None or len(self.pieces[output]) < count:
            if (event := next(self.stream, None)) is None:
                break
            self.pieces[event.output].append(event.data)
        return self

    def assert_heard(self, expected):
        assert "".join(self.pieces["text"]) == expected.text
        assert self.stream.result.token_ids == expected.token_ids
        assert self.stream.result.finish_reason == expected.finish_reason
        if expected.codes is not None:
            np.testing.assert_array_equal(np.concatenate(self.pieces["codes"]), expected.codes)
        np.testing.assert_allclose(np.concatenate(self.pieces["audio"]), expected.audio, atol=1e-4, rtol=0)


def disturb(pipeline, stage, number):
    victim = replica(pipeline, stage)
    assert victim.active_requests
    os.kill(victim.pid, number)
    return victim


@pytest.fixture(scope="module")
def omni(cluster, endless_omni_checkpoint):
    overrides = {"model": endless_omni_checkpoint, "limits.heartbeat_seconds": 5}
    with Pipeline.from_yaml("qwen3_omni", overrides | {f"stages.{stage}.threads": 1 for stage in STAGES}) as pipeline:
        yield pipeline, pipeline.generate_many(map(omni_request, range(8)))


def cases():
    quick = {("talker", signal.SIGKILL, "after"), ("thinker", signal.SIGKILL, "at")}
    for stage in STAGES:
        for number in (signal.SIGKILL, signal.SIGSTOP):
            for moment in ("before", "at", "after"):
                marks = () if (stage, number, moment) in quick else pytest.mark.slow
                yield pytest.param(stage, number, moment, marks=marks, id=f"{stage}-{number.name}-{moment}")


@pytest.mark.parametrize(("stage", "number", "moment"), list(cases()))
def test_qwen3_omni_streams_outlive_a_signal(omni, stage, number, moment):
    pipeline, expected = omni
    until(lambda: idle(pipeline))
    talker = replica(pipeline, "talker").pid
    if moment == "before":  # no sound can come while the talker is held
        os.kill(talker, signal.SIGSTOP)
    # The streams are longer than their queues, so while they are not read every stage still has work.
    listeners = [Listener(pipeline.stream(omni_request(index))) for index in range(8)]
    listeners[0].until(*{"before": ("text", 1), "at": ("audio", 1), "after": ("audio", 5)}[moment])
    victim = disturb(pipeline, stage, number)
    if moment == "before" and stage != "talker":
        os.kill(talker, signal.SIGCONT)
    for listener, result in zip(listeners, expected, strict=True):
        assert result.codes.shape == (40, 16)
        listener.until().assert_heard(result)
    assert replica(pipeline, stage).restarts > victim.restarts


@pytest.mark.slow
def test_voice_chat_outlives_a_kill_of_each_stage(cluster):
    overrides = {"stages.thinker.model": "HuggingFaceTB/SmolLM2-135M-Instruct"}
    params = {"thinker": {"temperature": 0.7, "max_tokens": 130, "ignore_eos": True}}
    request = {"text": "Tell me a long story about a lighthouse.", "seed": 5, "params": params}
    with Pipeline.from_yaml("voice_chat", overrides) as pipeline:
        expected = pipeline.generate(request)
        for stage in STAGES:
            listener = Listener(pipeline.stream(request)).until("audio", 2)
            disturb(pipeline, stage, signal.SIGKILL)
            listener.until().assert_heard(expected)
        assert [each.restarts for each in pipeline.status()] == [1, 1, 1]
