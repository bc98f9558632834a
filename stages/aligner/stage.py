"""The `aligner` stage: a text and its audio in, `Words` out. They follow the audio, and the audio never waits."""

import os
from dataclasses import dataclass, field
from tempfile import SpooledTemporaryFile
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from ..contract import Job, Setup
from ..errors import RequestError
from ..loading.download import ModelStage
from ..payloads import Array, Audio, Words
from ..text.intake import TextIntake, TextJobs
from ..text.locales import locale_for
from ..text.settings import Tag, TextOptions, TextParams
from .alignment import FRAME, RATE, Alignment, Spelled

if TYPE_CHECKING:
    from ..inputs.resampling import Resampler

_WINDOW = 200 * FRAME  # samples that one step scores
_CONTEXT = 40 * FRAME  # samples of context on each side of a window
_IN_MEMORY = 1 << 20  # bytes of a job's sound. The rest is in a temporary file, so that no backlog holds up the codec.


class AlignerOptions(TextOptions, frozen=True):
    locale: Tag = "en-US"


@dataclass
class _Sound:
    """One job's audio, at 16 kHz and in 16 bits."""

    resampler: "Resampler"
    alignment: Alignment
    file: IO[bytes] = field(default_factory=lambda: SpooledTemporaryFile(_IN_MEMORY))  # noqa: SIM115
    length: int = 0
    scored: int = 0
    ended: bool = False
    unsettled: bool = False  # a window has been scored, and waits for its text

    @property
    def has_window(self) -> bool:
        return self.length - self.scored >= (FRAME if self.ended else _WINDOW + _CONTEXT)

    def append(self, samples: Array) -> None:
        self.file.seek(0, os.SEEK_END)
        self.file.write((np.nan_to_num(samples).clip(-1, 1) * 32767).astype(np.int16).tobytes())
        self.length += len(samples)

    def read(self, start: int, stop: int) -> Array:
        self.file.seek(2 * start)
        return np.frombuffer(self.file.read(2 * (stop - start)), np.int16).astype(np.float32) / 32767


class Aligner(TextJobs, ModelStage):
    inputs = {"text": str, "audio": Audio}
    outputs = {"words": Words}
    on_request = frozenset(outputs)
    Options = AlignerOptions
    Params = TextParams

    def __init__(self, setup: Setup) -> None:
        from ..inputs.resampling import Resampler
        from .wav2vec2 import Wav2Vec2

        super().__init__(setup)
        self._model, self._locale, self._resampler = Wav2Vec2(setup), setup.options.locale, Resampler
        self._sounds: dict[Job, _Sound] = {}

    def add(self, job: Job) -> None:
        if not (locale := locale_for(job.request.language, self._locale)).english:
            raise RequestError("it finds word times only in English. Leave `words` out of `outputs`.")
        self.open(job, locale)
        self._sounds[job] = _Sound(self._resampler(RATE), Alignment(self._model.blank, self._model.space))

    def receive(self, job: Job, port: str, data: Any) -> None:
        if port == "text":
            return super().receive(job, port, data)
        self._sounds[job].append(self._sounds[job].resampler.push(data.samples, data.sample_rate))
        self.queue.offer(job)

    def end(self, job: Job, port: str) -> None:
        if port == "text":
            return super().end(job, port)
        sound = self._sounds[job]
        sound.append(sound.resampler.end())
        sound.ended = True
        self.queue.offer(job)

    def work(self, job: Job, intake: TextIntake) -> bool:
        sound = self._sounds[job]
        alignment = sound.alignment
        if not sound.unsettled:
            if not sound.has_window:
                if sound.ended:
                    self._finish(job, intake, alignment)
                return False
            start = max(sound.scored - _CONTEXT, 0)
            scores = self._model.score(sound.read(start, sound.scored + _WINDOW + _CONTEXT))
            # The last window keeps its context too, so that there always is a last one.
            is_last = sound.ended and sound.length < sound.scored + _WINDOW + _CONTEXT
            scores = scores[(sound.scored - start) // FRAME :][: None if is_last else _WINDOW // FRAME]
            alignment.add_scores(scores)
            sound.scored, sound.unsettled = sound.scored + len(scores) * FRAME, True
        if alignment.needs_text and not intake.is_read:
            for word in intake.read():
                if letters := self._model.spell(word.text):
                    alignment.words.append(Spelled(word.written, letters, word.span))
            return intake.has_work or intake.is_read or not alignment.needs_text
        if words := alignment.settle(last=sound.ended and not sound.has_window):
            job.emit("words", Words(words))
        sound.unsettled = False
        return sound.ended or sound.has_window

    def _finish(self, job: Job, intake: TextIntake, alignment: Alignment) -> None:
        if unsaid := next((word.written for word in alignment.words if word.written), None):
            job.warnings.append(f"the audio ends before the text does, so `words` stops before {unsaid!r}")
        job.warnings += intake.reader.warnings
        job.finish()

    def remove(self, job: Job) -> None:
        super().remove(job)
        if sound := self._sounds.pop(job, None):
            sound.file.close()
