"""What runs inside a Ray actor: it prepares the process, builds the stage and hands it to a worker."""

import contextlib
import math
import os
import sys
import traceback
from pathlib import Path

import msgspec
import psutil
import ray

from .control import Spawn
from .folders import private_folder, remove_folder
from .placement import local_cpus
from .registry import NotAStage, find_stage
from .stages import Setup, SetupError, Stage
from .transport.endpoint import Endpoint, Poller
from .transport.messages import Hello, LostLink, Ready
from .transport.wire import typed
from .worker import DRIVER, Worker

_MOST_THREADS = 16  # by default: a decode step is too small to gain from more


class StageActor:
    def serve(self, encoded: bytes) -> str:
        """Runs for the replica's whole life, and returns why that ended."""
        spawn = msgspec.msgpack.decode(encoded, type=Spawn)
        node = ray.get_runtime_context().get_node_id()
        with contextlib.ExitStack() as cleanup:
            folder = Path(spawn.socket_folder)
            if node != spawn.driver.node:
                folder = private_folder()
                cleanup.callback(remove_folder, folder)
            host = ray.util.get_node_ip_address() if spawn.driver.tcp else None  # type: ignore[no-untyped-call]
            poller = Poller()

            def on_lost(peer: str) -> None:
                endpoint.send(DRIVER, LostLink(spawn.replica, peer))

            # It stays open after a failure, so that the driver hears the cause before it sees the socket close.
            self._endpoint = endpoint = Endpoint(
                folder, node, spawn.secret, host, spawn.heartbeat_seconds, poller, on_lost
            )
            endpoint.connect(DRIVER, spawn.driver)
            endpoint.send(DRIVER, Hello(spawn.replica, endpoint.address, os.getpid(), psutil.Process().create_time()))
            return _live(spawn, endpoint, poller)


def _live(spawn: Spawn, endpoint: Endpoint, poller: Poller) -> str:
    try:
        stage = _build(spawn)
        endpoint.send(DRIVER, Ready(spawn.replica, dict(stage.asks()), list(map(str, stage.voices()))))
    except (SetupError, NotAStage) as error:
        return f"could not start: {error}"
    except (Exception, SystemExit):
        return f"could not start.\n{traceback.format_exc()}"
    try:
        with contextlib.closing(stage):
            Worker(stage, spawn.seat.stage, spawn.replica, endpoint, poller, spawn.request_bytes).run()
    except (Exception, SystemExit):
        return f"died.\n{traceback.format_exc()}"
    return "was shut down."


def _build(spawn: Spawn) -> Stage:
    seat = spawn.seat
    threads = spawn.threads or math.ceil(seat.resources.get("CPU", 0)) or min(local_cpus(), _MOST_THREADS)
    # All of these are read when torch is imported. Stages share cores, where threads that spin starve each other.
    os.environ["OMP_NUM_THREADS"] = str(threads)
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if not seat.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if spawn.home:
        os.environ["HOME"] = spawn.home
    sys.path += [path for path in spawn.python_path if path not in sys.path]
    kind = find_stage(spawn.uses, Path(spawn.stage_folder))
    return kind.load(
        Setup(
            options=typed(spawn.options, kind.Options),
            name=seat.stage,
            model=spawn.model,
            device="cuda" if seat.gpus else "cpu",
            gpus=seat.gpus,
            threads=threads,
            inputs=spawn.inputs,
            outputs=spawn.outputs,
        )
    )
