"""The loop that hosts a stage. It owns the sockets and the credits, and blocks when there is nothing to do."""

import logging
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import msgspec

from .stages import Job, Request, RequestError, Stage
from .stages.contract import Action, Emitted, Failed, Finished, Recorded
from .stages.errors import suggest
from .transport import messages as m
from .transport.channel import Gap, Receiver, Sender
from .transport.endpoint import Endpoint
from .transport.wire import Unsendable, typed

log = logging.getLogger(__name__)

DRIVER = "driver"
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


class Worker:
    def __init__(self, stage: Stage, name: str, replica: str, endpoint: Endpoint, request_bytes: int) -> None:
        self._stage, self._name, self._replica = stage, name, replica
        self._endpoint, self._request_bytes = endpoint, request_bytes
        self._tasks: dict[int, _Task] = {}
        self._by_job: dict[Job, _Task] = {}
        self._with_input: dict[_Task, None] = {}  # an ordered set
        self._early: defaultdict[int, list[m.Data | m.End | m.Credit]] = defaultdict(list)
        self._last_key = -1
        self._outbox: list[tuple[Job, Action]] = []

    def run(self) -> None:
        """Serve until the driver says to stop."""
        busy = False
        while True:
            for index in range(_MESSAGES_PER_STEP):
                message = self._endpoint.receive(wait=not busy and index == 0)
                if message is None:
                    break
                if isinstance(message, m.Shutdown):
                    return
                self._handle(message)
            busy = self._deliver()
            busy |= self._flush()
            busy |= self._step()
            busy |= self._flush()

    def _handle(self, message: m.Message) -> None:
        match message:
            case m.Data() | m.End() | m.Credit():
                if task := self._tasks.get(message.key):
                    self._handle_channel(task, message)
                elif message.key > self._last_key:
                    self._early[message.key].append(message)
            case m.Start():
                self._start(message)
            case m.Abort():
                if task := self._tasks.get(message.key):
                    self._close(task, m.Done(task.key, self._replica, "abort"))
            case m.Peers():
                self._endpoint.connect_only(message.addresses)

    def _handle_channel(self, task: _Task, message: m.Data | m.End | m.Credit) -> None:
        if isinstance(message, m.Credit):
            if sender := task.senders.get(message.edge):
                sender.credit(message)
                task.job.paused = any(sender.blocked for sender in task.senders.values())
        elif receiver := task.receivers.get(message.edge):
            try:
                receiver.accept(message)
            except Gap as gap:
                task.job.fail(gap)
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
                outbox=self._outbox,
            )
        except msgspec.ValidationError as error:
            self._endpoint.send(DRIVER, m.Failure(start.key, self._replica, *Failed.of(error)))
            return
        receivers = {link.edge: Receiver(start.key, link) for link in start.sources}
        senders = {link.edge: Sender(start.key, link) for link in start.targets}
        task = _Task(start.key, job, receivers, senders, recorded=len(job.journal))
        self._tasks[task.key] = self._by_job[job] = task
        try:
            self._stage.add(job)
        except Exception as error:
            job.fail(error)
        for message in early:
            self._handle_channel(task, message)

    def _deliver(self) -> bool:
        delivered = False
        for task in list(self._with_input):
            try:
                for receiver in task.receivers.values():
                    while receiver.queue and self._takes_input(task):
                        self._deliver_one(task, receiver)
                        delivered = True
            except Exception as error:
                task.job.fail(error)
            if not any(receiver.queue for receiver in task.receivers.values()):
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
        try:
            return self._stage.step()
        except Exception as error:
            for job in self._by_job:
                job.fail(error)
            return True

    def _flush(self) -> bool:
        """Act on what the jobs have asked for."""
        actions = self._outbox[:]
        self._outbox.clear()
        for job, action in actions:
            if task := self._by_job.get(job):
                try:
                    self._act(task, action)
                except (Unsendable, RequestError, LookupError) as error:
                    self._close(task, m.Failure(task.key, self._replica, *Failed.of(error)))
        return bool(actions)

    def _act(self, task: _Task, action: Action) -> None:
        match action:
            case Emitted(port, data):
                self._emit(task, port, data)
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
                self._close(task, m.Done(task.key, self._replica, reason))
            case Failed(message, traceback):
                self._close(task, m.Failure(task.key, self._replica, _printable(message), _printable(traceback)))

    def _emit(self, task: _Task, port: str, data: Any) -> None:
        if port not in self._stage.outputs:
            raise LookupError(f"there is no output port '{port}'. {suggest(port, self._stage.outputs)}")
        for sender in task.senders.values():
            if sender.link.port == port and sender.taken is not None:
                sender.sent_bytes += self._endpoint.send(sender.link.peer, sender.data(data, task.behind))
                if sender.sent_bytes > self._request_bytes:
                    limit = self._request_bytes >> 20
                    raise RequestError(f"port '{port}' carried more than {limit} MiB, the graph's `limits.request_mib`")
                task.job.paused |= sender.blocked

    def _close(self, task: _Task, last: m.Done | m.Failure) -> None:
        del self._tasks[task.key], self._by_job[task.job]
        self._with_input.pop(task, None)
        task.job.done = True
        try:
            self._stage.remove(task.job)
        except Exception:
            log.exception("stage '%s' raised while removing a job", self._name)
        self._endpoint.send(DRIVER, last)


def _printable(text: Any) -> Any:
    """An error may quote a lone surrogate, which cannot be sent."""
    return text and text.encode(errors="backslashreplace").decode()
