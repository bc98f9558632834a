"""The `codec` stage of Qwen3-Omni and Qwen3-TTS: codec frames in, audio out."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import TYPE_CHECKING, Annotated

import numpy as np
from msgspec import Meta

from .contract import Gauges, Job, Settings, Setup, Stage
from .errors import RequestError
from .options import ModelOptions
from .payloads import Array, Audio, Frames

if TYPE_CHECKING:
    from .speaking.vocoder import VocoderState

LONGEST_CHUNK = 64
Chunk = Annotated[int, Meta(ge=1, le=LONGEST_CHUNK)]


class CodecOptions(ModelOptions, frozen=True):
    max_batch: Annotated[int, Meta(ge=1, le=4096)] = 4


class CodecParams(Settings, frozen=True):
    # The last size repeats. Small first for the first sound, then larger, which costs less for each frame.
    chunk_frames: Chunk | Annotated[tuple[Chunk, ...], Meta(min_length=1)] = (1, 2, 4, 8, 16, 25)


@dataclass
class _Stream:
    sizes: Iterator[int]
    size: int
    state: "VocoderState | None" = None
    frames: list[Array] = field(default_factory=list)
    ended: bool = False

    @property
    def due(self) -> int:
        """How many frames to decode now. It depends on counts alone, so the audio does not depend on timing."""
        return min(self.size, len(self.frames)) if self.ended or len(self.frames) >= self.size else 0


class Codec(Stage):
    inputs = {"frames": Frames}
    outputs = {"audio": Audio}
    Options = CodecOptions
    Params = CodecParams
    needs_model = True
    reads_prompt = False
    resumable = True

    def __init__(self, setup: Setup) -> None:
        from .models.checkpoint import Weights
        from .speaking.vocoder import Vocoder

        self._max_batch = setup.options.max_batch
        self._vocoder = Vocoder(Weights.of(setup), self._max_batch, LONGEST_CHUNK, pad=setup.options.pad_batches)
        self._batch_size = 0
        self._streams: dict[Job, _Stream] = {}

    def gauges(self) -> Gauges:
        return Gauges(self._batch_size)

    def add(self, job: Job) -> None:
        given = job.params.chunk_frames
        sizes = repeat(given) if isinstance(given, int) else chain(given, repeat(given[-1]))
        self._streams[job] = _Stream(sizes, next(sizes))

    def wants_input(self, job: Job) -> bool:
        return not self._streams[job].due

    def receive(self, job: Job, port: str, data: Frames) -> None:
        codes, books, size = data.codes, self._vocoder.codebooks, self._vocoder.codebook_size
        if codes.ndim != 2 or codes.shape[1] != books or codes.dtype.kind not in "iu":
            raise RequestError(f"frames must be integers of shape (frames, {books}), not {codes.dtype} {codes.shape}")
        if codes.size and not 0 <= codes.min() <= codes.max() < size:
            raise RequestError(f"codes must be from 0 to {size - 1}")
        self._streams[job].frames.extend(codes)

    def end(self, job: Job, port: str) -> None:
        self._streams[job].ended = True
        self._finish_if_drained(job)

    def remove(self, job: Job) -> None:
        self._streams.pop(job, None)

    def step(self) -> bool:
        due = [job for job, stream in self._streams.items() if stream.due and not (job.paused or job.done)]
        if not due:
            return False
        # A stream that has made no sound yet goes first; otherwise they take turns. A batch has one chunk length.
        due.sort(key=lambda job: self._streams[job].state is not None)
        count = self._streams[due[0]].due
        jobs = [job for job in due if self._streams[job].due == count][: self._max_batch]
        self._batch_size = len(jobs)
        streams = [self._streams[job] for job in jobs]
        states = [stream.state or self._vocoder.new_state() for stream in streams]
        sounds = self._vocoder.decode(states, np.array([stream.frames[:count] for stream in streams], np.int64))
        for job, stream, state, samples in zip(jobs, streams, states, sounds, strict=True):
            del stream.frames[:count]
            stream.state, stream.size = state, next(stream.sizes)
            job.emit("audio", Audio(samples, self._vocoder.sample_rate))
            self._streams[job] = self._streams.pop(job)
            self._finish_if_drained(job)
        return True

    def _finish_if_drained(self, job: Job) -> None:
        stream = self._streams[job]
        if stream.ended and not stream.frames:
            if stream.state is None:  # nothing was said, but the caller still learns the rate
                job.emit("audio", Audio(np.zeros(0, np.float32), self._vocoder.sample_rate))
            job.finish()
