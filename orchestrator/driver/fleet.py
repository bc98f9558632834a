"""Brings each worker to the count of replicas that is wanted of it, and replaces replicas without losing a request."""

import time
from concurrent.futures import Future
from typing import NamedTuple

from ..errors import StageError
from ..graph.graph import Graph
from ..graph.schema import MAX_REPLICAS
from ..stages.errors import suggest
from .dispatcher import Dispatcher
from .replica_state import Process
from .replicas import RESERVE_SECONDS, Replicas
from .reporter import Reporter
from .spawner import Later

_TICK_SECONDS = 0.1
_MOVES_PER_TICK = 4  # from each replica: every move makes its stages read a journal, which holds up other streams
_RETRY_SECONDS = 60  # after a new replica could not load, before one is added again without being asked for


def check_change(graph: Graph, stage: str, replicas: int | None) -> None:
    if stage not in graph.nodes:
        raise ValueError(f"there is no stage '{stage}'. {suggest(stage, graph.nodes)}")
    allowed = graph.nodes[stage].scaling
    least, most = (allowed.min, allowed.max) if allowed else (1, MAX_REPLICAS)
    if replicas is not None and (type(replicas) is not int or not least <= replicas <= most):
        raise ValueError(f"stage '{stage}' can have from {least} to {most} replicas, not {replicas!r}")


class _Call(NamedTuple):
    stage: str
    replicas: int | None
    done: Future[None]


class Fleet:
    """Replicas are added at the lowest free index, and removed from the highest."""

    def __init__(
        self, graph: Graph, replicas: Replicas, dispatcher: Dispatcher, later: Later, report: Reporter
    ) -> None:
        self._graph, self._replicas, self._dispatcher = graph, replicas, dispatcher
        self._later, self._report = later, report
        self._patience = max(graph.limits.placement_seconds, RESERVE_SECONDS)
        self._stages = {node.worker: name for name, node in graph.nodes.items()}  # one of each worker
        self.wanted = {node.worker: node.config.replicas for node in graph.nodes.values()}
        self.draining = frozenset[str]()  # nodes
        self._waiting: dict[str, list[_Call]] = {worker: [] for worker in self.wanted}
        self._retry_at = dict.fromkeys(self.wanted, 0.0)
        self._short_of_room: set[str] = set()  # the workers of which that has been said
        replicas.on_failed_trial = self._on_failed_trial

    def change(self, stage: str, replicas: int | None, done: Future[None]) -> None:
        """Scale a stage, or with None restart it. Either brings back the replicas that were given up."""
        worker = self._graph.nodes[stage].worker
        processes, self._retry_at[worker] = self._replicas.by_worker[worker], 0
        if replicas is None:
            if not self._waiting[worker]:  # what the policy wants, and has no room for, can wait
                self._keep(worker, [each for each in processes if not (each.on_trial and each.unplaced_at)])
            self._make_stale(processes)
        else:
            for call in [each for each in self._waiting[worker] if each.replicas not in (None, replicas)]:
                self._waiting[worker].remove(call)
                call.done.set_exception(StageError(call.stage, f"was scaled to {replicas} by a later call."))
            self.want(worker, replicas, "as asked")
        self._waiting[worker].append(_Call(stage, replicas, done))
        for process in _staying(processes):
            if process.first.death and process.index < self.wanted[worker]:
                self._replicas.revive(process)

    def _make_stale(self, processes: list[Process]) -> None:
        """One that is loading starts afresh, since its load may hang."""
        for process in [each for each in _staying(processes) if each.first.spawned_at]:
            if process.ready:
                process.stale = True
            elif process.on_trial:
                self._replicas.remove(process)
            else:
                self._dispatcher.recycle(process.first, "was still loading.", blame=set())

    def want(self, worker: str, replicas: int, why: str) -> None:
        if replicas != self.wanted[worker]:
            self._report.say(
                f"Scaling {worker} from {self.wanted[worker]} to {replicas} replicas, {why}", self._stages[worker]
            )
            self.wanted[worker] = replicas

    def is_free_to_scale(self, worker: str) -> bool:
        return not self._waiting[worker] and time.monotonic() >= self._retry_at[worker]

    def close(self, error: Exception) -> None:
        for waiting in self._waiting.values():
            while waiting:
                waiting.pop().done.set_exception(error)

    def tick(self) -> None:
        if self.draining:  # for all workers first, so that no successor is put on such a node
            for worker, processes in self._replicas.by_worker.items():
                self._doom(worker, processes)
        for worker, processes in self._replicas.by_worker.items():
            self._resize(worker, processes)
            self._renew(worker, processes)
            self._check_room(worker, processes)
            for process in [each for each in processes if each.leaving and not each.gone]:
                self._see_off(process)
            if self._waiting[worker]:
                self._answer(worker, processes)
        self._later(_TICK_SECONDS, self.tick)

    def _resize(self, worker: str, processes: list[Process]) -> None:
        wanted, staying = self.wanted[worker], _staying(processes)
        if time.monotonic() >= self._retry_at[worker]:
            for index in sorted(set(range(wanted)) - {each.index for each in staying}):
                self._replicas.add(self._stages[worker], index)
        others_work = any(each.ready and not each.leaving for each in staying if each.index < wanted)
        for process in staying:
            if process.index >= wanted and (others_work or not process.ready):
                process.leaving, process.returns = True, False

    def _doom(self, worker: str, processes: list[Process]) -> None:
        for process in processes:
            if (hello := process.first.hello) and hello.address.node in self.draining and not process.doomed:
                process.doomed, process.stale, self._retry_at[worker] = True, True, 0
                for replica in process.replicas:
                    self._replicas.bundles.close(replica.assignment)
                self._report.say(f"{process.name} is on a node that is being drained", self._stages[worker])

    def _renew(self, worker: str, processes: list[Process]) -> None:
        if time.monotonic() < self._retry_at[worker]:
            return
        for process in [each for each in processes if each.stale and not each.leaving and not each.on_trial]:
            is_calm = all(not each.leaving and (each.ready or each.first.death) for each in processes)
            if (is_calm or process.doomed) and not any(each.replaces is process for each in processes):
                self._replicas.add(self._stages[worker], process.index, replaces=process)

    def _check_room(self, worker: str, processes: list[Process]) -> None:
        now = time.monotonic()
        late = [each for each in _staying(processes) if each.unplaced_at and now - each.unplaced_at > self._patience]
        late = [each for each in late if not each.first.death]
        if not late:
            self._short_of_room.discard(worker)
        for process in late:
            if (old := process.replaces) and not old.doomed:  # then the old one's room will have to do
                self._replicas.remove(process)
                old.leaving = old.returns = True
                continue
            needs = [each.assignment.resources or "its labels" for each in process.replicas]
            cause = f"has no room for {process.name}, which needs {' and '.join(map(str, needs))}."
            if not process.on_trial and now - (process.unplaced_at or now) > self._replicas.spawn_seconds:
                self._dispatcher.on_death(process.first, cause, give_up=True)
            elif self._waiting[worker]:
                self._give_up(worker, f"{cause} None came in {self._patience:g} s: see `limits.placement_seconds`.")
                return
            elif worker not in self._short_of_room:
                self._short_of_room.add(worker)
                line = f"The cluster {cause} It will start once there is, and the others go on serving."
                self._report.warn(line, self._stages[worker])

    def _see_off(self, process: Process) -> None:
        states = self._dispatcher.relying_on(process)
        moves = 0
        for state in sorted(states, key=lambda state: -state.playback.slack() if state.playback else 0):
            if (moves := moves + self._dispatcher.move(state)) == _MOVES_PER_TICK:
                return
        if moves:
            return
        if not process.returns:
            if not states:
                self._replicas.remove(process)
                self._dispatcher.start_waiting()  # which fails those that waited for this very replica
        elif all(map(self._dispatcher.can_move, states)):  # they have nowhere to go, so they wait for its return
            self._dispatcher.recycle(process.first, "has no room for a successor beside it.", blame=set())

    def _answer(self, worker: str, processes: list[Process]) -> None:
        if death := next((each.first.death for each in processes if each.first.death and not each.leaving), None):
            self._give_up(worker, death)
        elif len(processes) == self.wanted[worker] and all(
            each.ready and not each.stale and not each.leaving for each in processes
        ):
            while self._waiting[worker]:
                self._waiting[worker].pop().done.set_result(None)

    def _on_failed_trial(self, process: Process, cause: str) -> None:
        worker = self._graph.nodes[process.first.assignment.stage].worker
        self._retry_at[worker] = time.monotonic() + _RETRY_SECONDS
        self._give_up(worker, cause)

    def _keep(self, worker: str, kept: list[Process]) -> None:
        self.wanted[worker] = min(self.wanted[worker], max((each.index for each in _staying(kept)), default=0) + 1)

    def _give_up(self, worker: str, cause: str) -> None:
        """Keep what works, and tell those who wait."""
        processes = self._replicas.by_worker[worker]
        self._keep(worker, [each for each in processes if not each.on_trial])
        for process in processes:
            process.stale = process.doomed
        while self._waiting[worker]:
            stage, _, done = self._waiting[worker].pop()
            done.set_exception(StageError(stage, cause))


def _staying(processes: list[Process]) -> list[Process]:
    return [each for each in processes if each.returns or not each.leaving]
