"""The talker as a model on the engine: one frame loop for both families, with eager or deferred prediction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..contract import FinishReason, Job
from ..engine import sampler, sequence
from ..engine.model import Model
from ..engine.replay import Replay, own
from ..engine.sampler import Plan, Sampling
from ..models.checkpoint import Weights
from ..models.decoder import Decoder, Variant
from ..models.kernels import Embedding, Kernel, load_linear
from ..payloads import Array
from ..request import Request
from ..talker import TalkerOptions
from .layouts import Layout
from .predictor import Predictor
from .scripts import NONE, Prefill

_SPECIAL_IDS = 1024  # at the top of the talker's vocabulary


@dataclass(eq=False, kw_only=True)
class Utterance(sequence.Sequence):
    """Its `tokens` are first codes. With deferred prediction, the last may not have its frame yet."""

    prefill: Prefill
    text_for: Callable[[int], int | None]
    limit: Callable[[], int]
    on_frame: Callable[["Utterance"], None]
    sampling: Sampling
    predictor_sampling: Sampling
    frames: list[Array] = field(default_factory=list)
    kept: int = 0  # the count of tokens for which its slot holds the last one's sum, or hidden state
    dropped: int = 0  # the count of tokens that it had when it was last preempted
    reason: FinishReason | None = None
    fresh_frame: Array | None = None  # for the probe

    @property
    def starved(self) -> bool:
        # A dropped code still counts: drawing it again, only to wait again, would keep others from the slot.
        drawn = max(len(self.tokens), self.dropped)
        return drawn > 0 and self.text_for(drawn - 1) is None

    @property
    def runnable(self) -> bool:
        return not self.reason and super().runnable

    def preempted(self) -> None:
        self.dropped = max(len(self.tokens), self.dropped)
        del self.tokens[len(self.frames) :]  # the same draw makes that code again
        self.kept = 0


Row = sequence.Row[Utterance]


class SpeechModel(Model[Utterance]):
    def __init__(self, weights: Weights, layout: Layout, options: TalkerOptions) -> None:
        config, talker, slots = layout.decoder, weights / "talker", options.max_batch
        width, size, device = config.hidden_size, config.vocab_size, weights.device
        self._layout, self._eager = layout, options.mtp == "eager"
        # The largest tensor comes first, while there is room for its pages in the file beside its copy.
        self._text_embedding = Embedding(weights, weights.stored(layout.text_table, *layout.text_shape))
        self._decoder = Decoder(talker / "model", config, Variant())
        self._project_text = _projection(talker / "text_projection", layout)
        self._project_hidden = _projection(talker / "hidden_projection", layout) if layout.is_omni else None
        self._embedding = Embedding(weights, talker.stored("model.codec_embedding.weight", size, width))
        self._head = load_linear(talker, width, {"codec_head": size})
        self._predictor = Predictor(talker / "code_predictor", layout, self._embedding)

        ids = torch.arange(size, device=device)
        self._is_end = ids == layout.talker.codec_eos_token_id
        self._is_special = ids >= size - _SPECIAL_IDS
        # By slot, with a last row for padding: the first codes so far, and what the next decode step starts from.
        self._seen = torch.zeros(slots + 1, size, dtype=torch.bool, device=device)
        self._kept = torch.zeros(slots + 1, width, dtype=weights.dtype, device=device)
        common = [sampler.settings([Sampling()])[0], torch.tensor(0), torch.tensor(slots)]
        hidden = torch.zeros(width, dtype=weights.dtype)
        self._first = Replay(self._first_step, [*common, hidden, torch.tensor(True)], device, options)
        self._rest = Replay(self._predictor_step, [*common, torch.tensor(0)], device, options)

    @property
    def decoder(self) -> Decoder:
        return self._decoder

    def example(self, length: int) -> Utterance:
        return Utterance(
            job=Job(request=Request(), params=None, seed=0, wanted=frozenset()),
            input_length=length,
            prefill=Prefill(np.zeros((length, 2), np.int64)),
            text_for=lambda _: 0,
            limit=lambda: 3,
            on_frame=lambda _: None,
            sampling=self._layout.sampling,
            predictor_sampling=self._layout.predictor_sampling,
        )

    def embed(self, row: Row) -> Tensor:
        utterance, prefill, parts = row.sequence, row.sequence.prefill, []
        if len(rows := prefill.rows[row.computed : row.end]):
            x = self._text(rows[:, 0].tolist())
            if prefill.heard is not None and prefill.states is not None and self._project_hidden:
                inside = np.flatnonzero((prefill.heard >= row.computed) & (prefill.heard < row.end))
                if len(inside):
                    x[prefill.heard[inside] - row.computed] = self._project_hidden(prefill.states[inside].to(x))
            coded = np.flatnonzero(rows[:, 1] != NONE)
            x[coded] += self._embedding(torch.from_numpy(rows[coded, 1]))
            parts.append(x)
        if frames := range(max(0, row.computed - utterance.input_length), row.end - utterance.input_length):
            codes = torch.from_numpy(np.array(utterance.frames[frames.start : frames.stop]))
            parts.append(self._predictor.embed(codes) + self._text([utterance.text_for(frame) for frame in frames]))
        return torch.cat(parts)

    def before(self, cohort: list[Utterance]) -> Tensor:
        for utterance in cohort:
            if not utterance.tokens or utterance.kept != len(utterance.tokens):
                raise RuntimeError(f"request {utterance.job.request.id} is decoding, but its slot holds no frame")
        if not self._eager:
            self._complete_frames(cohort)
        text = self._text([utterance.text_for(len(utterance.tokens) - 1) for utterance in cohort])
        return self._kept[[utterance.slot for utterance in cohort]] + text

    def after(self, rows: list[Row], hidden: Tensor) -> None:
        utterances = [row.sequence for row in rows]
        for row in rows:
            if row.is_prefill:
                self._seen[row.sequence.slot] = False
                self._seen[row.sequence.slot, row.sequence.tokens] = True
        settings = [utterance.sampling for utterance in utterances]
        may_end = torch.tensor([len(utterance.tokens) >= self._layout.fewest_frames for utterance in utterances])
        plan = sampler.plan(settings, self._layout.decoder.vocab_size)
        (codes,) = self._first(plan, *_draws(utterances, settings), hidden, may_end)
        for utterance, code in zip(utterances, codes.view.tolist(), strict=True):
            if code == self._layout.talker.codec_eos_token_id:
                utterance.reason = "stop"
            else:
                utterance.tokens.append(code)
                utterance.kept = len(utterance.tokens)
        if self._eager and (speaking := [utterance for utterance in utterances if not utterance.reason]):
            self._complete_frames(speaking)

    def codes(self, sequence: Utterance) -> list[int] | None:
        frame, sequence.fresh_frame = sequence.fresh_frame, None
        return None if frame is None else list(frame.tolist())

    def _text(self, ids: Sequence[int | None]) -> Tensor:
        return self._project_text(self._text_embedding(torch.tensor(ids)))

    def _complete_frames(self, utterances: list[Utterance]) -> None:
        settings = [utterance.predictor_sampling for utterance in utterances]
        first = torch.tensor([utterance.tokens[-1] for utterance in utterances])
        (frames,) = self._rest(
            sampler.plan(settings, self._layout.predictor.vocab_size), *_draws(utterances, settings), first
        )
        for utterance, frame in zip(utterances, own(frames).numpy(), strict=True):
            utterance.frames.append(frame)
            utterance.fresh_frame = frame
            utterance.on_frame(utterance)
            if len(utterance.frames) >= utterance.limit():
                utterance.reason, utterance.finished = "length", True

    def _first_step(
        self, plan: Plan, settings: Tensor, keys: Tensor, slots: Tensor, hidden: Tensor, may_end: Tensor
    ) -> Sequence[Tensor]:
        logits = sampler.penalise(self._head(hidden).float(), self._seen[slots], settings)
        logits = logits.masked_fill(self._is_special & ~(self._is_end & may_end[:, None]), -torch.inf)
        codes = sampler.pick(logits, plan, settings, keys)
        sampler.mark(self._seen, slots, codes)
        self._kept[slots] = hidden
        return [codes]

    def _predictor_step(
        self, plan: Plan, settings: Tensor, keys: Tensor, slots: Tensor, first: Tensor
    ) -> Sequence[Tensor]:
        frames = self._predictor(self._kept[slots], first, plan, settings, keys)
        self._kept[slots] = self._predictor.embed(frames)
        return [frames]


def _draws(utterances: list[Utterance], settings: list[Sampling]) -> tuple[Tensor, Tensor, Tensor]:
    """The settings, the noise keys of the frame being made, and the slots."""
    keys = [sampler.noise_key(utterance.job.seed, len(utterance.frames)) for utterance in utterances]
    return sampler.settings(settings), torch.tensor(keys), torch.tensor([utterance.slot for utterance in utterances])


def _projection(weights: Weights, layout: Layout) -> Kernel:
    first = load_linear(weights, layout.text_shape[1], {"linear_fc1": layout.projection_width}, bias=True)
    second = load_linear(weights, layout.projection_width, {"linear_fc2": layout.decoder.hidden_size}, bias=True)
    return lambda x: second(F.silu(first(x)))
