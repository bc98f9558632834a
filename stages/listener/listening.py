"""Runs one job in the listener: it hears its sounds, keeps its journal and sends its outputs."""

import hashlib
from collections import deque
from collections.abc import Generator, Iterator

import msgspec
import numpy as np
from cachetools import LRUCache
from msgspec import Struct

from ..contract import Job
from ..errors import RequestError
from ..inputs.containers import LONGEST_RECORDING
from ..inputs.messages import Media, Turn, media_in, read_turns
from ..inputs.resampling import Resampler
from ..inputs.sounds import decode_recording
from ..payloads import Array, Audio, Phrase, Transcription, Transcripts, Words
from ..turn_taking.voice_activity import RATE
from .cutter import Cutter, Pause
from .transcriber import SHORT, Step, Transcriber
from .whisper import Whisper, Window

_UNREAD_SECONDS = 120  # of input. With more waiting, its source pauses.


class Round(Struct, array_like=True):
    """A journal entry: the phrases of a few windows. It is kept packed, since ten hours have 100,000 words."""

    sound: int  # its index in the request
    position: int  # in samples: where the next round begins
    phrases: list[Phrase]


class Inlet:
    """The sound that arrives on the input port, until it is read."""

    def __init__(self) -> None:
        self._pieces: deque[Audio | None] = deque()  # None ends it
        self._seconds = self._unread = 0.0

    @property
    def has_room(self) -> bool:
        return self._unread < _UNREAD_SECONDS

    def put(self, piece: Audio | None) -> None:
        self._pieces.append(piece)
        if piece:
            seconds = len(piece.samples) / piece.sample_rate
            self._seconds, self._unread = self._seconds + seconds, self._unread + seconds
        if self._seconds > LONGEST_RECORDING + 1:
            raise RequestError(f"the listener's input may last at most {LONGEST_RECORDING // 3600} hours")

    def __iter__(self) -> Iterator[Array | None]:
        """Yields the samples at `RATE`, and None while there are no more yet."""
        resampler = Resampler(RATE)
        while True:
            while not self._pieces:
                yield None
            if (piece := self._pieces.popleft()) is None:
                break
            self._unread -= len(piece.samples) / piece.sample_rate
            samples = np.nan_to_num(piece.samples, posinf=1, neginf=-1)  # one NaN would deafen the detector
            yield samples if piece.sample_rate == RATE else resampler.push(samples, piece.sample_rate)
        yield resampler.end()


class Listening:
    def __init__(self, job: Job, whisper: Whisper, kept: LRUCache[bytes, bytes], hears_a_stage: bool) -> None:
        """Raises `RequestError` for params that the model cannot take."""
        params = job.params
        language = whisper.tokens.language(params.language or "auto")
        if warning := whisper.tokens.check(params.prompt, params.task):
            job.warnings.append(warning)
        self._settings = Window(np.zeros(0), language, params.prompt, params.task, params.prefix, params.pad_seconds)
        self.job, self._whisper, self._kept = job, whisper, kept
        self.inlet = Inlet()
        is_starved = hears_a_stage and job.inputs and not job.journal
        self.state: Step = Pause.STARVED if is_starved else Pause.WORKED  # what its steps last yielded
        self.is_long = False
        self.is_suspect = False  # it was in a batch that raised, so it shares no more
        self._steps = self._of_input() if hears_a_stage else self._of_messages()
        self._cutter: Cutter | None = None  # of the sound that is being heard
        self._texts: list[list[str]] = []  # for each sound, what each of its phrases added

    @property
    def can_run(self) -> bool:
        return not (self.job.paused or self.job.done or self.state is Pause.STARVED)

    def receive(self, piece: Audio | None) -> None:
        self.inlet.put(piece)
        if self.state is Pause.STARVED:
            self.state = Pause.WORKED

    def advance(self) -> None:
        """Takes its next step. If its state is an `Ask`, that must have been answered."""
        try:
            self.state = next(self._steps, Pause.WORKED)
        except Exception as error:  # jobs share no state, so no failure need touch another
            self.job.fail(error)
        self.is_long |= self._cutter is not None and self._cutter.received > SHORT

    def close(self) -> None:
        """Drops its steps, which refer to it, so that its sound is freed without the garbage collector."""
        self._steps = iter(())

    def _of_input(self) -> Iterator[Step]:
        """Transcribes what another stage says."""
        yield from self._hear(None) if self.job.inputs else ()
        self._finish()

    def _of_messages(self) -> Iterator[Step]:
        job, turns = self.job, read_turns(self.job.request.messages or [])
        for index, sound in enumerate(_sounds(turns)):
            if index:
                yield Pause.WORKED
            yield from self._hear(sound)
        last = _sounds(turns[-1:])
        written = any(isinstance(part, str) and part.strip() for part in turns[-1].parts)
        is_answered = not job.params.allow_silence and not job.wanted.isdisjoint({"text", "transcripts"})
        if is_answered and last and not written and not any(self._texts[-len(last) :]):
            raise RequestError(
                f"`{last[0].field}` is silent or holds no speech, and its message has no text. Check the microphone."
            )
        self._finish()

    def _hear(self, sound: Media | None) -> Iterator[Step]:
        """`sound` is None, or has no data, if it comes on the input port."""
        self._texts.append([])
        if sound is None or (self.job.inputs and not sound.data):
            heard = yield from self._transcribe(iter(self.inlet), keeps="transcription" in self.job.wanted)
        elif packed := self._kept.get(key := self._cache_key(sound)):
            self._emit((heard := msgspec.msgpack.decode(packed, type=Transcription)).phrases)
        else:
            heard = yield from self._transcribe(decode_recording(sound, RATE), keeps=True)
            if self._kept.getsizeof(packed := msgspec.msgpack.encode(heard)) <= self._kept.maxsize:
                self._kept[key] = packed
        self.job.emit("transcription", heard)

    def _transcribe(self, pieces: Iterator[Array | None], *, keeps: bool) -> Generator[Step, None, Transcription]:
        """Repeats the rounds that the journal has, and hears the rest. `keeps` puts their phrases in the result."""
        job, index, kept = self.job, len(self._texts) - 1, list[Phrase]()
        journal = (msgspec.msgpack.decode(entry, type=Round) for entry in job.journal)
        transcriber, position = Transcriber(self._settings, self._whisper.batch_size), 0

        def take(phrases: list[Phrase]) -> None:
            transcriber.count(phrases)
            self._emit(phrases)
            kept.extend(phrases if keeps else ())

        for earlier in (entry for entry in journal if entry.sound == index):
            take(earlier.phrases)
            position = earlier.position
            self.is_long |= position > SHORT
            yield Pause.WORKED
        cutter = self._cutter = Cutter(pieces, self._whisper.window_samples, position)
        while not cutter.is_done:
            phrases = yield from transcriber.hear_round(cutter)
            job.record(msgspec.msgpack.encode(Round(index, cutter.position, phrases)))
            take(phrases)
            if not cutter.is_done:
                yield Pause.WORKED
        return Transcription(kept, transcriber.language, cutter.received / RATE)

    def _emit(self, phrases: list[Phrase]) -> None:
        job, texts = self.job, self._texts[-1]
        for phrase in phrases:
            added = phrase.after(texts[-1] if texts else "")
            job.emit("text", added if texts or not any(self._texts) else f"\n{added}")
            job.emit("segments", phrase)
            job.emit("words", Words(phrase.words))
            texts.append(added)

    def _finish(self) -> None:
        if not any(self._texts):
            self.job.emit("text", "")
        self.job.emit("transcripts", Transcripts(["".join(texts) for texts in self._texts]))
        self.job.finish()

    def _cache_key(self, sound: Media) -> bytes:
        # With the label, so that one that is wrong is refused whether or not the sound has been heard.
        described = ascii((self.job.request.cache_salt, self._settings[1:], sound.label))
        return hashlib.sha256(hashlib.sha256(sound.content).digest() + described.encode()).digest()


def _sounds(turns: list[Turn]) -> list[Media]:
    return [item for item in media_in(turns) if item.kind == "audio"]
