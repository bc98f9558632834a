"""What the driver and the supervisor say to each other, over a socket pair. Either side ends by closing it."""

import contextlib
import queue
import socket
import threading
from multiprocessing.connection import Connection
from typing import Any

from msgspec import Struct, msgpack

from ..transport.messages import Address, Hello
from .placement import Assignment, Machine


class _Control(Struct, frozen=True, tag=True):
    pass


class Cluster(_Control, frozen=True):
    """The supervisor's first message."""

    node: str  # the driver's
    host: str | None  # its IP address, where there may be other nodes
    machines: list[Machine]
    setup_seconds: float  # that Ray may spend on a `runtime_env`


class Hold(_Control, frozen=True):
    """Asks for one bundle. The supervisor answers with `Granted`, once there is room."""

    bundle: int
    resources: dict[str, float]
    labels: dict[str, str]


class Granted(_Control, frozen=True):
    bundle: int


class Release(_Control, frozen=True):
    bundle: int


class Draining(_Control, frozen=True):
    nodes: frozenset[str]


class Reserve(_Control, frozen=True):
    """Asks for all of these bundles or none. The supervisor answers with `Reserved`."""

    bundles: list[Hold]
    seconds: float


class Reserved(_Control, frozen=True):
    granted: bool


class ReplicaSpec(Struct, frozen=True):
    """All that a replica is built from."""

    replica: str
    assignment: Assignment
    uses: str
    stage_folder: str
    options: dict[str, Any]
    other_options: tuple[dict[str, Any], ...]
    model: str | None
    inputs: frozenset[str]
    outputs: frozenset[str]
    threads: int | None


class Spawn(_Control, frozen=True):
    """Starts one process, which goes by the name of its first replica."""

    specs: list[ReplicaSpec]
    request_bytes: int
    heartbeat_seconds: float
    driver: Address
    socket_folder: str
    secret: str
    python_path: list[str]
    log_level: int
    home: str | None  # the user's, where Ray's processes have a private one
    revisions: dict[str, str] = {}  # the hub names that other replicas have read, as NAME@COMMIT


class Kill(_Control, frozen=True):
    replica: str
    hellos: list[Hello]


class Died(_Control, frozen=True):
    replica: str
    cause: str
    out_of_memory: bool = False
    load_failed: bool = False  # a stage raised as it loaded, and would most likely do so again


class Broken(_Control, frozen=True):
    """The supervisor cannot go on."""

    cause: str


Control = Cluster | Reserve | Reserved | Hold | Granted | Release | Draining | Spawn | Kill | Died | Broken


class ControlLink:
    """One end of the socket pair. Any thread may send, and sending never waits for the other side to read."""

    def __init__(self, fd: int) -> None:
        self._connection = Connection(fd)
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write_all, daemon=True)
        self._writer.start()

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, message: Control) -> None:
        self._outbox.put(msgpack.encode(message))

    def _write_all(self) -> None:
        with contextlib.suppress(OSError):  # the other side's end is noticed in `receive`
            while encoded := self._outbox.get():
                self._connection.send_bytes(encoded)

    def receive(self) -> Control | None:
        """Returns the next message, or None once the other side has gone."""
        try:
            message: Control = msgpack.decode(self._connection.recv_bytes(), type=Control)
        except (EOFError, OSError):
            return None
        return message

    def has_news(self) -> bool:
        return self._connection.poll()

    def hang_up(self) -> None:
        """Make `receive` return None at both ends, even if a forked child holds a copy of the descriptor."""
        with contextlib.suppress(OSError), socket.fromfd(self.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as copy:
            copy.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._outbox.put(b"")
        self._writer.join(1)  # for the last messages
        self.hang_up()
        self._writer.join()
        self._connection.close()
