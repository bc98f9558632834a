"""Measures the workers and the listeners for the scaling policy, and hands its decisions to the fleet."""

import time

from ..cluster.scaling import Listeners, Plan, Reading, decide
from ..graph.graph import Graph
from ..stages.playback import PRESSED
from .admission import Admission
from .dispatcher import Dispatcher
from .fleet import Fleet
from .replica_state import ReplicaState
from .replicas import Replicas
from .spawner import Later

_TICK_SECONDS = 1
_REFUSED_SECONDS = 5  # for which a refused stream counts as waiting
_SILENT_SECONDS = 1  # without a report, from which a replica that has jobs is in one long step


class Autoscaler:
    def __init__(
        self, graph: Graph, replicas: Replicas, dispatcher: Dispatcher, fleet: Fleet, admission: Admission, later: Later
    ) -> None:
        self._replicas, self._dispatcher, self._fleet, self._later = replicas, dispatcher, fleet, later
        # With `limits.stream_load`, a worker is full at that load, and it is the refused who wait.
        self._admission, self._full = admission, min(graph.limits.stream_load or 1, 1)
        self._ranges = {node.worker: node.scaling for node in graph.nodes.values() if node.scaling}
        self._plans = {worker: Plan(allowed.min) for worker, allowed in self._ranges.items()}

    def tick(self) -> None:
        if not self._ranges:
            return
        plans = {worker: plan._replace(replicas=self._fleet.wanted[worker]) for worker, plan in self._plans.items()}
        readings = {worker: self._read(worker) for worker in plans}
        self._plans = decide(plans, readings, self._listeners(), self._ranges, _TICK_SECONDS)
        for worker, plan in self._plans.items():
            if self._fleet.is_free_to_scale(worker):
                why = f"at a load of {readings[worker].load * self._full:.0%} with {readings[worker].queued} queued"
                self._fleet.want(worker, plan.replicas, why)
        self._later(_TICK_SECONDS, self.tick)

    def _read(self, worker: str) -> Reading:
        staying = [each for each in self._replicas.by_worker[worker] if not each.leaving and not each.first.death]
        ready = [each for each in staying if each.ready]
        reports = [(each, each.stats) for process in ready for each in process.replicas if each.active and each.stats]
        loads = [min(1, sum(map(_load, process.replicas))) for process in ready]
        return Reading(
            ready=len(ready),
            starting=len(staying) - len(ready),
            load=sum(loads) / max(len(loads), 1) / self._full,
            queued=sum(stats.gauges["queued"] for _, stats in reports),
            blocked=sum(stats.paused for _, stats in reports) / max(sum(len(each.active) for each, _ in reports), 1),
        )

    def _listeners(self) -> Listeners:
        if time.monotonic() - self._admission.starved_at < _REFUSED_SECONDS:
            return Listeners(pressed=1)
        playing = [state.playback for state in self._dispatcher.states if state.playback and state.playback.delivered]
        slacks = [(playback.slack(), playback) for playback in playing]
        # Every stream starts without slack, so it counts as pressed only once it has played for that long.
        pressed = sum(not slack or slack < PRESSED < each.delivered / each.speed - slack for slack, each in slacks)
        dry = sum(not slack for slack, _ in slacks)
        return Listeners(pressed / max(len(slacks), 1), dry / max(len(slacks), 1))


def _load(replica: ReplicaState) -> float:
    if time.monotonic() - replica.reported_at > _SILENT_SECONDS:
        return float(bool(replica.active))
    return replica.load
