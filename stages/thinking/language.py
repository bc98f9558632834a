"""A language model on the native engine."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..contract import Job
from ..engine import sampler, sequence
from ..engine.model import Model
from ..engine.replay import Replay
from ..engine.sampler import Plan, Sampling
from ..models.checkpoint import Weights
from ..models.config import DecoderConfig
from ..models.decoder import Decoder
from ..models.kernels import Embedding, linear
from ..options import EngineOptions
from ..request import Request
from .family import family_of
from .reply import HiddenFeed, Reply


@dataclass(frozen=True)
class Insert:
    """Consecutive prompt positions whose input is given, and not looked up."""

    start: int
    embeds: Tensor  # [length, width]
    digest: bytes
    additions: Tensor | None = None  # [layers, length, width]

    def overlap(self, start: int, end: int) -> tuple[slice, slice] | None:
        """The positions that it shares with a span: within the span, and within itself."""
        low, high = max(start, self.start), min(end, self.start + len(self.embeds))
        return (slice(low - start, high - start), slice(low - self.start, high - self.start)) if low < high else None


@dataclass(eq=False, kw_only=True)
class Thought(sequence.Sequence):
    prompt: list[int]
    has_ids: bool = True  # False for `prompt_embeds`, where `prompt` is all zeros
    inserts: list[Insert] = field(default_factory=list)
    sampling: Sampling
    logprobs: int | None = None
    reply: Reply | None = None  # None while warming up
    feed: HiddenFeed | None = None

    def ids(self, start: int, end: int) -> list[int]:
        skip = len(self.prompt)
        return self.prompt[start:end] + self.tokens[max(0, start - skip) : max(0, end - skip)]

    @property
    def reusable(self) -> int:
        # The cache holds keys and values, not hidden states.
        return self.feed.published if self.feed and self.feed.wants(self.length) else self.length - 1

    def fingerprint(self, start: int, end: int) -> bytes:
        salt = [] if start else [repr(self.job.request.cache_salt).encode()]
        media = [insert.digest for insert in self.inserts if insert.overlap(start, end)]
        return b"".join([np.array(self.ids(start, end), np.int64).tobytes(), *media, *salt])


Row = sequence.Row[Thought]


class LanguageModel(Model[Thought]):
    def __init__(self, weights: Weights, options: EngineOptions) -> None:
        family = family_of(weights.checkpoint)
        config = weights.checkpoint.section(family.section, DecoderConfig)
        weights, shape = weights / family.prefix, (config.vocab_size, config.hidden_size)
        # The largest tensors come first, while there is room for their pages in the file beside their copies.
        self._embedding = Embedding(weights, weights.stored("model.embed_tokens.weight", *shape))
        if config.tie_word_embeddings:
            self._head = self._embedding.as_head(weights)
        else:
            self._head = linear(weights, weights.stored("lm_head.weight", *shape))
        self._decoder = Decoder(weights / "model", config, family.variant)
        # The tokens that each slot has seen. The last row is for padding.
        self._seen = torch.zeros(options.max_batch + 1, config.vocab_size, dtype=torch.bool, device=weights.device)
        padding = [
            torch.zeros(config.hidden_size, dtype=weights.dtype),
            sampler.settings([Sampling()])[0],
            torch.tensor(0),
            torch.tensor(options.max_batch),
        ]
        self._replay = Replay(self._sample, padding, weights.device, options)

    @property
    def decoder(self) -> Decoder:
        return self._decoder

    def example(self, length: int) -> Thought:
        job = Job(request=Request(), params=None, seed=0, wanted=frozenset())
        return Thought(job=job, input_length=length, prompt=[0] * length, sampling=Sampling(1, 0, 0.9, 1.1), logprobs=1)

    def embed(self, row: Row) -> Tensor:
        x = self._embedding(torch.tensor(row.sequence.ids(row.computed, row.end)))
        for insert in row.sequence.inserts:
            if overlap := insert.overlap(row.computed, row.end):
                x[overlap[0]] = insert.embeds[overlap[1]]
        return x

    def additions(self, row: Row) -> Tensor | None:
        total = None
        for insert in row.sequence.inserts:
            if insert.additions is not None and (overlap := insert.overlap(row.computed, row.end)):
                layers, _, width = insert.additions.shape
                total = insert.additions.new_zeros(layers, row.span, width) if total is None else total
                total[:, overlap[0]] = insert.additions[:, overlap[1]]
        return total

    def before(self, cohort: list[Thought]) -> Tensor:
        return self._embedding(torch.tensor([thought.tokens[-1] for thought in cohort]))

    def layers_wanted(self, row: Row) -> Collection[int]:
        feed = row.sequence.feed
        return feed.layers if feed and feed.wants(row.end) else ()

    def observe(self, row: Row, layers: list[int], states: Tensor) -> None:
        assert row.sequence.feed
        row.sequence.feed.publish(row.computed, layers, states)

    def after(self, rows: list[Row], hidden: Tensor) -> None:
        thoughts = [row.sequence for row in rows]
        for row, thought in zip(rows, thoughts, strict=True):
            if row.is_prefill and thought.sampling.repetition_penalty != 1:
                self._seen[thought.slot] = False
                self._seen[thought.slot, [*(thought.prompt if thought.has_ids else ()), *thought.tokens]] = True
        settings = [thought.sampling for thought in thoughts]
        top = max((thought.logprobs for thought in thoughts if thought.logprobs is not None), default=None)
        keys = torch.tensor([sampler.noise_key(thought.job.seed, len(thought.tokens)) for thought in thoughts])
        slots = torch.tensor([thought.slot for thought in thoughts])
        variant = sampler.plan(settings, self._seen.shape[1]), top
        outputs = self._replay(variant, hidden, sampler.settings(settings), keys, slots)
        for thought, ids, values in zip(thoughts, *(output.view.tolist() for output in outputs), strict=True):
            thought.tokens.append(ids[0])
            if thought.reply:
                count = thought.logprobs
                thought.reply.push(ids[0], None if count is None else dict(zip(ids[: count + 1], values, strict=False)))
                thought.finished = thought.reply.reason is not None

    def _sample(
        self, variant: tuple[Plan, int | None], hidden: Tensor, settings: Tensor, keys: Tensor, slots: Tensor
    ) -> Sequence[Tensor]:
        """The sampled id, then the likeliest ids, and their log-probabilities before temperature and penalty."""
        plan, top = variant
        logits = self._head(hidden).float()
        scores = sampler.penalise(logits, self._seen[slots], settings) if plan.penalised else logits
        ids = sampler.pick(scores, plan, settings, keys)[:, None]
        if plan.penalised:
            sampler.mark(self._seen, slots, ids[:, 0])
        if top is None:
            return ids, logits[:, :0]
        ids = torch.cat([ids, logits.topk(top).indices], 1)
        return ids, logits.log_softmax(-1).gather(1, ids)
