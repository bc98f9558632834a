"""The talker stage: it waits for enough of each script, runs it on the engine, and sends frames as they come."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import structs

from ..codec import FRAME_SECONDS
from ..contract import Gauges, Job, Setup
from ..cores import Cores
from ..engine.engine import Engine
from ..engine.memory import Share
from ..errors import SetupError
from ..models.checkpoint import Weights
from ..models.tokenizer import Tokenizer
from ..payloads import Audio, Frames, join
from ..talker import Talker
from .layouts import read_layout
from .scripts import OmniScript, Prefill, Script, TtsScript, hidden_ask, voices_of
from .speech import SpeechModel, Utterance
from .vocoder import Vocoder

# Speech takes 3 or 4 frames a token, so this budget stops only a talker that has lost its way.
BASE_FRAMES, FRAMES_PER_TOKEN = 50, 12
# Of frames that have not been delivered, no more count as slack: a codec may be holding them for a chunk of fixed size.
_TRUSTED_SECONDS = 1


class QwenTalker(Talker):
    def __init__(self, setup: Setup) -> None:
        weights, options = Weights.of(setup), setup.options
        share = Share(weights.device, setup.gpus)
        self._layout = layout = read_layout(weights.checkpoint)
        if setup.inputs not in ([{"tokens"}, {"tokens", "hidden"}] if layout.is_omni else [{"text"}]):
            wiring = "[thinker.tokens, thinker.hidden]" if layout.is_omni else "[request.text], or another stage's text"
            raise SetupError(f"the talker of model '{setup.model}' needs `inputs: {wiring}`")
        self._tokenizer = None if layout.is_omni else Tokenizer(weights)
        self._follows_instructions = weights.checkpoint.config.get("tts_model_size") != "0b6"
        self.model = SpeechModel(weights, layout, options)
        self._vocoder = Vocoder(weights, structs.replace(options, max_batch=1), 1) if options.first_audio else None
        self.engine = Engine(self.model, options, share)
        self._cores = Cores(setup.device, setup.threads)
        self._scripts: dict[Job, Script] = {}
        self._utterances: dict[Job, Utterance] = {}
        self._first_frames: list[Utterance] = []

    def asks(self) -> Mapping[str, Any]:
        return {"hidden": hidden_ask(self._layout)} if self._layout.is_omni else {}

    def voices(self) -> Sequence[str]:
        return voices_of(self._layout)

    def gauges(self) -> Gauges:
        return self.engine.gauges()

    def add(self, job: Job) -> None:
        if self._tokenizer:
            self._scripts[job] = TtsScript(self._layout, job, self._tokenizer, self._follows_instructions)
        else:
            self._scripts[job] = OmniScript(self._layout, job)
        if job.journal:
            job.emit("frames", join(job.journal))

    def receive(self, job: Job, port: str, data: Any) -> None:
        self._scripts[job].receive(port, data)
        self._advance(job)

    def end(self, job: Job, port: str) -> None:
        self._scripts[job].end(port)
        self._advance(job)

    def remove(self, job: Job) -> None:
        self._scripts.pop(job, None)
        if utterance := self._utterances.pop(job, None):
            self.engine.scheduler.remove(utterance)

    def step(self) -> bool:
        self._first_frames = []
        with self._cores.step():
            rows = self.engine.step()
        for utterance in self._first_frames:
            assert self._vocoder
            (samples,) = self._vocoder.decode([self._vocoder.new_state()], utterance.frames[0][None, None])
            utterance.job.emit("first_audio", Audio(samples, self._vocoder.sample_rate))
        for row in rows:
            if row.sequence.reason:
                row.sequence.job.finish(row.sequence.reason)
        return bool(rows)

    def _advance(self, job: Job) -> None:
        script = self._scripts[job]
        if job not in self._utterances and (prefill := script.prefill()):
            self._utterances[job] = self._utter(job, script, prefill)
            self.engine.scheduler.add(self._utterances[job])
        if utterance := self._utterances.get(job):
            if len(utterance.frames) >= utterance.limit():  # the journal held it all
                job.finish("length")
        elif script.closed and not script.length:
            job.emit("frames", Frames(np.zeros((0, self._layout.talker.num_code_groups), np.int64)))
            job.finish()

    def _utter(self, job: Job, script: Script, prefill: Prefill) -> Utterance:
        params, asked = structs.asdict(job.params), job.params.max_frames
        room = self.engine.fit(len(prefill.rows), asked, "max_frames")
        sampling = self._layout.sampling.overridden(params)
        defaults = self._layout.predictor_sampling
        frames = [frame for piece in job.journal for frame in piece.codes]
        return Utterance(
            job=job,
            input_length=len(prefill.rows),
            tokens=[int(frame[0]) for frame in frames],
            positions=prefill.positions,
            frames=frames,
            prefill=prefill,
            text_for=script.text_for,
            # While text is still coming each frame takes a token, so the budget cannot be reached early.
            limit=lambda: (
                room if asked or not script.closed else min(room, BASE_FRAMES + FRAMES_PER_TOKEN * script.length)
            ),
            on_frame=self._send_frame,
            sampling=sampling,
            predictor_sampling=(replace(defaults, temperature=0) if sampling.greedy else defaults).overridden(
                params, "predictor_"
            ),
        )

    def _send_frame(self, utterance: Utterance) -> None:
        piece = Frames(utterance.frames[-1][None])
        if playback := utterance.job.playback:
            utterance.job.made = min(len(utterance.frames) * FRAME_SECONDS, playback.delivered + _TRUSTED_SECONDS)
        utterance.job.record(piece)
        utterance.job.emit("frames", piece)
        if self._vocoder and len(utterance.frames) == 1 and "first_audio" in utterance.job.wanted:
            self._first_frames.append(utterance)
