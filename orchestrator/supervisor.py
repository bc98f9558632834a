"""The only code that talks to Ray: it places actors for the driver, and reports their deaths."""

from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import msgspec
import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from .actor import StageActor
from .control import Broken, Cluster, Died, Line, Reserve, Spawn
from .placement import Capacity

_GRACE_SECONDS = 1.0  # for a stage to finish its step and close


class Supervisor:
    """Needs Ray to be initialised in this process."""

    def __init__(self, line: Line, *, embedded: bool) -> None:
        self._line, self._embedded = line, embedded
        self._group: PlacementGroup | None = None
        self._actors: dict[str, tuple[Any, Future[str]]] = {}

    def run(self) -> None:
        """Serve until the driver closes the line."""
        try:
            self._line.send(self._cluster())
            while message := self._line.receive():
                if isinstance(message, Reserve):
                    self._reserve(message)
                elif isinstance(message, Spawn):
                    self._spawn(message)
        except Exception as error:
            self._line.send(Broken(f"Ray failed: {type(error).__name__}: {error}"))
        finally:
            self._release()
            self._line.close()

    def _cluster(self) -> Cluster:
        alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        return Cluster(
            node=ray.get_runtime_context().get_node_id(),
            host=None if self._embedded else ray.util.get_node_ip_address(),
            machines=[Capacity(resources.get("CPU", 0), int(resources.get("GPU", 0))) for resources in alive],
        )

    def _reserve(self, message: Reserve) -> None:
        # Whole GPUs, because Ray would otherwise choose for itself which shares end up on one card.
        self._group = placement_group(message.bundles)
        if not self._group.wait(message.seconds):
            needed = sum(bundle["GPU"] for bundle in message.bundles)
            raise TimeoutError(
                f"the graph needs {needed:g} GPUs, which were not free within {message.seconds:g} s. "
                "Free them, or raise `limits.placement_seconds`."
            )

    def _spawn(self, spawn: Spawn) -> None:
        seat = spawn.seat
        strategy = None if seat.bundle is None else PlacementGroupSchedulingStrategy(self._group, seat.bundle)
        options = {"num_cpus": seat.cpus, "num_gpus": seat.gpus, "scheduling_strategy": strategy, "max_restarts": 0}
        actor: Any = ray.remote(StageActor).options(**options).remote()
        life = actor.serve.remote(msgspec.msgpack.encode(spawn)).future()
        self._actors[spawn.replica] = (actor, life)
        life.add_done_callback(partial(self._report, spawn.replica))

    def _report(self, replica: str, life: Future[str]) -> None:
        error = life.exception()
        self._line.send(Died(replica, f"died. Ray says: {error}" if error else life.result()))

    def _release(self) -> None:
        wait([life for _, life in self._actors.values()], _GRACE_SECONDS)
        if ray.is_initialized():  # if the user has shut Ray down, any call would start another
            for actor, _ in self._actors.values():
                ray.kill(actor)
            if self._group:
                remove_placement_group(self._group)
