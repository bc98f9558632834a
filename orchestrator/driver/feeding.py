"""Carries text from a caller's iterator into a running request, off the driver's thread."""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncIterable, Iterable, Iterator
from functools import partial

from ..stages import RequestError
from .driver import Driver
from .request_plan import check_text_length
from .request_state import RequestState

_tasks: set[asyncio.Task[None]] = set()  # an event loop holds its tasks only weakly


class Feeder:
    def __init__(self, driver: Driver, state: RequestState) -> None:
        self._driver, self._state = driver, state
        self._characters = 0
        self._heard = time.monotonic()
        self._over = False
        self._task: asyncio.Task[None] | None = None

    def start(self, pieces: Iterable[str] | AsyncIterable[str], *, on_this_loop: bool) -> None:
        self._driver.call(self._watch)
        if not isinstance(pieces, AsyncIterable):
            threading.Thread(target=self._pump, args=(pieces,), daemon=True).start()
        elif on_this_loop:
            self._task = asyncio.create_task(self._pump_async(pieces))
            _tasks.add(self._task)
            self._task.add_done_callback(_tasks.discard)
        else:
            threading.Thread(target=asyncio.run, args=(self._pump_async(pieces),), daemon=True).start()

    def _pump(self, pieces: Iterable[str]) -> None:
        with self._ending_text():
            for piece in pieces:
                if not self._put(piece):
                    break

    async def _pump_async(self, pieces: AsyncIterable[str]) -> None:
        with self._ending_text():
            async for piece in pieces:
                if not self._put(piece):
                    break
                await asyncio.sleep(0)  # an iterator that never waits must not hold the loop

    @contextlib.contextmanager
    def _ending_text(self) -> Iterator[None]:
        """Ends the text after the block, or fails the request if the block raises."""
        try:
            yield
            self._put("", last=True)
        except Exception as error:
            if not isinstance(error, RequestError):
                cause, error = error, RequestError(f"reading `text` raised {type(error).__name__}: {error}")
                error.__cause__ = cause
            self._driver.call(partial(self._driver.dispatcher.abort, self._state, error))

    def _put(self, piece: object, *, last: bool = False) -> bool:
        if not isinstance(piece, str):
            raise RequestError(f"a piece of `text` must be a str, not {type(piece).__name__}")
        piece.encode()  # refuses lone surrogates
        self._characters += len(piece)
        check_text_length(self._state.plan.limits, self._characters)
        if not piece and not last:
            return not self._over
        self._heard = time.monotonic()
        return not self._over and self._driver.call(partial(self._feed, piece, last))

    def _is_running(self) -> bool:
        return self._state in self._driver.dispatcher.states

    def _feed(self, piece: str, last: bool) -> None:
        if self._is_running():
            self._state.feed(piece, last=last)
        self._over = last or not self._is_running()

    def _watch(self) -> None:
        limit = self._state.plan.limits.feed_seconds
        left = self._heard + limit - time.monotonic()
        if self._over:
            return
        if left > 0 and self._is_running():
            self._driver.later(min(left, 1), self._watch)
            return
        self._over = True
        stalled = RequestError(f"no piece of `text` came for {limit:g} s, the graph's `limits.feed_seconds`")
        self._driver.dispatcher.abort(self._state, stalled)
        if self._task and not self._task.get_loop().is_closed():
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)
