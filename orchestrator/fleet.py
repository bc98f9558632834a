"""The driver's view of the replicas: starting them, starting them again, and choosing among them."""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from .control import Cluster, Kill, Line, Reserve, Spawn, Tenant
from .errors import GraphError, StageError
from .graph import Graph
from .placement import Seat, check_fit, place
from .results import Replica
from .stages import Gauges
from .transport import messages as m
from .transport.endpoint import Endpoint
from .worker import DRIVER

Later = Callable[[float, Callable[[], None]], None]

_RESERVE_SECONDS = 10  # at least: what Ray may need even when all is free
_SPAWN_SECONDS = 120  # at least: for Ray to start a process
_FIRST_DELAY, _LONGEST_DELAY = 0.25, 30
_SETTLED_SECONDS = 60  # a replica that has lived this long is not in a crash loop


@dataclass(eq=False)
class Member:
    """One life of one replica."""

    seat: Seat
    restarts: int = 0
    failures: int = 0  # lives in a row that ended having done no good
    hello: m.Hello | None = None
    ready: m.Ready | None = None
    ready_at: float = float("inf")
    death: str | None = None  # set once it has been given up
    active: set[int] = field(default_factory=set)  # the keys that it has not yet reported as ended
    stats: m.Stats | None = None

    @property
    def name(self) -> str:
        return f"{self.seat.name}.{self.restarts}"

    @property
    def asks(self) -> dict[str, Any]:
        return self.ready.asks if self.ready else {}


class Fleet:
    def __init__(
        self, graph: Graph, line: Line, endpoint: Endpoint, later: Later, progress: Callable[[str], None]
    ) -> None:
        self._graph, self._line, self._endpoint, self._later, self._progress = graph, line, endpoint, later, progress
        self._python_path = [str(Path(path).resolve()) for path in sys.path]
        self._sharing = {stage: graph.sharing(stage) for stage in graph.nodes}
        self._began = time.monotonic()
        self._seats: dict[str, Member] = {}
        self.members: dict[str, Member] = {}  # by the name of their current life, so the past is never found

    def reserve(self, cluster: Cluster, folder: Path, secret: str, on_stuck: Callable[[Member, str], None]) -> None:
        """The supervisor answers with `Reserved`."""
        self._folder, self._secret, self._on_stuck = folder, secret, on_stuck
        self._home = None if cluster.host else os.environ.get("HOME", str(Path.home()))
        graph, patience = self._graph, self._graph.limits.placement_seconds
        placement = place(graph, has_gpus=any(machine.resources.get("GPU") for machine in cluster.machines))
        if placement.notice:
            self._progress(placement.notice)
        seconds = max(patience, _RESERVE_SECONDS)
        needs = ", ".join(f"{seat.name} {seat.resources}" for seat in placement.seats if seat.bundle is not None)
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
        self._seats = {seat.name: Member(seat) for seat in placement.seats}
        bundles = placement.bundles
        self._line.send(
            Reserve([bundle.resources for bundle in bundles], [bundle.labels for bundle in bundles], seconds)
        )

    def launch(self) -> None:
        """Start every replica at once."""
        self._progress(f"Loading {', '.join(self._graph.nodes)} (a first run downloads the models)")
        for member in self._seats.values():
            if (mates := self.mates(member))[0] is member:
                self._spawn(mates)

    def mates(self, member: Member) -> list[Member]:
        """The replicas of its process, itself among them. They start and die together."""
        return [self._seats[f"{stage}/{member.seat.index}"] for stage in self._sharing[member.seat.stage]]

    def loading(self) -> list[str]:
        return [name for name, member in self._seats.items() if not member.ready]

    def on_hello(self, member: Member, hello: m.Hello) -> None:
        member.hello = hello
        self._endpoint.connect(member.name, hello.address, watch=True)

    def on_ready(self, member: Member, ready: m.Ready) -> None:
        member.ready, member.ready_at = ready, time.monotonic()
        self._publish()
        count = f"[{len(self._seats) - len(self.loading())}/{len(self._seats)}]"
        when = "again" if member.restarts else f"after {member.ready_at - self._began:.1f} s"
        self._progress(f"{count} {member.seat.name} is ready {when}")

    def replace(self, member: Member, cause: str, *, give_up: bool = False) -> None:
        """Make sure that it is dead, and start another after a delay, unless it has failed too often."""
        mates = self.mates(member)
        self._line.send(Kill(mates[0].name, [mate.hello for mate in mates if mate.hello]))
        settled = time.monotonic() - member.ready_at > _SETTLED_SECONDS
        failures = 1 if settled else min(mate.failures for mate in mates) + 1
        death = None
        if give_up or failures > self._graph.limits.restarts:
            death = cause if give_up else f"{cause}\nIt was not restarted again: see `limits.restarts`."
        for mate in mates:
            del self.members[mate.name]
            self._endpoint.disconnect(mate.name)
            self._seats[mate.seat.name] = Member(mate.seat, mate.restarts + (not death), failures, death=death)
        self._publish()
        summary = f"{' with '.join(mate.seat.name for mate in mates)} {cause.strip().splitlines()[0]}"
        self._progress(f"{summary} {'Giving it up' if death else 'Restarting it'}.")
        if not death:
            delay = 0 if failures == 1 else min(_FIRST_DELAY * 2 ** min(failures - 2, 20), _LONGEST_DELAY)
            self._later(delay, partial(self._spawn, self.mates(member)))

    def choose(self, stage: str, pin: int | None) -> Member | None:
        """The working replica with the least load, or None if one is on its way."""
        members = [each for each in self._seats.values() if each.seat.stage == stage and pin in (None, each.seat.index)]
        if all(member.death for member in members):
            raise StageError(stage, str(members[0].death))
        # By the load of whole processes, so that stages which share one make the same choice.
        ready = [member for member in members if member.ready]
        return min(ready, key=lambda member: sum(len(mate.active) for mate in self.mates(member)), default=None)

    def voices(self) -> list[str]:
        return list(dict.fromkeys(voice for each in self._seats.values() if each.ready for voice in each.ready.voices))

    def status(self) -> list[Replica]:
        return [_status(member, self._graph.nodes[member.seat.stage].worker) for member in self._seats.values()]

    def shut_down(self) -> None:
        for name in self.members:
            self._endpoint.send(name, m.Shutdown())

    def _tenant(self, member: Member) -> Tenant:
        graph, node = self._graph, self._graph.nodes[member.seat.stage]
        return Tenant(
            replica=member.name,
            seat=member.seat,
            uses=node.config.uses,
            stage_folder=str(node.folder),
            options=node.options,
            model=node.model,
            inputs=frozenset(edge.target_port for edge in graph.inputs_of(node.name)),
            outputs=frozenset(edge.source_port for edge in graph.edges if edge.source == node.name),
            threads=node.config.threads,
        )

    def _spawn(self, mates: list[Member]) -> None:
        graph, member = self._graph, mates[0]
        self.members |= {mate.name: mate for mate in mates}
        self._line.send(
            Spawn(
                tenants=[self._tenant(mate) for mate in mates],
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
            if member.name in self.members and not member.hello:
                self._on_stuck(
                    member, f"was not heard from in {seconds:g} s: Ray has no room for it, or it cannot reach us."
                )

        self._later(seconds, check)

    def _publish(self) -> None:
        addresses = {name: each.hello.address for name, each in self.members.items() if each.ready and each.hello}
        for name in addresses:
            self._endpoint.send(name, m.Peers({**addresses, DRIVER: self._endpoint.address}))


def _status(member: Member, worker: str) -> Replica:
    stats, hello = member.stats, member.hello
    gauges = Gauges(**stats.gauges) if stats else Gauges(batch_size=0)
    return Replica(
        stage=member.seat.stage,
        index=member.seat.index,
        worker=worker,
        state="dead" if member.death else "ready" if member.ready else "starting",
        pid=hello.pid if hello else None,
        node=hello.address.node if hello else None,
        active_requests=len(member.active),
        restarts=member.restarts,
        queued=gauges.queued,
        batch_size=gauges.batch_size,
        cache_use=gauges.cache_use,
        steps=stats.steps if stats else 0,
        step_seconds=stats.step_seconds if stats else 0,
        busy_seconds=stats.busy_seconds if stats else 0,
        shared_blocks=stats.shared_blocks if stats else 0,
    )
