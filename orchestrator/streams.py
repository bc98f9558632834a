"""The caller's end of a request: a whole result, or a stream of events for threads or for asyncio."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from pathlib import Path
from typing import Any, Literal

import numpy as np

from .audio.spill import Spill
from .errors import PipelineError
from .graph.graph import Edge
from .results import Event, Result
from .stages import Audio, Embedding, ErrorCode, Frames, Scores, ToolCall, Verdict, Words
from .stages.errors import CodedError
from .stages.payloads import join, size
from .transport.channel import WINDOW

# Each call wakes the driver's thread. With the half window that a receiver holds back, this still leaves credit.
_TAKEN_PER_CALL = WINDOW // 4
# These fields of a result take the output of that name, or else the first of their type.
_NAMED = ("text", "audio", "codes", "words")


class Collector:
    """Reads every piece at once, and joins them at the end. With `spill`, long audio waits in that folder."""

    def __init__(self, outputs: list[Edge], spill: Path | None = None) -> None:
        self.future: Future[tuple[Result, CodedError | None]] = Future()
        self._outputs, self._spill = outputs, spill
        self._spills: dict[str, Spill] = {}
        self._pieces: dict[str, list[Any]] = {edge.target_port: [] for edge in outputs}

    def push(self, output: str, piece: Any, took: Callable[[], None]) -> None:
        if self._spill and isinstance(piece, Audio):
            self._spills.setdefault(output, Spill(self._spill)).add(piece)
        else:
            self._pieces[output].append(piece)
        took()

    def take_back(self) -> bool:
        self._pieces, self._spills = {output: [] for output in self._pieces}, {}
        return True

    def finish(self, result: Result, error: CodedError | None) -> None:
        try:
            self._fill(result)
        except Exception as cause:  # the pieces are a user's, and this thread serves every request
            what = "cannot be written" if isinstance(cause, OSError) else "do not fit together"
            error = error or PipelineError(f"an output's pieces {what}: {cause}", code=ErrorCode.OUTPUT_FAILED)
            result.fail(error)
        with contextlib.suppress(InvalidStateError):  # the caller has cancelled
            self.future.set_result((result, error))

    def _fill(self, result: Result) -> None:
        empty = {str: "", Frames: Frames(np.zeros((0, 0), np.int64)), Words: Words([])}
        for edge in sorted(self._outputs, key=lambda edge: (edge.target_port in _NAMED, -edge.id)):
            name, pieces = edge.target_port, self._pieces[edge.target_port]
            whole = join(pieces) if pieces else empty.get(edge.payload)
            whole = self._spills[name].whole() if name in self._spills else whole
            event = Event.of(name, whole)
            result.outputs[name] = event.data
            if edge.payload is ToolCall:
                result.tool_calls = pieces
            elif isinstance(whole, str):
                result.text = whole
            elif isinstance(whole, Audio):
                result.audio, result.sample_rate = event.data, event.sample_rate
                result.sample_rates[name] = whole.sample_rate
            elif isinstance(whole, Frames):
                result.codes = event.data
            elif isinstance(whole, Words):
                result.words = whole.words
            elif isinstance(whole, Embedding):
                result.embedding = whole.vector
            elif isinstance(whole, Scores):
                result.scores = whole.scores
        checks = [edge.target_port for edge in self._outputs if edge.payload is Verdict]
        if verdicts := [verdict for name in checks for verdict in self._pieces[name]]:
            result.verdict = next((verdict for verdict in verdicts if not verdict.passed), verdicts[-1])


class Mailbox:
    """Holds pieces until the caller takes them. Backpressure keeps it short."""

    def __init__(self, call: Callable[[Callable[[], object]], object]) -> None:
        self._call = call
        self._events: deque[tuple[Event, Callable[[], None]]] = deque()
        self._taken: list[Callable[[], None]] = []
        self._lock = threading.RLock()
        self._waiters: list[Callable[[], object]] = []
        self.result: Result | None = None
        self._error: CodedError | None = None
        self._closed = self._shown = False

    def push(self, output: str, piece: Any, took: Callable[[], None]) -> None:
        if self._closed or not size(piece):
            took()
            return
        with self._lock:
            self._events.append((Event.of(output, piece), took))
            self._wake()

    def take_back(self) -> bool:
        with self._lock:
            if not self._shown:
                self._events.clear()
            return not self._shown

    def finish(self, result: Result, error: CodedError | None) -> None:
        with self._lock:
            self.result, self._error = result, error
            self._wake()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._events.clear()
            self._wake()

    def take(self, wake: Callable[[], object]) -> Event | Literal["wait"] | None:
        """Returns the next event, None at the end, or "wait" and later calls `wake`. Raises a failure once."""
        with self._lock:
            if self._closed:
                return None
            if self._events:
                event, took = self._events.popleft()
                self._shown = True
                self._taken.append(took)
                if len(self._taken) >= _TAKEN_PER_CALL:
                    taken, self._taken = self._taken, []
                    self._call(lambda: [callback() for callback in taken])
                return event
            if self.result is None:
                self._waiters.append(wake)
                return "wait"
            error, self._error = self._error, None
        if error:
            raise error
        return None

    def _wake(self) -> None:
        while self._waiters:
            self._waiters.pop()()


class _Stream:
    def __init__(self, id: str, seed: int, mailbox: Mailbox, abort: Callable[[], object]) -> None:
        self.id, self.seed = id, seed
        self._mailbox, self._abort = mailbox, abort

    @property
    def result(self) -> Result | None:
        """Once the request has ended: its finish reason, token ids and timings. A stream keeps no text or audio."""
        return self._mailbox.result

    def close(self) -> None:
        """Abort the request in every stage, if it is still running."""
        self._mailbox.close()
        if self.result is None:
            self._abort()

    def __del__(self) -> None:
        if self.result is None:  # as after `break` in a loop over it
            self._abort()


class Stream(_Stream, Iterator[Event], contextlib.AbstractContextManager["Stream"]):
    """The events of one request. Not reading pauses that request, and no other."""

    def __next__(self) -> Event:
        ready = threading.Lock()  # several times quicker than a future
        ready.acquire()
        while isinstance(item := self._mailbox.take(ready.release), str):
            ready.acquire()
        if item is None:
            raise StopIteration
        return item

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(_Stream, AsyncIterator[Event], contextlib.AbstractAsyncContextManager["AsyncStream"]):
    """The events of one request, for `async for`. It behaves as `Stream` does."""

    async def __anext__(self) -> Event:
        loop, ready = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(ready.set)

        while isinstance(item := self._mailbox.take(wake), str):
            await ready.wait()
            ready.clear()
        if item is None:
            raise StopAsyncIteration
        return item

    async def aclose(self) -> None:
        self.close()

    async def __aexit__(self, *_: object) -> None:
        self.close()
