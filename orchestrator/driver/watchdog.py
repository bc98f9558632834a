"""Restarts a replica that is alive but does no good: its step does not return, or it fails every request.

Heartbeats cannot show either, since ZMQ's own thread answers them. A worker that holds requests reports twice a second
between steps, so its silence is the length of its current step.
"""

import time

from ..graph.graph import Graph
from ..stages.registry import STAGES
from .dispatcher import Dispatcher
from .replica_state import ReplicaState
from .replicas import Replicas
from .spawner import Later

BUILT_IN_STEP_SECONDS = 300

# Time is counted in ticks, so that a pause of the driver's own process is not laid to a stage.
_TICK_SECONDS = 0.5
# After a restart for errors, the next waits until the replica has been up for 1, 2, 4 and then 8 times as long as it
# took to start. It serves in the meantime, so a stream of bad inputs cannot keep it down.
_LONGEST_BACKOFF = 8


class Watchdog:
    def __init__(self, graph: Graph, replicas: Replicas, dispatcher: Dispatcher, later: Later) -> None:
        self._graph, self._replicas, self._dispatcher, self._later = graph, replicas, dispatcher, later
        self._backoffs: dict[str, int] = {}  # by assignment
        later(_TICK_SECONDS, self._tick)

    def check_errors(self, replica: ReplicaState) -> None:
        if (limit := self._graph.limits.errors) is None or replica.errors < limit:
            return
        backoff = self._backoffs.get(replica.assignment.name, 0)
        lives = (time.monotonic() - replica.ready_at) / max(replica.ready_at - replica.spawned_at, 1)
        # A request that a restart would fail may yet show that the stage is sound. If it is not, that one soon fails.
        if lives < backoff or any(map(self._dispatcher.would_be_lost, replica.before_errors & replica.begun)):
            return
        settled = lives > 2 * _LONGEST_BACKOFF
        self._backoffs[replica.assignment.name] = 1 if settled else min(2 * backoff or 1, _LONGEST_BACKOFF)
        cause = f"raised for {replica.errors} requests in a row, and `limits.errors` is {limit}."
        self._dispatcher.recycle(replica, cause, blame=set())

    def _tick(self) -> None:
        for name, replica in list(self._replicas.by_name.items()):
            if name in self._replicas.by_name and replica.ready:  # it may have gone with its worker's other stages
                self._check_step(replica)
            if name in self._replicas.by_name:
                self.check_errors(replica)
        self._later(_TICK_SECONDS, self._tick)

    def _check_step(self, replica: ReplicaState) -> None:
        if not replica.active:
            replica.silence = replica.overrun = 0
            return
        colocated, limits = replica.process.replicas, self._graph.limits
        in_step = {key for each in colocated for key in each.in_step if self._dispatcher.is_running(key)}
        longest = limits.step_seconds
        if longest == "auto":
            built_in = all(self._graph.nodes[each.assignment.stage].config.uses in STAGES for each in colocated)
            longest = BUILT_IN_STEP_SECONDS if built_in else None
        # Both are compared before they grow, since the last report may be a tick older than the step.
        if longest and replica.silence > longest:
            cause = f"was in one step for more than {longest:g} s, the graph's `limits.step_seconds`."
        elif limits.overrun_seconds and replica.overrun > limits.overrun_seconds:
            cause = (
                f"went on with a step for {limits.overrun_seconds:g} s after that step's requests had ended, "
                "the graph's `limits.overrun_seconds`."
            )
        else:
            replica.silence += _TICK_SECONDS
            replica.overrun = 0 if in_step else replica.overrun + _TICK_SECONDS
            return
        self._dispatcher.recycle(replica, cause, blame=in_step)
