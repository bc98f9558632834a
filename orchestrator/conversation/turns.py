"""Finds the turns in the speaker's sound. What it decides follows from the sound alone, and not from when that came."""

import asyncio
import io
import math
import wave
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from ..graph.schema import ConversationOptions
from ..stages import RequestError
from ..stages.inputs.resampling import Resampler
from ..stages.payloads import Array
from ..stages.turn_taking.smart_turn import SAMPLES
from ..stages.turn_taking.voice_activity import CONTEXT, FRAME, RATE, SileroVad
from .settings import TurnDetection

LEAST_SECONDS = 0.1  # of a turn that the caller ends

_ONSET = 3  # frames of speech that begin a turn. Fewer may be a click.
_HYSTERESIS = 0.15  # speech goes on at so much under the threshold
_KEPT = 10 * RATE  # while nobody speaks
# By eagerness, the seconds of silence after which Smart Turn is asked, and after which a turn ends whatever it said.
# An answer is seldom ready sooner than medium's first, so hearing out a hesitation costs nothing.
_SEMANTIC = {"low": (0.8, 8), "medium": (0.44, 4), "auto": (0.44, 4), "high": (0.2, 2)}
# A frame that is no louder than the room is not judged, so that a silent caller costs almost nothing.
_SILENT, _LOUDEST_ROOM, _ABOVE_ROOM = 3e-4, 0.01, 1.4
_GATHERED = 0.25  # seconds of such sound that are resampled together, since each call has a price

_vad = cache(SileroVad)


class Mark(NamedTuple):
    kind: Literal["started", "paused", "resumed", "ended"]
    seconds: float  # from the first sound


class Turns:
    def __init__(self, limits: ConversationOptions, has_finished: Callable[[Array], Awaitable[bool | None]]) -> None:
        """`has_finished` gives None if there is no model to ask."""
        self._limits, self._has_finished = limits, has_finished
        self._resampler, self._rate = Resampler(RATE), 0
        self._gathered: list[Array] = []  # at the caller's rate
        self._pcm = bytearray()
        self._first = self._judged = 0  # samples: before those in `_pcm`, and those that the detector has passed
        self._state: Array = np.zeros((2, 1, 128), np.float32)
        self._context: Array = np.zeros(CONTEXT, np.float32)
        self._room = 0.0  # its level
        self.is_speaking = self._paused = False
        self._onset = self._silence = 0  # frames of speech before a turn, and samples of silence in one
        self._deadline: float | None = None  # the seconds of silence that end this turn, once Smart Turn has spoken

    def clear(self) -> None:
        self._take_gathered()
        self._drop_before(self._end)
        self._judged = self._first
        self._reset()

    @property
    def is_quiet(self) -> bool:
        return not (self.is_speaking or self._onset)

    @property
    def held_seconds(self) -> float:
        return len(self._pcm) / 2 / RATE

    def sound(self) -> tuple[bytes, float]:
        """The turn so far, as a WAV file, and its seconds."""
        return wav_file(pcm := self._pcm[: 2 * (self._judged - self._first)]), len(pcm) / 2 / RATE

    def take_all(self) -> tuple[bytes, float]:
        self._take_gathered()
        if self.held_seconds < LEAST_SECONDS - 0.005:  # the resampler holds a few samples back
            raise TooShort(f"a turn needs {LEAST_SECONDS:g} s of sound, and {self.held_seconds:.2f} s have come")
        self._judged = self._end
        sound = self.sound()
        self.clear()
        return sound

    async def push(self, samples: Array, rate: int, detection: TurnDetection | None) -> AsyncIterator[Mark]:
        """At a mark, `sound` is that of the turn up to there."""
        if detection is None and self.held_seconds + len(samples) / rate > self._limits.sound_seconds:
            raise RequestError(
                f"more than {self._limits.sound_seconds:g} s of sound would be waiting, the graph's "
                "`conversation.sound_seconds`. Commit or clear it first."
            )
        if detection and self.is_quiet and rate == self._rate and self._can_wait(samples):
            self._gathered.append(samples.copy())
            return
        self._take_gathered()
        if rate != self._rate:
            self._resampler, self._rate = Resampler(RATE), rate
        for start in range(0, len(samples), rate // 4):
            if start:
                await asyncio.sleep(0)  # a long recording holds up no other conversation
            self._take(samples[start : start + rate // 4])
            if detection is None:
                self._judged = self._end
            while detection and self._judged + FRAME <= self._end:
                if mark := await self._judge(detection):
                    yield mark
                    if mark.kind == "ended":
                        self._drop_before(self._judged)
                        self._reset()

    def _can_wait(self, samples: Array) -> bool:
        has_room = sum(map(len, self._gathered), len(samples)) < _GATHERED * self._rate
        return has_room and len(samples) > 0 and _level(samples) <= self._quiet_level

    def _take_gathered(self) -> None:
        if self._gathered:
            self._take(np.concatenate(self._gathered))
            self._gathered.clear()

    def _take(self, samples: Array) -> None:
        self._pcm += pcm_of(samples if self._rate == RATE else self._resampler.push(samples, self._rate))

    async def _judge(self, detection: TurnDetection) -> Mark | None:
        probability = self._probability(self._samples(self._judged, self._judged + FRAME))
        self._judged += FRAME
        is_speech = probability >= detection.threshold
        if not self.is_speaking:
            self._onset = self._onset + 1 if is_speech else 0
            if self._onset < _ONSET:
                self._drop_before(self._judged - _KEPT)
                return None
            self.is_speaking = True
            self._drop_before(self._judged - _ONSET * FRAME - detection.prefix_padding_ms * RATE // 1000)
            return Mark("started", self._first / RATE)
        at = self._judged / RATE
        if self._judged + FRAME - self._first > self._limits.sound_seconds * RATE:
            return Mark("ended", at)
        if is_speech or (not self._silence and probability >= max(detection.threshold - _HYSTERESIS, 0.01)):
            self._silence, self._deadline, paused, self._paused = 0, None, self._paused, False
            return Mark("resumed", at) if paused else None
        self._silence += FRAME
        if await self._is_over(detection):
            return Mark("ended", at)
        if not self._paused and (pause := self._limits.pause_ms) is not None and self._silence * 1000 >= pause * RATE:
            self._paused = True
            return Mark("paused", at)
        return None

    async def _is_over(self, detection: TurnDetection) -> bool:
        silence, (asks_at, longest) = self._silence / RATE, _SEMANTIC[detection.eagerness]
        if detection.type == "semantic_vad" and self._deadline is None:
            if silence < asks_at:
                return False
            finished = await self._has_finished(self._samples(max(self._first, self._judged - SAMPLES), self._judged))
            self._deadline = {True: 0, False: longest, None: detection.silence_duration_ms / 1000}[finished]
        return silence >= (detection.silence_duration_ms / 1000 if self._deadline is None else self._deadline)

    def _probability(self, frame: Array) -> float:
        level, probability = _level(frame), 0.0
        if self.is_speaking or self._onset or level > self._quiet_level:
            probability, self._state = _vad().judge(np.concatenate([self._context, frame]), self._state)
        if probability < 0.1 and not self.is_speaking:  # it falls quickly, and rises slowly
            self._room = min(self._room + (level - self._room) * (0.2 if level < self._room else 0.05), _LOUDEST_ROOM)
        self._context = frame[-CONTEXT:]
        return probability

    @property
    def _quiet_level(self) -> float:
        return max(_SILENT, _ABOVE_ROOM * self._room)

    @property
    def _end(self) -> int:
        return self._first + len(self._pcm) // 2

    def _samples(self, start: int, stop: int) -> Array:
        samples: Array = np.frombuffer(self._pcm[2 * (start - self._first) : 2 * (stop - self._first)], "<i2")
        return samples.astype(np.float32) / 32768

    def _drop_before(self, sample: int) -> None:
        if sample > self._first:
            del self._pcm[: 2 * (sample - self._first)]
            self._first = sample

    def _reset(self) -> None:
        self.is_speaking = self._paused = False
        self._onset = self._silence = 0
        self._deadline = None


class TooShort(RequestError):
    pass


def _level(samples: Array) -> float:
    return math.sqrt(samples.dot(samples) / len(samples))


def pcm_of(samples: Array) -> bytes:
    return bytes((samples.clip(-1, 1) * 32767).astype("<i2").data)


def wav_file(pcm: bytes | bytearray, rate: int = RATE) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, rate, 0, "NONE", ""))
        sound.writeframes(pcm)
    return file.getvalue()
