"""A language model on the native engine."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher
from torch import Tensor

from ..contract import Job
from ..engine import sampler
from ..engine import sequence as engine
from ..engine.model import Model
from ..engine.sampler import Sampling, SamplingPlan
from ..layers.config import DecoderConfig
from ..layers.decoder import Decoder
from ..layers.kernels import EmbeddingTable, linear
from ..layers.uploads import upload
from ..loading.checkpoint import Weights
from ..options import EngineOptions, SamplingParams
from ..request import Request
from .family import family_of, native_variant, sampling_for
from .prompts import PromptEmbeds
from .reply import Reply

_TABLE, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(eq=False, kw_only=True)
class ThinkerSequence(engine.Sequence):
    prompt: list[int]
    has_ids: bool = True  # False for `prompt_embeds`, where `prompt` is all zeros
    inserts: list[PromptEmbeds] = field(default_factory=list)
    sampling: Sampling
    logprobs: int | None = None
    reply: Reply | None = None  # None while warming up

    def ids(self, start: int, end: int) -> list[int]:
        skip = len(self.prompt)
        return self.prompt[start:end] + self.tokens[max(0, start - skip) : max(0, end - skip)]

    @property
    def runs_ahead(self) -> bool:
        return self.reply is None or (self.drawn < self.reply.limit and not self.matcher)

    @property
    def matcher(self) -> LLMatcher | None:
        """Returns the matcher of the grammar that its next token must follow."""
        return self.reply.calls.matcher if self.reply and self.reply.calls else None

    @property
    def reusable(self) -> int:
        # The KV cache holds keys and values, not hidden states.
        return self.reply.feed.published if self.reply and self.reply.feed.wants(self.length) else self.length - 1

    def fingerprint(self, start: int, end: int) -> bytes:
        salt = [] if start else [repr(self.job.request.cache_salt).encode()]
        media = [insert.digest for insert in self.inserts if insert.overlap(start, end)]
        return b"".join([np.array(self.ids(start, end), np.int64).tobytes(), *media, *salt])


Row = engine.Row[ThinkerSequence]
Plan = tuple[SamplingPlan, int | None, bool]  # how many of the likeliest tokens to report, and if any row has a grammar


class ThinkerModel(Model[ThinkerSequence]):
    def __init__(self, weights: Weights, options: EngineOptions) -> None:
        family = family_of(weights.checkpoint)
        config = weights.checkpoint.section(family.section, DecoderConfig)
        weights = weights.quantized(options.quantization) / family.prefix
        shape = config.vocab_size, config.hidden_size
        tied = config.tie_word_embeddings
        if tied and weights.has(_HEAD) and weights.has(_TABLE):  # then the tensors are right, and not the config
            tied = torch.equal(weights.stored(_HEAD, *shape), weights.stored(_TABLE, *shape))
        table = _HEAD if tied and weights.has(_HEAD) else _TABLE
        # The largest tensors come first, while there is room for their pages in the file beside their copies.
        self._embedding = EmbeddingTable(weights, weights.stored(table, *shape))
        if tied:
            self._head = self._embedding.as_head(weights)
        else:
            self._head = linear(weights, weights.stored(_HEAD, *shape))
        self.decoder = Decoder(weights / "model", config, native_variant(weights.checkpoint))
        # By slot, with a last row for padding: the tokens so far, and the last of them.
        self._seen = torch.zeros(options.max_batch + 1, config.vocab_size, dtype=torch.bool, device=weights.device)
        self._banned = torch.zeros_like(self._seen)  # by a grammar, in this step
        self._last = torch.zeros(options.max_batch + 1, dtype=torch.int64, device=weights.device)
        self.padding = [torch.tensor([options.max_batch, 0]), sampler.settings([Sampling()])[0]]
        usual = [
            sampling_for(weights.checkpoint, SamplingParams(temperature=temperature)) for temperature in (None, 0, 1)
        ]
        self.usual_plans = [(sampler.plan([sampling], config.vocab_size), None, False) for sampling in usual]

    def example(self, length: int) -> ThinkerSequence:
        job = Job(request=Request(), params=None, seed=0, wanted=frozenset())
        return ThinkerSequence(
            job=job, input_length=length, prompt=[0] * length, sampling=Sampling(1, 0, 0.9, 1.1), logprobs=1
        )

    def embed_prefill(self, row: Row) -> Tensor:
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

    def layers_wanted(self, row: Row) -> Collection[int]:
        feed = row.sequence.reply.feed if row.sequence.reply else None
        return feed.layers if feed and feed.wants(row.end) and row.computed < feed.end else ()

    def observe(self, row: Row, layers: list[int], states: Tensor) -> None:
        assert row.sequence.reply
        row.sequence.reply.feed.publish(row.computed, layers, states)

    def prepare(self, rows: list[Row]) -> tuple[Plan, list[Tensor]]:
        """The tensors are each row's slot and noise key, and its sampling settings."""
        sequences = [row.sequence for row in rows]
        for row, sequence in zip(rows, sequences, strict=True):
            if row.is_prefill and sequence.sampling.repetition_penalty != 1:
                sampler.reset(
                    self._seen, sequence.slot, [*(sequence.prompt if sequence.has_ids else ()), *sequence.tokens]
                )
        settings = [sequence.sampling for sequence in sequences]
        top = max((sequence.logprobs for sequence in sequences if sequence.logprobs is not None), default=None)
        columns = [(sequence.slot, sequence.job.seed, sequence.drawn) for sequence in sequences]
        slots, seeds, drawn = np.array(columns, np.int64).T
        numbers = torch.from_numpy(np.stack([slots, sampler.noise_keys(seeds, drawn)], 1))
        if masked := any(sequence.matcher for sequence in sequences):
            for sequence in sequences:
                self._banned[sequence.slot].copy_(upload(self._ban(sequence.matcher), self._banned.device))
        return (sampler.plan(settings, self._seen.shape[1]), top, masked), [numbers, sampler.settings(settings)]

    def _ban(self, matcher: LLMatcher | None) -> Tensor:
        vocabulary = self._banned.shape[1]
        if matcher is None:
            return torch.zeros(vocabulary, dtype=torch.bool)
        allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), count=vocabulary, bitorder="little")
        return torch.from_numpy(allowed == 0)

    def embed_decode(self, plan: Plan, prepared: Sequence[Tensor]) -> Tensor:
        return self._embedding(self._last[prepared[0][:, 0]])

    def sample(self, plan: Plan, hidden: Tensor, prepared: Sequence[Tensor]) -> Sequence[Tensor]:
        """Returns the sampled id and the likeliest ids, and their log-probabilities before temperature and penalty."""
        (work, top, masked), (slots, keys), settings = plan, prepared[0].unbind(1), prepared[1]
        logits = self._head(hidden).float()
        scores = sampler.penalise(logits, self._seen[slots], settings) if work.penalised else logits
        if masked:
            scores = scores.masked_fill(self._banned[slots], -torch.inf)
        self._last[slots] = picked = sampler.pick(scores, work, settings, keys)
        if work.penalised:
            sampler.mark(self._seen, slots, picked)
        if top is None:
            return picked[:, None], logits[:, :0]
        ids = torch.cat([picked[:, None], logits.topk(top).indices], 1)
        return ids, logits.log_softmax(-1).gather(1, ids)

    def accept(self, row: Row, sampled: Sequence[Any]) -> None:
        sequence, (ids, values) = row.sequence, sampled
        sequence.tokens.append(ids[0])
        if sequence.reply:
            count = sequence.logprobs
            sequence.reply.push(ids[0], None if count is None else dict(zip(ids[: count + 1], values, strict=False)))
            sequence.finished = sequence.reply.reason is not None
