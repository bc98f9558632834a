"""The talker on the native engine: it waits for enough of each job's input, and sends frames as they come."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from msgspec import structs

from ..contract import Gauges, Job, Setup
from ..engine.cores import Cores
from ..engine.engine import Engine
from ..engine.memory import MemoryShare
from ..errors import CANNOT_CLONE, IGNORES_INSTRUCTIONS, CodedError, ErrorCode, RequestError
from ..loading.checkpoint import Weights
from ..payloads import Frames
from ..registry import build_family, find_family, require_members
from .continuous import ContinuousModel
from .family import ContinuousFamily, Prefill, TalkerFamily
from .first_audio import FirstAudio
from .model import TalkerModel, TalkerSequence
from .reply import Reply
from .stage import Talker, TalkerOptions


def _model_of(family: TalkerFamily[Any], options: TalkerOptions) -> TalkerModel:
    require_members(family, "decoder", "frame_seconds", "sampling")
    if not isinstance(family, ContinuousFamily):
        return TalkerModel(family, options)
    require_members(family, "latent_width")
    return ContinuousModel(family, options)


class NativeTalker(Talker):
    def __init__(self, setup: Setup) -> None:
        weights, options = Weights.of(setup), setup.options
        share = MemoryShare(weights.device, setup.gpus)
        family = find_family("talker", weights.checkpoint.model, weights.checkpoint.model_type)
        self._family: TalkerFamily[Any] = build_family(family, weights, setup)
        self.model = _model_of(self._family, options)
        self.model.first_audio = FirstAudio(weights, options) if options.first_audio else None
        self.engine = Engine(self.model, options, share)
        self._cores = Cores(setup.device, setup.threads)
        self._replies: dict[Job, Reply] = {}
        self._sequences: dict[Job, TalkerSequence] = {}

    def asks(self) -> Mapping[str, Any]:
        return self._family.asks

    def voices(self) -> Sequence[str]:
        return self._family.voices

    def takes_reference(self) -> bool:
        return self._family.takes_reference

    def gauges(self) -> Gauges:
        return self.engine.gauges()

    def add(self, job: Job) -> None:
        if job.request.reference and not self._family.takes_reference:
            raise RequestError(CANNOT_CLONE)
        if self._family.ignores_instructions and job.request.instructions and job.from_request:
            job.warnings.append(IGNORES_INSTRUCTIONS)
        with self._cores.step():  # it may encode a clip
            given = self._family.new_input(job)
        self._replies[job] = Reply(job, given, self._family, self.model.marks)

    def has_work(self, job: Job) -> bool:
        return (sequence := self._sequences.get(job)) is not None and (sequence.runnable or sequence.pending > 0)

    def receive(self, job: Job, port: str, data: Any) -> None:
        self._replies[job].input.receive(port, data)
        self._advance(job)

    def end(self, job: Job, port: str) -> None:
        self._replies[job].input.end(port)
        self._advance(job)

    def remove(self, job: Job) -> None:
        self._replies.pop(job, None)
        if sequence := self._sequences.pop(job, None):
            self.engine.scheduler.remove(sequence)

    def step(self) -> bool:
        with self._cores.step():
            rows = self.engine.step()
        for sequence in [row.sequence for row in rows or () if row.sequence.reason]:
            self._conclude(sequence)
        return rows is not None

    def _advance(self, job: Job) -> None:
        reply = self._replies[job]
        given = reply.input
        if job not in self._sequences and (prefill := given.prefill()) is not None:
            self._start(reply, prefill)
        if sequence := self._sequences.get(job):
            sequence.has_all_text = given.closed
            # While text is still coming each frame takes a token, so the budget cannot be reached early.
            if given.closed and not job.params.max_frames:
                room = self.engine.context - sequence.input_length
                sequence.limit = min(room, self._family.frame_budget(given.length))
            if job.journal and self.model.has_ended(sequence):  # the journal held it all
                sequence.reason = "stop"
            elif len(sequence.frames) >= sequence.limit:
                sequence.reason = "length"
            if sequence.reason:
                self._conclude(sequence)
        elif given.closed and not given.length:
            self._say_nothing(job)

    def _conclude(self, sequence: TalkerSequence) -> None:
        """Ends the job as its sequence has ended, or makes a stuck reply again."""
        job, reply, is_stuck = sequence.job, self._replies[sequence.job], sequence.reason in ("silence", "loop")
        if is_stuck and reply.retry():
            self.engine.scheduler.remove(sequence)
            self._start(reply, sequence.prefill)
            return self._advance(job)
        reply.release()
        cut = f"the speech was cut at {len(sequence.frames) * self._family.frame_seconds:.1f} s, because"
        if not sequence.frames:
            self._say_nothing(job)
        elif sequence.reason == "stop":
            job.finish()
        elif is_stuck:
            why = f"it was stuck in a {sequence.reason}. Try another seed, or raise `stuck_seconds`."
            job.cut_short(CodedError(f"{cut} {why}", code=ErrorCode.SPEECH_STUCK))
        elif job.params.max_frames:
            job.finish("length")
        else:
            why = "it did not end within the budget for its text. Try another seed, or set `max_frames`."
            if sequence.input_length + len(sequence.frames) >= self.engine.context:
                why = f"it filled the context of {self.engine.context} positions. Split the text."
            job.cut_short(CodedError(f"{cut} {why}", code=ErrorCode.SPEECH_CUT))

    def _say_nothing(self, job: Job) -> None:
        job.emit("frames", Frames(self.model.no_frames))
        job.finish()

    def _start(self, reply: Reply, prefill: Prefill) -> None:
        job, given, params = reply.job, reply.input, structs.asdict(reply.job.params)
        defaults = self._family.predictor_sampling or reply.sampling
        if reply.sampling.greedy:
            defaults = replace(defaults, temperature=0)
        tokens = [int(frame[0, 0]) for frame in reply.frames]
        self._sequences[job] = TalkerSequence(
            job=job,
            seed=reply.seed,
            input_length=len(prefill),
            tokens=tokens,
            positions=prefill.positions,
            frames=reply.frames,
            reason=reply.watch.check(tokens) if reply.watch else None,
            prefill=prefill,
            text_for=given.text_for,
            frames_after_end=given.frames_after_end,
            limit=self.engine.fit(len(prefill), job.params.max_frames, "max_frames"),
            # After a context, only the codec has the state that the first frame needs.
            wants_first_audio="first_audio" in job.wanted and given.context is None and not reply.is_held,
            on_frame=reply.take_frame,
            sampling=reply.sampling,
            predictor_sampling=defaults.overridden(params, "predictor_"),
        )
        self.engine.scheduler.add(self._sequences[job])
