"""The Piper talker: streamed text in, the latent frames of one clause at a time out."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import numpy as np
from msgspec import Meta

from ...contract import Job, Role, Setup
from ...errors import CANNOT_CLONE, IGNORES_INSTRUCTIONS, RequestError
from ...payloads import Word
from ...text import words as text
from ...text.clauses import Clause, Clauses
from ...text.intake import TextIntake, TextJobs
from ...text.locales import find_locale
from ...text.settings import Entries, TextParams, check_lexicon
from .latents import Latents
from .voice import Voice, download_voices, pin_voice, piper_extra
from .voices import VoiceOptions, Voices

if TYPE_CHECKING:
    from .phonemes import Run


class PiperTalkerOptions(VoiceOptions, frozen=True):
    lexicon: Entries = {}

    def __post_init__(self) -> None:
        check_lexicon(self.lexicon)


class PiperTalkerParams(TextParams, frozen=True):
    speed: Annotated[float, Meta(ge=0.25, le=4)] = 1
    variation: Annotated[float, Meta(ge=0, le=2)] = 1  # times the voice's own noise; at 0 the seed does not matter
    first_words: Annotated[int, Meta(ge=0)] = 5  # about the most words in the first clause; 0 waits for a sentence
    sentence_pause: Annotated[float, Meta(ge=0, le=5)] = 0.2  # seconds


@dataclass
class Utterance:
    """One job's words on their way: in clauses, then in runs of phoneme ids."""

    voice: Voice
    speaker: int
    gathering: Clauses
    clauses: deque[Clause] = field(default_factory=deque)
    runs: deque[tuple["Run | None", float]] = field(default_factory=deque)  # and the pause after each
    spoken: int = 0  # runs
    samples: int = 0  # that they stand for


class PiperTalker(TextJobs):
    outputs: ClassVar[Mapping[str, Any]] = {"frames": Latents}
    Options = PiperTalkerOptions
    Params = PiperTalkerParams
    role = Role.READS_ALOUD
    needs_model = True
    pin_model = staticmethod(pin_voice)
    download = staticmethod(download_voices)

    def __init__(self, setup: Setup) -> None:
        with piper_extra():
            from .networks import PhonemeEncoder
            from .phonemes import Phonemizer

        def load(voice: Voice) -> tuple[Phonemizer, PhonemeEncoder]:
            phonemizer, encoder = Phonemizer(voice), PhonemeEncoder(voice, setup.threads)
            # The first call loads espeak's dictionary and sizes the runtime's buffers. No request should pay for that.
            for run in phonemizer.runs([text.Word("1, 2, 3, 4, 5, 6", ".")], with_spans=False):
                encoder.encode(run.ids, (0, 0))
            return phonemizer, encoder

        self._voices = Voices(setup, load)
        super().__init__(setup, frozenset.intersection(*(frozenset(v.config.phoneme_id_map) for v in self._voices.all)))
        self.warm_up(find_locale(self._voices.default.locale))
        self._utterances: dict[Job, Utterance] = {}

    def voices(self) -> list[str]:
        return self._voices.names

    def add(self, job: Job) -> None:
        if job.request.reference:
            raise RequestError(CANNOT_CLONE)
        if job.request.instructions and job.from_request:  # or else they are a thinker's
            job.warnings.append(IGNORES_INSTRUCTIONS)
        voice, speaker = self._voices.choose(job.request)
        self.open(job, find_locale(voice.locale))
        self._utterances[job] = Utterance(voice, speaker, Clauses(job.params.first_words))

    def work(self, job: Job, intake: TextIntake) -> bool:
        utterance = self._utterances[job]
        if not utterance.clauses and not utterance.runs:
            utterance.clauses += (clause for word in intake.read() for clause in utterance.gathering.add(word))
        if utterance.clauses and not utterance.runs:
            self._phonemize(job, utterance, utterance.clauses.popleft())
        if utterance.runs:
            self._speak(job, utterance, *utterance.runs.popleft())
        elif (
            intake.is_read and not (utterance.clauses or utterance.samples) and utterance.voice != self._voices.default
        ):
            self._speak(job, utterance, None, 0)  # so that the codec gives this voice's rate
        return bool(utterance.clauses or utterance.runs) or self.go_on(job)

    def _phonemize(self, job: Job, utterance: Utterance, clause: Clause) -> None:
        phonemizer, _ = self._voices.loaded(utterance.voice)
        runs = phonemizer.runs(clause.words, with_spans=job.timed) if clause.words else []
        pause = job.params.sentence_pause * clause.ends_sentence if clause.pause is None else clause.pause
        utterance.runs += ((run, pause if run is runs[-1] else 0) for run in runs)
        if clause.pause and not runs:
            utterance.runs.append((None, pause))

    def _speak(self, job: Job, utterance: Utterance, run: "Run | None", pause: float) -> None:
        voice, params = utterance.voice, job.params
        hop, rate = voice.config.hop_length, voice.config.audio.sample_rate
        values, words = np.zeros((0, 0), np.float32), []
        if run:
            _, encoder = self._voices.loaded(voice)
            seed = job.seed, utterance.spoken
            values, frames = encoder.encode(run.ids, seed, utterance.speaker, params.speed, params.variation)
            utterance.spoken += 1
            times = ((utterance.samples + hop * np.cumsum([0, *frames], dtype=np.int64)) / rate).round(3).tolist()
            words = [Word(word.written, times[start], times[stop], *word.span) for word, start, stop in run.spans]
        utterance.samples += values.shape[1] * hop + round(pause * rate)
        job.made = utterance.samples / rate
        source = None if voice == self._voices.default else voice.source
        job.emit("frames", Latents(values, voice.name, pause, source, utterance.speaker, words))

    def remove(self, job: Job) -> None:
        super().remove(job)
        self._utterances.pop(job, None)
