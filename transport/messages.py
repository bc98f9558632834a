"""Every message that crosses between a pipeline's processes.

A `key` names one attempt at one request. The driver counts keys up and starts them in order, so a worker can tell a
message that overtook its `Start` (a higher key than any it has started) from a stale one (a lower key it does not hold).

`behind` says how long each stage's journal must be before the driver may act on the message.
"""

from typing import Any

from msgspec import Struct


class Address(Struct, frozen=True, array_like=True):
    """Where a process listens."""

    node: str  # Ray's node id: nodes may share an IP address
    ipc: str
    tcp: str | None
    arena: "ArenaId | None"


class ArenaId(Struct, frozen=True, array_like=True):
    pid: int
    fd: int
    nonce: bytes  # pids and descriptors are reused


class Link(Struct, frozen=True, array_like=True):
    """One end of an edge, for one attempt."""

    edge: int
    port: str
    peer: str
    ask: Any = None


class _Message(Struct, frozen=True, array_like=True, tag=True):
    pass


class Data(_Message, frozen=True):
    key: int
    edge: int
    seq: int
    payload: Any
    behind: dict[str, int] = {}


class End(_Message, frozen=True):
    key: int
    edge: int
    seq: int
    behind: dict[str, int] = {}


class Credit(_Message, frozen=True):
    """The reader has taken `taken` pieces in all. None: it has finished, and wants no more."""

    key: int
    edge: int
    taken: int | None


class Start(_Message, frozen=True):
    key: int
    request: dict[str, Any]
    params: dict[str, Any]
    seed: int
    journal: list[Any]
    sources: list[Link]
    targets: list[Link]


class Abort(_Message, frozen=True):
    key: int


class Record(_Message, frozen=True):
    """One entry for a stage's journal."""

    key: int
    replica: str
    entry: Any
    behind: dict[str, int]


class Done(_Message, frozen=True):
    key: int
    replica: str
    reason: str


class Failure(_Message, frozen=True):
    key: int
    replica: str
    message: str
    traceback: str | None  # None when the request is at fault


class Ready(_Message, frozen=True):
    replica: str
    address: Address
    pid: int
    asks: dict[str, Any]


class Peers(_Message, frozen=True):
    addresses: dict[str, Address]


class Shutdown(_Message, frozen=True):
    pass


Message = Data | End | Credit | Start | Abort | Record | Done | Failure | Ready | Peers | Shutdown
