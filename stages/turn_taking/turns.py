"""Finds the turns in the caller's sound. The result depends on the sound alone, and not on when it arrives."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated, Literal, NamedTuple

import numpy as np
from msgspec import Meta

from ..contract import Settings
from ..errors import RequestError
from ..inputs.resampling import Resampler
from ..payloads import Array
from .echo import WINDOW
from .smart_turn import SAMPLES
from .voice_activity import FRAME, RATE, SpeechDetector, VadState

_LEAST_SECONDS = 0.1  # of a turn that is committed
_ONSET = 3  # frames of speech that begin a turn. Fewer may be a click.
ONSET_SECONDS = _ONSET * FRAME / RATE
_LATEST = 3 * RATE
_KEPT = 10 * RATE  # samples, while nobody speaks
# By eagerness, the seconds of silence after which Smart Turn is asked, and after which a turn ends whatever it said.
# An answer is seldom ready sooner than medium's first, so waiting through a hesitation costs nothing.
_SEMANTIC = {"low": (0.8, 8), "medium": (0.44, 4), "auto": (0.44, 4), "high": (0.2, 2)}
# A frame that is no louder than the room is not judged, so that a silent caller costs almost nothing.
_SILENT, _LOUDEST_ROOM, _ABOVE_ROOM = 3e-4, 0.01, 1.4
_BATCH_SECONDS = 0.25  # of such sound that are resampled together, since each call has a fixed cost

Milliseconds = Annotated[int, Meta(ge=0, le=10_000)]


class TurnDetection(Settings, frozen=True):
    """When a turn ends. The names are those of OpenAI's `turn_detection`."""

    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: Annotated[float, Meta(ge=0, le=1)] = 0.5
    prefix_padding_ms: Milliseconds = 300
    silence_duration_ms: Milliseconds = 500
    eagerness: Literal["auto", "low", "medium", "high"] = "auto"
    create_response: bool = True
    interrupt_response: bool = True
    interruption: Literal["words", "immediate"] | None = None  # not one of OpenAI's. None takes the graph's.
    idle_timeout_ms: Annotated[int, Meta(ge=1, le=3_600_000)] | None = None


class Mark(NamedTuple):
    """A change in the caller's turn."""

    kind: Literal["started", "paused", "resumed", "ended", "committed", "cleared"]
    seconds: float = 0  # from the first sound
    samples: Array = np.zeros(0, np.float32)  # of the turn so far, at `RATE`, if it has paused or is over
    silence: float = 0  # seconds since the last speech


class TooShort(RequestError):
    """A turn was committed with too little sound."""


class TurnDetector:
    """Takes the caller's sound, holds that of the turn so far, and yields a `Mark` for each change in the turn.

    `has_finished` asks Smart Turn, and gives None if that is not available.
    `least_pause` gives the seconds of silence before which the turn does not end, whatever its settings say.
    `is_echo` takes the latest sound and the second at which that ends. What it calls an echo is not speech.
    """

    def __init__(
        self,
        pause_ms: int | None,
        longest_seconds: float,
        has_finished: Callable[[Array], Awaitable[bool | None]],
        least_pause: Callable[[], float] = lambda: 0,
        is_echo: Callable[[Array, float], bool] = lambda window, seconds: False,
    ) -> None:
        self._longest, self._has_finished, self._least_pause = longest_seconds, has_finished, least_pause
        self._is_echo = is_echo
        self._pause = math.inf if pause_ms is None else max(1, math.ceil(pause_ms * RATE / 1000 / FRAME))  # frames
        self._resampler, self._rate = Resampler(RATE), 0
        self._batch: list[Array] = []  # at the caller's rate
        self._pcm = bytearray()
        self.start = self._judged = 0  # samples: before those in `_pcm`, and those that the detector has passed
        self._speech = SpeechDetector(_ONSET)
        self._room_level = 0.0
        self._deadline: float | None = None  # the seconds of silence that end this turn, once Smart Turn has been asked

    @property
    def is_quiet(self) -> bool:
        return self._speech.state is VadState.QUIET

    @property
    def held_seconds(self) -> float:
        return len(self._pcm) / 2 / RATE

    def held(self, skipped: int, most: int) -> Array:
        return self._samples(self.start + skipped, self.start + skipped + most)

    def latest(self) -> Array:
        """Returns the last few seconds of the turn so far."""
        return self._samples(max(self.start, self._end - _LATEST), self._end)

    def clear(self) -> Mark:
        self._flush()
        self._judged = self._end
        return self.end("cleared")

    def commit(self) -> Mark:
        self._flush()
        if self.held_seconds < _LEAST_SECONDS - 0.005:  # the resampler holds a few samples back
            raise TooShort(f"a turn needs {_LEAST_SECONDS:g} s of sound, and {self.held_seconds:.2f} s have come")
        self._judged = self._end
        return self.end("committed")

    def end(self, kind: Literal["ended", "committed", "cleared"] = "ended") -> Mark:
        """Ends the turn at the last frame that has been judged."""
        mark = Mark(kind, self._judged / RATE, self._samples(self.start, self._judged), self._silence)
        self._drop_before(self._judged)
        self._speech.reset()
        return mark

    async def push(self, samples: Array, rate: int, detection: TurnDetection | None) -> AsyncIterator[Mark]:
        if detection is None and self.held_seconds + len(samples) / rate > self._longest:
            raise RequestError(
                f"more than {self._longest:g} s of sound would be waiting, the graph's "
                "`conversation.sound_seconds`. Commit or clear it first."
            )
        if detection and self.is_quiet and rate == self._rate and self._can_wait(samples):
            self._batch.append(samples.copy())
            return
        self._flush()
        if rate != self._rate:
            self._resampler, self._rate = Resampler(RATE), rate
        for start in range(0, len(samples), rate // 4):
            if start:
                await asyncio.sleep(0)  # a long recording holds up no other conversation
            self._append(samples[start : start + rate // 4])
            if detection is None:
                self._judged = self._end
            while detection and self._judged + FRAME <= self._end:
                if mark := await self._judge_frame(detection):
                    yield mark

    def _can_wait(self, samples: Array) -> bool:
        has_room = sum(map(len, self._batch), len(samples)) < _BATCH_SECONDS * self._rate
        return has_room and len(samples) > 0 and _level(samples) <= self._quiet_level

    def _flush(self) -> None:
        if self._batch:
            self._append(np.concatenate(self._batch))
            self._batch.clear()

    def _append(self, samples: Array) -> None:
        samples = samples if self._rate == RATE else self._resampler.push(samples, self._rate)
        self._pcm += (samples.clip(-1, 1) * 32767).astype("<i2").tobytes()

    async def _judge_frame(self, detection: TurnDetection) -> Mark | None:
        speech, before, frames_before = self._speech, self._speech.state, self._speech.frames
        self._step(self._samples(self._judged, self._judged + FRAME), detection.threshold)
        self._judged += FRAME
        if speech.state in (VadState.QUIET, VadState.STARTING):
            self._drop_before(self._judged - _KEPT)
        elif before is VadState.STARTING:
            self._drop_before(self._judged - _ONSET * FRAME - detection.prefix_padding_ms * RATE // 1000)
            return Mark("started", self.start / RATE)
        elif self._judged + FRAME - self.start > self._longest * RATE:
            return self.end()
        elif speech.state is VadState.SPEAKING:
            if before is VadState.STOPPING and frames_before >= self._pause:
                return Mark("resumed", self._judged / RATE)
        elif await self._is_over(detection) and not self.is_quiet:  # `clear` may have come meanwhile
            return self.end()
        elif speech.frames == self._pause:
            return Mark("paused", self._judged / RATE, self._samples(self.start, self._judged), self._silence)
        return None

    async def _is_over(self, detection: TurnDetection) -> bool:
        silence, (asks_at, longest) = self._silence, _SEMANTIC[detection.eagerness]
        self._deadline = self._deadline if self._speech.frames > 1 else None
        if detection.type == "semantic_vad" and self._deadline is None:
            if silence < asks_at:
                return False
            finished = await self._has_finished(self._samples(max(self.start, self._judged - SAMPLES), self._judged))
            self._deadline = {True: 0, False: longest, None: detection.silence_duration_ms / 1000}[finished]
        deadline = detection.silence_duration_ms / 1000 if self._deadline is None else self._deadline
        return silence >= deadline and silence >= self._least_pause()

    def _step(self, frame: Array, threshold: float) -> None:
        level, probability = _level(frame), 0.0
        if self.is_quiet and level <= self._quiet_level:
            self._speech.skip(frame)
        else:
            probability = self._speech.step(frame, threshold, is_echo=self._hears_echo)
        if probability < 0.1 and self.is_quiet:
            rate = 0.2 if level < self._room_level else 0.05  # it falls quickly, and rises slowly
            self._room_level = min(self._room_level + (level - self._room_level) * rate, _LOUDEST_ROOM)

    def _hears_echo(self) -> bool:
        end = self._judged + FRAME
        return self._is_echo(self._samples(max(self.start, end - WINDOW), end), end / RATE)

    @property
    def _silence(self) -> float:
        return self._speech.frames * FRAME / RATE if self._speech.state is VadState.STOPPING else 0

    @property
    def _quiet_level(self) -> float:
        return max(_SILENT, _ABOVE_ROOM * self._room_level)

    @property
    def _end(self) -> int:
        return self.start + len(self._pcm) // 2

    def _samples(self, start: int, stop: int) -> Array:
        samples: Array = np.frombuffer(self._pcm[2 * (start - self.start) : 2 * (stop - self.start)], "<i2")
        return samples.astype(np.float32) / 32768

    def _drop_before(self, sample: int) -> None:
        if sample > self.start:
            del self._pcm[: 2 * (sample - self.start)]
            self.start = sample


def _level(samples: Array) -> float:
    return math.sqrt(samples.dot(samples) / len(samples))
