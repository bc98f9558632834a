"""Turns what happens to replicas into states, and applies the actions that `reconcile` returns."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, Protocol

from ..cluster.control import Died
from ..cluster.placement import Assignment
from ..errors import ScalingConflict, StageError
from ..graph.graph import Graph, StageNode
from ..graph.schema import MAX_REPLICAS
from ..stages.errors import suggest
from ..transport import messages as m
from ..transport.endpoint import Endpoint
from .holds import Holds
from .reconcile import Add, Backlog, Demand, Enter, Finish, Goal, Want, World, reconcile
from .replica import DRAINS, Process, Replica, State
from .replicas import Replicas
from .reporter import Reporter
from .spawner import Spawner

RECONCILE_SECONDS = 0.1
_RETRY_SECONDS = 60  # after a change has failed, before a replica is added without a call
_STABLE_SECONDS = 60  # a replica that has been ready for this long is not in a crash loop
_IN_USE = "cannot be unloaded while a request or a conversation uses it. It unloads by itself once it has been idle."


def check_change(graph: Graph, stage: str, replicas: int | None) -> None:
    if stage not in graph.nodes:
        raise ValueError(f"there is no stage '{stage}'. {suggest(stage, graph.nodes)}")
    allowed = graph.nodes[stage].scaling
    least, most = (allowed.min, allowed.max) if allowed else (1, MAX_REPLICAS)
    if replicas is not None and (type(replicas) is not int or not least <= replicas <= most):
        raise ValueError(f"stage '{stage}' can have from {least} to {most} replicas, not {replicas!r}")


def _first_goal(node: StageNode) -> Goal:
    return (
        Goal(0, idle_seconds=node.scaling.shrink_seconds)
        if node.scaling and node.on_demand
        else Goal(node.config.replicas)
    )


class Requests(Protocol):
    """The driver's dispatcher."""

    def interrupt(self, replica: Replica, cause: str, blame: set[int] | None) -> bool: ...
    def drain(self, process: Process) -> Backlog: ...
    def start_waiting(self) -> None: ...
    def demand(self) -> tuple[set[str], set[str], set[str]]: ...
    def is_running(self, key: int) -> bool: ...
    def would_be_lost(self, key: int) -> bool: ...


class _Call(NamedTuple):
    stage: str
    replicas: int | None
    done: Future[None]


class Fleet:
    """Any failure raises `StageError` until every replica has been ready once, unless the graph `loads_apart`."""

    def __init__(
        self,
        graph: Graph,
        replicas: Replicas,
        requests: Requests,
        spawner: Spawner,
        endpoint: Endpoint,
        report: Reporter,
        clock: Callable[[], float],
    ) -> None:
        self._graph, self._replicas, self._requests, self._spawner = graph, replicas, requests, spawner
        self._endpoint, self._report, self._clock = endpoint, report, clock
        self._stages = {node.worker: name for name, node in graph.nodes.items()}  # one stage of each worker
        self.goals = {node.worker: _first_goal(node) for node in graph.nodes.values()}
        self._on_demand = {node.worker: graph.sharing(name) for name, node in graph.nodes.items() if node.on_demand}
        self.holds = Holds(replicas)
        self._calls: dict[str, list[_Call]] = {worker: [] for worker in self.goals}
        self._draining_nodes = frozenset[str]()
        self._lives, self._began = itertools.count(), clock()
        self.started = graph.loads_apart or not spawner.at_start
        first: defaultdict[tuple[str, int], list[Assignment]] = defaultdict(list)
        for assignment in spawner.at_start:
            first[graph.nodes[assignment.stage].worker, assignment.index].append(assignment)
        for (worker, index), assignments in first.items():
            self._add(Process(worker, index, wakes=graph.loads_apart), assignments)

    def change(self, stage: str, replicas: int | None, done: Future[None]) -> None:
        """Scale a stage, or with None restart it. Either brings back the replicas that were given up."""
        worker = self._graph.nodes[stage].worker
        goal, calls, now = self.goals[worker], self._calls[worker], self._clock()
        if replicas == 0:
            self._note_demand()
            if goal.demand is not Demand.NONE:
                return done.set_exception(ScalingConflict(stage, _IN_USE))
        if replicas is not None:
            self.want(worker, replicas, "as asked")
        else:
            if not calls:  # a replica that the autoscaler has no room for must not fail the restart
                goal.replicas = min(goal.replicas, self._replicas.proven_count(worker))
            goal.restart_at = now
        calls.append(_Call(stage, replicas, done))
        goal.awaited, goal.asked_at, goal.retry_at = True, now, -math.inf
        self._reconcile({})

    def want(self, worker: str, replicas: int, why: str) -> None:
        """Set a worker's count, and fail the calls that wait for another."""
        goal, calls = self.goals[worker], self._calls[worker]
        for call in [call for call in calls if call.replicas not in (None, replicas)]:
            calls.remove(call)
            call.done.set_exception(
                ScalingConflict(call.stage, f"was scaled to {replicas} by a later call or request.")
            )
        if replicas != goal.replicas:
            line = f"Scaling {worker} from {goal.replicas} to {replicas} replicas, {why}"
            self._report.say(line, self._stages[worker])
            goal.replicas = replicas

    def tick(self) -> None:
        """Move requests off the draining processes, and reconcile."""
        draining = (process for process in self._processes() if process.state in DRAINS)
        self._reconcile({process: self._requests.drain(process) for process in draining})

    def remind(self) -> None:
        """Say which replicas the start, or a call, is waiting for."""
        awaited = [process for process in self._processes() if not self.started or self._calls[process.worker]]
        if names := [process.name for process in awaited if process.state not in (State.READY, State.LINGERING)]:
            self._report.say(f"Still waiting for {', '.join(names)}")

    def close(self, error: Exception) -> None:
        for call in itertools.chain(*self._calls.values()):
            call.done.set_exception(error)
        self.holds.close(error)
        for name in self._replicas.by_name:
            self._endpoint.send(name, m.Shutdown())

    def on_draining(self, nodes: frozenset[str]) -> None:
        added, self._draining_nodes = nodes - self._draining_nodes, nodes
        for process in self._processes():
            if process.node in added:
                self.goals[process.worker].retry_at = -math.inf
                self._report.say(f"{process.name} is on a node that is being drained", self._stages[process.worker])

    def on_hello(self, replica: Replica, hello: m.Hello) -> None:
        replica.hello = hello
        self._endpoint.connect(replica.name, hello.address, watch=True)

    def on_ready(self, replica: Replica, ready: m.Ready) -> None:
        process, everyone = replica.process, self._replicas.by_name.values()
        if cause := self._spawner.adopt_revisions(ready.revisions):
            return self._enter(process, State.PENDING, cause)
        self._replicas.described[replica.stage] = ready
        replica.ready, loaded = ready, 1 + sum(other.ready is not None for other in everyone)
        seconds = self._clock() - (process.spawned_at if self.started else self._began)
        when = "again" if process.proven else f"after {seconds:.1f} s"
        self._report.say(f"[{loaded}/{len(everyone)}] {replica.assignment.name} is ready {when}", replica.stage)
        if all(other.ready for other in process.replicas):
            process.proven, process.ready_at = True, self._clock()
            self._enter(process, State.READY)
            self.started = self.started or loaded == len(everyone)
            self._start_waiting()

    def on_died(self, died: Died) -> None:
        if replica := self._replicas.by_name.get(died.replica):
            replica.process.load_failed = died.load_failed
            self.fail(replica, died.cause)
        elif died.out_of_memory:  # its socket closed before Ray said why
            name = died.replica.partition(".")[0]
            self._report.warn(f"{name} {died.cause}", name.partition("/")[0])

    def fail(self, replica: Replica, cause: str, blame: set[int] | None = None) -> None:
        """Handle a crash. With `blame`, the keys at fault, restart a live replica, which never gives it up."""
        process = replica.process
        if process.state is State.STOPPING:
            self._enter(process, State.GONE)
            return
        if blame is None and (others := [other.stage for other in process.replicas if other is not replica]):
            cause += f"\nIt shared its worker with {', '.join(others)}."
        if not self.started:
            self._kill(process)
            raise StageError(replica.stage, cause)
        # One bad request must not use up the restarts that all others depend on.
        excused = self._requests.interrupt(replica, cause, blame) or any(other.finished for other in process.replicas)
        if excused or self._clock() - process.ready_at > _STABLE_SECONDS:
            process.consecutive_crashes = 0
        process.consecutive_crashes += blame is None
        self._enter(process, State.CRASHED, cause)
        self._reconcile({})

    def _reconcile(self, backlogs: dict[Process, Backlog]) -> None:
        spawner, changed = self._spawner, False
        if self._on_demand:
            self._note_demand()
        own = self._graph.limits
        limits = own.restarts, own.load_seconds, spawner.placement_seconds, spawner.spawn_seconds
        while True:
            everyone = self._processes()
            crowded = any(process.state is State.UNPLACED for process in everyone)
            world = World(self._clock(), *limits, self._draining_nodes, *spawner.survey(everyone), backlogs, crowded)
            by_worker = self._replicas.by_worker.items()
            plans = {worker: reconcile(processes, self.goals[worker], world) for worker, processes in by_worker}
            if not any(plans.values()):
                break
            for worker, actions in plans.items():
                for action in actions:
                    match action:
                        case Add() if self.goals[worker].retry_at <= world.now:  # an earlier one may have failed
                            self._grow(worker, action)
                        case Enter():
                            self._enter(*action)
                        case Finish():
                            self._finish(worker, action.error)
                        case Want(replicas, why):
                            self.want(worker, replicas, why)
                            self.goals[worker].retry_at = -math.inf
            changed = True
        if changed:  # some may now have a replica, and some may never get one
            self._start_waiting()
            self._reconcile({})  # which changes the demand

    def _note_demand(self) -> None:
        awaited, used, ended = self._requests.demand()
        awaited, used = awaited | self.holds.awaited, used | self.holds.held
        for worker, stages in self._on_demand.items():
            goal = self.goals[worker]
            goal.demand = Demand.IN_USE if used.intersection(stages) else Demand.NONE
            if awaited.intersection(stages):
                goal.demand = Demand.AWAITED
            if goal.demand is not Demand.NONE or goal.awaited or ended.intersection(stages):
                goal.used_at = self._clock()

    def _start_waiting(self) -> None:
        self._requests.start_waiting()
        self.holds.answer()

    def _grow(self, worker: str, add: Add) -> None:
        old, leaving = add.predecessor, self._draining_nodes
        avoid = [process for process in self._processes() if process.node in leaving] if leaving else []
        process = Process(worker, add.at, proven=bool(old), restarts=old.restarts if old else 0)
        process.wakes = add.at == 0 and not old
        self._add(process, self._spawner.assign(self._stages[worker], add.at, avoid))

    def _add(self, process: Process, assignments: list[Assignment]) -> None:
        self._renew(process, assignments)
        bisect.insort(self._replicas.by_worker[process.worker], process, key=lambda other: other.index)
        self._enter(process, State.PENDING)
        if len(self._replicas.by_name) > (most := self._endpoint.max_peers):
            cause = f"cannot start: the limit on open files allows {most} replicas in all. Raise `ulimit -Hn`."
            self._enter(process, State.DEAD if process.wakes else State.GONE, cause)
            self._finish(process.worker, cause)

    def _renew(self, process: Process, assignments: list[Assignment]) -> None:
        process.replicas = [Replica(assignment, next(self._lives), process) for assignment in assignments]
        process.spawned_at = process.ready_at = math.inf
        self._replicas.by_name |= {replica.name: replica for replica in process.replicas}

    def _enter(self, process: Process, state: State, cause: str = "") -> None:
        """Make a change of state, with its effects."""
        before, line = process.state, cause and f"{process.name} {cause.strip().splitlines()[0]}"
        if before is State.VACATING and state is State.PENDING:
            self._requests.interrupt(process.replicas[0], cause, set())
        if state in (State.PENDING, State.CRASHED, State.DEAD, State.GONE):
            self._kill(process)
        match state:
            case State.PENDING if before is State.DEAD:
                process.consecutive_crashes = 0
            case State.UNPLACED:
                line = f"The cluster {cause} It will start once there is, and the others go on serving."
            case State.LOADING:
                process.spawned_at, process.load_failed = self._clock(), False
                self._spawner.spawn(process)
            case State.LINGERING:
                line = (
                    f"{process.name} has requests that cannot move, such as a stream that nobody reads. "
                    "It takes no new ones, and stays until they end: see `limits.request_seconds`."
                )
            case State.STOPPING:
                self._endpoint.send(process.replicas[0].name, m.Shutdown())
            case State.CRASHED:  # the next state's line says what comes of it
                line = ""
            case State.BACKOFF:
                process.restarts, line = process.restarts + 1, f"{line} Restarting it."
            case State.DEAD:
                line += " Giving it up."
            case State.GONE:
                self._replicas.by_worker[process.worker].remove(process)
                self._spawner.give_back(process)
                for replica in process.replicas:
                    self._replicas.forget(replica)
        process.state, process.since, process.cause = state, self._clock(), cause
        if line:
            self._report.warn(line, self._stages[process.worker])

    def _kill(self, process: Process) -> None:
        """End the process, if it runs, and give it new replicas, so that what the old ones still say is ignored."""
        if process.spawned_at < math.inf:
            self._spawner.kill(process)
            for replica in process.replicas:
                self._endpoint.disconnect(replica.name)
                self._replicas.forget(replica)
            self._renew(process, [replica.assignment for replica in process.replicas])

    def _finish(self, worker: str, error: str | None) -> None:
        if error and not self.started:
            raise StageError(self._stages[worker], error)
        goal = self.goals[worker]
        goal.awaited = False
        if error:
            goal.replicas = min(goal.replicas, self._replicas.proven_count(worker))
            goal.restart_at, goal.retry_at = -math.inf, self._clock() + _RETRY_SECONDS
        while self._calls[worker]:
            stage, _, done = self._calls[worker].pop()
            done.set_exception(StageError(stage, error)) if error else done.set_result(None)

    def _processes(self) -> list[Process]:
        return [process for processes in self._replicas.by_worker.values() for process in processes]
