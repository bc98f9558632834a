"""Closes a connection whose client stalls before a request's headers are whole. uvicorn would wait for ever."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol


def guarded_protocol(seconds: float) -> type[asyncio.Protocol]:
    class Guarded(H11Protocol):
        _deadline: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._allow(self.timeout_keep_alive)

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            is_served = self.cycle is not None and not self.cycle.response_complete
            self._allow(None if is_served else seconds)

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            self._allow(None)

        def _allow(self, wait: float | None) -> None:
            if self._deadline:
                self._deadline.cancel()
            is_http = self.transport.get_protocol() is self  # and not a WebSocket by now
            self._deadline = self.loop.call_later(wait, self.transport.close) if wait and is_http else None

    return Guarded
