"""Finds speech in sound as it arrives, with Silero VAD (voice activity detection)."""

from importlib.metadata import distribution
from typing import NamedTuple

import numpy as np

from ..loading.onnx_session import open_session
from ..payloads import Array

RATE = 16_000
FRAME = 512  # samples that are judged at a time: 32 ms
CONTEXT = 64  # samples before a frame, which the network takes with it
_STARTS, _GOES_ON = 0.5, 0.35  # probabilities of speech


class Segment(NamedTuple):
    """In samples from the start of the sound."""

    start: int
    stop: int


class SileroVad:
    """The network. It keeps no state, so one serves any number of sounds."""

    def __init__(self) -> None:
        # By its path: importing the package would set torch to one thread.
        path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
        self._session = open_session(str(path), threads=1)

    def judge(self, samples: Array, state: Array) -> tuple[float, Array]:
        """The probability of speech in a frame that follows its context, and the next state."""
        inputs = {"input": samples[None], "state": state, "sr": np.array(RATE, np.int64)}
        probability, state = self._session.run(None, inputs)
        return float(probability[0, 0]), state


class SpeechDetector:
    """One sound, at 16 kHz. How it is cut into pieces makes no difference, and less than two frames of it are kept.

    A segment ends once `pause_seconds` have passed without speech.
    """

    def __init__(self, vad: SileroVad, pause_seconds: float) -> None:
        self._vad, self._pause = vad, round(pause_seconds * RATE)
        self._state: Array = np.zeros((2, 1, 128), np.float32)
        self._held: Array = np.zeros(CONTEXT, np.float32)
        self._judged = self._last_speech = 0
        self.speaking_since: int | None = None  # the start of the segment that is still open

    def push(self, samples: Array) -> list[Segment]:
        """The segments that these samples end."""
        samples, ended = np.concatenate([self._held, samples], dtype=np.float32), []
        while len(samples) >= CONTEXT + FRAME:
            probability, self._state = self._vad.judge(samples[: CONTEXT + FRAME], self._state)
            samples, start, self._judged = samples[FRAME:], self._judged, self._judged + FRAME
            if self.speaking_since is None and probability >= _STARTS:
                self.speaking_since = start
            if probability >= _GOES_ON:
                self._last_speech = self._judged
            elif self._judged - self._last_speech >= self._pause:
                ended += self.end()
        self._held = samples.copy()
        return ended

    def end(self) -> list[Segment]:
        """Ends the open segment, if there is one."""
        start, self.speaking_since = self.speaking_since, None
        return [] if start is None else [Segment(start, self._last_speech)]
