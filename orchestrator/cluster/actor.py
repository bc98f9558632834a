"""The Ray actor that is a worker: it prepares the process, builds its stages and enters the worker's loop."""

import contextlib
import gc
import math
import os
import sys
import traceback
from pathlib import Path

import msgspec
import psutil
import ray

from ..graph.registry import NotAStage, find_stage
from ..stages import Setup, SetupError, Stage, revisions
from ..stages.gpu_process import with_gpu_defaults
from ..transport.endpoint import Endpoint, Poller
from ..transport.messages import DRIVER, Hello, LostLink, Ready
from ..transport.waker import Waker
from ..transport.wire import typed
from ..worker.logs import forward_logs, working_on
from ..worker.runner import StageRunner, serve
from .control import Died, ReplicaSpec, Spawn
from .folders import private_folder, remove_folder
from .placement import local_cpus, summed

_MOST_THREADS = 16  # by default: a decode step is too small to gain from more
# torch and oneDNN each keep 1,024 plans of convolutions, so a stage whose lengths vary grows by hundreds of MB. With
# fewer than these, a codec would plan again whenever its chunk or its batch changes.
PLAN_CACHES = {"LRU_CACHE_CAPACITY": "128", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256"}


class StageActor:
    def serve(self, encoded: bytes) -> Died:
        """Runs for the process's whole life, and returns why that ended."""
        spawn = msgspec.msgpack.decode(encoded, type=Spawn)
        node = ray.get_runtime_context().get_node_id()
        with contextlib.ExitStack() as cleanup:
            folder = Path(spawn.socket_folder)
            if node != spawn.driver.node or not os.access(folder, os.W_OK | os.X_OK):
                folder = private_folder()
                cleanup.callback(remove_folder, folder)
            poller = Poller()
            # They stay open after a failure, so that the driver hears the cause before it sees a socket close.
            self._endpoints = [_greet(spawn, spec.replica, folder, node, poller) for spec in spawn.specs]
            return _live(spawn, self._endpoints, poller)


def _greet(spawn: Spawn, replica: str, folder: Path, node: str, poller: Poller) -> Endpoint:
    def on_lost(peer: str) -> None:
        endpoint.send(DRIVER, LostLink(replica, peer))

    host = ray.util.get_node_ip_address() if spawn.driver.tcp else None  # type: ignore[no-untyped-call]
    endpoint = Endpoint(folder, node, spawn.secret, host, spawn.heartbeat_seconds, poller, on_lost)
    endpoint.connect(DRIVER, spawn.driver)
    endpoint.send(DRIVER, Hello(replica, endpoint.address, os.getpid(), psutil.Process().create_time()))
    return endpoint


def _live(spawn: Spawn, endpoints: list[Endpoint], poller: Poller) -> Died:
    threads, name = _prepare(spawn), spawn.specs[0].replica
    stop_logs = forward_logs(endpoints[0].sender_to(spawn.driver), spawn.specs[0].assignment.stage, spawn.log_level)
    runners: dict[str, StageRunner] = {}
    greetings, wake, read = [], Waker(poller), revisions.hold(spawn.revisions)
    try:
        with contextlib.ExitStack() as cleanup:
            thresholds = gc.get_threshold()
            gc.set_threshold(100_000)  # what imports make stays, and each collection would walk it again
            for spec, endpoint in zip(spawn.specs, endpoints, strict=True):
                replica = spec.replica
                working_on.set((spec.assignment.stage, None))
                try:
                    stage = cleanup.enter_context(contextlib.closing(_build(spec, threads, wake)))
                    greetings.append(_ready(spec, stage, read))
                except (SetupError, NotAStage) as error:
                    return Died(replica, f"could not start: {error}", load_failed=True)
                except (Exception, SystemExit):
                    return Died(replica, f"could not start.\n{traceback.format_exc()}", load_failed=True)
                runners[replica] = StageRunner(
                    stage, spec.assignment.stage, replica, endpoint, poller, spawn.request_bytes
                )
            gc.collect()
            gc.freeze()  # so that a collection between two steps is short
            gc.set_threshold(*thresholds)
            for endpoint, ready in zip(endpoints, greetings, strict=True):
                endpoint.neighbours = {replica: runner.handle for replica, runner in runners.items()}
                endpoint.send(DRIVER, ready)
            serve(list(runners.values()), poller)
            stop_logs()  # the driver may be gone before the stages have closed
    except (Exception, SystemExit):
        return Died(name, f"died.\n{traceback.format_exc()}")
    return Died(name, "was shut down.")


def _ready(spec: ReplicaSpec, stage: Stage, read: dict[str, str]) -> Ready:
    sound, tools, reference = map(bool, (stage.takes_sound(), stage.takes_tools(), stage.takes_reference()))
    return Ready(spec.replica, dict(stage.asks()), list(map(str, stage.voices())), sound, tools, reference, read)


def _prepare(spawn: Spawn) -> int:
    """Set the process's environment and import path. Returns its count of threads."""
    assignments = [spec.assignment for spec in spawn.specs]
    default = math.ceil(summed(assignments).get("CPU", 0)) or min(local_cpus(), _MOST_THREADS)
    threads = max(spec.threads or default for spec in spawn.specs)
    # All of these are read when torch is imported. Stages share cores, where threads that spin starve each other.
    os.environ["OMP_NUM_THREADS"] = str(threads)
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    for variable, capacity in PLAN_CACHES.items():
        os.environ.setdefault(variable, capacity)
    if not any(assignment.gpus for assignment in assignments):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if spawn.home:
        os.environ["HOME"] = spawn.home
    sys.path += [path for path in spawn.python_path if path not in sys.path]
    return threads


def _build(spec: ReplicaSpec, threads: int, wake: Waker) -> Stage:
    kind = find_stage(spec.uses, Path(spec.stage_folder), spec.options.get("engine"))
    return kind.load(
        Setup(
            options=typed(with_gpu_defaults(kind, spec.options, spec.assignment.gpus), kind.Options),
            other_options=[typed(options, kind.Options) for options in spec.other_options],
            name=spec.assignment.stage,
            model=spec.model,
            device="cuda" if spec.assignment.gpus else "cpu",
            gpus=spec.assignment.gpus,
            threads=threads,
            inputs=spec.inputs,
            outputs=spec.outputs,
            wake=wake,
        )
    )
