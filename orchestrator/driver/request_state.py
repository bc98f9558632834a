"""The request state in the driver: the journal, the current attempt, and what the caller has been given so far."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, cast

from msgspec.structs import asdict

from ..errors import StageError
from ..fleet.replica import Replica
from ..graph.graph import REQUEST, Edge, Graph
from ..results import Result, Span
from ..stages import Audio, Role, Tokens, Words
from ..stages.contract import FinishReason
from ..stages.errors import CodedError, ErrorCode, RequestError
from ..stages.payloads import join, size
from ..stages.playback import AHEAD, NEW
from ..transport import messages as m
from ..transport.channel import Receiver, Sender
from ..transport.input_log import InputLogs
from ..transport.messages import DRIVER
from ..transport.wire import typed
from .outputs import REPEAT, Outputs
from .recording import RecordingFeed
from .request_plan import RequestPlan
from .seeking import edge_starts
from .timeline import finished_spans, span

Send = Callable[[str, m.Message], object]
Progress = m.Data | m.End | m.Began | m.Record | m.Done | m.Failure | m.Credit

_EARLIER_SPANS = 256


class Reader(Protocol):
    """The caller's end. The driver's thread calls it."""

    def push(self, output: str, piece: Any, took: Callable[[], None]) -> None:
        """`took` must be called, in the driver's thread, once the caller has the piece."""

    def finish(self, result: Result, error: CodedError | None) -> None: ...

    def take_back(self) -> bool:
        """Forget all that was pushed, unless the caller may have seen some of it."""


@dataclass
class Attempt:
    key: int
    replicas: dict[str, Replica]
    running: set[str]  # the stages that have not finished
    senders: list[Sender]
    receivers: dict[int, Receiver]
    at: float = 0  # seconds from the request's start
    begun: set[str] = field(default_factory=set)  # the stages whose own code has run for it
    # By stage, in the order sent: what must wait for some journal to catch up.
    held: defaultdict[str, deque[m.Data | m.Record | m.Done]] = field(default_factory=lambda: defaultdict(deque))
    done: dict[str, m.Done] = field(default_factory=dict)


class RequestState:
    def __init__(self, graph: Graph, plan: RequestPlan, reader: Reader, send: Send) -> None:
        self.plan, self.reader = plan, reader
        self.recording: RecordingFeed | None = None
        self._graph, self._send = graph, send
        self._edges = {edge.id: edge for edge in plan.edges}
        self.last_replicas: dict[str, int] = {}  # by stage, the index that the last attempt had
        self.attempt = Attempt(-1, {}, set(), [], {})
        self.forget()
        self._earlier: deque[Span] = deque(maxlen=_EARLIER_SPANS)
        self._text = [plan.request.text] if isinstance(plan.request.text, str) else []
        self._text_is_whole = plan.feed is None
        sounds = [edge.target_port for edge in plan.edges if edge.target == REQUEST and edge.payload is Audio]
        self._played = "audio" if "audio" in sounds else next(iter(sounds), None)
        self._crashes, self._crashed_in = 0, list[str]()
        self._crashed_at: dict[str, int] = {}  # how far it had got, in each stage that was working on it
        self.lost_links = 0
        self.loading: list[str] = []  # the stages on demand that were not loaded when it came
        self.awaited: set[str] = set()  # the stages that had no replica for its first attempt
        self._started, self._began = time.time(), time.perf_counter()
        self._timings: dict[str, float] = {}

    def forget(self) -> None:
        """Drop all that the stages have made, so that the next attempt starts afresh."""
        self._journals: dict[str, list[Any]] = {stage: [] for stage in self.plan.stages}
        self._input_logs, self._outputs, self.playback = InputLogs(), Outputs(), self.plan.playback
        self._making_seconds = 0.0  # that the audio so far took, without the waits for the caller to read or to feed
        self._making_since = time.time()

    @property
    def key(self) -> int:
        return self.attempt.key

    @property
    def complete(self) -> bool:
        return not self.attempt.running

    @property
    def peers(self) -> set[str]:
        return {DRIVER, *(replica.name for replica in self.attempt.replicas.values())}

    def relies_on(self, replica: Replica) -> bool:
        """True until the replica's stage and its readers have finished: it may die with its last pieces unsent."""
        stage = replica.assignment.stage
        readers = {edge.target for edge in self.plan.edges if edge.source == stage}
        return self.attempt.replicas.get(stage) is replica and not self.attempt.running.isdisjoint({stage, *readers})

    def can_catch_up(self) -> bool:
        """True if a new attempt would reach the caller's position before the stream's slack runs out."""
        if self.playback is None:
            return True
        spans = {stage: done.at_end.seconds for stage, done in self.attempt.done.items()}
        needed = max(
            self._graph.nodes[stage].kind.replay_cost * min(self._making_seconds, spans.get(stage, math.inf))
            for stage in self.plan.stages
        )
        # A player may hold less than it was sent. A stream that has stood still for longer than `needed` loses little.
        return needed <= max(min(self.playback.slack(), AHEAD), NEW, time.time() - self._making_since)

    @property
    def crashes(self) -> int:
        """The consecutive crashes that the request has been in with no progress between them."""
        return self._crashes if any(self._progress(stage) == at for stage, at in self._crashed_at.items()) else 0

    def count_crash(self, stages: list[str]) -> int:
        """Count a crash of the process that hosts these stages. Returns the consecutive crashes."""
        self._crashes = (self.crashes if stages == self._crashed_in else 0) + 1
        working = self.attempt.running.intersection(stages)
        self._crashed_in, self._crashed_at = stages, {stage: self._progress(stage) for stage in working}
        return self._crashes

    def _progress(self, stage: str) -> int:
        outputs = self.plan.outputs_after(stage)
        return len(self._journals[stage]) + sum(self._outputs.delivered[name] for name in outputs)

    def start(self, key: int, replicas: dict[str, Replica]) -> None:
        """Begin the next attempt, from the journal."""
        names = {stage: replica.name for stage, replica in replicas.items()} | {REQUEST: DRIVER}
        starts = edge_starts(self._graph, self.plan, self._journals, self._outputs.delivered)

        def sources(stage: str) -> list[m.Link]:
            return [
                m.Link(e.id, e.target_port, names[e.source], None, e.type_name, starts[e.id])
                for e in self.plan.edges
                if e.target == stage
            ]

        def targets(stage: str) -> list[m.Link]:
            edges = [edge for edge in self.plan.edges if edge.source == stage]
            return [m.Link(e.id, e.source_port, names[e.target], ask(e), start=starts[e.id]) for e in edges]

        def ask(edge: Edge) -> Any:
            return replicas[edge.target].asks.get(edge.target_port) if edge.target in replicas else None

        senders = [Sender(key, link) for link in targets(REQUEST)]
        if self.recording:
            self.recording.start(senders.pop())  # its edge is the last. It sends nothing before this method returns.
        receivers = {link.edge: Receiver(key, link) for link in sources(REQUEST)}
        at = time.perf_counter() - self._began if self._earlier or self.awaited else 0
        self.attempt = Attempt(key, replicas, set(replicas), senders, receivers, at)
        self._outputs.start_attempt(starts)
        whole = asdict(self.plan.request)
        spoken = whole | {"messages": None, "prompt_embeds": None}
        brief = spoken | {"reference": None}
        for stage, stage_plan in self.plan.stages.items():
            kind = self._graph.nodes[stage].kind
            start = m.Start(
                key=key,
                request=whole if kind.reads_prompt else spoken if kind.role is Role.READS_ALOUD else brief,
                params=stage_plan.params,
                seed=stage_plan.seed,
                journal=self._journals[stage],
                sources=sources(stage),
                targets=targets(stage),
                playback=self.playback,
                resumable=kind.resumable,
                input_log=self._input_logs.of(stage),
                spoken=stage_plan.spoken,
                text_in_pieces=self.plan.feed is not None,
                timed=any(edge.payload is Words for edge in self.plan.edges),
                sent_at=time.time(),
            )
            self._send(names[stage], start)
            replicas[stage].active.add(key)
        for sender in senders:
            seeks = (reader := self._graph.nodes.get(self._edges[sender.link.edge].target)) and reader.kind.seeks
            self._send_text(sender, ["".join(self._text)] if seeks else self._text)
        self._making_since = time.time()

    def interrupt(self, crashed: Collection[str]) -> None:
        """A failure has ended the current attempt, which has been aborted. Another will follow."""
        self._earlier += self._spans("interrupted", crashed)
        self.last_replicas |= {stage: replica.assignment.index for stage, replica in self.attempt.replicas.items()}
        self.attempt.replicas = {}

    def abort(self, *, resumes: bool = False) -> None:
        """Stop the current attempt in every stage."""
        for replica in self.attempt.replicas.values():
            if self.attempt.key in replica.active:
                self._send(replica.name, m.Abort(self.attempt.key, resumes))
        if self.recording:
            self.recording.stop()
        self.attempt.senders.clear()
        self.attempt.held.clear()

    def feed(self, text: str, *, last: bool) -> None:
        self._text.append(text)
        self._text_is_whole, self._making_since = last, time.time()
        for sender in self.attempt.senders:
            self._send_text(sender, [text])

    def _send_text(self, sender: Sender, pieces: list[str]) -> None:
        # The journal holds all of the text anyway, so it is bounded by its size limit and needs no backpressure.
        for piece in filter(None, pieces):
            self._send(sender.link.peer, sender.data(piece, {}))
        if self._text_is_whole:
            self._send(sender.link.peer, sender.end({}))

    def on_message(self, message: Progress) -> None:
        """Raises the error that the request should fail with, or `Gap`."""
        if isinstance(message, (m.Data, m.End)):
            if receiver := self.attempt.receivers.get(message.edge):
                receiver.accept(message)
                if receiver.queue and isinstance(data := receiver.queue.popleft(), m.Data):
                    self._hold(self._edges[message.edge].source, data)
        elif isinstance(message, m.Credit):
            if self.recording and message.edge == self.plan.edges[-1].id:
                self.recording.credit(message)
        elif isinstance(message, m.Began):
            self.attempt.begun.add(message.replica.partition("/")[0])
            if message.waits:
                self._send(message.replica, m.Proceed(message.key))
        elif isinstance(message, m.Failure):
            raise _error_of(message.replica.partition("/")[0], message)
        else:
            self._hold(message.replica.partition("/")[0], message)

    def _hold(self, stage: str, message: m.Data | m.Record | m.Done) -> None:
        """Take a stage's next message, and act on all whose causes are now in the journal."""
        self.attempt.held[stage].append(message)
        for name in self.plan.stages:  # sources first, so one pass is enough
            held = self.attempt.held[name]
            while held and (isinstance(held[0], m.Done) or self._in_journal(held[0].behind)):
                if isinstance(message := held.popleft(), m.Done):
                    self.attempt.running.discard(name)
                    self.attempt.done[name] = message
                    continue
                self._input_logs.merge(message.seen)
                if isinstance(message, m.Record):
                    self._journals[name].append(message.entry)
                else:
                    self._release(message)
        if self._earlier and self.complete:
            self._outputs.check_whole([edge for edge in self.plan.edges if edge.target == REQUEST])

    def _in_journal(self, behind: dict[str, int]) -> bool:
        for stage, length in behind.items():  # noqa: SIM110  (`all` takes three times as long)
            if len(self._journals[stage]) < length:
                return False
        return True

    def _release(self, data: m.Data) -> None:
        edge, took = self._edges[data.edge], partial(self._took, self.attempt.receivers[data.edge])
        try:
            length = size(piece := typed(data.payload, edge.payload))
        except Exception as error:  # it is a user's type, and this thread serves every request
            raise StageError(edge.source, f"sent the wrong type on its port '{edge.source_port}': {error}") from None
        output = edge.target_port
        if (piece := self._outputs.trim(edge, piece)) is REPEAT:
            took()
            return
        if length:
            self._timings.setdefault(f"first_{output}", time.perf_counter() - self._began)
        if self.playback and output == self._played and length:
            now = time.time()
            self.playback = self.playback.after(size(piece) / piece.sample_rate, now)
            self._making_seconds, self._making_since = self._making_seconds + now - self._making_since, now
            for stage in self.attempt.running:
                self._send(self.attempt.replicas[stage].name, m.Played(self.attempt.key, self.playback))
        self.reader.push(output, piece, took)

    def _took(self, receiver: Receiver) -> None:
        if credit := receiver.took():
            self._send(receiver.link.peer, credit)
            if receiver.link.port == self._played:
                self._making_since = time.time()

    def _endings(self) -> list[tuple[str, m.Done]]:
        """Returns the `Done` of each stage that has finished, sources first."""
        return [(stage, self.attempt.done[stage]) for stage in self.plan.stages if stage in self.attempt.done]

    def failure(self) -> CodedError | None:
        """Returns the error of the first stage that cut its output short, if any did."""
        return next((_error_of(stage, done.failure) for stage, done in self._endings() if done.failure), None)

    def result(self) -> Result:
        """Returns the result without its outputs, which the reader has."""
        result = Result(id=self.plan.id, seed=self.plan.seed, started=self._started)
        result.timings = self._timings | {"total": time.perf_counter() - self._began}
        result.timeline, result.earlier_timeline = self._spans("stopped"), list(self._earlier)
        for stage, done in self._endings():
            if done.reason in ("length", "content_filter") and not result.ended_by:
                result.finish_reason, result.ended_by = cast(FinishReason, done.reason), stage
            result.prompt_tokens = result.prompt_tokens or done.prompt_tokens
            result.reply_tokens = result.reply_tokens or done.reply_tokens
            result.warnings += [warning for warning in done.warnings if warning not in result.warnings]
        sampled = [stage for stage in self.plan.stages if self._graph.nodes[stage].kind.journal_entry is Tokens]
        if sampled and (journal := self._journals[sampled[-1]]):
            tokens = join(typed(journal, list[Tokens]))
            result.token_ids, result.logprobs = tokens.ids, tokens.logprobs or None
            result.reply_tokens = len(tokens.ids)
        return result

    def _spans(self, unfinished: str, crashed: Collection[str] = ()) -> list[Span]:
        spans, now = [], time.perf_counter() - self._began
        if self.key < 0:
            return [Span(stage, 0, "loading", 0, now) for stage in self.plan.stages if stage in self.awaited]
        for stage, replica in self.attempt.replicas.items():
            index = replica.assignment.index
            if stage in self.awaited and not self._earlier:
                spans.append(Span(stage, index, "loading", 0, self.attempt.at))
            if done := self.attempt.done.get(stage):
                spans += finished_spans(stage, index, done, self._started)
            else:
                name, usage = "crashed" if stage in crashed else unfinished, replica.usage(self.key)
                spans.append(span(stage, index, name, self.attempt.at, now, usage))
        return spans


def _error_of(stage: str, failure: m.Failure) -> CodedError:
    """Returns the exception that the caller gets for a stage's report of a failure."""
    match code := ErrorCode(failure.code):
        case ErrorCode.INVALID_REQUEST | ErrorCode.CONTEXT_LENGTH_EXCEEDED:
            error = RequestError(f"{stage}: {failure.message}", code=code, param=failure.param)
            error.stage = stage
            return error
        case _ if failure.traceback:
            whole = f"raised {failure.message}\n{failure.traceback}"
            return StageError(stage, whole, code=code, summary=f"raised {failure.exception}")
    return StageError(stage, f"failed: {failure.message}", code=code)
