"""Finds speech in sound as it arrives, with Silero VAD (voice activity detection)."""

from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from functools import cache
from importlib.metadata import distribution
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnxruntime import InferenceSession

from ..loading.onnx_session import open_session
from ..payloads import Array

RATE = 16_000
FRAME = 512  # samples that are judged at a time: 32 ms

_FILE = "silero_vad/data/silero_vad_16k_sequence.onnx"
_CONTEXT = 64  # samples before a frame, which the network takes with it
_CATCH_UP = 16  # skipped frames that the network hears before the next sound
_HYSTERESIS = 0.15  # speech goes on at so much under the threshold
_NEW_STATE = {name: np.zeros((1, 1, 128), np.float32) for name in ("h", "c")}


class Segment(NamedTuple):
    """In samples from the start of the sound."""

    start: int
    stop: int


@cache
def _network() -> InferenceSession:
    # By its path: importing the package would set torch to one thread.
    return open_session(str(distribution("silero-vad").locate_file(_FILE)), threads=1)


def judge(samples: Array, state: dict[str, Array]) -> tuple[list[float], dict[str, Array]]:
    """Returns the probability of speech in each frame after the first frame's context, and the next state."""
    frames = sliding_window_view(samples, _CONTEXT + FRAME)[::FRAME].astype(np.float32)
    probabilities, hidden, cell = _network().run(None, {"input": frames, **state})
    return probabilities.tolist(), {"h": hidden, "c": cell}


class VadState(Enum):
    QUIET = auto()
    STARTING = auto()  # speech that is still too short to count
    SPEAKING = auto()
    STOPPING = auto()  # silence after speech. The detector's owner decides how much of it ends the speech.


class SpeechDetector:
    """Follows one sound at 16 kHz, a frame at a time. Speech counts once it has lasted `onset` frames."""

    def __init__(self, onset: int = 1) -> None:
        _network()  # so that the first word does not wait for it to load
        self._onset = onset
        self._context: Array = np.zeros(_CONTEXT, np.float32)
        self._skipped: deque[Array] = deque(maxlen=_CATCH_UP)
        self.reset()

    def reset(self) -> None:
        """Starts afresh after a turn. A network that keeps its state over many turns misses short words."""
        self.state, self.frames = VadState.QUIET, 0  # for so many frames
        self._hidden = _NEW_STATE

    def skip(self, frame: Array) -> None:
        """Takes a frame that is known to be quiet, without running the network."""
        self._skipped.append(frame)

    def step(self, frame: Array, threshold: float = 0.5, is_echo: Callable[[], bool] = bool) -> float:
        """Returns the frame's probability. A frame of speech counts as silence if `is_echo` says so."""
        # The network adapts to what it has heard. With the pauses cut out, it misses words.
        samples = np.concatenate([self._context, *self._skipped, frame])
        (*_, probability), self._hidden = judge(samples, self._hidden)
        self._context = frame[-_CONTEXT:]
        self._skipped.clear()
        if self.state is VadState.SPEAKING:
            threshold = min(threshold, max(threshold - _HYSTERESIS, 0.01))
        is_speech = probability >= threshold and not is_echo()
        if self.state in (VadState.SPEAKING, VadState.STOPPING):
            state = VadState.SPEAKING if is_speech else VadState.STOPPING
        elif is_speech:
            lasted = self.frames + 1 if self.state is VadState.STARTING else 1
            state = VadState.SPEAKING if lasted >= self._onset else VadState.STARTING
        else:
            state = VadState.QUIET
        self.state, self.frames = state, self.frames + 1 if state is self.state else 1
        return probability


def find_speech(samples: Array, pause_seconds: float) -> list[Segment]:
    """Returns the stretches of speech that are parted by pauses. It judges all frames at once, which is faster."""
    if len(samples) < FRAME:
        return []
    probabilities, _ = judge(np.pad(samples, (_CONTEXT, 0)), _NEW_STATE)
    segments: list[Segment] = []
    for start, probability in zip(range(0, len(samples), FRAME), probabilities, strict=False):
        goes_on = segments and start - segments[-1].stop < pause_seconds * RATE
        if probability >= (0.5 - _HYSTERESIS if goes_on else 0.5):
            segments.append(Segment(segments.pop().start if goes_on else start, start + FRAME))
    return segments
