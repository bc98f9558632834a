"""The code predictor, for multi-token prediction: from a frame's first code, its other codes."""

from collections.abc import Callable, Sequence
from functools import partial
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
Predict = Callable[[Tensor, sampler.SamplingPlan, Tensor, Tensor], list[Tensor]]  # from x, plan, settings and keys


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
        positions = blocks_for(self.codebooks) * BLOCK if weights.bits else self.codebooks
        shape = (config.num_hidden_layers, max_batch, positions, 2 * config.num_key_value_heads, config.head_dim)
        cache = torch.empty(shape, dtype=weights.dtype, device=weights.device)
        parts = _passes(weights, config, variant, heads, cache), embeddings[1:-1], narrow
        self._predict = _as_one_call(*parts, max_batch, config.hidden_size) if weights.bits else _pass_by_pass(*parts)
        self._embeddings, self._narrow = embeddings, narrow

    def embed(self, codes: Tensor) -> Tensor:
        """Returns the summed embedding of each frame of [frames, codebooks]."""
        codes = upload(codes, self._embeddings[0].table.device)
        return torch.stack([embed(column) for embed, column in zip(self._embeddings, codes.T, strict=True)]).sum(0)

    def __call__(
        self, hidden: Tensor, first: Tensor, plan: sampler.SamplingPlan, settings: Tensor, keys: Tensor
    ) -> Tensor:
        """Returns whole frames, [rows, codebooks]."""
        x = self._narrow(torch.stack([hidden, self._embeddings[0](first)], 1).flatten(0, 1))
        return torch.stack([first, *self._predict(x, plan, settings, keys)], 1)


def _spans(codebooks: int) -> list[slice]:
    """Returns the positions of each pass."""
    return [slice(0, 2), *(slice(at, at + 1) for at in range(2, codebooks))]


def _positions(rows: int, span: slice, device: torch.device) -> Tensor:
    return torch.arange(span.start, span.stop, device=device).repeat(rows)[:, None].expand(-1, 3)


def _passes(
    weights: Weights, config: DecoderConfig, variant: Variant, heads: Sequence[Tensor], cache: Tensor
) -> list[Kernel]:
    """Returns one frame's passes. Each takes its inputs, and gives a code's logits.

    The first pass takes two positions of each row, and the others one. Their KV cache lasts for the frame.
    """
    decoder = Decoder(weights, config, variant)
    most, codebooks = cache.shape[1], len(heads) + 1
    attention_for = _on_cpu_kernels if weights.bits else _on_triton if weights.triton else _on_torch

    def make_pass(group: int, span: slice) -> Kernel:
        head, new = linear(weights, heads[group]), span.stop - span.start
        (cos, sin), attention = decoder.rotary(_positions(most, span, weights.device)), attention_for(cache, span)

        def run(x: Tensor) -> Tensor:
            (output,) = decoder(x, (cos[: len(x)], sin[: len(x)]), attention)
            last = output[new - 1 :: new]
            return head(last if weights.bits else last.contiguous())  # the CPU kernels' program may make no copy

        return run

    return [make_pass(*pair) for pair in enumerate(_spans(codebooks))]


def _predict(passes: Sequence[Kernel], inputs: Sequence[Kernel], pick: Pick, x: Tensor) -> list[Tensor]:
    """Returns the codes after the first. `inputs` turn each code but the last into the next pass's input."""
    codes = [pick(passes[0](x), 2)]
    for draw, (run, embed) in enumerate(zip(passes[1:], inputs, strict=True), 3):
        codes.append(pick(run(embed(codes[-1])), draw))
    return codes


def _pass_by_pass(passes: Sequence[Kernel], tables: Sequence[EmbeddingTable], narrow: Kernel) -> Predict:
    inputs: list[Kernel] = [partial(lambda table, ids: narrow(table(ids)), table) for table in tables]
    return lambda x, plan, settings, keys: _predict(
        passes, inputs, lambda logits, draw: sampler.pick(logits, plan, settings, keys, draw=draw), x
    )


def _as_one_call(
    passes: Sequence[Kernel], tables: Sequence[EmbeddingTable], narrow: Kernel, most: int, width: int
) -> Predict:
    """On the CPU kernels, all the passes and their sampling are one program. The tables are narrowed beforehand."""
    from ..layers.cpu.launch import Program
    from ..layers.cpu.pointwise import Embedding
    from ..layers.cpu.sampling import draw_ids

    inputs = [Embedding(table.table if narrow is _unchanged else narrow(table.table.float())) for table in tables]

    def frame(keys: Tensor, settings: Tensor, x: Tensor) -> list[Tensor]:
        return _predict(
            passes, inputs, lambda logits, draw: draw_ids(logits, settings, keys, draw, sampler.GREEDY_BELOW), x
        )

    program = Program(frame, torch.empty(most, dtype=torch.int64), torch.empty(most, 4), torch.empty(2 * most, width))
    return lambda x, _, settings, keys: program(keys, settings, x)


def _store(cache: Tensor, span: slice, keys_values: Tensor) -> Tensor:
    """Returns the histories of the rows in use."""
    by_row = torch.unflatten(keys_values, 0, (-1, span.stop - span.start))
    cache[: len(by_row), span] = by_row
    return cache[: len(by_row), : span.stop]


def _cached(cache: Tensor, span: slice, layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
    history = _store(cache[layer], span, keys_values)
    mask = None if span.start else torch.ones(span.stop, span.stop, dtype=torch.bool, device=cache.device).tril()
    return attend(torch.unflatten(queries, 0, (len(history), -1)), history, mask)


def _on_torch(cache: Tensor, span: slice) -> Attend:
    return partial(_cached, cache, span)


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
