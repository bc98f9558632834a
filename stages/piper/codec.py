"""The Piper codec: latent frames in, sound out, in chunks that start small and grow."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta

from ..contract import Job, Settings, Setup, Stage
from ..errors import RequestError
from ..payloads import Array, Audio
from .latents import Latents
from .turns import Turns
from .voice import find_voice, piper_extra

# Piper scales each sentence to full range, which a stream cannot do. These leave room above measured peaks.
GAINS = {"en_US-ljspeech-medium": 1.3, "en_US-john-medium": 2.0, "en_GB-cori-high": 2.0}
# Clauses that a job may have waiting: the one being decoded and the next.
BACKLOG = 2


class CodecOptions(Settings, frozen=True):
    first_chunk: Annotated[int, Meta(ge=1)] = 24  # frames; each chunk after it is twice the last
    max_chunk: Annotated[int, Meta(ge=1)] = 192
    gain: Annotated[float, Meta(gt=0, le=100)] | None = None  # None takes the voice's own


@dataclass
class Playback:
    """Where one job stands."""

    chunk: int  # frames in the next one
    clauses: deque[Latents] = field(default_factory=deque)
    decoded: int = 0  # frames of the first clause
    ended: bool = False
    emitted: bool = False


class PiperCodec(Stage):
    inputs: ClassVar[Mapping[str, Any]] = {"frames": Latents}
    outputs: ClassVar[Mapping[str, Any]] = {"audio": Audio}
    Options = CodecOptions
    needs_model = True
    resumable = True
    reads_prompt = False

    def __init__(self, setup: Setup) -> None:
        with piper_extra():
            from .halves import Decoder

        self._options: CodecOptions = setup.options
        self._voice = find_voice(setup.model)
        self._rate = self._voice.config.audio.sample_rate
        self._gain = self._options.gain or GAINS.get(self._voice.name, 1.0)
        self._decoder = Decoder(self._voice, setup.threads)
        self._playbacks: dict[Job, Playback] = {}
        self._turns = Turns()
        # The first call sizes the runtime's buffers. No request should pay for that.
        self._decoder.decode(np.zeros((self._decoder.channels, 64), np.float32), 0, 64)

    def add(self, job: Job) -> None:
        self._playbacks[job] = Playback(min(self._options.first_chunk, self._options.max_chunk))

    def wants_input(self, job: Job) -> bool:
        return len(self._playbacks[job].clauses) < BACKLOG

    def receive(self, job: Job, port: str, data: Latents) -> None:
        if data.voice != self._voice.name:
            raise RequestError(
                f"the talker has the voice '{data.voice}' and the codec '{self._voice.name}'. Give both one `model`."
            )
        self._playbacks[job].clauses.append(data)

    def end(self, job: Job, port: str) -> None:
        self._playbacks[job].ended = True

    def step(self) -> bool:
        job = self._turns.take(
            job
            for job, playback in self._playbacks.items()
            if (playback.clauses or playback.ended) and not (job.paused or job.done)
        )
        if job is None:
            return False
        playback = self._playbacks[job]
        if playback.clauses:
            job.emit("audio", Audio(self._next_chunk(playback), self._rate))
            playback.emitted = True
        if playback.ended and not playback.clauses:
            if not playback.emitted:
                # With nothing to say, the caller still needs the rate to write a file.
                job.emit("audio", Audio(np.zeros(0, np.float32), self._rate))
            job.finish()
        return True

    def _next_chunk(self, playback: Playback) -> Array:
        clause = playback.clauses[0]
        frames = clause.values.shape[1]
        stop = min(playback.decoded + playback.chunk, frames)
        samples = self._decoder.decode(clause.values, playback.decoded, stop)
        playback.chunk = min(2 * playback.chunk, self._options.max_chunk)
        playback.decoded = stop
        if stop == frames:
            playback.clauses.popleft()
            playback.decoded = 0
            samples = np.pad(samples, (0, round(clause.pause * self._rate)))
        return np.clip(samples * self._gain, -1, 1)

    def remove(self, job: Job) -> None:
        self._playbacks.pop(job, None)
        self._turns.forget(job)
