"""The pipeline's thread in the caller's process. It owns the sockets and every request's state."""

import contextlib
import heapq
import itertools
import os
import queue
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future

import zmq

from .control import Broken, Cluster, Died
from .errors import PipelineError, StageError
from .fleet import Fleet
from .flight import Flight, Reader
from .folders import private_folder, remove_folder
from .graph import Graph
from .keeper import Keeper
from .orders import Order
from .stages import RequestError
from .transport import messages as m
from .transport.channel import Gap
from .transport.endpoint import Endpoint, new_secret
from .transport.wire import Unsendable

_REMINDER_SECONDS = 20
_MESSAGES_PER_TURN = 256
_ATTEMPTS = 3


class Driver:
    """`call`, `submit` and `close` are for any thread. All else belongs to the driver's own."""

    fleet: Fleet

    def __init__(self, graph: Graph, progress: Callable[[str], None]) -> None:
        self.graph, self._progress = graph, progress
        self.started: Future[None] = Future()
        self._flights: dict[int, Flight] = {}
        self._keys = itertools.count()
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._timer_order = itertools.count()
        self._calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._wakeups, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        self._lock = threading.RLock()  # reentrant, because collecting a stream calls `call` from anywhere
        self._closed = False
        self._stopped: PipelineError | None = None
        self._thread = threading.Thread(target=self._run, name="omni-orchestrate", daemon=True)
        self._thread.start()

    def call(self, function: Callable[[], object]) -> bool:
        """Have the driver's thread call it soon. False if that thread has ended."""
        with self._lock:
            if not self._closed:
                self._calls.put(function)
                with contextlib.suppress(BlockingIOError):  # a full pipe wakes it as well
                    os.write(self._waker, b"!")
            return not self._closed

    def submit(self, order: Order, reader: Reader) -> Flight:
        flight = Flight(self.graph, order, reader, self._endpoint.send)
        if not self.call(lambda: self._start(flight)):
            raise self.why_stopped()
        return flight

    def why_stopped(self) -> PipelineError:
        return PipelineError(str(self._stopped))

    def close(self) -> None:
        self.call(lambda: self._stop(PipelineError("the pipeline was closed")))
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def later(self, seconds: float, function: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._timer_order), function))

    def in_flight(self, flight: Flight) -> bool:
        return flight.attempts > 0 and flight.attempt.key in self._flights

    def abort(self, flight: Flight, error: Exception | None = None) -> None:
        if self.in_flight(flight):
            del self._flights[flight.attempt.key]
            flight.abort()
            self._finish(flight, error, aborted=True)

    def _run(self) -> None:
        with contextlib.ExitStack() as cleanup:
            try:
                self._serve(cleanup)
            except PipelineError as error:
                self._stop(error)
            except Exception:
                self._stop(PipelineError(f"the pipeline failed:\n{traceback.format_exc()}"))
            with self._lock:
                self._closed = True
                os.close(self._wakeups)
                os.close(self._waker)
            self._run_calls()
            for flight in list(self._flights.values()):
                self.abort(flight, self.why_stopped())
        if self._stopped and not self.started.done():
            self.started.set_exception(self._stopped)

    def _serve(self, cleanup: contextlib.ExitStack) -> None:
        self._folder = private_folder()
        cleanup.callback(remove_folder, self._folder)
        self._keeper = Keeper(self._folder)
        cleanup.callback(self._keeper.close)
        self._progress("Starting Ray on loopback" if self._keeper.embedded else "Joining the Ray cluster")
        line, poller = self._keeper.line.fileno(), zmq.Poller()
        poller.register(self._wakeups, zmq.POLLIN)
        poller.register(line, zmq.POLLIN)
        while not self._stopped:
            wait = max(0, self._timers[0][0] - time.monotonic()) * 1000 + 1 if self._timers else None
            for source, _ in poller.poll(None if wait is None else int(min(wait, 1e9))):
                if source == self._wakeups:
                    os.read(self._wakeups, 65536)
                    self._run_calls()
                elif source != line:
                    self._read_inbox()
                elif isinstance(message := self._keeper.line.receive(), Cluster):
                    self._launch(message, cleanup)
                    poller.register(self._endpoint.inbox, zmq.POLLIN)
                elif isinstance(message, Died):
                    self._on_death(message)
                else:
                    raise PipelineError(message.cause if isinstance(message, Broken) else "Ray has stopped")
            while self._timers and self._timers[0][0] <= time.monotonic():
                heapq.heappop(self._timers)[2]()

    def _launch(self, cluster: Cluster, cleanup: contextlib.ExitStack) -> None:
        secret = new_secret()
        self._endpoint = Endpoint(self._folder, cluster.node, secret, cluster.host)
        cleanup.callback(self._endpoint.close, linger_ms=200)
        self.fleet = Fleet(self.graph, self._keeper.line, self._endpoint, self._progress)
        cleanup.callback(self.fleet.shut_down)
        self.fleet.launch(cluster, self._folder, secret)
        self.later(_REMINDER_SECONDS, self._remind)

    def _remind(self) -> None:
        if not self.started.done():
            self._progress(f"Still waiting for {', '.join(self.fleet.loading())}")
            self.later(_REMINDER_SECONDS, self._remind)

    def _stop(self, why: PipelineError) -> None:
        self._stopped = self._stopped or why

    def _run_calls(self) -> None:
        for _ in range(self._calls.qsize()):
            self._calls.get()()

    def _read_inbox(self) -> None:
        for _ in range(_MESSAGES_PER_TURN):
            match message := self._endpoint.receive(wait=False):
                case None:
                    return
                case m.Ready():
                    self.fleet.on_ready(message)
                    if not self.started.done() and not self.fleet.loading():
                        self.started.set_result(None)
                case m.Data() | m.End() | m.Record() | m.Done() | m.Failure():
                    self._on_message(message)

    def _on_message(self, message: m.Data | m.End | m.Record | m.Done | m.Failure) -> None:
        if isinstance(message, m.Done | m.Failure):
            self.fleet.members[message.replica].active.discard(message.key)
        if (flight := self._flights.get(message.key)) is None:
            return
        try:
            if isinstance(message, m.Data | m.End):
                flight.on_data(message)
            elif isinstance(message, m.Failure):
                self.abort(flight, _error(self.fleet.members[message.replica].seat.stage, message))
            else:
                flight.hold(self.fleet.members[message.replica].seat.stage, message)
        except StageError as error:
            self.abort(flight, error)
        except Gap as gap:
            self._restart(flight, PipelineError(str(gap)))
        if flight.complete and self._flights.pop(message.key, None):
            self._finish(flight, None)

    def _on_death(self, died: Died) -> None:
        member = self.fleet.on_death(died)
        error = StageError(member.seat.stage, died.cause)
        if not self.started.done():
            raise error
        for flight in list(self._flights.values()):
            # Even if it had finished there: its last pieces may have died with it, unsent.
            if member in flight.attempt.members.values():
                self._restart(flight, error)

    def _restart(self, flight: Flight, error: PipelineError) -> None:
        """Begin the next attempt from the journal if that can be done, and otherwise fail with `error`."""
        if flight.attempts >= _ATTEMPTS or not all(self.graph.nodes[s].kind.resumable for s in flight.order.parts):
            self.abort(flight, error)
            return
        del self._flights[flight.attempt.key]
        flight.abort()
        self._start(flight)

    def _start(self, flight: Flight) -> None:
        try:
            if self._stopped:
                raise self.why_stopped()
            members = {stage: self.fleet.choose(stage, part.replica) for stage, part in flight.order.parts.items()}
        except PipelineError as error:
            self._finish(flight, error)
            return
        key = next(self._keys)
        self._flights[key] = flight
        try:
            flight.start(key, members)
        except Unsendable as error:
            self.abort(flight, RequestError(f"the request cannot be sent: {error}"))

    def _finish(self, flight: Flight, error: Exception | None, *, aborted: bool = False) -> None:
        result = flight.result()
        if error:
            result.finish_reason, result.error = "error", str(error)
        elif aborted:
            result.finish_reason = "abort"
        flight.reader.finish(result, error)


def _error(stage: str, failure: m.Failure) -> Exception:
    if failure.traceback is None:
        return RequestError(f"{stage}: {failure.message}")
    return StageError(stage, f"raised {failure.message}\n{failure.traceback}")
