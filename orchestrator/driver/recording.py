"""Streams a long recording to the listener. The caller's process decodes it, only as fast as it is heard.

So no process holds it whole, and the listener need not be on the machine that has the file.
"""

import contextlib
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ..graph.graph import REQUEST, Edge, Graph
from ..stages import Audio, RequestError
from ..stages.errors import CodedError
from ..stages.inputs.file_bytes import FileBytes
from ..stages.inputs.messages import MEDIA_BYTES, Media
from ..transport import messages as m
from ..transport.channel import WINDOW, Sender

SMALL_SOUND = 1 << 20  # bytes, which go in the request. A larger sound would hold up the listener as it arrived.


class Recording(NamedTuple):
    media: Media  # with no data
    data: FileBytes


def take_recording(graph: Graph, messages: Any, stages: set[str]) -> tuple[Recording, Edge] | None:
    """Takes the messages' only sound out of them, if it is large and one of these stages can take it as a stream.

    Any other file is read into the messages.
    """
    sounds = parts_in(messages, "input_audio")
    listeners = [name for name in stages if graph.nodes[name].hears_audio and not graph.inputs_of(name)]
    for field, sound in sounds.items():
        if not isinstance(data := sound.get("data"), bytes | FileBytes):
            continue
        # Another stage may want the sound itself, and can have it if it fits.
        if len(sounds) == len(listeners) == 1 and len(data) > (SMALL_SOUND if len(stages) == 1 else MEDIA_BYTES):
            label = str(sound.get("format") or "").lower() or None
            sound.clear()
            sound["streamed"] = True
            edge = Edge(len(graph.edges) + len(graph.taps), REQUEST, "audio", listeners[0], "audio", Audio)
            return Recording(Media("audio", b"", label, field), FileBytes.of(data)), edge
        if len(data) > MEDIA_BYTES:
            advice = ". A larger one must be the request's only sound." if listeners else ""
            raise RequestError(f"`{field}` is larger than {MEDIA_BYTES >> 20} MiB{advice}", param=field)
        try:
            sound["data"] = data[:]
        except OSError as error:
            raise RequestError(f"`{field}` cannot be read: {error}") from None
    return None


def parts_in(messages: Any, *kinds: str) -> dict[str, dict[str, Any]]:
    """Returns what each part of these kinds holds, by its field. What is malformed is left for later checks."""
    return {
        f"messages[{index}].content[{position}]": part[kind]
        for index, message in enumerate(messages if isinstance(messages, list) else [])
        if isinstance(message, dict) and isinstance(message.get("content"), list)
        for position, part in enumerate(message["content"])
        for kind in kinds
        if isinstance(part, dict) and isinstance(part.get(kind), dict)
    }


class RecordingFeed:
    """Each attempt gets the recording from its start, from its own thread. The listener skips what it has heard."""

    def __init__(
        self,
        recording: Recording,
        send: Callable[[str, m.Message], object],
        call: Callable[[Callable[[], object]], bool],
        fail: Callable[[CodedError], None],
    ) -> None:
        """`call` has the driver's thread call a function. `send`, `fail` and all public methods are for that thread."""
        self._recording, self._send, self._call, self._fail = recording, send, call, fail
        self._sender: Sender | None = None
        self._room = threading.Semaphore()

    def start(self, sender: Sender) -> None:
        self.stop()
        self._sender, self._room = sender, threading.Semaphore(WINDOW)
        threading.Thread(target=self._decode, args=(sender, self._room), name="recording", daemon=True).start()

    def credit(self, credit: m.Credit) -> None:
        if credit.taken is None:
            self.stop()
        elif (sender := self._sender) and (taken := credit.taken - (sender.taken or 0)) > 0:
            sender.credit(credit)
            self._room.release(taken)

    def stop(self) -> None:
        self._sender = None
        self._room.release()

    def _decode(self, sender: Sender, room: threading.Semaphore) -> None:
        from ..stages.inputs.sounds import decode_recording  # PyAV is slow to import
        from ..stages.turn_taking.voice_activity import RATE

        media, data = self._recording
        last: CodedError | None = None
        try:
            with contextlib.closing(decode_recording(media, RATE, data)) as pieces:
                for samples in pieces:
                    room.acquire()
                    if self._sender is not sender or not self._call(partial(self._post, sender, Audio(samples, RATE))):
                        return
        except Exception as error:  # or else the request would wait for ever
            # A new error, since this one's traceback holds the file open.
            cause = str(error) if isinstance(error, CodedError) else f"`{media.field}` cannot be read: {error}"
            last = RequestError(cause, param=media.field)
        self._call(partial(self._post, sender, last))

    def _post(self, sender: Sender, piece: Audio | CodedError | None) -> None:
        if self._sender is not sender:
            return
        if isinstance(piece, CodedError):
            self._fail(piece)
        else:
            self._send(sender.link.peer, sender.data(piece, {}) if piece else sender.end({}))
