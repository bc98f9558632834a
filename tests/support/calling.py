"""A caller on /v1/realtime: it sends events and sound, and keeps all that comes back."""

import asyncio
import base64
import contextlib
import json
import time

import numpy as np
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from support.questions import RATE, pcm, silence

PATIENCE = 60
CHUNK = RATE // 50  # 20 ms, as a microphone gives it


class Call:
    def __init__(self, socket):
        self.socket, self.events, self._read, self._news = socket, [], 0, asyncio.Event()
        self.sent_seconds = 0.0
        self._reader = asyncio.create_task(self._receive())

    async def _receive(self):
        with contextlib.suppress(ConnectionClosed):
            async for message in self.socket:
                self.events.append(json.loads(message) | {"at": time.perf_counter(), "sent": self.sent_seconds})
                self._news.set()
        self.events.append({"type": "closed"})
        self._news.set()

    async def send(self, type, **fields):
        await self.socket.send(json.dumps({"type": type, **fields}))

    async def until(self, *types):
        """The events from the last that was read, up to the next of these types. Only an awaited error may come."""
        first = self._read
        async with asyncio.timeout(PATIENCE):
            while self._read == first or self.events[self._read - 1]["type"] not in types:
                while self._read == len(self.events):
                    self._news.clear()
                    await self._news.wait()
                event = self.events[self._read]
                assert event["type"] in types or event["type"] not in ("error", "closed"), event
                self._read += 1
        return self.events[first : self._read]

    async def next(self, *types):
        return (await self.until(*types))[-1]

    async def update(self, **session):
        await self.send("session.update", session={"type": "realtime", **session})
        return (await self.next("session.updated"))["session"]

    async def append(self, data):
        await self.send("input_audio_buffer.append", audio=base64.b64encode(data).decode())

    async def play(self, samples):
        """In real time. Returns when the last sample was due."""
        began = time.perf_counter()
        for start in range(0, len(samples), CHUNK):
            piece = samples[start : start + CHUNK]
            await asyncio.sleep(began + (start + len(piece)) / RATE - time.perf_counter())
            await self.append(pcm(piece))
            self.sent_seconds += len(piece) / RATE
        return began + len(samples) / RATE

    @contextlib.asynccontextmanager
    async def quiet(self, level=0.0):
        """The microphone stays open meanwhile."""
        playing = asyncio.create_task(self.play(np.tile(silence(5, level=level), 60)))
        try:
            yield
        finally:
            playing.cancel()

    async def say(self, samples):
        """All at once, with enough silence to end the turn."""
        await self.append(pcm(np.concatenate([silence(0.4), samples, silence(1)])))

    async def write(self, text, **response):
        await self.send("conversation.item.create", item=message(text))
        await self.send("response.create", response=response)

    async def item(self, id):
        await self.send("conversation.item.retrieve", item_id=id)
        return (await self.next("conversation.item.retrieved"))["item"]


def message(text, role="user", **fields):
    part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
    return {"type": "message", "role": role, "content": [part], **fields}


def dial(url, path="/v1/realtime", **options):
    return connect(url.replace("http", "ws", 1) + path, proxy=None, max_size=1 << 20, compression=None, **options)


@contextlib.asynccontextmanager
async def calling(url, path="/v1/realtime", **options):
    async with dial(url, path, **options) as socket:
        call = Call(socket)
        call.session = (await call.next("session.created"))["session"]
        yield call


def of_type(events, type):
    return [event for event in events if event["type"].endswith(type)]


def sound_of(events):
    data = b"".join(base64.b64decode(event["delta"]) for event in of_type(events, "output_audio.delta"))
    return np.frombuffer(data, "<i2") / 32767


def text_of(events):
    return "".join(
        event["delta"]
        for event in events
        if event["type"].startswith("response.output") and event["type"].endswith(("transcript.delta", "text.delta"))
    )
