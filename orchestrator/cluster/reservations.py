"""Holds each bundle in a placement group of its own, so that one can be given back without the others."""

import threading
import time
from collections.abc import Callable

from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group

from .control import Hold, Reserve

_TOKEN_RESOURCE = {"memory": 1.0}  # Ray takes no empty bundle, and a stage may ask only for labels


class Reservations:
    """Safe from any thread."""

    def __init__(self) -> None:
        self._groups: dict[int, PlacementGroup] = {}
        self._pending: set[int] = set()
        self._lock = threading.Lock()

    def __getitem__(self, bundle: int) -> PlacementGroup:
        return self._groups[bundle]

    def hold_all(self, reserve: Reserve, abandoned: Callable[[], bool]) -> bool:
        """Wait until there is room for all at once, so that two jobs never hold half each."""
        if not reserve.bundles:
            return True
        bundles = [each.resources or _TOKEN_RESOURCE for each in reserve.bundles]
        together = placement_group(bundles, bundle_label_selector=[each.labels for each in reserve.bundles])
        deadline = time.monotonic() + reserve.seconds

        def wait(group: PlacementGroup) -> bool:
            while not group.wait(1):
                if time.monotonic() > deadline or abandoned():
                    return False
            return True

        if len(bundles) == 1:
            self._groups[reserve.bundles[0].bundle] = together
            return wait(together)
        try:
            if not wait(together):
                return False
            nodes = placement_group_table(together)["bundles_to_node_id"]
        finally:
            remove_placement_group(together)
        for index, each in enumerate(reserve.bundles):
            self._groups[each.bundle] = _group(each, near=nodes[index])
        deadline = time.monotonic() + reserve.seconds
        return all(map(wait, self._groups.values()))

    def hold(self, hold: Hold) -> None:
        """Until it is granted, Ray's autoscaler sees it as demand."""
        with self._lock:
            self._groups[hold.bundle] = _group(hold)
            self._pending.add(hold.bundle)

    def newly_granted(self) -> set[int]:
        with self._lock:
            granted = {each for each in self._pending if placement_group_table(self[each])["state"] == "CREATED"}
            self._pending -= granted
        return granted

    def release(self, bundle: int) -> None:
        with self._lock:
            self._pending.discard(bundle)
            remove_placement_group(self._groups.pop(bundle))

    def release_all(self) -> None:
        for bundle in list(self._groups):
            self.release(bundle)


def _group(hold: Hold, near: str | None = None) -> PlacementGroup:
    bundle = hold.resources or _TOKEN_RESOURCE
    group: PlacementGroup = placement_group(
        [bundle], "STRICT_PACK", bundle_label_selector=[hold.labels], _soft_target_node_id=near
    )
    return group
