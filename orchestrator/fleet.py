"""The driver's view of the replicas: starting them, knowing which work, and choosing among them."""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .control import Cluster, Died, Line, Reserve, Spawn
from .errors import StageError
from .graph import Graph
from .placement import Seat, place
from .results import Replica
from .transport import messages as m
from .transport.endpoint import Endpoint
from .worker import DRIVER


@dataclass(eq=False)
class Member:
    """One replica."""

    seat: Seat
    ready: m.Ready | None = None
    death: str | None = None
    active: set[int] = field(default_factory=set)  # the keys that it has not yet reported as ended

    @property
    def name(self) -> str:
        return self.seat.name

    @property
    def asks(self) -> dict[str, Any]:
        return self.ready.asks if self.ready else {}


class Fleet:
    def __init__(self, graph: Graph, line: Line, endpoint: Endpoint, progress: Callable[[str], None]) -> None:
        self._graph, self._line, self._endpoint, self._progress = graph, line, endpoint, progress
        self._began = time.monotonic()
        self.members: dict[str, Member] = {}

    def launch(self, cluster: Cluster, folder: Path, secret: str) -> None:
        """Start every replica at once."""
        graph = self._graph
        placement = place(graph, cluster.machines)
        if placement.notice:
            self._progress(placement.notice)
        if placement.bundles:
            self._line.send(Reserve(placement.resources(), graph.limits.placement_seconds))
        self._progress(f"Loading {', '.join(graph.nodes)} (a first run downloads the models)")
        for seat in placement.seats:
            node = graph.nodes[seat.stage]
            self.members[seat.name] = Member(seat)
            self._line.send(
                Spawn(
                    replica=seat.name,
                    seat=seat,
                    uses=node.config.uses,
                    stage_folder=str(node.folder),
                    options=node.options,
                    model=node.model,
                    inputs=frozenset(edge.target_port for edge in graph.inputs_of(node.name)),
                    threads=node.config.threads,
                    request_bytes=graph.limits.request_mib << 20,
                    driver=self._endpoint.address,
                    socket_folder=str(folder),
                    secret=secret,
                    python_path=[str(Path(path).resolve()) for path in sys.path],
                    home=None if cluster.host else os.environ.get("HOME", str(Path.home())),
                )
            )

    def loading(self) -> list[str]:
        return [member.name for member in self.members.values() if not member.ready]

    def on_ready(self, ready: m.Ready) -> None:
        member = self.members[ready.replica]
        if member.death is None:
            member.ready = ready
            self._publish()
            done, total = len(self.members) - len(self.loading()), len(self.members)
            self._progress(f"[{done}/{total}] {member.name} is ready after {time.monotonic() - self._began:.1f} s")

    def on_death(self, died: Died) -> Member:
        member = self.members[died.replica]
        member.ready, member.death = None, died.cause
        member.active.clear()
        self._publish()
        return member

    def choose(self, stage: str, pin: int | None) -> Member:
        """The working replica with the least load."""
        members = [
            each for each in self.members.values() if each.seat.stage == stage and pin in (None, each.seat.index)
        ]
        if working := [member for member in members if member.ready]:
            return min(working, key=lambda member: len(member.active))
        raise StageError(stage, members[0].death or "is not ready")

    def status(self) -> list[Replica]:
        return [
            Replica(
                stage=member.seat.stage,
                index=member.seat.index,
                state="ready" if member.ready else "dead",
                pid=member.ready.pid if member.ready else None,
                node=member.ready.address.node if member.ready else None,
                active_requests=len(member.active),
            )
            for member in self.members.values()
        ]

    def shut_down(self) -> None:
        for name in self.members:
            self._endpoint.send(name, m.Shutdown())

    def _publish(self) -> None:
        addresses = {name: member.ready.address for name, member in self.members.items() if member.ready}
        self._endpoint.connect_only(addresses)
        for name in addresses:
            self._endpoint.send(name, m.Peers({**addresses, DRIVER: self._endpoint.address}))
