"""Sends streams at a fixed concurrency or a Poisson rate, and plays each as a listener would."""

import asyncio
import itertools
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ..errors import OverloadedError, PipelineError
from ..orders import RequestLike
from ..pipeline import Pipeline
from ..results import Event
from ..stages import RequestError

AUDIBLE = 0.01  # of full scale: -40 dB
_RETRY_SECONDS = 1  # a refused client's pause, without which it would use up all the requests at once
_STATS_SECONDS = 0.7  # by when a replica has reported its last step


@dataclass
class Hearing:
    """One request, for a player that starts at the first audio and has no buffer. Seconds are from its arrival."""

    arrival: float  # from the start of the run
    first_byte: float | None = None  # of any output
    first_audio: float | None = None
    first_audible: float | None = None  # when that sample is played, so leading silence counts
    gaps: list[tuple[float, float]] = field(default_factory=list)  # each one's start and length
    audio_seconds: float = 0
    played: float = 0  # when the player ends
    total: float = 0  # when the last piece came
    refused: bool = False
    error: str | None = None

    def hear(self, now: float, event: Event) -> None:
        if self.first_byte is None:
            self.first_byte = now
        if not event.sample_rate:
            return
        if self.first_audio is None:
            self.first_audio = now
        elif now > self.played:
            self.gaps.append((self.played, now - self.played))
        start, seconds = max(now, self.played), len(event.data) / event.sample_rate
        if self.first_audible is None and len(loud := np.flatnonzero(np.abs(event.data) >= AUDIBLE)):
            self.first_audible = start + int(loud[0]) / event.sample_rate
        self.played = start + seconds
        self.audio_seconds += seconds


@dataclass
class Run:
    hearings: list[Hearing]
    seconds: float
    busy: dict[str, float]  # by stage: the share of those seconds for which its average replica worked
    workers: dict[str, list[str]]  # the stages in each


def poisson(rate: float, count: int, seed: int) -> list[float]:
    """Times of arrival, the first at 0."""
    draw = random.Random(seed).expovariate
    return list(itertools.accumulate((draw(rate) for _ in range(count - 1)), initial=0.0))


def run(pipeline: Pipeline, requests: Sequence[RequestLike], load: int | Sequence[float]) -> Run:
    """`load` is a concurrency, or each request's time of arrival."""
    time.sleep(_STATS_SECONDS)
    before = pipeline.status()
    hearings = asyncio.run(_send(pipeline, requests, load))
    seconds = max(hearing.arrival + hearing.total for hearing in hearings)
    time.sleep(_STATS_SECONDS)
    shares: dict[str, list[float]] = {}
    for old, new in zip(before, pipeline.status(), strict=True):
        worked = new.busy_seconds - (old.busy_seconds if old.pid == new.pid else 0)
        shares.setdefault(new.stage, []).append(worked / seconds)
    workers = {
        each.worker: [one.stage for one in before if (one.worker, one.index) == (each.worker, 0)] for each in before
    }
    return Run(hearings, seconds, {stage: float(np.mean(each)) for stage, each in shares.items()}, workers)


async def _send(pipeline: Pipeline, requests: Sequence[RequestLike], load: int | Sequence[float]) -> list[Hearing]:
    began = time.perf_counter()

    def clock() -> float:
        return time.perf_counter() - began

    async def listen(request: RequestLike, arrival: float) -> Hearing:
        hearing = Hearing(arrival)
        try:
            async with pipeline.astream(request) as stream:
                async for event in stream:
                    hearing.hear(clock() - arrival, event)
        except OverloadedError:
            hearing.refused = True
        except (RequestError, PipelineError) as error:
            hearing.error = str(error)
        hearing.total = clock() - arrival
        return hearing

    async def when_free(request: RequestLike, room: asyncio.Semaphore) -> Hearing:
        async with room:
            hearing = await listen(request, clock())
            await asyncio.sleep(_RETRY_SECONDS * hearing.refused)
            return hearing

    async def when_due(request: RequestLike, arrival: float) -> Hearing:
        await asyncio.sleep(arrival - clock())
        return await listen(request, arrival)  # not from now: a late start is part of the wait

    if isinstance(load, int):
        room = asyncio.Semaphore(load)
        return await asyncio.gather(*(when_free(request, room) for request in requests))
    return await asyncio.gather(*itertools.starmap(when_due, zip(requests, load, strict=True)))
