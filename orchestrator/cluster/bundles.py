"""The driver's account of the bundles that it holds, and of the replicas in each. It needs no Ray."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from .control import Control, Hold, Release
from .placement import Assignment, Bundle, summed


@dataclass
class _Held:
    hold: Hold
    assignments: list[Assignment]
    granted: bool
    closed: bool = False  # to newcomers

    def has_room(self, bundle: Bundle) -> bool:
        needs = summed([*self.assignments, *bundle.assignments])
        fits = all(amount <= self.hold.resources.get(name, 0) for name, amount in needs.items())
        return fits and not self.closed and self.hold.labels == bundle.labels


class Bundles:
    def __init__(self, first: list[Bundle], send: Callable[[Control], None]) -> None:
        """`first` are reserved together, before anything starts."""
        self.first = [Hold(index, bundle.resources, bundle.labels) for index, bundle in enumerate(first)]
        self._held = {hold.bundle: _Held(hold, first[hold.bundle].assignments, granted=True) for hold in self.first}
        self._ids, self._send = itertools.count(len(first)), send

    def take(self, bundle: Bundle) -> None:
        """Find room for a process: on a GPU that is held and not full, or else in a new bundle."""
        if not bundle.resources and not bundle.labels:
            return
        held = next((each for each in self._held.values() if bundle.share and each.has_room(bundle)), None)
        if held is None:
            held = _Held(Hold(next(self._ids), bundle.resources, bundle.labels), [], granted=False)
            self._held[held.hold.bundle] = held
            self._send(held.hold)
        for assignment in bundle.assignments:
            assignment.bundle = held.hold.bundle
            held.assignments.append(assignment)

    def give_back(self, assignment: Assignment) -> None:
        if assignment.bundle is not None:
            held = self._held[assignment.bundle]
            held.assignments = [each for each in held.assignments if each is not assignment]
            if not held.assignments:
                self._send(Release(self._held.pop(assignment.bundle).hold.bundle))

    def on_granted(self, bundle: int) -> None:
        if held := self._held.get(bundle):
            held.granted = True

    def has_room_for(self, assignment: Assignment) -> bool:
        return assignment.bundle is None or self._held[assignment.bundle].granted

    def close(self, assignment: Assignment) -> None:
        """Its node is going away."""
        if assignment.bundle is not None:
            self._held[assignment.bundle].closed = True
