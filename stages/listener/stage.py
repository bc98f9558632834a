"""The `listener` stage: Whisper transcribes the sounds in a request's messages, or the audio of another stage."""

from functools import partial
from typing import Annotated, Literal

import numpy as np
from cachetools import LRUCache
from msgspec import Meta

from ..contract import Gauges, Job, Role, Settings, Setup
from ..engine.cores import Cores, spin_briefly
from ..loading.download import ModelStage
from ..payloads import Audio, Phrase, Transcription, Transcripts, Words
from ..request import Request

_KEPT_BYTES = 16 << 20  # of transcripts
_ENTRY_BYTES = 400  # for the key of each, and its place in the cache

PadSeconds = Annotated[float, Meta(ge=5, le=30)] | None  # None: 30, as Whisper was trained


class ListenerOptions(Settings, frozen=True):
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # auto: float32 on the CPU, bfloat16 on a GPU
    weights: Literal["checkpoint", "random"] = "checkpoint"
    quantization: Literal["auto", "none", "int8"] = "none"  # auto: int8 on the CPU, none on a GPU
    pad_seconds: PadSeconds = None


class ListenerParams(Settings, frozen=True):
    language: str | None = None  # of the sounds; None detects it. A request's own `language` is the voice's.
    prompt: str = ""  # words to expect, such as names
    task: Literal["transcribe", "translate"] = "transcribe"  # translate: into English
    prefix: Annotated[str, Meta(max_length=1024)] = ""  # the transcript starts with these words, as captions need
    allow_silence: bool = False  # False refuses a last message with no speech and no text, which has no answer
    pad_seconds: PadSeconds = None


class Listener(ModelStage):
    inputs = {"audio": Audio}
    optional = frozenset(inputs)
    outputs = {
        "text": str,
        "transcripts": Transcripts,
        "segments": Phrase,
        "words": Words,
        "transcription": Transcription,
    }
    on_request = frozenset({"segments", "words", "transcription"})
    Options = ListenerOptions
    Params = ListenerParams
    request_options = frozenset({"pad_seconds"})
    role = Role.LISTENS
    resumable = True
    journal_entry = bytes

    def __init__(self, setup: Setup) -> None:
        spin_briefly(setup.device)
        from ..loading.checkpoint import Weights
        from ..turn_taking.voice_activity import RATE, find_speech
        from .listening import Listening
        from .scheduler import Scheduler
        from .whisper import Whisper

        self._whisper = Whisper(Weights.of(setup), setup.options.quantization)
        for pad_seconds in dict.fromkeys(options.pad_seconds for options in (setup.options, *setup.other_options)):
            self._whisper.warm_up(pad_seconds)
        find_speech(np.zeros(RATE), 0)  # loads the detector
        # Each turn of a chat brings all earlier sounds again. A crash loses nothing but time: they are heard the same.
        kept = LRUCache[bytes, bytes](_KEPT_BYTES, lambda packed: len(packed) + _ENTRY_BYTES)
        self._listening = partial(Listening, whisper=self._whisper, kept=kept, hears_a_stage=bool(setup.inputs))
        self._scheduler, self._cores = Scheduler(self._whisper), Cores(setup.device, setup.threads)

    @classmethod
    def takes(cls, request: Request) -> bool:
        # The messages are unchecked here. Whatever else is wrong with them is for the stage that reads them to say.
        return isinstance(request.messages, list) and any(map(_has_sound, request.messages))

    def add(self, job: Job) -> None:
        self._scheduler.tasks[job] = self._listening(job)

    def wants_input(self, job: Job) -> bool:
        return self._scheduler.tasks[job].inlet.has_room

    def has_work(self, job: Job) -> bool:
        return self._scheduler.tasks[job].can_run

    def receive(self, job: Job, port: str, data: Audio | None) -> None:
        self._scheduler.tasks[job].receive(data)

    def end(self, job: Job, port: str) -> None:
        self.receive(job, port, None)

    def remove(self, job: Job) -> None:
        self._scheduler.remove(job)

    def step(self) -> bool:
        with self._cores.step():
            return self._scheduler.step()

    def gauges(self) -> Gauges:
        return self._scheduler.gauges()


def _has_sound(message: object) -> bool:
    match message:
        case {"content": list(parts)}:
            return any(isinstance(part, dict) and part.get("type") == "input_audio" for part in parts)
    return False
