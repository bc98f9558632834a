"""Refuses a request when too many are running, or a stream when it would starve the others."""

import math
import threading
import time

from ..errors import OverloadedError
from ..graph.graph import Graph
from ..transport.messages import Stats
from .capacity import Capacity
from .request_plan import RequestPlan


class Admission:
    """Any thread may call `enter`."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._lock = graph, threading.Lock()
        self._speeds: list[float] = []  # of each running request, the seconds of audio that it plays in a second
        self._capacity = Capacity()
        self.starved_at = -math.inf  # when a stream was last refused for want of capacity

    def enter(self, plan: RequestPlan) -> None:
        limits, speed = self._graph.limits, plan.playback.speed if plan.playback else 0
        with self._lock:
            if len(self._speeds) >= limits.requests:
                raise OverloadedError(f"{limits.requests} requests are running, the graph's `limits.requests`")
            share, demand = limits.stream_load, sum(self._speeds)
            if speed and share and demand and demand + speed > share * (capacity := self._capacity.now()):
                self.starved_at = time.monotonic()
                raise OverloadedError(
                    f"one more stream beside {sum(map(bool, self._speeds))} could starve them: the stages have been "
                    f"making {capacity:.1f} s of audio a second, and `limits.stream_load` is {share:g}"
                )
            self._speeds.append(speed)

    def leave(self, plan: RequestPlan) -> None:
        with self._lock:
            self._speeds.remove(plan.playback.speed if plan.playback else 0)

    def observe(self, stage: str, before: Stats | None, now: Stats, replicas: int) -> None:
        node = self._graph.nodes[stage]
        busy = (now.busy_seconds - (before.busy_seconds if before else 0)) / max(replicas, 1)
        audio = now.audio_seconds - (before.audio_seconds if before else 0) if stage in self._graph.last_speakers else 0
        with self._lock:
            self._capacity.add(node.worker, busy, audio)
