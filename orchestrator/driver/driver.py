"""The pipeline's thread in the caller's process. It owns the sockets, and runs the fleet and the dispatcher."""

import contextlib
import queue
import sched
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from ..cluster.control import Broken, Cluster, Died, Draining, Granted, Reserved
from ..cluster.folders import private_folder, remove_folder
from ..cluster.launcher import Launcher
from ..errors import PipelineError
from ..fleet.autoscaler import AUTOSCALE_SECONDS, Autoscaler
from ..fleet.fleet import RECONCILE_SECONDS, Fleet
from ..fleet.models import pin_models
from ..fleet.replicas import Replicas
from ..fleet.reporter import Reporter
from ..fleet.spawner import Spawner
from ..fleet.watchdog import WATCH_SECONDS, Watchdog
from ..graph.graph import Graph
from ..transport import messages as m
from ..transport.endpoint import Endpoint, Poller, new_secret
from ..transport.waker import Waker
from .admission import Admission
from .dispatcher import Dispatcher
from .recording import RecordingFeed
from .request_plan import RequestPlan
from .request_state import Reader, RequestState

_REMINDER_SECONDS = 20
_CAUSE_SECONDS = 0.5  # for Ray to say why a process died, where the caller will get an error


class Driver:
    """`call`, `call_or_raise`, `submit` and `close` are for any thread. Only the driver's thread may use the rest."""

    replicas: Replicas
    dispatcher: Dispatcher
    fleet: Fleet

    def __init__(self, graph: Graph, progress: Callable[[str], None] | None) -> None:
        self.graph, self._report = graph, Reporter(progress)
        self.started: Future[None] = Future()
        self._admission = Admission(graph)
        self._poller = Poller()
        self._timers = sched.scheduler(delayfunc=lambda _: None)  # the poller does the waiting
        self._calls: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._wake = Waker(self._poller, self._run_calls)
        self._lock = threading.RLock()  # reentrant, because collecting a stream calls `call` from anywhere
        self._closed = False
        self._stopped: PipelineError | None = None
        self._thread = threading.Thread(target=self._run, name="omni-orchestrate", daemon=True)
        self._thread.start()

    def call(self, function: Callable[[], object]) -> bool:
        """Have the driver's thread call the function soon. Returns False if that thread has ended."""
        with self._lock:
            if not self._closed:
                self._calls.put(function)
                self._wake()
            return not self._closed

    def submit(self, plan: RequestPlan, reader: Reader) -> RequestState:
        state = RequestState(self.graph, plan, reader, self._endpoint.post)
        if plan.recording:
            fail = partial(self.dispatcher.abort, state)
            state.recording = RecordingFeed(plan.recording, self._endpoint.post, self.call, fail)
        if not self._closed:
            self._admission.enter(plan)
        self.call_or_raise(lambda: self.dispatcher.add(state))
        return state

    def call_or_raise(self, function: Callable[[], object]) -> None:
        if not self.call(function):
            raise PipelineError(str(self._stopped))

    def close(self) -> None:
        self.call(lambda: self._stop(PipelineError("the pipeline was closed")))
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def later(self, seconds: float, function: Callable[[], None]) -> None:
        self._timers.enter(seconds, 0, function)

    def _every(self, seconds: float, function: Callable[[], None]) -> None:
        function()
        self.later(seconds, partial(self._every, seconds, function))

    def _run(self) -> None:
        with contextlib.ExitStack() as self._cleanup:
            self._cleanup.callback(self._report.close)
            try:
                self._serve()
            except PipelineError as error:
                self._stop(error)
            except Exception:
                self._stop(PipelineError(f"the pipeline failed:\n{traceback.format_exc()}"))
            with self._lock:
                self._closed = True
                self._wake.close()
            self._run_calls()
            if self.started.done():
                for state in list(self.dispatcher.states):
                    self.dispatcher.abort(state, PipelineError(str(self._stopped)))
        if not self.started.done():
            self.started.set_exception(self._stopped)

    def _serve(self) -> None:
        self._folder = private_folder()
        self._cleanup.callback(remove_folder, self._folder)
        self._launcher = Launcher(self._folder)
        self._cleanup.callback(self._launcher.close)
        self._report.say("Starting Ray on loopback" if self._launcher.embedded else "Joining the Ray cluster")
        may_fail_later = self.graph.loads_apart or not self._launcher.embedded
        self._models = pin_models(self.graph, on_cluster=may_fail_later)  # while Ray starts
        self._poller.add(self._launcher.link.fileno(), self._read_link)
        while not self._stopped:
            seconds = self._timers.run(blocking=False)
            if self.started.done():
                self._endpoint.flush()  # what the requests have posted
            self._poller.poll(seconds)

    def _stop(self, why: PipelineError) -> None:
        self._stopped = self._stopped or why

    def _run_calls(self) -> None:
        for _ in range(self._calls.qsize()):
            self._calls.get()()

    def _read_link(self) -> None:
        match message := self._launcher.link.receive():
            case Cluster():
                self._open(message)
            case Reserved(granted=True):
                if stages := [name for name, node in self.graph.nodes.items() if not node.on_demand]:
                    self._report.say(f"Loading {', '.join(stages)} (a first run downloads the models)")
                if self.fleet.started:
                    self._on_started()
                self._every(RECONCILE_SECONDS, self.fleet.tick)
                self.later(_REMINDER_SECONDS, partial(self._every, _REMINDER_SECONDS, self.fleet.remind))
            case Reserved():
                raise self._spawner.no_room
            case Granted():
                self._spawner.on_granted(message.bundle)
            case Draining():
                self.fleet.on_draining(message.nodes)
            case Died():
                self.fleet.on_died(message)
            case _:
                raise PipelineError(message.cause if isinstance(message, Broken) else "Ray has stopped")

    def _open(self, cluster: Cluster) -> None:
        secret, heartbeat = new_secret(), self.graph.limits.heartbeat_seconds
        self._endpoint = Endpoint(
            self._folder, cluster.node, secret, cluster.host, heartbeat, self._poller, self._on_lost
        )
        self._cleanup.callback(self._endpoint.close, linger_ms=200)
        self._poller.add(self._endpoint.inbox, self._read_inbox)
        graph, report, driver = self.graph, self._report, (self._endpoint.address, self._folder, secret)
        self._spawner = Spawner(graph, self._models, self._launcher.link, cluster, driver, report)
        self.replicas = replicas = Replicas(graph, self._endpoint.send)
        self.dispatcher = Dispatcher(graph, replicas, self.later, self._admission.leave)
        self.fleet = Fleet(graph, replicas, self.dispatcher, self._spawner, self._endpoint, report, time.monotonic)
        self._cleanup.callback(lambda: self.fleet.close(PipelineError(str(self._stopped))))
        self._watchdog = Watchdog(graph, replicas, self.dispatcher, self.fleet)

    def _on_started(self) -> None:
        scaler, states = Autoscaler(self.graph, self.replicas, self.fleet), self.dispatcher.states
        self._every(WATCH_SECONDS, self._watchdog.tick)
        self._every(AUTOSCALE_SECONDS, lambda: scaler.tick((s.playback for s in states), self._admission.starved_at))
        self.started.set_result(None)

    def _read_inbox(self) -> None:
        for message in self._endpoint.arrivals():
            match message:
                case m.Record() | m.Data() | m.End() | m.Credit():
                    self.dispatcher.on_message(message)
                case m.Began() | m.Done() | m.Failure():
                    if replica := self.replicas.by_name.get(message.replica):
                        replica.on_progress(message)
                    self.dispatcher.on_message(message)
                    if replica and replica.errors:
                        self._watchdog.check_errors(replica)
                case m.Log():
                    self._report.on_log(message)
                case m.Unread():
                    self.dispatcher.on_unread(message)
                case m.LostLink():
                    self.dispatcher.on_lost_link(message)
                case m.Hello() if replica := self.replicas.by_name.get(message.replica):
                    self.fleet.on_hello(replica, message)
                case m.Ready() if replica := self.replicas.by_name.get(message.replica):
                    self.fleet.on_ready(replica, message)
                    if self.fleet.started and not self.started.done():
                        self._on_started()
                case m.Stats() if replica := self.replicas.by_name.get(message.replica):
                    ready = len(self.replicas.ready(replica.process.worker))
                    self._admission.observe(replica.stage, replica.stats, message, ready)
                    replica.on_stats(message, time.monotonic())

    def _on_lost(self, name: str, *, waited: bool = False) -> None:
        if (replica := self.replicas.by_name.get(name)) is None:
            return
        if not waited and (not replica.ready or any(map(self.dispatcher.would_be_lost, replica.begun))):
            self.later(_CAUSE_SECONDS, partial(self._on_lost, name, waited=True))
            return
        seconds = self.graph.limits.heartbeat_seconds
        self.fleet.fail(replica, f"died (it was killed, or crashed), or did not answer for {seconds:g} s.")
