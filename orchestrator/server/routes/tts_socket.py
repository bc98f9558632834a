"""/tts/websocket: text in pieces, and audio and word times out. Several contexts share one socket."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from typing import Any

from pydantic import Field

from ...conversation.events import Outbox
from ...stages import Word
from ..api_errors import ApiError, explain, log_failure
from ..bodies import read_body, validated
from ..caller import given_id, new_id
from ..schemas import Body, Name
from ..service import Service
from ..sockets import checked_text
from .speech import at_speed
from .tts import TtsBody, check_raw

MOST_CONTEXTS = 64  # open on one socket

_UNREAD = 32  # messages
_CHUNK_BYTES = 48_000
_MID_SENTENCE_SECONDS = 1  # at least, before text that stops in mid-sentence is said as it is
_ENDS_SENTENCE = re.compile(r"([^\W\d_][.!?]|[.!?]\s|[。！？])[\"'”’)\s]*$")
_MESSAGE_COST = 16  # counted as characters, so that empty messages are bounded too


class Envelope(Body, extra="allow"):
    context_id: Name | None = None
    cancel: bool = False


class Piece(TtsBody):
    goes_on: bool = Field(False, alias="continue")
    flush: bool = False
    add_timestamps: bool = False
    max_buffer_delay_ms: float = Field(3000, ge=0, le=5000)


class TtsSession:
    def __init__(self, service: Service) -> None:
        self._service, self._outbox = service, Outbox()
        self._contexts: dict[asyncio.Task[None], _Context] = {}

    async def messages(self) -> AsyncIterator[dict[str, Any]]:
        while (message := await self._outbox.take()) is not None:
            yield message

    async def handle(self, message: bytes) -> None:
        await self._outbox.room(2 * _UNREAD + MOST_CONTEXTS)
        id = None
        try:
            envelope = await read_body(checked_text(message), Envelope)
            id = envelope.context_id or new_id()
            if not envelope.cancel:
                self._add(id, validated(envelope.model_extra or {}, Piece))
            elif self._stop(id):
                self._outbox.put(_reply(id, "done", 200))
        except ApiError as error:
            self._stop(id)  # or it would go on with a piece missing
            self._outbox.put(self.error_message(error, id))

    def error_message(self, error: ApiError, id: str | None = None) -> dict[str, Any]:
        # Not `done`, which LiveKit would take for a normal end.
        return _reply(
            id or "", "error", error.status, title=error.body()["error"]["type"], message=str(error), error=str(error)
        )

    def close(self) -> None:
        for task in self._contexts:
            task.cancel()

    def _add(self, id: str, piece: Piece) -> None:
        most = self._service.capabilities.graph.limits.text_characters
        if len(piece.transcript) + sum(each.characters for each in self._contexts.values()) > most:
            raise ApiError(f"the open contexts have over {most} characters, the graph's `limits.text_characters`")
        context = next((each for each in self._contexts.values() if each.id == id and each.is_open), None)
        if context is None:
            if len(self._contexts) >= MOST_CONTEXTS:
                raise ApiError(f"{MOST_CONTEXTS} contexts are open on this socket", status=429, code="overloaded")
            check_raw(piece)
            piece.request(self._service.capabilities)  # refuses an unknown voice
            before = [task for task, each in self._contexts.items() if each.id == id]
            context = _Context(self._service, self._outbox, id, piece)
            self._contexts[task := asyncio.create_task(self._run(context, before))] = context
            task.add_done_callback(lambda task: self._contexts.pop(task, None))
        context.add(piece)

    async def _run(self, context: "_Context", before: list[asyncio.Task[None]]) -> None:
        if before:
            await asyncio.wait(before)
        try:
            await context.speak()
        except Exception as error:
            if (refusal := explain(error)).status >= 500:
                log_failure(given_id(), error, with_prompts=self._service.log_prompts)
            self._outbox.put(self.error_message(refusal, context.id))

    def _stop(self, id: str | None) -> bool:
        tasks = [task for task, each in self._contexts.items() if each.id == id]
        for task in tasks:
            task.cancel()
            del self._contexts[task]
        if tasks:
            self._outbox.withdraw(lambda message: bool(message["context_id"] == id))
        return bool(tasks)


class _Context:
    """Its text goes into one running request. A flush or a long wait ends that, so that its last words are said."""

    def __init__(self, service: Service, outbox: Outbox, id: str, first: Piece) -> None:
        self._service, self._outbox, self.id, self._first = service, outbox, id, first
        self._pieces: asyncio.Queue[Piece] = asyncio.Queue()
        self._last = first  # of those taken
        self._seconds = 0.0  # of audio so far
        self._text_before = 0  # characters in the pieces before the last that was taken
        self._text_taken = 0
        self.characters, self.is_open = 0, True

    def add(self, piece: Piece) -> None:
        self.characters += len(piece.transcript) + _MESSAGE_COST
        self.is_open = piece.goes_on
        self._pieces.put_nowait(piece)

    async def speak(self) -> None:
        flushes = 0
        while await self._take(self._service.capabilities.graph.limits.feed_seconds):
            if self._last.transcript.strip():
                await self._utter()
            if self._last.flush:
                flushes += 1
                self._outbox.put(_reply(self.id, "flush_done", flush_id=flushes, flush_done=True))
            if not self._last.goes_on:
                break
        self.is_open = False
        self._outbox.put(_reply(self.id, "done", 200))

    async def _take(self, seconds: float) -> bool:
        try:
            async with asyncio.timeout(seconds):
                self._last = await self._pieces.get()
        except TimeoutError:
            return False
        self._text_before, self._text_taken = self._text_taken, self._text_taken + len(self._last.transcript)
        return True

    async def _text(self) -> AsyncIterator[str]:
        tail, delay = "", self._first.max_buffer_delay_ms / 1000
        while True:
            yield self._last.transcript
            tail = (tail + self._last.transcript)[-8:]
            patience = delay if _ENDS_SENTENCE.search(tail) else max(delay, _MID_SENTENCE_SECONDS)
            if self._last.flush or not self._last.goes_on or not await self._take(patience):
                return

    async def _utter(self) -> None:
        capabilities, first = self._service.capabilities, self._first
        request, encoder, speed = first.request(capabilities), first.encoder(), first.generation_config.speed
        request["outputs"] += [capabilities.words] if first.add_timestamps and capabilities.words else []
        text_offset = 0 if capabilities.takes_messages else self._text_before
        request["text"] = (
            "".join([each async for each in self._text()]) if capabilities.takes_messages else self._text()
        )
        began = time.perf_counter()
        async with self._service.run(request, speed) as run:
            async for piece in run:
                if piece.sample_rate:
                    await self._send_audio(await first.encode(encoder, piece), time.perf_counter() - began)
                    began = time.perf_counter()
                else:
                    self._send_words(at_speed(piece.data, speed), text_offset)
        if encoder.has_input:
            await self._send_audio(await asyncio.to_thread(encoder.end), 0)
        self._seconds += encoder.samples / first.output_format.sample_rate

    async def _send_audio(self, data: bytes, seconds: float) -> None:
        for start in range(0, len(data), _CHUNK_BYTES):
            await self._outbox.room(_UNREAD)
            chunk = data[start : start + _CHUNK_BYTES]
            self._outbox.put(_reply(self.id, "chunk", data=chunk, step_time=round(seconds * 1000, 1)))

    def _send_words(self, words: list[Word], text_offset: int) -> None:
        times = {
            "words": [word.text for word in words],
            "start": [round(self._seconds + word.start, 3) for word in words],
            "end": [round(self._seconds + word.end, 3) for word in words],
            "text_start": [None if word.text_start is None else text_offset + word.text_start for word in words],
            "text_end": [None if word.text_end is None else text_offset + word.text_end for word in words],
        }
        self._outbox.put(_reply(self.id, "timestamps", word_timestamps=times))


def _reply(id: str, type: str, status: int = 206, **fields: Any) -> dict[str, Any]:
    return {"type": type, "context_id": id, "status_code": status, "done": type == "done", **fields}
