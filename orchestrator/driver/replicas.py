"""The driver's view of the replicas: starting them, starting them again, and choosing among them."""

import os
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..cluster.control import Cluster, ControlLink, Kill, ReplicaSpec, Reserve, Spawn
from ..cluster.placement import Assignment, check_fit, place
from ..errors import GraphError, StageError
from ..graph.graph import Graph
from ..results import Replica
from ..stages import Gauges, ToolCall
from ..transport import messages as m
from ..transport.endpoint import Endpoint
from ..transport.messages import DRIVER

Later = Callable[[float, Callable[[], None]], None]

_RESERVE_SECONDS = 10  # at least: what Ray may need even when all is free
_SPAWN_SECONDS = 120  # at least: for Ray to start a process
_FIRST_DELAY, _LONGEST_DELAY = 0.25, 30
_SETTLED_SECONDS = 60  # a replica that has lived this long is not in a crash loop


class Abilities(NamedTuple):
    """What the stages say of themselves once they have loaded."""

    voices: list[str]
    takes_sound: bool
    takes_tools: bool
    takes_reference: bool


@dataclass(eq=False)
class ReplicaState:
    """One life of one replica."""

    assignment: Assignment
    restarts: int = 0
    failures: int = 0  # lives in a row that ended having done no good
    hello: m.Hello | None = None
    ready: m.Ready | None = None
    ready_at: float = float("inf")
    death: str | None = None  # set once it has been given up
    active: set[int] = field(default_factory=set)  # the keys that it has not yet reported as ended
    begun: set[int] = field(default_factory=set)  # those of them for which its own code has run
    serving: int | None = None  # the one that it is working on, if it works on one at a time
    stats: m.Stats | None = None
    spawned_at: float = 0
    # The watchdog's:
    silence: float = 0  # seconds since it last reported, while it had requests
    overrun: float = 0  # those of them since its step's requests ended
    errors: int = 0  # requests in a row that it failed with an unexpected exception
    before_errors: frozenset[int] = frozenset()  # the keys that it held at the first of those

    @property
    def name(self) -> str:
        return f"{self.assignment.name}.{self.restarts}"

    @property
    def in_step(self) -> set[int]:
        """The keys that its current step may be working on."""
        return self.begun if self.serving is None else {self.serving}

    @property
    def asks(self) -> dict[str, Any]:
        return self.ready.asks if self.ready else {}

    def note(self, message: m.Began | m.Done | m.Failure) -> None:
        self.silence = self.overrun = 0
        if isinstance(message, m.Began):
            self.begun.add(message.key)
            self.serving = message.key if message.alone else None
            return
        self.active.discard(message.key)
        self.begun.discard(message.key)
        if isinstance(message, m.Done):
            if message.reason != "abort":
                self.failures = self.errors = 0
        elif message.traceback is not None:
            self.before_errors = self.before_errors if self.errors else frozenset(self.active)
            self.errors += 1


class Replicas:
    def __init__(
        self, graph: Graph, link: ControlLink, endpoint: Endpoint, later: Later, progress: Callable[[str], None]
    ) -> None:
        self._graph, self._link, self._endpoint, self._later, self._progress = graph, link, endpoint, later, progress
        self._python_path = [str(Path(path).resolve()) for path in sys.path]
        self._sharing = {stage: graph.sharing(stage) for stage in graph.nodes}
        self._began = time.monotonic()
        self._by_assignment: dict[str, ReplicaState] = {}
        self._unspawned: list[list[ReplicaState]] = []  # processes that wait for their turn on a card
        self.by_name: dict[str, ReplicaState] = {}  # by the name of their current life, so the past is never found

    def reserve(
        self, cluster: Cluster, folder: Path, secret: str, on_stuck: Callable[[ReplicaState, str], None]
    ) -> None:
        """The supervisor answers with `Reserved`."""
        self._folder, self._secret, self._on_stuck = folder, secret, on_stuck
        self._home = None if cluster.host else os.environ.get("HOME", str(Path.home()))
        graph, patience = self._graph, self._graph.limits.placement_seconds
        placement = place(graph, has_gpus=any(machine.resources.get("GPU") for machine in cluster.machines))
        if placement.notice:
            self._progress(placement.notice)
        seconds = max(patience, _RESERVE_SECONDS)
        needs = ", ".join(
            f"{assignment.name} {assignment.resources}"
            for assignment in placement.assignments
            if assignment.bundle is not None
        )
        self.no_room = graph.document.error(
            ("limits", "placement_seconds"),
            f"other jobs held what the graph needs for {seconds:g} s: {needs}. See `limits.placement_seconds`.",
        )
        try:
            check_fit(graph, placement, cluster.machines)
        except GraphError as error:
            if not patience or not cluster.host:
                raise
            self.no_room, seconds = GraphError(f"{error} (No such node came in {patience:g} s.)"), patience
            self._progress(f"Waiting up to {patience:g} s for the cluster to grow: {error}")
        self._by_assignment = {assignment.name: ReplicaState(assignment) for assignment in placement.assignments}
        bundles = placement.bundles
        self._one_at_a_time = _cards(
            each for each in self._by_assignment.values() if graph.nodes[each.assignment.stage].loads_alone
        )
        self._link.send(
            Reserve([bundle.resources for bundle in bundles], [bundle.labels for bundle in bundles], seconds)
        )

    def launch(self, models: dict[str, str]) -> None:
        """Start every replica. `models` is by stage."""
        self._models = models
        self._progress(f"Loading {', '.join(self._graph.nodes)} (a first run downloads the models)")
        for replica in self._by_assignment.values():
            if (colocated := self.colocated(replica))[0] is replica:
                self._spawn_in_turn(colocated)

    def colocated(self, replica: ReplicaState) -> list[ReplicaState]:
        """The replicas of its process, itself among them. They start and die together."""
        return [
            self._by_assignment[f"{stage}/{replica.assignment.index}"]
            for stage in self._sharing[replica.assignment.stage]
        ]

    def loading(self) -> list[str]:
        return [name for name, replica in self._by_assignment.items() if not replica.ready]

    def on_hello(self, replica: ReplicaState, hello: m.Hello) -> None:
        replica.hello = hello
        self._endpoint.connect(replica.name, hello.address, watch=True)

    def on_ready(self, replica: ReplicaState, ready: m.Ready) -> None:
        replica.ready, replica.ready_at = ready, time.monotonic()
        self._publish()
        count = f"[{len(self._by_assignment) - len(self.loading())}/{len(self._by_assignment)}]"
        when = "again" if replica.restarts else f"after {replica.ready_at - self._began:.1f} s"
        self._progress(f"{count} {replica.assignment.name} is ready {when}")
        self._spawn_in_turn()

    def replace(self, replica: ReplicaState, cause: str, *, give_up: bool = False, counts: bool = True) -> None:
        """Make sure that it is dead, and start another after a delay, unless it has failed too often.

        Without `counts` it is started at once, and comes no closer to being given up.
        """
        colocated = self.colocated(replica)
        self._link.send(Kill(colocated[0].name, [each.hello for each in colocated if each.hello]))
        settled = time.monotonic() - replica.ready_at > _SETTLED_SECONDS
        failures = (0 if settled else min(each.failures for each in colocated)) + counts
        death = None
        if give_up or failures > self._graph.limits.restarts:
            death = cause if give_up else f"{cause}\nIt was not restarted again: see `limits.restarts`."
        for each in colocated:
            del self.by_name[each.name]
            self._endpoint.disconnect(each.name)
            self._by_assignment[each.assignment.name] = ReplicaState(
                each.assignment, each.restarts + (not death), failures, death=death
            )
        self._publish()
        summary = f"{' with '.join(each.assignment.name for each in colocated)} {cause.strip().splitlines()[0]}"
        self._progress(f"{summary} {'Giving it up' if death else 'Restarting it'}.")
        if not death:
            delay = 0 if failures == 1 or not counts else min(_FIRST_DELAY * 2 ** min(failures - 2, 20), _LONGEST_DELAY)
            self._later(delay, partial(self._spawn_in_turn, self.colocated(replica)))
        if self._unspawned:
            self._later(0, self._spawn_in_turn)

    def choose(self, stage: str, pin: int | None, affinity: int | None = None) -> ReplicaState | None:
        """The working replica of that affinity, or else with the least load. None if one is on its way."""
        candidates = [
            each
            for each in self._by_assignment.values()
            if each.assignment.stage == stage and pin in (None, each.assignment.index)
        ]
        if all(replica.death for replica in candidates):
            raise StageError(stage, str(candidates[0].death))
        if affinity is not None and (usual := candidates[affinity % len(candidates)]).ready:
            return usual
        # By the load of whole processes, so that stages which share one make the same choice.
        ready = [replica for replica in candidates if replica.ready]
        return min(ready, key=lambda replica: sum(len(each.active) for each in self.colocated(replica)), default=None)

    def abilities(self) -> Abilities:
        ready = [(each.assignment.stage, each.ready) for each in self._by_assignment.values() if each.ready]
        calls = self._graph.output_of(ToolCall)
        return Abilities(
            list(dict.fromkeys(voice for _, each in ready for voice in each.voices)),
            all(each.takes_sound for _, each in ready),
            any(each.takes_tools for stage, each in ready if calls and stage == calls.source),
            any(each.takes_reference for _, each in ready),
        )

    def status(self) -> list[Replica]:
        return [
            _status(replica, self._graph.nodes[replica.assignment.stage].worker)
            for replica in self._by_assignment.values()
        ]

    def shut_down(self) -> None:
        for name in self.by_name:
            self._endpoint.send(name, m.Shutdown())

    def _spec(self, replica: ReplicaState) -> ReplicaSpec:
        graph, node = self._graph, self._graph.nodes[replica.assignment.stage]
        return ReplicaSpec(
            replica=replica.name,
            assignment=replica.assignment,
            uses=node.config.uses,
            stage_folder=str(node.folder),
            options=node.options,
            model=self._models.get(node.name),
            inputs=frozenset(edge.target_port for edge in graph.inputs_of(node.name)),
            outputs=frozenset(edge.source_port for edge in graph.edges if edge.source == node.name),
            threads=node.config.threads,
        )

    def _spawn_in_turn(self, *processes: list[ReplicaState]) -> None:
        """Each at once, unless its card loads one at a time and another is loading there."""
        waiting, self._unspawned = [*self._unspawned, *processes], []
        for colocated in waiting:
            loading = _cards(each for each in self.by_name.values() if not each.ready)
            if _cards(colocated) & loading & self._one_at_a_time:
                self._unspawned.append(colocated)
            else:
                self._spawn(colocated)

    def _spawn(self, colocated: list[ReplicaState]) -> None:
        graph, replica = self._graph, colocated[0]
        for each in colocated:
            self.by_name[each.name], each.spawned_at = each, time.monotonic()
        self._link.send(
            Spawn(
                specs=[self._spec(each) for each in colocated],
                request_bytes=graph.limits.request_mib << 20,
                heartbeat_seconds=graph.limits.heartbeat_seconds,
                driver=self._endpoint.address,
                socket_folder=str(self._folder),
                secret=self._secret,
                python_path=self._python_path,
                home=self._home,
            )
        )
        seconds = max(graph.limits.placement_seconds, _SPAWN_SECONDS)

        def check() -> None:
            if replica.name in self.by_name and not replica.hello:
                self._on_stuck(
                    replica, f"was not heard from in {seconds:g} s: Ray has no room for it, or it cannot reach us."
                )

        self._later(seconds, check)

    def _publish(self) -> None:
        addresses = {name: each.hello.address for name, each in self.by_name.items() if each.ready and each.hello}
        for name in addresses:
            self._endpoint.send(name, m.Peers({**addresses, DRIVER: self._endpoint.address}))


def _cards(replicas: Iterable[ReplicaState]) -> set[int | None]:
    return {each.assignment.bundle for each in replicas if each.assignment.gpus}


def _status(replica: ReplicaState, worker: str) -> Replica:
    stats, hello = replica.stats, replica.hello
    gauges = Gauges(**stats.gauges) if stats else Gauges(batch_size=0)
    return Replica(
        stage=replica.assignment.stage,
        index=replica.assignment.index,
        worker=worker,
        state="dead" if replica.death else "ready" if replica.ready else "starting",
        pid=hello.pid if hello else None,
        node=hello.address.node if hello else None,
        active_requests=len(replica.active),
        restarts=replica.restarts,
        queued=gauges.queued,
        batch_size=gauges.batch_size,
        cache_use=gauges.cache_use,
        steps=stats.steps if stats else 0,
        step_seconds=stats.step_seconds if stats else 0,
        busy_seconds=stats.busy_seconds if stats else 0,
        shared_blocks=stats.shared_blocks if stats else 0,
    )
