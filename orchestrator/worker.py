"""The loop that hosts stages. It owns the sockets and the credits, and blocks when there is nothing to do."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import asdict

from .stages import Audio, Embedding, Frames, Job, Request, RequestError, Scores, Stage, Tokens
from .stages.contract import Action, Emitted, Failed, Finished, Recorded
from .stages.deadlines import Playback
from .stages.errors import suggest
from .stages.payloads import size
from .transport import messages as m
from .transport.channel import Gap, Receiver, Sender
from .transport.endpoint import Endpoint, Poller
from .transport.wire import typed

log = logging.getLogger(__name__)

DRIVER = "driver"
_STATS_SECONDS = 0.5
_SLACK_SECONDS = 0.05  # how often an idle stage is asked again while a listener's slack runs down
_BURST_SECONDS = 0.0005  # of turns between two looks at the sockets, since a look costs more than a short turn
_MESSAGES_PER_STEP = 256  # so that a flood of messages cannot starve the stage


@dataclass(eq=False)
class _Task:
    """A job and its channels."""

    key: int
    job: Job
    receivers: dict[int, Receiver]
    senders: dict[int, Sender]
    behind: dict[str, int] = field(default_factory=dict)
    recorded: int = 0
    began: float = field(default_factory=time.time)
    first_output: float | None = None
    audio_seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # by port


def serve(workers: Sequence["Worker"], poller: Poller) -> None:
    """Give each a turn, again and again, until the driver says to stop."""
    busy = False
    while not any(worker.stopping for worker in workers):
        poller.poll(0 if busy else min(worker.patience for worker in workers))
        busy, until = True, time.perf_counter() + _BURST_SECONDS
        while busy and time.perf_counter() < until:
            busy = False
            for worker in workers:
                busy |= worker.turn()


class Worker:
    """One stage, with its jobs and their channels."""

    def __init__(
        self, stage: Stage, name: str, replica: str, endpoint: Endpoint, poller: Poller, request_bytes: int
    ) -> None:
        self._stage, self._name, self._replica = stage, name, replica
        self._endpoint, self._request_bytes = endpoint, request_bytes
        poller.add(endpoint.inbox, self.read_inbox)
        self.stopping = False
        self._steps, self._step_seconds, self._reported_at = 0, 0.0, 0.0
        self._busy_seconds = self._audio_seconds = 0.0
        self._has_news = False
        self._tasks: dict[int, _Task] = {}
        self._by_job: dict[Job, _Task] = {}
        self._with_input: dict[_Task, None] = {}  # an ordered set
        self._listened: set[Job] = set()  # the jobs whose listeners have begun to play
        self._early: defaultdict[int, list[m.Data | m.End | m.Credit]] = defaultdict(list)
        self._last_key = -1
        self._outbox: list[tuple[Job, Action]] = []

    def __len__(self) -> int:
        """The attempts of which it holds anything."""
        return len(self._tasks) + len(self._early)

    @property
    def patience(self) -> float:
        """Seconds for which it needs no turn, if no message comes."""
        if self._listened and any(job.playback and job.playback.dry_at > time.time() for job in self._listened):
            return _SLACK_SECONDS
        return _STATS_SECONDS if self._has_news else math.inf

    def turn(self) -> bool:
        """Hand over input, take one step, and send what came of it. False if there was nothing to do."""
        began = time.perf_counter()
        if busy := self._deliver() | self._flush() | self._step() | self._flush():
            self._busy_seconds += time.perf_counter() - began
        if self._has_news and time.monotonic() - self._reported_at >= _STATS_SECONDS:
            self._report()
        return busy

    def read_inbox(self) -> None:
        began = time.perf_counter()
        for _ in range(_MESSAGES_PER_STEP):
            if (message := self._endpoint.receive(wait=False)) is None:
                break
            self.handle(message)
        self._busy_seconds += time.perf_counter() - began

    def _report(self) -> None:
        blocks = len(self._endpoint.arena.blocks_in_use()) if self._endpoint.arena else 0
        gauges = asdict(self._stage.gauges())
        seconds = self._step_seconds, self._busy_seconds, self._audio_seconds
        self._endpoint.send(DRIVER, m.Stats(self._replica, self._steps, *seconds, blocks, gauges))
        self._reported_at, self._has_news = time.monotonic(), blocks > 0  # readers give blocks back silently

    def handle(self, message: m.Message) -> None:
        match message:
            case m.Data() | m.End() | m.Credit():
                if task := self._tasks.get(message.key):
                    self._handle_channel(task, message)
                elif message.key > self._last_key:
                    self._early[message.key].append(message)
            case m.Start():
                self._start(message)
            case m.Played():
                if task := self._tasks.get(message.key):
                    task.job.playback = typed(message.playback, Playback)
                    self._listened.add(task.job)
            case m.Abort():
                done = m.Done(message.key, self._replica, "abort")
                if task := self._tasks.get(message.key):
                    self._close(task, done)
                else:  # in case the first report was lost with a connection
                    self._endpoint.send(DRIVER, done)
            case m.Peers():
                self._endpoint.connect_only(message.addresses)
            case m.Shutdown():
                self.stopping = True

    def _handle_channel(self, task: _Task, message: m.Data | m.End | m.Credit) -> None:
        if isinstance(message, m.Credit):
            if sender := task.senders.get(message.edge):
                sender.credit(message)
                task.job.paused = any(sender.blocked for sender in task.senders.values())
                # With no reader left, only a journal gives a reason to go on: it is part of the result.
                if self._stage.journal_entry is Any and all(each.taken is None for each in task.senders.values()):
                    task.job.finish()
        elif receiver := task.receivers.get(message.edge):
            try:
                receiver.accept(message)
            except Gap:  # the driver will start the request again
                del task.receivers[message.edge]
                self._endpoint.send(DRIVER, m.LostLink(self._replica, receiver.link.peer))
            self._with_input[task] = None

    def _start(self, start: m.Start) -> None:
        self._last_key = start.key
        early = self._early.pop(start.key, [])
        asks = defaultdict(list)
        for link in start.targets:
            asks[link.port].append(link.ask)
        try:
            job = Job(
                request=typed(start.request, Request),
                params=typed(start.params, self._stage.Params),
                seed=start.seed,
                wanted=frozenset(asks),
                inputs=frozenset(link.port for link in start.sources),
                asks=dict(asks),
                journal=[typed(entry, self._stage.journal_entry) for entry in start.journal],
                playback=start.playback and typed(start.playback, Playback),
                outbox=self._outbox,
            )
        except Exception as error:
            self._endpoint.send(DRIVER, self._failure(start.key, Failed.of(error)))
            return
        receivers = {link.edge: Receiver(start.key, link) for link in start.sources}
        senders = {link.edge: Sender(start.key, link) for link in start.targets}
        task = _Task(start.key, job, receivers, senders, recorded=len(job.journal))
        self._tasks[task.key] = self._by_job[job] = task
        if job.playback and job.playback.delivered:
            self._listened.add(job)
        try:
            self._stage.add(job)
        except Exception as error:
            job.fail(error)
        for message in early:
            self._handle_channel(task, message)

    def _deliver(self) -> bool:
        delivered = False
        for task in list(self._with_input):
            left = 0
            try:
                for receiver in task.receivers.values():
                    while receiver.queue and self._takes_input(task):
                        self._deliver_one(task, receiver)
                        delivered = True
                    left += len(receiver.queue)
            except Exception as error:
                task.job.fail(error)
            if not left:
                del self._with_input[task]
        return delivered

    def _takes_input(self, task: _Task) -> bool:
        if task.job.done or task.job.paused:
            return False
        # At a fan-in, holding one port back could stall the source of another, so there only a slow reader does.
        return len(task.receivers) > 1 or self._stage.wants_input(task.job)

    def _deliver_one(self, task: _Task, receiver: Receiver) -> None:
        message, port = receiver.queue.popleft(), receiver.link.port
        for stage, length in message.behind.items():
            task.behind[stage] = max(length, task.behind.get(stage, 0))
        if isinstance(message, m.End):
            self._stage.end(task.job, port)
            return
        if credit := receiver.took():
            self._endpoint.send(receiver.link.peer, credit)
        try:
            data = typed(message.payload, self._stage.inputs[port])
        except msgspec.ValidationError as error:
            raise TypeError(f"{receiver.link.peer} sent the wrong type to input '{port}': {error}") from None
        self._stage.receive(task.job, port, data)

    def _step(self) -> bool:
        if not self._tasks:
            return False
        began = time.perf_counter()
        try:
            worked = self._stage.step()
        except Exception as error:
            for job in self._by_job:
                job.fail(error)
            return True
        if worked:
            self._steps, self._has_news = self._steps + 1, True
            self._step_seconds += time.perf_counter() - began
        return worked

    def _flush(self) -> bool:
        """Act on what the jobs have asked for."""
        if not self._outbox:
            return False
        actions = self._outbox[:]
        self._outbox.clear()
        for job, action in actions:
            if task := self._by_job.get(job):
                try:
                    self._act(task, action)
                except Exception as error:  # what a stage emits can be anything
                    self._close(task, self._failure(task.key, Failed.of(error)))
        return True

    def _act(self, task: _Task, action: Action) -> None:
        match action:
            case Emitted():
                self._emit(task, *action)
            case Recorded(entry):
                self._endpoint.send(DRIVER, m.Record(task.key, self._replica, entry, task.behind))
                task.recorded += 1
                task.behind[self._name] = task.recorded
            case Finished(reason):
                for sender in task.senders.values():
                    self._endpoint.send(sender.link.peer, sender.end(task.behind))
                for receiver in task.receivers.values():
                    if not receiver.ended:
                        self._endpoint.send(receiver.link.peer, receiver.detach())
                times = (task.began, task.first_output or time.time(), time.time())
                read = None if task.job.prompt_tokens is None else int(task.job.prompt_tokens)
                self._close(task, m.Done(task.key, self._replica, str(reason), times, read))
            case Failed():
                self._close(task, self._failure(task.key, action))

    def _emit(self, task: _Task, port: str, data: Any) -> None:
        if port not in self._stage.outputs:
            raise LookupError(f"there is no output port '{port}'. {suggest(port, self._stage.outputs)}")
        if self._stage.outputs[port] is Any and isinstance(data, Audio | Frames | Tokens | Embedding | Scores):
            raise TypeError(
                f"port '{port}' has no type, so this would arrive as a dict. Declare it as {type(data).__name__}."
            )
        if isinstance(data, Audio):
            task.audio_seconds[port] += (seconds := len(data.samples) / data.sample_rate)
            task.job.made = max(task.job.made, task.audio_seconds[port])
            self._audio_seconds += seconds
        for sender in task.senders.values():
            if sender.link.port == port and sender.taken is not None:
                sender.sent_bytes += self._endpoint.send(sender.link.peer, sender.data(data, task.behind))
                if sender.sent_bytes > self._request_bytes:
                    limit = self._request_bytes >> 20
                    raise RequestError(f"port '{port}' carried more than {limit} MiB, the graph's `limits.request_mib`")
                task.job.paused |= sender.blocked
                if task.first_output is None and size(data):
                    task.first_output = time.time()

    def _close(self, task: _Task, last: m.Done | m.Failure) -> None:
        del self._tasks[task.key], self._by_job[task.job]
        self._with_input.pop(task, None)
        self._listened.discard(task.job)
        task.job.done = self._has_news = True
        try:
            self._stage.remove(task.job)
        except Exception:
            log.exception("stage '%s' raised while removing a job", self._name)
        self._endpoint.send(DRIVER, last)

    def _failure(self, key: int, failed: Failed) -> m.Failure:
        # An error may quote a lone surrogate, which cannot be sent.
        message, traceback = (text and text.encode(errors="backslashreplace").decode() for text in failed)
        return m.Failure(key, self._replica, message or "", traceback)
