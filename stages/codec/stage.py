"""The `codec` stage: codec frames in, audio out, in chunks that grow with the stream's slack."""

import hashlib
import time
from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import numpy as np
from cachetools import LRUCache
from msgspec import Meta

from ..contract import Gauges, Job, Settings, Setup
from ..engine.cores import Cores, spin_briefly
from ..errors import RequestError
from ..loading.download import ModelStage
from ..options import CODEC_CHUNKS, CodecDType, ModelOptions
from ..payloads import Array, Audio, Frames
from .silence import LeadingSilence

LONGEST_CHUNK = 64
_KEPT_BYTES = 256 << 20  # of states
# On a ramp, a chunk may be this share of the frames so far, up to a size whose fixed cost is small beside its work.
_RAMP_SHARE, _RAMP_TOP = 1 / 3, 8
_STALLED_SECONDS = 0.25  # with no new frame for so long, a ramp stops waiting
_NOT_FINITE = "the codec made a sample that is NaN or infinite. If it runs in 16 bits, set its `dtype: float32`."
Chunk = Annotated[int, Meta(ge=1, le=LONGEST_CHUNK)]


class CodecOptions(ModelOptions, frozen=True):
    dtype: CodecDType = "auto"  # type: ignore[assignment]
    max_batch: Annotated[int, Meta(ge=1, le=4096)] = 4
    ramp_chunks: bool = False  # `auto` also grows with the stream's age, so that a slow CPU does not stay at one frame


class CodecParams(Settings, frozen=True):
    chunk_frames: Literal["auto"] | Chunk | Annotated[tuple[Chunk, ...], Meta(min_length=1)] = "auto"
    keep_leading_silence: bool = False


@dataclass
class _CodecJob:
    job: Job
    frame_seconds: float
    ramps: bool
    silence: LeadingSilence
    state: Any = None  # the vocoder's
    frames: list[Array] = field(default_factory=list)
    chunks: int = 0
    sent: int = 0  # frames
    last_arrival: float = 0
    ended: bool = False
    unheard: int = 0  # of `frames`, those of the context, which come first
    context_key: bytes = b""
    # After a restart: the frames still to leave out, and then those that only rebuild the state.
    skipped: int = 0
    priming: int = 0
    most: int = 0  # frames in the next chunk

    def __post_init__(self) -> None:
        self.most = self._chunk_size()

    def count_chunk(self) -> None:
        self.chunks += 1
        self.most = self._chunk_size()

    def _chunk_size(self) -> int:
        """Returns the most frames in the next chunk. The last size of a list repeats."""
        given = self.job.params.chunk_frames
        if given == "auto":
            given = CODEC_CHUNKS if self.job.playback else CODEC_CHUNKS[-1]
        return given if isinstance(given, int) else int(given[min(self.chunks, len(given) - 1)])

    @property
    def due(self) -> int:
        """How many frames to decode now."""
        if self.unheard:
            return min(self.unheard, CODEC_CHUNKS[-1])
        have, most = len(self.frames), self.most
        if self.priming:
            return count if have >= (count := min(self.priming, LONGEST_CHUNK)) else 0
        if self.ended or have >= most:
            return min(have, most)
        if self.job.params.chunk_frames != "auto" or not have:
            return 0
        # It waits for a larger chunk only while the player has more than twice that chunk to play.
        if self.job.slack > 2 * self.frame_seconds * CODEC_CHUNKS[bisect_right(CODEC_CHUNKS, have)]:
            return 0
        if self.ramps and time.monotonic() - self.last_arrival < _STALLED_SECONDS:
            least = _largest_chunk(min(max(self.sent * _RAMP_SHARE, 1), _RAMP_TOP))
            return _largest_chunk(have) if have >= least else 0
        return _largest_chunk(have)


def _largest_chunk(frames: float) -> int:
    return max(size for size in CODEC_CHUNKS if size <= frames)


class Codec(ModelStage):
    inputs = {"frames": Frames}
    outputs = {"audio": Audio}
    Options = CodecOptions
    Params = CodecParams
    gpu_defaults = {6: {"max_batch": 8}, 20: {"max_batch": 32}}
    reads_prompt = False
    resumable = True
    seeks, replay_cost = True, 0

    def __init__(self, setup: Setup) -> None:
        spin_briefly(setup.device)
        from ..engine.cuda_graphs import own_stream
        from ..loading.checkpoint import Weights
        from .streaming import load_vocoder

        self._max_batch, self._ramps = setup.options.max_batch, setup.options.ramp_chunks
        weights = Weights.of(setup)
        self._cuda_stream = own_stream(weights.device)  # so it does not wait behind a talker in the same worker
        with self._cuda_stream():
            self._vocoder = load_vocoder(weights, setup.options, LONGEST_CHUNK)
            state_bytes = self._vocoder.new_state().memory.nbytes
        self._cores, self._batch_size = Cores(setup.device, setup.threads), 0
        self._streams: dict[Job, _CodecJob] = {}
        self._with_frames: dict[Job, _CodecJob] = {}  # in the order of their turns
        # A voice's context is decoded once.
        self._after_contexts: LRUCache[bytes, Any] = LRUCache(max(1, _KEPT_BYTES // max(1, state_bytes)))

    def gauges(self) -> Gauges:
        return Gauges(self._batch_size)

    def add(self, job: Job) -> None:
        vocoder = self._vocoder
        silence = LeadingSilence(job, vocoder.frame_samples, vocoder.sample_rate, vocoder.late)
        self._streams[job] = _CodecJob(job, vocoder.frame_seconds, self._ramps, silence)

    def wants_input(self, job: Job) -> bool:
        stream = self._streams[job]
        return len(stream.frames) < stream.priming + stream.most

    def has_work(self, job: Job) -> bool:
        return self._streams[job].due > 0

    def receive(self, job: Job, port: str, data: Frames) -> None:
        stream = self._streams[job]
        codes = self._vocoder.checked(data.codes)
        if data.context is not None or (stream.state is None and stream.silence.first_sample):
            with self._cuda_stream():
                codes = self._begin(stream, codes, data.context)
        if stream.skipped:
            codes, stream.skipped = codes[stream.skipped :], max(stream.skipped - len(codes), 0)
        stream.frames += [codes[0]] if len(codes) == 1 else list(codes)  # an array is slow to iterate
        stream.last_arrival = time.monotonic()
        self._with_frames.setdefault(job, stream)

    def _begin(self, stream: _CodecJob, codes: Array, given: Array | None) -> Array:
        """Sets up the state after a restart, or after a cloned voice's context. Returns the frames to queue."""
        context = self._vocoder.checked(given) if given is not None and len(given) else codes[:0]
        if stream.state is None and stream.silence.first_sample:
            stream.state, stream.priming = self._vocoder.seek(stream.silence.first_sample, len(context))
            stream.skipped = stream.state.frames
            stream.sent = stream.state.frames + stream.priming
            return np.concatenate([context, codes])
        if len(context):
            if stream.state or stream.frames:
                raise RequestError("only the first piece of frames may have a `context`")
            stream.context_key = hashlib.sha256(context.tobytes()).digest()
            if after := self._after_contexts.get(stream.context_key):
                stream.state = after.copy()
            else:
                stream.frames, stream.unheard = list(context), len(context)
        return codes

    def end(self, job: Job, port: str) -> None:
        stream = self._streams[job]
        if len(stream.frames) < stream.priming or (stream.state is None and job.output_starts.get("audio")):
            raise ValueError("it got fewer frames than it had before the restart, so it cannot resume")
        stream.ended = True
        if self._vocoder.look_ahead:
            stream.frames.extend(self._vocoder.flush)
            self._with_frames.setdefault(job, stream)
        self._finish_if_drained(job)

    def remove(self, job: Job) -> None:
        self._streams.pop(job, None)
        self._with_frames.pop(job, None)

    def step(self) -> bool:
        waiting = (stream for job, stream in self._with_frames.items() if not (job.paused or job.done))
        if not (ready := [(stream, due) for stream in waiting if (due := stream.due)]):
            return False
        ready.sort(key=lambda pair: (pair[0].job.urgency, pair[0].chunks > 0))
        count = ready[0][1]  # a batch has one chunk length, which the most urgent stream sets
        with self._cuda_stream():
            if ready[0][0].priming:
                self._prime(ready[0][0], count)
            else:
                alike = [stream for stream, due in ready if due == count and not stream.priming]
                self._decode(alike[: self._max_batch], count)
        return True

    def _decode(self, streams: list[_CodecJob], count: int) -> None:
        self._batch_size = len(streams)
        states = [stream.state or self._vocoder.new_state() for stream in streams]
        with self._cores.step():
            sounds = self._vocoder.decode(states, np.array([stream.frames[:count] for stream in streams]))
        for stream, state, samples in zip(streams, states, sounds, strict=True):
            del stream.frames[:count], self._with_frames[stream.job]
            stream.state = state
            stream.job.count_step()
            if state.spoiled:
                stream.job.fail(FloatingPointError(_NOT_FINITE))
            elif not stream.unheard:
                stream.sent += count
                if not stream.silence.is_over:
                    samples = stream.silence.trim(samples)
                if len(samples):  # a codec that looks ahead has none at first
                    stream.count_chunk()
                    stream.job.emit("audio", Audio(samples, self._vocoder.sample_rate))
            elif not (unheard := stream.unheard - count):
                state.unheard = self._vocoder.late  # the context's last samples are still to come
                stream.unheard, self._after_contexts[stream.context_key] = 0, state.copy()
            else:
                stream.unheard = unheard
            if stream.frames:
                self._with_frames[stream.job] = stream
            self._finish_if_drained(stream.job)

    def _prime(self, stream: _CodecJob, count: int) -> None:
        with self._cores.step():
            self._vocoder.prime(stream.state, np.array(stream.frames[:count]), stream.priming)
        del stream.frames[:count]
        stream.priming -= count
        stream.job.count_step()
        self._finish_if_drained(stream.job)

    def _finish_if_drained(self, job: Job) -> None:
        stream = self._streams[job]
        if stream.ended and not stream.frames:
            if not stream.chunks:  # nothing was said, but the caller still learns the rate
                job.emit("audio", Audio(np.zeros(0, np.float32), self._vocoder.sample_rate))
            job.finish()
