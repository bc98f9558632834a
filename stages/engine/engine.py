"""The native engine's loop: it schedules a step, launches it, and hands its results to their sequences.

With overlap, step n + 1 is launched before the host waits for step n, so the GPU works while the host does.
"""

from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from ..contract import Gauges
from ..errors import SetupError
from ..inputs.lengths import reply_limit
from ..options import EngineOptions
from ..payloads import Probe
from . import memory
from .block_pool import BLOCK, blocks_for
from .model import Extra, Model
from .runner import ModelRunner
from .scheduler import Scheduler, row_rank
from .sequence import Row, S
from .transfers import Readback, view_of

_LONGEST_PROFILE = 2048  # positions, where prefill is not chunked


@dataclass(frozen=True)
class _Launched(Generic[S]):
    rows: list[Row[S]]  # as in the flat batch: decode first
    sampling: list[Row[S]]
    layers: list[int]
    probed: dict[S, tuple[int, int]]  # the slot and the prompt's length, of each that wants a probe
    extra: Extra | None
    results: Readback  # the hidden states, what was sampled, the extra, and for a probe the embeddings

    @property
    def is_awaited(self) -> bool:
        """True if the step samples only for sequences that have sent nothing yet."""
        return bool(self.sampling) and all(row.sequence.awaits_first for row in self.sampling)


class Engine(Generic[S]):
    def __init__(self, model: Model[S], options: EngineOptions, share: memory.MemoryShare) -> None:
        self._model, self._options, self._decoder = model, options, model.decoder
        self._device, self._steps, self._batch_size, self._overlap = model.decoder.device, 0, 0, False
        self._in_flight: _Launched[S] | None = None
        self.context = min(options.context or 2**31, model.decoder.config.context)
        try:
            blocks = self._size_cache(share)
            self._open(blocks, options.prefill_chunk or self.context * options.max_batch, options.prefix_cache)
            self._runner.capture()
        except (RuntimeError, MemoryError) as error:
            if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "allocate" not in str(error):
                raise
            raise SetupError(
                f"it ran out of memory ({error}). Lower `max_batch`, `prefill_chunk`, `memory_gib` or `cache_tokens`."
            ) from error
        self.context = min(self.context, blocks * BLOCK)
        automatic = self._device.type == "cuda" and self._decoder.triton
        self._overlap = automatic if options.overlap is None else options.overlap

    def fit(self, input_length: int, asked: int | None, name: str) -> int:
        """Returns the most tokens that a sequence may sample, and refuses one that could never fit."""
        return reply_limit(self.context, input_length, asked, name, "`memory_gib` or `cache_tokens`")

    def gauges(self) -> Gauges:
        blocks, queued = self.scheduler.blocks, sum(sequence.runnable for sequence in self.scheduler.waiting)
        return Gauges(self._batch_size, queued, 1 - blocks.available / blocks.count)

    @torch.inference_mode()
    def step(self) -> list[Row[S]] | None:
        """Returns the rows whose results have come, in order of rank. None means that there was nothing to do."""
        earlier, self._in_flight = self._in_flight, None
        # On an idle engine, a first token or frame leaves before the next launch. Under traffic, the GPU comes first.
        launched = None if earlier and earlier.is_awaited else self._launch()
        if self._overlap:
            self._in_flight = launched
        else:
            earlier = launched
        if earlier:
            return self._finish(earlier)
        return [] if launched else None

    def _launch(self) -> _Launched[S] | None:
        if not (rows := self.scheduler.schedule()):
            return None
        self._runner.kv_cache.clear(self.scheduler.blocks.fresh)
        self.scheduler.blocks.fresh.clear()
        sampling, wanted, probed = [], set[int](), {}
        for row in rows:
            sequence = row.sequence
            if not sequence.finished and (not row.is_prefill or row.end == sequence.length):
                sampling.append(row)
            if "probe" in sequence.job.wanted:
                probed[sequence] = sequence.slot, sequence.prompt_length
            if own := self._model.layers_wanted(row):
                wanted.update(own)
        layers = sorted(wanted)
        embeddings, states, sampled = self._runner.run(rows, sampling, tuple(layers))
        extra = self._model.extra(sampling, [*map(view_of, sampled)]) if sampling else None
        results = Readback([states, *sampled, *([extra.result] if extra else []), *([embeddings] if probed else [])])
        for row in rows:
            self.scheduler.advance(row)
        for row in sampling:
            row.sequence.pending += 1
        return _Launched(rows, sampling, layers, probed, extra, results)

    def _finish(self, step: _Launched[S]) -> list[Row[S]]:
        states, *sampled = step.results.wait()
        embeddings = sampled.pop() if step.probed else None
        extra = sampled.pop() if step.extra else None
        values = zip(*(tensor.tolist() for tensor in sampled), strict=True)
        draws = dict(zip([row.sequence for row in step.sampling], values, strict=True))
        self._steps, self._batch_size, rows, end = self._steps + 1, len(step.rows), [], 0
        for row in step.rows:
            sequence, end = row.sequence, end + row.end - row.computed
            # A row that ran ahead may belong to a sequence that has since ended, or been aborted.
            is_void = sequence.removed or sequence.job.done or row.end > sequence.length
            if (draw := draws.get(sequence)) is not None:
                sequence.pending -= 1
            if is_void:
                continue
            sequence.job.count_step()
            if step.layers and self._model.layers_wanted(row):
                self._model.observe(row, step.layers, states[end - row.span : end])
            if draw is not None:
                self._model.accept(row, draw)
                if sequence.slot < 0:
                    sequence.preempted()  # it was put off until now
            if embeddings is not None and sequence in step.probed:
                self._probe(row, *step.probed[sequence], embeddings[end - 1])
            rows.append(row)
        if step.extra and extra is not None:
            step.extra.accept(extra)
        return sorted(rows, key=row_rank)

    def _probe(self, row: Row[S], slot: int, prompt_length: int, embedding: Tensor) -> None:
        counts = (self._steps, self._batch_size, slot, prompt_length, row.computed, row.span)
        probe = Probe(*counts, row.is_prefill, embedding.float().numpy(), self._model.codes(row.sequence))
        row.sequence.job.emit("probe", probe)

    def _open(self, blocks: int, prefill_chunk: int, prefix_cache: bool) -> None:
        self._runner, self._steps = ModelRunner(self._model, self._options, blocks, self.context + 2), 0
        self.scheduler: Scheduler[S] = Scheduler(self._options.max_batch, blocks, prefill_chunk, prefix_cache)

    def _size_cache(self, share: memory.MemoryShare) -> int:
        options, working = self._options, 0
        if self._device.type != "meta":
            working = self._profile()
        if options.cache_tokens:
            return blocks_for(options.cache_tokens)
        budget = int(options.memory_gib * memory.GIB) if options.memory_gib else share.left()
        working *= 2 if self._decoder.triton and options.cuda_graphs else 1  # graphs have working memory of their own
        blocks = memory.blocks_within(budget - working, self._decoder, options.max_batch, self.context)
        if blocks < 1:
            raise SetupError(
                f"a step at the largest batch takes {working / memory.GIB:.3g} GiB of its {budget / memory.GIB:.3g} "
                "GiB, which leaves no cache. Lower `max_batch` or `prefill_chunk`, or raise `memory_gib` or `gpus`."
            )
        return blocks if options.memory_gib else min(blocks, share.useful_blocks(options.max_batch, self.context))

    def _profile(self) -> int:
        """Returns the working memory of the largest batch, which it runs on a cache that is then thrown away."""
        slots = self._options.max_batch
        length = max(1, min((self._options.prefill_chunk or _LONGEST_PROFILE) // slots, self.context - 2))
        self._open(slots * blocks_for(length + 2), slots * length, prefix_cache=False)
        for _ in range(slots):
            self.scheduler.add(self._model.example(length))

        def work() -> None:
            self.step()
            self.step()

        peak = memory.peak_bytes(self._device, work)
        del self._runner
        return peak
