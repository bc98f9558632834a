"""Stages that cost nothing and do as a test says, for the server's tests."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from omni_orchestrate.stages import (
    Audio,
    Embedding,
    ErrorCode,
    Request,
    RequestError,
    Role,
    Scores,
    Settings,
    Stage,
    resumable,
)
from omni_orchestrate.stages.errors import CodedError

RATE = 16_000


def tone(hertz, rate=RATE):
    """A fifth of a second."""
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(rate // 5) / rate)).astype(np.float32)


class SingerParams(Settings, frozen=True):
    max_frames: int | None = None
    score_file: str | None = None
    lora: str | None = None
    thinking: bool | None = None


class SingerOptions(Settings, frozen=True):
    loras: dict[str, str] = {}
    loads_after: str | None = None


class Singer(Stage):
    """Writes and sings each word. A number is a tone, `wait:FILE` waits for that file, and `raise:...` raises.

    `...` is skipped, `quiet:WORD` is only written, and `long:MINUTES` is that much of a faint hum.
    `end:length` ends as at a caller's limit, and `end:cut` as at a talker's own budget.
    """

    inputs = {"text": str}
    outputs = {"text": str, "audio": Audio}
    Options, Params = SingerOptions, SingerParams
    resumable = True

    def __init__(self, setup):
        while setup.options.loads_after and not Path(setup.options.loads_after).exists():
            time.sleep(0.02)
        self.words = {}

    def voices(self):
        return ["low", "high"]

    def receive(self, job, port, data):
        self.words[job] = data.split()[: job.params.max_frames]
        if job.params.thinking is not None:
            self.words[job].append(f"thinking={job.params.thinking}")

    def end(self, job, port):
        self.words.setdefault(job, [])

    def remove(self, job):
        self.words.pop(job, None)

    def step(self):
        jobs = [job for job in self.words if not (job.paused or job.done)]
        for job in jobs:
            self.sing(job, self.words[job])
        time.sleep(0.002)
        return bool(jobs)

    def sing(self, job, words):
        if not words:
            return job.finish()
        kind, _, rest = words[0].partition(":")
        if kind == "wait" and not Path(rest).exists():
            return
        word = words.pop(0)
        if kind == "raise":
            job.fail(LookupError(rest))
        elif kind == "refuse":
            job.fail(RequestError("that cannot be sung"))
        elif word == "end:cut":
            job.cut_short(CodedError("the song was cut", code=ErrorCode.SPEECH_CUT))
        elif kind == "end":
            job.finish(rest)
        elif kind == "quiet":
            job.emit("text", rest + "\n")
        elif kind == "long":
            job.emit("audio", Audio(np.full(int(rest) * 60 * 24000, 0.01, np.float32), 24000))
        elif kind not in ("wait", "..."):
            hertz = int(word) if word.isascii() and word.isdecimal() and len(word) < 5 else 200
            job.emit("text", word + " ")
            job.emit("audio", Audio(tone(hertz * (2 if job.request.voice == "high" else 1)), RATE))


class Replier(Singer):
    """By its role, what it sings is an answer to the text."""

    role = Role.ANSWERS


class Deaf(Stage):
    """Says the first word of each of the user's messages. Its context holds ten words, and it takes no sound."""

    outputs = {"text": str}

    def takes_sound(self):
        return False

    def add(self, job):
        texts = [message["content"].split() for message in job.request.messages]
        if (words := sum(map(len, texts))) > 10:
            raise RequestError(
                f"the prompt takes {words} positions, but only 10 fit", code=ErrorCode.CONTEXT_LENGTH_EXCEEDED
            )
        job.emit("text", "+".join(text[0] for text in texts[::2]))
        job.finish()


def measure(request: Request) -> Embedding:
    ids = request.token_ids or list(request.text.encode())
    if 0 in ids:
        raise RequestError("there is no token 0")
    return Embedding(np.array([len(ids), ids[0], 0.1], np.float32), len(ids))


@resumable
def echo(request: Request) -> str:
    return request.text or request.messages[-1]["content"]


def judge(request: Request) -> Scores:
    loud = float((request.text or "").isupper())
    return Scores({"quiet": 1 - loud, "loud": loud})


def hear(request: Request) -> Iterator[str]:
    """Says how many messages it got, and how long the last one's sound is."""
    from omni_orchestrate.stages.inputs.messages import media_in, read_turns
    from omni_orchestrate.stages.inputs.sounds import decode_audio

    turns = read_turns(request.messages)
    yield f"{len(turns)} messages"
    for sound in media_in(turns[-1:]):
        yield f", {len(decode_audio(sound, RATE))} samples"
