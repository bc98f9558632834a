"""Lets any thread end the wait of a worker's loop."""

import contextlib
import os

from ..transport.endpoint import Poller


class Waker:
    def __init__(self, poller: Poller) -> None:
        reading, self._writing = os.pipe()
        os.set_blocking(self._writing, False)
        poller.add(reading, lambda: os.read(reading, 1 << 16))

    def __call__(self) -> None:
        with contextlib.suppress(BlockingIOError):  # the pipe is full, so the loop will wake
            os.write(self._writing, b"!")
