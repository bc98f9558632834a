"""The table of requests in flight: it starts their attempts, ends them, and starts them again after a failure."""

import itertools
import weakref
from collections.abc import Callable

from msgspec import ValidationError

from .errors import PipelineError, RequestTimeout, StageError
from .fleet import Fleet, Later, Member
from .flight import Flight
from .graph import Graph
from .orders import Order
from .results import Result
from .stages import RequestError
from .transport import messages as m
from .transport.channel import Gap
from .transport.wire import Unsendable

# A request that was in a stage for two of its deaths, and got no further in between, is a suspect. Suspects run one at
# a time, so a third death points at one request, or a fourth if newcomers were beside it for the third.
_SUSPECT, _GUILTY = 2, 3
_LOST_LINKS = 5
_TRIAL_POLL_SECONDS = 0.2


class Dispatcher:
    def __init__(self, graph: Graph, fleet: Fleet, later: Later, on_end: Callable[[Order], None]) -> None:
        self._graph, self._fleet, self._later, self._on_end = graph, fleet, later, on_end
        self.flights: set[Flight] = set()
        self._running: dict[int, Flight] = {}  # by key
        self._waiting: dict[Flight, None] = {}  # for a replica, or for their turn as a suspect
        self._on_trial: Flight | None = None
        self._keys = itertools.count()

    def add(self, flight: Flight) -> None:
        self.flights.add(flight)
        if seconds := self._graph.limits.request_seconds:
            late = RequestTimeout(f"the request took more than {seconds:g} s, the graph's `limits.request_seconds`")
            held = weakref.ref(flight)
            self._later(seconds, lambda: self.abort(still, late) if (still := held()) else None)
        self._start(flight)

    def abort(self, flight: Flight, error: Exception | None = None) -> None:
        if flight in self.flights:
            self._stop_attempt(flight)
            self._finish(flight, error, aborted=True)

    def start_waiting(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for flight in waiting:
            self._start(flight)

    def on_message(self, message: m.Data | m.End | m.Record | m.Done | m.Failure) -> None:
        if isinstance(message, m.Done | m.Failure) and (member := self._fleet.members.get(message.replica)):
            member.active.discard(message.key)
            if isinstance(message, m.Done) and message.reason != "abort":
                member.failures = 0
        if (flight := self._running.get(message.key)) is None:
            return
        try:
            flight.on_message(message)
        except (StageError, RequestError) as error:
            self.abort(flight, error)
        except Gap as gap:
            self._after_lost_link(flight, str(gap))
        else:
            if flight.complete:
                del self._running[message.key]
                self._finish(flight, None)

    def on_death(self, member: Member, cause: str, *, give_up: bool = False) -> None:
        stage, mates = member.seat.stage, self._fleet.mates(member)
        hit = [flight for flight in self._running.values() if any(map(flight.relies_on, mates))]
        working = [flight for flight in hit if any(flight.key in mate.active for mate in mates)]
        stages = [mate.seat.stage for mate in mates]
        guilty = [flight for flight in working if flight.strike(stages) >= _GUILTY + (len(working) > 1)]
        if guilty or (len(working) == 1 and self._cannot_resume(working[0])):
            member.failures = 0  # one bad request must not use up the restarts that all others depend on
        self._fleet.replace(member, cause, give_up=give_up)
        for flight in hit:
            if flight in guilty:
                self.abort(
                    flight, StageError(stage, f"{cause}\nThis request was in it for {flight.strikes} deaths in a row.")
                )
            else:
                self._restart(flight, stage, cause)
        self.start_waiting()

    def on_lost_link(self, lost: m.LostLink) -> None:
        """A connection broke, and what was on its way is gone, although both ends may be alive."""
        ends = {lost.replica, lost.peer}
        keys = [key for key, flight in self._running.items() if ends <= flight.peers]

        def act() -> None:  # a little later, because if one end has died then its requests are restarted anyway
            for key in keys:
                if flight := self._running.get(key):
                    self._after_lost_link(flight, f"the connection from {lost.replica} to {lost.peer} broke")

        self._later(0.5, act)

    def _after_lost_link(self, flight: Flight, cause: str) -> None:
        flight.lost_links += 1
        if flight.lost_links > _LOST_LINKS or self._cannot_resume(flight):
            self.abort(flight, PipelineError(f"{cause}, and the request cannot start again"))
        else:
            self._stop_attempt(flight)
            self._start(flight)

    def _cannot_resume(self, flight: Flight) -> str | None:
        return next((stage for stage in flight.order.parts if not self._graph.nodes[stage].kind.resumable), None)

    def _restart(self, flight: Flight, stage: str, cause: str) -> None:
        if obstacle := self._cannot_resume(flight):
            why = f"The request cannot start again, because stage '{obstacle}' is not marked as resumable."
            self.abort(flight, StageError(stage, f"{cause}\n{why}"))
        else:
            self._stop_attempt(flight)
            self._start(flight)

    def _start(self, flight: Flight) -> None:
        try:
            chosen = {stage: self._fleet.choose(stage, part.replica) for stage, part in flight.order.parts.items()}
        except StageError as error:
            self._finish(flight, error)
            return
        members = {stage: member for stage, member in chosen.items() if member}
        is_suspect = flight.strikes >= _SUSPECT
        if len(members) < len(chosen) or (is_suspect and self._on_trial):
            self._waiting[flight] = None
            return
        if is_suspect:
            self._on_trial = flight
            self._later(_TRIAL_POLL_SECONDS, self._follow_trial)
        key = next(self._keys)
        self._running[key] = flight
        try:
            flight.start(key, members)
        except Unsendable as error:
            self.abort(flight, RequestError(f"the request cannot be sent: {error}"))

    def _follow_trial(self) -> None:
        flight = self._on_trial
        if flight and flight.key in self._running and flight.strikes >= _SUSPECT:
            self._later(_TRIAL_POLL_SECONDS, self._follow_trial)
        else:
            self._on_trial = None
            self.start_waiting()

    def _stop_attempt(self, flight: Flight) -> None:
        self._waiting.pop(flight, None)
        if self._running.pop(flight.key, None):
            flight.abort()

    def _finish(self, flight: Flight, error: Exception | None, *, aborted: bool = False) -> None:
        self.flights.remove(flight)
        self._on_end(flight.order)
        try:
            result = flight.result()
        except ValidationError as cause:
            result, error = (
                Result(id=flight.order.id),
                error or PipelineError(f"a stage's journal is not tokens: {cause}"),
            )
        if error:
            result.finish_reason, result.error = "error", str(error)
        elif aborted:
            result.finish_reason = "abort"
        flight.reader.finish(result, error)
