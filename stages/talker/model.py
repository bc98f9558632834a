"""The talker as a model on the native engine: the frame loop, with eager or deferred multi-token prediction (MTP).

The talker samples a frame's first code, and the code predictor fills in its other codebooks. Eager MTP does that in
the same step, so the frame leaves at once. Deferred MTP does it at the start of the next step. The codes are equal.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..contract import FinishReason, Job
from ..engine import sampler
from ..engine import sequence as engine
from ..engine.model import Extra, Model
from ..engine.sampler import Sampling, SamplingPlan
from ..payloads import Array
from ..request import Request
from .family import Prefill, TalkerFamily
from .first_audio import FirstAudio
from .predictor import OneCodebook, Predictor
from .stage import TalkerOptions
from .stuck import Stuck


@dataclass(eq=False, kw_only=True)
class TalkerSequence(engine.Sequence):
    """Its `tokens` are first codes. With deferred MTP, the last may not have its frame yet."""

    seed: int
    prefill: Prefill
    text_for: Callable[[int], int | None]
    has_all_text: bool = False
    limit: int  # of frames. It changes when the text ends.
    on_frame: Callable[["TalkerSequence"], None]
    sampling: Sampling
    predictor_sampling: Sampling
    frames: list[Array] = field(default_factory=list)  # each is [1, codebooks], as it was sent
    wants_first_audio: bool = False
    kept: int = 0  # the count of drawn tokens for which its slot holds the last one's sum, or hidden state
    dropped: int = 0  # the count of tokens that it had when it was last preempted
    reason: FinishReason | Stuck | None = None
    frames_after_end: int = 0
    fresh_frame: list[int] | None = None  # for the probe

    @property
    def runnable(self) -> bool:
        drawn = len(self.tokens) + self.pending
        if self.reason or self.job.paused or self.job.done or self.computed >= self.input_length + drawn:
            return False
        if self.pending and drawn >= self.limit:  # the step in flight is its last
            return False
        # A dropped code still counts: drawing it again, only to wait again, would keep others from the slot.
        last = (drawn if drawn > self.dropped else self.dropped) - 1
        return self.has_all_text or last < 0 or self.text_for(last) is not None

    @property
    def awaits_first(self) -> bool:
        return not self.frames

    def fingerprint(self, start: int, end: int) -> bytes | None:
        shared = self.prefill.shared_key + repr(self.job.request.cache_salt).encode()
        return shared if end <= self.prefill.shared_length else None

    def preempted(self) -> None:
        self.dropped = max(len(self.tokens), self.dropped)
        del self.tokens[len(self.frames) :]  # the same draw makes that code again
        self.kept = 0


Row = engine.Row[TalkerSequence]
Plan = tuple[SamplingPlan, SamplingPlan]  # of the first code, and of the code predictor


class TalkerModel(Model[TalkerSequence]):
    frame_dtype: type = np.int64
    marks = 0  # the values at the start of a frame that only the journal gets
    first_audio: FirstAudio | None = None

    def __init__(self, family: TalkerFamily[Any], options: TalkerOptions, predictor: Predictor | None = None) -> None:
        self.decoder = decoder = family.decoder
        predictor = predictor or getattr(family, "predictor", None) or OneCodebook(family.embed_frames, decoder.device)
        self._family, self._predictor, self._eager = family, predictor, options.mtp == "eager"
        self.no_frames: Array = np.zeros((0, predictor.codebooks - self.marks), self.frame_dtype)
        config, device, dtype = decoder.config, decoder.device, decoder.dtype
        width, size, slots = config.hidden_size, max(config.vocab_size, 2), options.max_batch
        ids = torch.arange(size, device=device)
        self._is_end = ids == (-1 if family.end_code is None else family.end_code)
        self._is_special = (ids >= family.special_codes.start) & (ids < family.special_codes.stop)
        # By slot, with a last row for padding: the first codes so far, and what the next decode step starts from.
        self._seen = torch.zeros(slots + 1, size, dtype=torch.bool, device=device)
        self._kept = torch.zeros(slots + 1, width, dtype=dtype, device=device)
        self._frames = torch.zeros(slots + 1, self._predictor.codebooks, dtype=torch.int64, device=device)  # deferred
        self._first_codes = self._frames[:, 0].clone()
        # By slot, on the host:
        self._seeds, self._settings = np.zeros(slots, np.int64), np.zeros((slots, 8), np.float32)
        self.padding = [torch.tensor([slots, 0, 0, 0, 1]), sampler.settings([Sampling()] * 2).flatten()]
        self.usual_plans = [(sampler.FUSED, sampler.FUSED)]
        self._may_read = device.type == "cpu" and not decoder.triton  # a value, within a step

    def example(self, length: int) -> TalkerSequence:
        return TalkerSequence(
            job=Job(request=Request(), params=None, seed=0, wanted=frozenset()),
            seed=0,
            input_length=length,
            prefill=self._family.example_prefill(length),
            text_for=lambda _: 0,
            limit=3,
            on_frame=lambda _: None,
            sampling=self._family.sampling,
            predictor_sampling=self._family.predictor_sampling or self._family.sampling,
        )

    def embed_prefill(self, row: Row) -> Tensor:
        sequence, prefill, parts = row.sequence, row.sequence.prefill, []
        if row.computed < len(prefill):
            parts.append(self._family.embed_prefill(prefill, row.computed, min(row.end, len(prefill))))
        if frames := range(max(0, row.computed - sequence.input_length), row.end - sequence.input_length):
            codes = torch.from_numpy(np.concatenate(sequence.frames[frames.start : frames.stop]))
            text = torch.tensor([sequence.text_for(frame) for frame in frames])
            parts.append(self._predictor.embed(codes) + self._family.embed_text(text))
        return torch.cat(parts)

    def prepare(self, rows: list[Row]) -> tuple[Plan, list[Tensor]]:
        """One tensor has each row's slot, two noise keys, its text token and whether it may end. The other has the
        sampling settings of its first code, and then of its others."""
        numbers: list[int | None] = []
        for row in rows:
            sequence = row.sequence
            frame = len(sequence.tokens) + sequence.pending
            if row.is_prefill:
                self._fill_slot(sequence)
            elif not frame or sequence.kept != frame:
                raise RuntimeError(f"request {sequence.job.request.id} is decoding, but its slot holds no frame")
            sequence.kept = frame + 1
            numbers += sequence.slot, frame, 0 if row.is_prefill else sequence.text_for(frame - 1)
        slots, frames, text = np.array(numbers, np.int64).reshape(-1, 3).T
        keys = sampler.noise_keys(self._seeds[slots], frames)
        predictor_keys = keys if self._eager else sampler.noise_keys(self._seeds[slots], frames - 1)
        table = np.stack([slots, keys, predictor_keys, text, frames >= self._family.fewest_frames], 1)
        prepared = [torch.from_numpy(table), torch.from_numpy(self._settings[slots])]
        if self.decoder.triton:
            return (sampler.FUSED, sampler.FUSED), prepared
        first, rest = [row.sequence.sampling for row in rows], [row.sequence.predictor_sampling for row in rows]
        return (sampler.plan(first, self._seen.shape[1]), sampler.plan(rest, self._predictor.vocabulary)), prepared

    def _fill_slot(self, sequence: TalkerSequence) -> None:
        sampler.reset(self._seen, sequence.slot, sequence.tokens)
        self._seeds[sequence.slot] = sequence.seed
        self._settings[sequence.slot] = (
            sampler.settings([sequence.sampling, sequence.predictor_sampling]).numpy().ravel()
        )

    def embed_decode(self, plan: Plan, prepared: Sequence[Tensor]) -> Tensor:
        slots, _, _, text, _ = prepared[0].unbind(1)
        if not self._eager:
            self._frames[slots] = self._complete(plan, self._kept[slots], self._first_codes[slots], prepared)
        return self._kept[slots] + self._family.embed_text(text)

    def sample(self, plan: Plan, hidden: Tensor, prepared: Sequence[Tensor]) -> Sequence[Tensor]:
        """Returns the first codes, and the frames that the step has completed."""
        slots, codes = prepared[0][:, 0], self._first(plan, hidden, prepared)
        if self._eager and not (self._may_read and self._is_end[codes].all()):  # the end code needs no frame
            return codes, self._complete(plan, hidden, codes, prepared)
        self._kept[slots], self._first_codes[slots] = hidden, codes
        return codes, self._frames[slots]

    def accept(self, row: Row, sampled: Sequence[Any]) -> None:
        sequence, (code, frame) = row.sequence, sampled
        if not self._eager and not row.is_prefill:
            self._send(sequence, frame)
        if sequence.reason:
            return
        if code == self._family.end_code:
            sequence.reason, sequence.finished = "stop", True
            return
        sequence.tokens.append(code)
        if self._eager:
            self._send(sequence, frame)

    def extra(self, rows: list[Row], sampled: Sequence[Tensor]) -> Extra | None:
        """Launches first audio, for the rows whose first frame this step completes."""
        drawn = 0 if self._eager else 1
        firsts = {
            index: row.sequence
            for index, row in enumerate(rows)
            if not row.sequence.frames and row.sequence.wants_first_audio and row.sequence.drawn == drawn
        }
        if not firsts or not self.first_audio:
            return None
        first_audio = self.first_audio

        def send(sounds: Tensor) -> None:
            for sequence, samples in zip(firsts.values(), sounds.numpy(), strict=True):
                if sequence.frames and not sequence.removed:
                    first_audio.send(sequence.job, samples)

        return Extra(first_audio.launch(sampled[1][:, self.marks :], list(firsts)), send)

    def codes(self, sequence: TalkerSequence) -> list[int] | None:
        frame, sequence.fresh_frame = sequence.fresh_frame, None
        return frame and frame[self.marks :]

    def has_ended(self, sequence: TalkerSequence) -> bool:
        """Returns True if its last frame ends the speech."""
        return bool(sequence.frames and self._family.ending(sequence.frames[-1][0].tolist()))

    def _first(self, plan: Plan, hidden: Tensor, prepared: Sequence[Tensor]) -> Tensor:
        (slots, keys, _, _, may_end), settings = prepared[0].unbind(1), prepared[1][:, :4]
        logits = sampler.penalise(self._family.logits(hidden).float(), self._seen[slots], settings)
        logits = logits.masked_fill(self._is_special & ~(self._is_end & may_end.bool()[:, None]), -torch.inf)
        codes = sampler.pick(logits, plan[0], settings, keys)
        sampler.mark(self._seen, slots, codes)
        return codes

    def _complete(self, plan: Plan, hidden: Tensor, first: Tensor, prepared: Sequence[Tensor]) -> Tensor:
        """Runs multi-token prediction. Each frame's summed embedding stays in its slot."""
        slots, _, keys, _, _ = prepared[0].unbind(1)
        frames = self._predictor(hidden, first, plan[1], prepared[1][:, 4:], keys)
        self._kept[slots] = self._predictor.embed(frames)
        return frames

    def _send(self, sequence: TalkerSequence, frame: list[int]) -> None:
        if (ending := self._family.ending(frame)) != "before":
            sequence.frames.append(np.array(frame, self.frame_dtype, ndmin=2))
            sequence.fresh_frame = frame
            sequence.on_frame(sequence)
        if ending or len(sequence.frames) >= sequence.limit:
            sequence.reason, sequence.finished = "stop" if ending else "length", True
