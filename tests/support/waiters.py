"""Stages that wait off the worker's loop."""

import asyncio
import sys
import threading
from collections.abc import AsyncIterator
from pathlib import Path

from omni_orchestrate.stages import Stage, resumable


@resumable
async def fetch(text: str) -> AsyncIterator[str]:
    """Says each word. `wait:FILE` waits for that file, and `count:FILE` counts for ever, into the file too."""
    for word in text.split():
        kind, _, name = word.partition(":")
        try:
            while kind == "wait" and not Path(name).exists():
                await asyncio.sleep(0.01)
        except asyncio.CancelledError:
            Path(name + ".cancelled").touch()
            raise
        while kind == "count":
            with Path(name).open("a") as file:
                file.write("x")
            yield "x"
        if kind == "raise":
            raise LookupError(name)
        if kind == "exit":
            sys.exit()
        yield kind + " "


@resumable
async def measure(text: str, note: str | None, unit: str | None = "letters") -> str:
    await asyncio.sleep(0)
    return f"{len(text)} {unit}, {note}"


class Threaded(Stage):
    """A thread finds the answer a little later. The first port ends at once."""

    inputs, outputs = {"text": str}, {"early": str, "late": str}

    def __init__(self, setup):
        self.wake, self.ready = setup.wake, []

    def end(self, job, port):
        job.emit("early", "soon")
        job.end("early")
        threading.Timer(0.05, lambda: (self.ready.append(job), self.wake())).start()

    def step(self):
        if not self.ready:
            return False
        (job := self.ready.pop()).emit("late", "done")
        job.finish()
        return True
