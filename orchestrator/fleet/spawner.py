"""Asks the supervisor for room and for processes."""

import itertools
import logging
import os
import sys
from pathlib import Path

from ..cluster.control import Cluster, ControlLink, Hold, Kill, Release, ReplicaSpec, Reserve, Spawn
from ..cluster.placement import Assignment, check_fit, place, place_process, summed
from ..errors import GraphError
from ..graph.graph import Graph
from ..transport.messages import Address
from .replica import Process, Replica, State
from .reporter import Reporter

_RESERVE_SECONDS = 10  # at least: what Ray may need even when all is free
_SPAWN_SECONDS = 120  # at least: for Ray to start a process


class Spawner:
    def __init__(
        self,
        graph: Graph,
        models: dict[str, str],
        link: ControlLink,
        cluster: Cluster,
        driver: tuple[Address, Path, str],
        report: Reporter,
    ) -> None:
        """Reserve room for the first replicas. `driver` is its address, socket folder and secret."""
        self._graph, self._models, self._link, self._driver = graph, models, link, driver
        self._python_path = [str(Path(path).resolve()) for path in sys.path]
        self._home = None if cluster.host else os.environ.get("HOME", str(Path.home()))
        self._loads_alone = {name for name, node in graph.nodes.items() if node.loads_alone}
        self._revisions: dict[str, str] = {}
        patience = graph.limits.placement_seconds
        self.placement_seconds = seconds = max(patience, _RESERVE_SECONDS)
        self.spawn_seconds = max(patience, _SPAWN_SECONDS) + cluster.setup_seconds
        self._has_gpus = any(machine.resources.get("GPU") for machine in cluster.machines)
        placement = place(graph, has_gpus=self._has_gpus)
        self.at_start = [first for first in placement.assignments if not graph.nodes[first.stage].on_demand]
        # A bundle on demand has room for all that were placed in it, whichever of them is loaded first.
        self._planned = {
            member.name: bundle for bundle in placement.bundles if bundle.on_demand for member in bundle.assignments
        }
        if placement.notice:
            report.say(placement.notice)
        reserved = (assignment for assignment in self.at_start if assignment.bundle is not None)
        needs = ", ".join(f"{assignment.name} {assignment.resources}" for assignment in reserved)
        self.no_room = graph.document.error(  # to raise if the supervisor refuses
            ("limits", "placement_seconds"),
            f"other jobs held what the graph needs for {seconds:g} s: {needs}. See `limits.placement_seconds`.",
        )
        try:
            check_fit(graph, placement, cluster.machines)
        except GraphError as error:
            if not patience or not cluster.host:
                raise
            self.no_room, seconds = GraphError(f"{error} (No such node came in {patience:g} s.)"), patience
            report.say(f"Waiting up to {patience:g} s for the cluster to grow: {error}")
        bundles = enumerate(placement.bundles)
        holds = [Hold(id, bundle.resources, bundle.labels) for id, bundle in bundles if not bundle.on_demand]
        self._bundles = {hold.bundle: (hold, list[Assignment]()) for hold in holds}
        for assignment in self.at_start:
            if assignment.bundle is not None:
                self._bundles[assignment.bundle][1].append(assignment)
        self._ids, self._ungranted = itertools.count(len(placement.bundles)), set[int | None]()
        link.send(Reserve(holds, seconds))

    def assign(self, stage: str, index: int, avoid: list[Process]) -> list[Assignment]:
        """Find room for one more process: on a GPU that is held and that none of `avoid` is on, or in a new bundle."""
        new, closed = place_process(self._graph, stage, index, has_gpus=self._has_gpus), _bundles(avoid)
        if not new.resources and not new.labels:
            return new.assignments
        for hold, members in self._bundles.values() if new.share else ():
            needs = summed([*members, *new.assignments]).items()
            fits = all(amount <= hold.resources.get(name, 0) for name, amount in needs)
            if fits and hold.labels == new.labels and hold.bundle not in closed:
                break
        else:
            room = next((self._planned[member.name] for member in new.assignments if member.name in self._planned), new)
            hold, members = Hold(next(self._ids), room.resources, room.labels), []
            self._ungranted.add(hold.bundle)
            self._link.send(hold)
        for assignment in new.assignments:
            assignment.bundle = hold.bundle
        self._bundles[hold.bundle] = hold, members + new.assignments
        return new.assignments

    def on_granted(self, bundle: int) -> None:
        self._ungranted.discard(bundle)

    def give_back(self, process: Process) -> None:
        for assignment in (replica.assignment for replica in process.replicas):
            if assignment.bundle is not None:
                (members := self._bundles[assignment.bundle][1]).remove(assignment)
                if not members:
                    del self._bundles[assignment.bundle]
                    self._ungranted.discard(assignment.bundle)
                    self._link.send(Release(assignment.bundle))

    def survey(self, processes: list[Process]) -> tuple[set[Process], set[Process]]:
        """Returns the waiting processes that have room, and those of them that may load now."""
        waiting = [process for process in processes if process.state in (State.PENDING, State.UNPLACED)]
        if not waiting:
            return set(), set()
        placed = [process for process in waiting if not _bundles([process]) & self._ungranted]
        replicas, startable = [replica for process in processes for replica in process.replicas], set()
        loading = _cards([replica for replica in replicas if replica.process.state is State.LOADING])
        one_at_a_time = _cards([replica for replica in replicas if replica.stage in self._loads_alone])
        for process in placed:
            if not _cards(process.replicas) & loading & one_at_a_time:
                startable.add(process)
                loading |= _cards(process.replicas)
        return set(placed), startable

    def adopt_revisions(self, read: dict[str, str]) -> str | None:
        """Keep the first commit that is loaded for each hub name. Returns why a replica with another must reload."""
        for name, pinned in read.items():
            if (first := self._revisions.get(name, pinned)) != pinned:
                return f"loaded {pinned}, but another replica has {first}."
        self._revisions |= read
        return None

    def kill(self, process: Process) -> None:
        hellos = [replica.hello for replica in process.replicas if replica.hello]
        self._link.send(Kill(process.replicas[0].name, hellos))

    def spawn(self, process: Process) -> None:
        limits, (address, folder, secret) = self._graph.limits, self._driver
        self._link.send(
            Spawn(
                specs=list(map(self._spec, process.replicas)),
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

    def _spec(self, replica: Replica) -> ReplicaSpec:
        graph, node = self._graph, self._graph.nodes[replica.stage]
        return ReplicaSpec(
            replica=replica.name,
            assignment=replica.assignment,
            uses=node.config.uses,
            stage_folder=str(node.folder),
            options=node.options,
            other_options=node.other_options,
            model=self._models.get(node.name),
            inputs=frozenset(edge.target_port for edge in graph.inputs_of(node.name)),
            outputs=frozenset(edge.source_port for edge in graph.edges if edge.source == node.name),
            threads=node.config.threads,
        )


def _bundles(processes: list[Process]) -> set[int | None]:
    return {replica.assignment.bundle for process in processes for replica in process.replicas}


def _cards(replicas: list[Replica]) -> set[int | None]:
    return {replica.assignment.bundle for replica in replicas if replica.assignment.gpus}
