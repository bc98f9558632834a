"""The Piper codec: latent frames in, sound out, in chunks that grow with the stream's slack."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta

from ...contract import Job, Setup, Stage
from ...errors import RequestError
from ...job_queue import JobQueue
from ...payloads import Array, Audio, Words
from .latents import Latents
from .voice import Voice, download_voices, find_voice, pin_voice, piper_extra
from .voices import MOST_VOICES, VoiceOptions, Voices

# Piper scales each sentence to full range, which a stream cannot do. These leave room above measured peaks.
GAINS = {"en_US-ljspeech-medium": 1.3, "en_US-john-medium": 2.0, "en_GB-cori-high": 2.0}
# Clauses that a job may have waiting: the one being decoded and the next.
BACKLOG = 2


class PiperCodecOptions(VoiceOptions, frozen=True):
    first_chunk: Annotated[int, Meta(ge=1)] = 24  # frames, for a stream that has no slack
    max_chunk: Annotated[int, Meta(ge=1)] = 192
    gain: Annotated[float, Meta(gt=0, le=100)] | None = None  # None takes the voice's own


@dataclass
class _Decoding:
    """Where one job stands."""

    clauses: deque[Latents] = field(default_factory=deque)
    decoded: int = 0  # frames of the first clause
    ended: bool = False
    emitted: bool = False
    voice: Voice | None = None


class PiperCodec(Stage):
    inputs: ClassVar[Mapping[str, Any]] = {"frames": Latents}
    outputs: ClassVar[Mapping[str, Any]] = {"audio": Audio, "words": Words}
    on_request = frozenset({"words"})
    Options = PiperCodecOptions
    needs_model = True
    pin_model = staticmethod(pin_voice)
    download = staticmethod(download_voices)
    resumable = True
    reads_prompt = False

    def __init__(self, setup: Setup) -> None:
        with piper_extra():
            from .networks import LatentDecoder

        def load(voice: Voice) -> LatentDecoder:
            decoder = LatentDecoder(voice, setup.threads)
            # The first call sizes the runtime's buffers. No request should pay for that.
            decoder.decode(np.zeros((decoder.channels, 64), np.float32), 0, 64)
            return decoder

        self._options: PiperCodecOptions = setup.options
        self._voices = Voices(setup, load)
        self._find = lru_cache(MOST_VOICES)(find_voice)
        self._progress: dict[Job, _Decoding] = {}
        self._queue = JobQueue()

    def add(self, job: Job) -> None:
        self._progress[job] = _Decoding()

    def wants_input(self, job: Job) -> bool:
        return len(self._progress[job].clauses) < BACKLOG

    def receive(self, job: Job, port: str, data: Latents) -> None:
        progress = self._progress[job]
        progress.voice = self._find(data.source) if data.source else self._voices.default
        if data.voice != progress.voice.name:
            raise RequestError(
                f"the talker has the voice '{data.voice}' and the codec '{progress.voice.name}'. Give both one `model`."
            )
        progress.clauses.append(data)
        self._queue.offer(job)

    def end(self, job: Job, port: str) -> None:
        self._progress[job].ended = True
        self._queue.offer(job)

    def step(self) -> bool:
        if (job := self._queue.take()) is None:
            return False
        progress = self._progress[job]
        voice = progress.voice or self._voices.default
        rate = voice.config.audio.sample_rate
        if progress.clauses:
            # From here and not from the talker, so that they cannot be overtaken by their sound.
            if not progress.decoded and (words := progress.clauses[0].words):
                job.emit("words", Words(words))
            if "audio" in job.wanted:
                job.emit("audio", Audio(self._next_chunk(job, progress, voice), rate))
            else:
                progress.clauses.popleft()
            progress.emitted = True
        if progress.ended and not progress.clauses:
            if not progress.emitted:
                # With nothing to say, the caller still needs the rate to write a file.
                job.emit("audio", Audio(np.zeros(0, np.float32), rate))
            job.finish()
        elif progress.clauses:
            self._queue.offer(job)
        return True

    def _chunk(self, job: Job, frames_a_second: float) -> int:
        """As long as what the player still has, so it is late only if decoding is slower than playing."""
        repeats = job.playback.delivered - job.made if job.playback else 0  # after a crash, which nobody hears
        frames = (job.slack + max(repeats, 0)) * frames_a_second
        return int(min(max(frames, self._options.first_chunk), self._options.max_chunk))

    def _next_chunk(self, job: Job, progress: _Decoding, voice: Voice) -> Array:
        clause, decoder, rate = progress.clauses[0], self._voices.loaded(voice), voice.config.audio.sample_rate
        frames = clause.values.shape[1]
        stop = min(progress.decoded + self._chunk(job, rate / decoder.hop), frames)
        samples = np.zeros(0, np.float32)
        if frames:  # a break has none
            samples = decoder.decode(clause.values, progress.decoded, stop, clause.speaker)
        progress.decoded = stop
        if stop == frames:
            progress.clauses.popleft()
            progress.decoded = 0
            samples = np.pad(samples, (0, round(clause.pause * rate)))
        louder: Array = samples * (self._options.gain or GAINS.get(voice.name, 1.0))
        return louder.clip(-1, 1)

    def remove(self, job: Job) -> None:
        self._progress.pop(job, None)
        self._queue.forget(job)
