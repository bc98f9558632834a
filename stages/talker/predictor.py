"""The code predictor, for multi-token prediction: from a frame's first code, its other codes."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..engine import sampler
from ..engine.block_pool import BLOCK, blocks_for
from ..layers.attention import attend
from ..layers.config import DecoderConfig
from ..layers.decoder import Attend, Decoder, Variant
from ..layers.kernels import EmbeddingTable, Kernel, linear
from ..layers.uploads import upload
from ..loading.checkpoint import Weights

Pick = Callable[[Tensor, int], Tensor]  # from logits and the number of the draw, to codes
Embed = Callable[[int, Tensor], Tensor]  # from a codebook's number and its codes, to the next pass's input


def _unchanged(x: Tensor) -> Tensor:
    return x


class Predictor(Protocol):
    """What completes a frame from its first code."""

    codebooks: int
    vocabulary: int

    def embed(self, frames: Tensor, /) -> Tensor: ...

    def __call__(
        self, hidden: Tensor, first: Tensor, plan: sampler.SamplingPlan, settings: Tensor, keys: Tensor, /
    ) -> Tensor: ...


class OneCodebook:
    """The first code is the whole frame."""

    codebooks = vocabulary = 1

    def __init__(self, embed: Kernel, device: torch.device) -> None:
        self._embed, self._device = embed, device

    def embed(self, frames: Tensor) -> Tensor:
        return self._embed(upload(frames, self._device))

    def __call__(self, hidden: Tensor, first: Tensor, *_: object) -> Tensor:
        return first[:, None]


class CodePredictor:
    """A small decoder. It reads the talker's hidden state and then each code in turn, and has a head for each next."""

    def __init__(
        self,
        weights: Weights,
        config: DecoderConfig,
        variant: Variant,
        max_batch: int,
        *,
        embeddings: Sequence[EmbeddingTable],
        heads: Sequence[Tensor],
        narrow: Kernel = _unchanged,
    ) -> None:
        """`embeddings` has a table for each codebook, at the talker's width, and `narrow` takes that to this decoder's.
        `heads` has a stored [codes, width] for each codebook but the first."""
        self.codebooks, self.vocabulary = len(embeddings), config.vocab_size
        self._embeddings, self._narrow, self._decoder = embeddings, narrow, Decoder(weights, config, variant)
        positions = blocks_for(self.codebooks) * BLOCK if weights.bits else self.codebooks
        shape = (config.num_hidden_layers, max_batch, positions, 2 * config.num_key_value_heads, config.head_dim)
        self._cache = torch.empty(shape, dtype=weights.dtype, device=weights.device)  # it lasts for one frame
        spans = [slice(0, 2), *(slice(at, at + 1) for at in range(2, self.codebooks))]
        self._passes = [self._pass(span, linear(weights, head)) for span, head in zip(spans, heads, strict=True)]
        self._program = self._record(max_batch) if weights.bits else None

    def embed(self, codes: Tensor) -> Tensor:
        """Returns the summed embedding of each frame of [frames, codebooks]."""
        codes = upload(codes, self._embeddings[0].table.device)
        return torch.stack([embed(column) for embed, column in zip(self._embeddings, codes.T, strict=True)]).sum(0)

    def __call__(
        self, hidden: Tensor, first: Tensor, plan: sampler.SamplingPlan, settings: Tensor, keys: Tensor
    ) -> Tensor:
        """Returns whole frames, [rows, codebooks]."""
        x = self._narrow(torch.stack([hidden, self._embeddings[0](first)], 1).flatten(0, 1))
        if self._program:
            return torch.stack([first, *self._program(keys, settings, x)], 1)
        codes = self._predict(
            x,
            lambda logits, draw: sampler.pick(logits, plan, settings, keys, draw=draw),
            lambda book, ids: self._narrow(self._embeddings[book](ids)),
        )
        return torch.stack([first, *codes], 1)

    def _predict(self, x: Tensor, pick: Pick, embed: Embed) -> list[Tensor]:
        """Returns the codes after the first. The first pass takes two positions of each row, and the others one."""
        codes = [pick(self._passes[0](x), 2)]
        for book, run in enumerate(self._passes[1:], 1):
            codes.append(pick(run(embed(book, codes[-1])), book + 2))
        return codes

    def _pass(self, span: slice, head: Kernel) -> Kernel:
        """Returns a function from the inputs at these positions to the next code's logits."""
        decoder, new = self._decoder, span.stop - span.start
        positions = torch.arange(span.start, span.stop, device=decoder.device).repeat(self._cache.shape[1])
        cos, sin = decoder.rotary(positions[:, None].expand(-1, 3))
        attention_for = _on_cpu_kernels if decoder.bits else _on_triton if decoder.triton else _on_torch
        attention = attention_for(self._cache, span)

        def run(x: Tensor) -> Tensor:
            last = decoder(x, (cos[: len(x)], sin[: len(x)]), attention)[0][new - 1 :: new]
            return head(last if decoder.bits else last.contiguous())  # the CPU kernels' program may make no copy

        return run

    def _record(self, rows: int) -> Callable[..., list[Tensor]]:
        """Makes all the passes and their sampling one program of the CPU kernels. It narrows the tables beforehand."""
        from ..layers.cpu.launch import Program
        from ..layers.cpu.pointwise import Embedding
        from ..layers.cpu.sampling import draw_ids

        stored, narrow = (embedding.table for embedding in self._embeddings[1:-1]), self._narrow
        tables = [Embedding(table if narrow is _unchanged else narrow(table.float())) for table in stored]

        def frame(keys: Tensor, settings: Tensor, x: Tensor) -> list[Tensor]:
            return self._predict(
                x,
                lambda logits, draw: draw_ids(logits, settings, keys, draw, sampler.GREEDY_BELOW),
                lambda book, ids: tables[book - 1](ids),
            )

        x = torch.empty(2 * rows, self._decoder.config.hidden_size)
        return Program(frame, torch.empty(rows, dtype=torch.int64), torch.empty(rows, 4), x)


def _store(cache: Tensor, span: slice, keys_values: Tensor) -> Tensor:
    """Returns the histories of the rows in use."""
    by_row = torch.unflatten(keys_values, 0, (-1, span.stop - span.start))
    cache[: len(by_row), span] = by_row
    return cache[: len(by_row), : span.stop]


def _on_torch(cache: Tensor, span: slice) -> Attend:
    mask = None if span.start else torch.ones(span.stop, span.stop, dtype=torch.bool, device=cache.device).tril()

    def run(layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
        history = _store(cache[layer], span, keys_values)
        return attend(torch.unflatten(queries, 0, (len(history), -1)), history, mask)

    return run


def _on_triton(cache: Tensor, span: slice) -> Attend:
    """Returns paged attention, where each row's frame is one block."""
    from ..layers.gpu.attention import paged_attention

    rows, new = range(cache.shape[1]), span.stop - span.start
    lines = [(row, at + 1, new * (at == span.start)) for row in rows for at in range(span.start, span.stop)]
    tables, tiles = torch.tensor(rows, device=cache.device)[:, None], torch.tensor(lines, device=cache.device)

    def run(layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
        _store(cache[layer], span, keys_values)
        return paged_attention(queries, cache[layer], tables, tiles, new, 0)

    return run


def _on_cpu_kernels(cache: Tensor, span: slice) -> Attend:
    """Returns paged attention, where each row's frame has blocks of its own."""
    from ..layers.cpu.attention import paged_attention

    blocks = cache.view(len(cache), -1, BLOCK, *cache.shape[3:])
    tables = torch.arange(blocks.shape[1]).view(cache.shape[1], -1)
    lines = torch.tensor([(row, at + 1) for row in range(len(tables)) for at in range(span.start, span.stop)])
    return lambda layer, queries, new: paged_attention(queries, new, blocks[layer], tables, lines, 0)
