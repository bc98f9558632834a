"""One context of /tts/websocket: its pieces of text in, and its replies out."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from pydantic import Field

from ...conversation.events import Outbox
from ...results import Result
from ...stages import Word
from ...stages.text.words import ends_sentence
from ..api_errors import ApiError
from ..service import Service
from .speech import at_speed, ending
from .tts import TtsBody
from .tts_text import ContextText

UNREAD = 32  # messages

_CHUNK_BYTES = 48_000
_MID_SENTENCE_SECONDS = 1  # at least, before text that stops in mid-sentence is said as it is
_MESSAGE_COST = 16  # counted as characters, so that empty messages are bounded too
_MOST_WARNINGS = 32


class Piece(TtsBody):
    has_more: bool = Field(False, alias="continue")
    flush: bool = False
    add_timestamps: bool = False
    max_buffer_delay_ms: float = Field(3000, ge=0, le=5000)


class _Released(NamedTuple):
    """What one piece adds to the text that may be said."""

    text: str
    flush: bool = False
    has_more: bool = False
    in_ssml: bool = False


class Context:
    """Its text goes into one running request. A flush or a long wait ends that, so that its last words are said."""

    def __init__(self, service: Service, outbox: Outbox, id: str, first: Piece) -> None:
        self._service, self._outbox, self.id, self._first = service, outbox, id, first
        self._feed_seconds = service.model.graph.limits.feed_seconds
        self._text = ContextText()
        self._queue: asyncio.Queue[_Released] = asyncio.Queue()
        self._last = _Released("", has_more=True)  # the last piece taken from the queue
        self._taken = 0  # characters taken from the queue
        self._seconds = 0.0  # of audio so far
        self.characters = 0
        self.is_open = True  # the client has more to send

    async def add(self, piece: Piece) -> None:
        self.characters += len(piece.transcript) + _MESSAGE_COST
        self.is_open = piece.has_more
        text = await asyncio.to_thread(self._text.add, piece.transcript, last=not piece.has_more)
        self._queue.put_nowait(_Released(text, piece.flush, piece.has_more, self._text.in_ssml))

    async def speak(self) -> None:
        """Speaks the text, and then sends `done` or raises. Any text that arrives after that is dropped."""
        flushes, reason, warnings = 0, "stop", dict[str, None]()
        while self._last.has_more and reason == "stop" and await self._await_piece():
            if self._last.text.strip():
                result = await self._run_request()
                reason = result.finish_reason
                warnings |= dict.fromkeys(result.warnings[: max(_MOST_WARNINGS - len(warnings), 0)])
            if self._last.flush and reason == "stop":
                flushes += 1
                self._outbox.put(reply(self.id, "flush_done", flush_id=flushes, flush_done=True))
        self._outbox.put(reply(self.id, "done", 200, **ending(reason, [*warnings, *self._text.warnings])))

    async def _await_piece(self) -> bool:
        """Waits for a piece. Returns False if none came for `limits.feed_seconds`, which ends the context."""
        characters = None
        while characters != self.characters:  # or one came as the time ran out
            characters = self.characters
            if await self._take(time.monotonic() + self._feed_seconds):
                return True
        if self._text.is_holding:
            limit = f"{self._feed_seconds:g} s, the graph's `limits.feed_seconds`"
            raise ApiError(f"the text stopped inside a tag, a <think> block or code, and no more came for {limit}")
        self.is_open = False
        return False

    async def _take(self, deadline: float) -> bool:
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                self._last = await self._queue.get()
        except TimeoutError:
            return False
        self._taken += len(self._last.text)
        return True

    async def _pieces(self) -> AsyncIterator[str]:
        """Yields the text of one pipeline request."""
        tail, deadline, delay = "", 0.0, self._first.max_buffer_delay_ms / 1000
        while True:
            if self._last.text:
                yield self._last.text
                tail = (tail + self._last.text)[-8:]
                timeout = delay if ends_sentence(tail) else max(delay, _MID_SENTENCE_SECONDS)
                deadline = time.monotonic() + (self._feed_seconds if self._last.in_ssml else timeout)
            if self._last.flush or not self._last.has_more or not await self._take(deadline):
                return

    async def _run_request(self) -> Result:
        model, first = self._service.model, self._first
        request = first.request(model, words=first.add_timestamps)
        encoder, speed = first.encoder(), first.generation_config.speed
        takes_pieces = model.reading and model.reading.takes_pieces
        text_offset = self._taken - len(self._last.text) if takes_pieces else 0
        pieces = self._pieces()
        request["text"] = pieces if takes_pieces else "".join([piece async for piece in pieces])
        began = time.perf_counter()
        async with self._service.run(request, speed) as run:
            async for piece in run:
                if piece.sample_rate:
                    data = await encoder.apush(piece.data * first.generation_config.volume, piece.sample_rate)
                    await self._send_audio(data, time.perf_counter() - began)
                    began = time.perf_counter()
                else:
                    self._send_words(at_speed(piece.data, speed), text_offset)
        if encoder.has_input:
            await self._send_audio(await asyncio.to_thread(encoder.end), 0)
        self._seconds += encoder.samples / first.output_format.sample_rate
        return run.result

    async def _send_audio(self, data: bytes, seconds: float) -> None:
        for start in range(0, len(data), _CHUNK_BYTES):
            await self._outbox.room(UNREAD)
            chunk = data[start : start + _CHUNK_BYTES]
            self._outbox.put(reply(self.id, "chunk", data=chunk, step_time=round(seconds * 1000, 1)))

    def _send_words(self, words: list[Word], text_offset: int) -> None:
        times = {
            "words": [word.text for word in words],
            "start": [round(self._seconds + word.start, 3) for word in words],
            "end": [round(self._seconds + word.end, 3) for word in words],
            "text_start": [None if word.text_start is None else text_offset + word.text_start for word in words],
            "text_end": [None if word.text_end is None else text_offset + word.text_end for word in words],
        }
        self._outbox.put(reply(self.id, "timestamps", word_timestamps=times))


def reply(id: str, type: str, status: int = 206, **fields: Any) -> dict[str, Any]:
    return {"type": type, "context_id": id, "status_code": status, "done": type == "done", **fields}
