"""The table of requests in flight: it starts their attempts, ends them, and starts them again after a failure."""

import contextlib
import itertools
import weakref
from collections.abc import Callable
from dataclasses import replace

from msgspec import ValidationError

from ..errors import PipelineError, RequestTimeout, StageError
from ..fleet.reconcile import Backlog
from ..fleet.replica import Process, Replica
from ..fleet.replicas import Replicas
from ..graph.graph import Graph
from ..results import Result
from ..stages import ErrorCode, RequestError
from ..stages.errors import CodedError
from ..transport import messages as m
from ..transport.channel import Gap
from ..transport.wire import Unsendable
from .request_plan import RequestPlan
from .request_state import Progress, RequestState

Later = Callable[[float, Callable[[], None]], None]

# A request that was in a stage for two of its deaths, and made no progress in between, is a suspect. Suspects run one
# at a time, so a third death points at one request, or a fourth if newcomers were beside it for the third.
_SUSPECT, _CULPRIT = 2, 3
_LOST_LINKS = 5
_DEATH_SECONDS = 0.5  # before a lost message is acted on: if its sender has died, the request is restarted anyway
_SUSPECT_POLL_SECONDS = 0.2
_MOVES_PER_TICK = 4  # from each replica: every move makes its stages read a journal, which holds up other streams


class Dispatcher:
    def __init__(self, graph: Graph, replicas: Replicas, later: Later, on_end: Callable[[RequestPlan], None]) -> None:
        self._graph, self._replicas, self._later, self._on_end = graph, replicas, later, on_end
        self.states: set[RequestState] = set()
        self._running: dict[int, RequestState] = {}  # by key
        self._waiting: dict[RequestState, None] = {}  # for a replica, or for their turn as a suspect
        self._isolated: RequestState | None = None
        self._keys = itertools.count()
        self._used: set[str] = set()  # the stages of the requests that have ended since the last `demand`

    def add(self, state: RequestState) -> None:
        self.states.add(state)
        state.loading = self._replicas.unloaded(state.plan.stages)
        if not state.loading:
            self._set_deadline(state)
        self._start(state)

    def _set_deadline(self, state: RequestState) -> None:
        if seconds := state.plan.limits.request_seconds:
            late = RequestTimeout(f"the request took more than {seconds:g} s, the graph's `limits.request_seconds`")
            held = weakref.ref(state)
            self._later(seconds, lambda: self.abort(still, late) if (still := held()) else None)

    def abort(self, state: RequestState, error: CodedError | None = None) -> None:
        if state in self.states:
            self._stop_attempt(state)
            self._finish(state, error, aborted=True)

    def start_waiting(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for state in waiting:
            self._start(state)

    def demand(self) -> tuple[set[str], set[str], set[str]]:
        """Returns the stages of the requests that wait, of all in flight, and of those that ended since last asked."""
        awaited = {stage for state in self._waiting for stage in state.plan.stages}
        ended, self._used = self._used, set()
        return awaited, {stage for state in self.states for stage in state.plan.stages}, ended

    def is_running(self, key: int) -> bool:
        return key in self._running

    def would_be_lost(self, key: int) -> bool:
        return key in self._running and self._cannot_resume(self._running[key]) is not None

    def on_message(self, message: Progress) -> None:
        if (state := self._running.get(message.key)) is None:
            return
        try:
            state.on_message(message)
        except (StageError, RequestError) as error:
            self.abort(state, error)
        except Gap as gap:
            self._after_lost_link(message.key, str(gap))
        else:
            if state.complete:
                del self._running[message.key]
                self._finish(state, state.failure())

    def interrupt(self, replica: Replica, cause: str, blame: set[int] | None) -> bool:
        """Queue or fail the requests of a process that is ending. Returns True if one request is the likely cause.

        `blame` has the keys that may be at fault. By default those are the keys that the process may have begun.
        """
        colocated, hit = replica.process.replicas, self._relying_on(replica.process)
        stages = [other.stage for other in colocated]
        if blame is None:
            blame = set()
            for other in colocated:  # a resumable stage does not wait for its `Began` to arrive
                blame |= other.active if self._graph.nodes[other.stage].kind.resumable else other.begun
            blame = blame or {key for other in colocated for key in other.active}
        working = [state for state in hit if state.key in blame]
        culprits = [state for state in working if state.count_crash(stages) >= _CULPRIT + (len(working) > 1)]
        excused = bool(culprits or (len(working) == 1 and self._cannot_resume(working[0])))
        for state in hit:
            if state in culprits:
                why = f"This request was in it for {state.crashes} deaths in a row."
            elif (obstacle := self._cannot_resume(state)) and not self._start_afresh(state, stages):
                why = f"The request cannot start again, because stage '{obstacle}' is not marked as resumable."
            else:
                self._stop_attempt(state, resumes=True)
                state.interrupt(stages)
                self._waiting[state] = None
                continue
            self.abort(state, StageError(replica.stage, f"{cause}\n{why}", code=ErrorCode.STAGE_CRASHED))
        return excused

    def drain(self, process: Process) -> Backlog:
        """Move a few requests off the process, the streams with the most slack first."""
        if not (states := self._relying_on(process)):
            return Backlog.NONE
        movable = list(filter(self._can_move, states))
        movable.sort(key=lambda state: -state.playback.slack() if state.playback else 0)
        moved = list(itertools.islice(filter(self._move, movable), _MOVES_PER_TICK))
        return Backlog.BUSY if moved or len(movable) < len(states) else Backlog.MOVABLE

    def _relying_on(self, process: Process) -> list[RequestState]:
        return [state for state in self._running.values() if any(map(state.relies_on, process.replicas))]

    def _can_move(self, state: RequestState) -> bool:
        """True if a new attempt would lose nothing, and would catch up within the stream's slack."""
        movable = all(self._graph.nodes[stage].kind.movable for stage in state.attempt.running)
        return movable and not self._cannot_resume(state) and state.can_catch_up()

    def _move(self, state: RequestState) -> bool:
        """Start the request again from its journal, if every stage has a replica to take it now."""
        with contextlib.suppress(StageError):
            if all(self._choose(state).values()):
                self._restart(state)
                return True
        return False

    def on_lost_link(self, lost: m.LostLink) -> None:
        """Restart the requests on a connection that broke, unless one of its ends turns out to have died."""
        ends = {lost.replica, lost.peer}
        keys = [key for key, state in self._running.items() if ends <= state.peers]

        def act() -> None:
            if all(end == m.DRIVER or end in self._replicas.by_name for end in ends):
                for key in keys:
                    self._after_lost_link(key, f"the connection from {lost.replica} to {lost.peer} broke")

        self._later(_DEATH_SECONDS, act)

    def on_unread(self, unread: m.Unread) -> None:
        cause = f"a message could not be read ({unread.cause})"
        self._later(_DEATH_SECONDS, lambda: self._after_lost_link(unread.key, cause))

    def _after_lost_link(self, key: int, cause: str) -> None:
        if (state := self._running.get(key)) is None:
            return
        state.lost_links += 1
        if state.lost_links > _LOST_LINKS or self._cannot_resume(state):
            self.abort(state, PipelineError(f"{cause}, and the request cannot start again"))
        else:
            self._restart(state)

    def _cannot_resume(self, state: RequestState) -> str | None:
        """Returns a stage that has begun the request and is not resumable, if there is one."""
        begun = (stage for stage in state.plan.stages if stage in state.attempt.begun)
        return next((stage for stage in begun if not self._graph.nodes[stage].kind.resumable), None)

    def _start_afresh(self, state: RequestState, dead: list[str]) -> bool:
        """Drop the request's output and return True, if no dead stage began it and the caller has seen none of it."""
        if state.attempt.begun.isdisjoint(dead) and state.reader.take_back():
            state.forget()
            return True
        return False

    def _restart(self, state: RequestState) -> None:
        self._stop_attempt(state, resumes=True)
        state.interrupt([])
        self._start(state)

    def _choose(self, state: RequestState) -> dict[str, Replica | None]:
        return {
            stage: self._replicas.choose(stage, plan.replica, plan.affinity, state.last_replicas.get(stage))
            for stage, plan in state.plan.stages.items()
        }

    def _start(self, state: RequestState) -> None:
        try:
            chosen = self._choose(state)
        except StageError as error:
            self._finish(state, error)
            return
        ready = {stage: replica for stage, replica in chosen.items() if replica}
        is_suspect = state.crashes >= _SUSPECT
        if len(ready) < len(chosen) or (is_suspect and self._isolated):
            self._waiting[state] = None
            if state.key < 0:
                state.awaited |= chosen.keys() - ready.keys()
            return
        if is_suspect:
            self._isolated = state
            self._later(_SUSPECT_POLL_SECONDS, self._follow_suspect)
        for edge in state.plan.edges:
            if edge.source in ready and edge.target in ready:
                self._replicas.introduce(ready[edge.source], ready[edge.target])
        if state.loading and state.key < 0:  # the wait for a load does not count
            self._set_deadline(state)
        key = next(self._keys)
        self._running[key] = state
        try:
            state.start(key, ready)
        except Unsendable as error:
            self.abort(state, RequestError(f"the request cannot be sent: {error}"))

    def _follow_suspect(self) -> None:
        state = self._isolated
        if state and state.key in self._running and state.crashes >= _SUSPECT:
            self._later(_SUSPECT_POLL_SECONDS, self._follow_suspect)
        else:
            self._isolated = None
            self.start_waiting()

    def _stop_attempt(self, state: RequestState, *, resumes: bool = False) -> None:
        self._waiting.pop(state, None)
        if self._running.pop(state.key, None):
            state.abort(resumes=resumes)

    def _finish(self, state: RequestState, error: CodedError | None, *, aborted: bool = False) -> None:
        self.states.remove(state)
        self._used.update(state.plan.stages)
        if state.recording:
            state.recording.stop()
            state.recording, state.plan = None, replace(state.plan, recording=None)  # both hold the file open
        self._on_end(state.plan)
        try:
            result = state.result()
        except ValidationError as cause:
            result, error = (
                Result(id=state.plan.id),
                error or PipelineError(f"a stage's journal is not tokens: {cause}", code=ErrorCode.STAGE_FAILED),
            )
        if error:
            result.fail(error)
        elif aborted:
            result.finish_reason, result.ended_by = "abort", None
        state.reader.finish(result, error)
