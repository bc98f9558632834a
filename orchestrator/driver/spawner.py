"""Has the supervisor start each process, once there is room for it and its card is free to load."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from ..cluster.bundles import Bundles
from ..cluster.control import Cluster, ControlLink, Kill, ReplicaSpec, Spawn
from ..graph.graph import Graph
from ..transport.messages import Address
from .replica_state import Process, ReplicaState

Later = Callable[[float, Callable[[], None]], None]

_SPAWN_SECONDS = 120  # at least: for Ray to start a process


class Spawner:
    bundles: Bundles
    models: dict[str, str]  # by stage

    def __init__(
        self,
        graph: Graph,
        link: ControlLink,
        cluster: Cluster,
        driver: tuple[Address, Path, str],
        later: Later,
        on_stuck: Callable[[ReplicaState, str], None],
    ) -> None:
        """`driver` is the address, socket folder and secret by which a process reaches us."""
        self._graph, self._link, self._driver, self._later, self._on_stuck = graph, link, driver, later, on_stuck
        self._python_path = [str(Path(path).resolve()) for path in sys.path]
        self._home = None if cluster.host else os.environ.get("HOME", str(Path.home()))
        self.seconds = max(graph.limits.placement_seconds, _SPAWN_SECONDS) + cluster.setup_seconds
        self._loads_alone = {name for name, node in graph.nodes.items() if node.loads_alone}
        self._waiting: list[Process] = []
        self._revisions: dict[str, str] = {}
        self.by_name: dict[str, ReplicaState] = {}  # by the name of their current life, so the past is never found

    def spawn(self, *processes: Process) -> None:
        """These, and those that had to wait before, if they can start now."""
        waiting, self._waiting = (
            [each for each in dict.fromkeys((*self._waiting, *processes)) if not each.gone and not each.first.death],
            [],
        )
        for process in waiting:
            if not all(self.bundles.has_room_for(each.assignment) for each in process.replicas):
                process.unplaced_at = process.unplaced_at or time.monotonic()
                self._waiting.append(process)
                continue
            process.unplaced_at = None
            known = [*self.by_name.values(), *(replica for each in waiting for replica in each.replicas)]
            loading = _cards(each for each in self.by_name.values() if not each.ready)
            one_at_a_time = _cards(each for each in known if each.assignment.stage in self._loads_alone)
            if _cards(process.replicas) & loading & one_at_a_time:
                self._waiting.append(process)
            else:
                self._spawn(process)

    def adopt_revisions(self, read: dict[str, str]) -> str | None:
        """The first replica to load a hub name fixes its commit for all. Returns why this one must load again."""
        for name, pinned in read.items():
            if (first := self._revisions.get(name, pinned)) != pinned:
                return f"loaded {pinned}, but another replica has {first}."
        self._revisions |= read
        return None

    def forget(self, process: Process) -> None:
        """What it says from now on is ignored."""
        for replica in process.replicas:
            self.by_name.pop(replica.name, None)

    def kill(self, process: Process) -> None:
        self.forget(process)
        if process.first.spawned_at:
            self._link.send(Kill(process.first.name, [each.hello for each in process.replicas if each.hello]))
        if self._waiting:
            self._later(0, self.spawn)

    def _spawn(self, process: Process) -> None:
        limits, replica, (address, folder, secret) = self._graph.limits, process.first, self._driver
        for each in process.replicas:
            self.by_name[each.name], each.spawned_at = each, time.monotonic()
        self._link.send(
            Spawn(
                specs=[self._spec(each) for each in process.replicas],
                request_bytes=limits.request_mib << 20,
                heartbeat_seconds=limits.heartbeat_seconds,
                driver=address,
                socket_folder=str(folder),
                secret=secret,
                python_path=self._python_path,
                log_level=min(logging.INFO, logging.getLogger().level),
                home=self._home,
                revisions=self._revisions,
            )
        )

        def check() -> None:
            if replica.name in self.by_name and not replica.hello:
                why = f"was not heard from in {self.seconds:g} s: Ray has no room for it, or it cannot reach us."
                self._on_stuck(replica, why)

        self._later(self.seconds, check)

    def _spec(self, replica: ReplicaState) -> ReplicaSpec:
        graph, node = self._graph, self._graph.nodes[replica.assignment.stage]
        return ReplicaSpec(
            replica=replica.name,
            assignment=replica.assignment,
            uses=node.config.uses,
            stage_folder=str(node.folder),
            options=node.options,
            model=self.models.get(node.name),
            inputs=frozenset(edge.target_port for edge in graph.inputs_of(node.name)),
            outputs=frozenset(edge.source_port for edge in graph.edges if edge.source == node.name),
            threads=node.config.threads,
        )


def _cards(replicas: Iterable[ReplicaState]) -> set[int | None]:
    return {each.assignment.bundle for each in replicas if each.assignment.gpus}
