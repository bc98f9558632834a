"""A talker and a codec that compute nothing. They sleep for as long as real ones would work."""

import random
import time

import numpy as np

from omni_orchestrate.stages import Audio, Job, Role, Settings, Setup, Stage

RATE, FRAME_SECONDS = 24_000, 0.08
_TONE = (0.5 * np.sin(np.arange(round(RATE * FRAME_SECONDS)) / 10)).astype(np.float32)


def codes(seed: int, start: int, count: int) -> list[int]:
    return [random.Random(seed + frame).randrange(1, 2048) for frame in range(start, start + count)]


def sound(frames: list[int]) -> np.ndarray:
    return np.outer(np.float32(frames) / 2048, _TONE).ravel()


class Talker(Stage):
    """The text is the seconds to speak for. Like a real talker, it records each frame, and stays a little ahead."""

    inputs, outputs = {"text": str}, {"frames": int}
    role, resumable, journal_entry = Role.READS_ALOUD, True, int

    class Options(Settings, frozen=True):
        cost: float = 0  # seconds of work for each second of audio
        lead: float = 3  # the slack at which it leaves a stream alone

    def __init__(self, setup: Setup) -> None:
        self._options = setup.options
        self._frames: dict[Job, range] = {}

    def receive(self, job: Job, port: str, data: str) -> None:
        for code in job.journal:
            job.emit("frames", code)
        self._frames[job] = range(len(job.journal), round(float(data) / FRAME_SECONDS))

    def step(self) -> bool:
        jobs = [job for job in self._frames if not job.paused and (job.slack < self._options.lead or not job.playback)]
        time.sleep(len(jobs) * FRAME_SECONDS * self._options.cost)
        for job in jobs:
            if not (left := self._frames[job]):
                job.finish()
                continue
            (code,), self._frames[job] = codes(job.seed, left[0], 1), left[1:]
            job.record(code)
            job.emit("frames", code)
            job.made = (left[0] + 1) * FRAME_SECONDS
        return bool(jobs)

    def remove(self, job: Job) -> None:
        self._frames.pop(job, None)


class Codec(Stage):
    inputs, outputs = {"frames": int}, {"audio": Audio}
    resumable = True

    class Options(Settings, frozen=True):
        cost: float = 0
        chunk_frames: int = 4

    def __init__(self, setup: Setup) -> None:
        self._options = setup.options
        self._frames: dict[Job, list[int]] = {}
        self._ended: set[Job] = set()

    def add(self, job: Job) -> None:
        self._frames[job] = []

    def receive(self, job: Job, port: str, data: int) -> None:
        self._frames[job].append(data)

    def end(self, job: Job, port: str) -> None:
        self._ended.add(job)

    def step(self) -> bool:
        size = self._options.chunk_frames
        due = [
            job for job, held in self._frames.items() if not job.paused and (len(held) >= size or job in self._ended)
        ]
        for job in sorted(due, key=lambda job: job.urgency)[:8]:
            chunk, self._frames[job] = self._frames[job][:size], self._frames[job][size:]
            if not chunk:
                job.finish()
                continue
            if job.playback is None or job.made >= job.playback.delivered:  # what was played before a move is free
                time.sleep(len(chunk) * FRAME_SECONDS * self._options.cost)
            job.emit("audio", Audio(sound(chunk), RATE))
        return bool(due)

    def remove(self, job: Job) -> None:
        del self._frames[job]
        self._ended.discard(job)
