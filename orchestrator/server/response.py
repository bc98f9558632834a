"""The response to every request that reaches the graph, streamed or whole."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..results import Result
from .api_errors import explain, log, log_failure, shutting_down
from .service import Service

JSON, SSE, TEXT = "application/json", "text/event-stream", "text/plain; charset=utf-8"
CLIENT_LEFT = 499  # as in nginx's logs
_LINGER_SECONDS = 1  # after an error event: a browser drops what it has not yet read when the connection breaks


class Headers(dict[str, str]):
    """More of a response's headers. They come before its first bytes."""


Pieces = AsyncGenerator[bytes | Headers, None]


def ending_headers(result: Result) -> Headers:
    """Returns the finish reason and the warnings as headers, for a body that cannot hold them."""
    warnings = {"x-warnings": json.dumps(result.warnings)} if result.warnings else {}
    return Headers({"x-finish-reason": result.finish_reason, **warnings})


def media_types(*names: str) -> dict[int | str, dict[str, Any]]:
    """Returns a route's `responses`, for /openapi.json."""
    return {200: {"content": {name: {} for name in names}}}


def event(data: Any) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


class GraphResponse(Response):
    """Holds the headers until there is a first piece, so that an early failure has a real status.

    After that, a failure closes the connection without the final chunk, which is the one signal that every client
    notices. All the while it listens for the client to leave.

    JSON and plain text must come as one piece, unless `Headers` state the length.
    """

    def __init__(self, service: Service, id: str, pieces: Pieces, media_type: str) -> None:
        super().__init__()
        self._service, self._id, self._pieces, self._media_type = service, id, pieces, media_type
        self._own_headers = Headers({"content-type": media_type, "x-request-id": id, "cache-control": "no-store"})
        self._headers_sent = self._ended = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, failure = time.perf_counter(), None
        writing, leaving = asyncio.create_task(self._write(send)), asyncio.create_task(_wait_for_disconnect(receive))
        try:
            await asyncio.wait([writing, leaving], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:  # by the server, whose time to drain is over
            failure = shutting_down()
        writing.cancel()
        leaving.cancel()
        await asyncio.wait([writing, leaving])
        if error := None if writing.cancelled() else writing.exception():
            failure = explain(error)
            if failure.status >= 500:
                log_failure(self._id, error, with_prompts=self._service.log_prompts)
        status = failure.status if failure else 200 if self._ended else CLIENT_LEFT
        self._service.metrics.count(scope["path"], status)
        log.info("%s %d in %.3f s", scope["path"], status, time.perf_counter() - began, extra={"request_id": self._id})
        if failure and not self._headers_sent:
            await failure.response({"x-request-id": self._id})(scope, receive, send)
        elif failure and error and self._media_type == SSE:
            await send({"type": "http.response.body", "body": event(failure.body()), "more_body": True})
            with contextlib.suppress(TimeoutError, asyncio.CancelledError):
                await asyncio.wait_for(_wait_for_disconnect(receive), _LINGER_SECONDS)

    async def _write(self, send: Send) -> None:
        async with contextlib.aclosing(self._pieces):
            async for piece in self._pieces:
                if isinstance(piece, Headers):
                    self._own_headers |= piece
                elif piece:
                    await self._begin(send, len(piece) if self._media_type in (JSON, TEXT) else None)
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
        await self._begin(send, 0)
        self._ended = True
        await send({"type": "http.response.body", "body": b""})

    async def _begin(self, send: Send, length: int | None) -> None:
        if not self._headers_sent:
            self._headers_sent = True
            # The first asks nginx not to hold pieces back.
            usual = {"x-accel-buffering": "no"} if length is None else {"content-length": str(length)}
            raw = [(name.encode(), value.encode()) for name, value in (usual | self._own_headers).items()]
            await send({"type": "http.response.start", "status": 200, "headers": raw})


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
