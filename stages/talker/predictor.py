"""The code predictor, for multi-token prediction: from a frame's first code, its other codes."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from ..engine import sampler
from ..layers.attention import attend
from ..layers.config import DecoderConfig
from ..layers.decoder import Attend, Decoder, History, Variant
from ..layers.kernels import EmbeddingTable, Kernel, linear
from ..loading.checkpoint import Weights

# For a count of rows, one frame's passes: each takes its inputs, and gives a code's logits. The first pass takes two
# positions of each row, and the others one. Their KV cache lasts for the frame.
Passes = Callable[[int], Sequence[Kernel]]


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
        narrow: Kernel = lambda x: x,
    ) -> None:
        """`embeddings` has a table for each codebook, at the talker's width, and `narrow` takes that to this decoder's.
        `heads` has a stored [codes, width] for each codebook but the first."""
        self.codebooks, self.vocabulary = len(embeddings), config.vocab_size
        shape = (config.num_hidden_layers, max_batch, self.codebooks, 2 * config.num_key_value_heads, config.head_dim)
        cache = torch.empty(shape, dtype=weights.dtype, device=weights.device)
        self._passes = (_rounded_passes if weights.bits else _exact_passes)(weights, config, variant, heads, cache)
        self._embeddings, self._narrow = embeddings, narrow

    def embed(self, codes: Tensor) -> Tensor:
        """The summed embedding of each frame of [frames, codebooks]."""
        return torch.stack([embed(column) for embed, column in zip(self._embeddings, codes.T, strict=True)]).sum(0)

    def __call__(
        self, hidden: Tensor, first: Tensor, plan: sampler.SamplingPlan, settings: Tensor, keys: Tensor
    ) -> Tensor:
        """Whole frames, [rows, codebooks]."""
        codes, x = [first], torch.stack([hidden, self._embeddings[0](first)], 1).flatten(0, 1)
        for end, run in enumerate(self._passes(len(hidden)), 2):
            codes.append(sampler.pick(run(self._narrow(x)), plan, settings, keys, draw=end))
            x = self._embeddings[end - 1](codes[-1])
        return torch.stack(codes, 1)


def _spans(codebooks: int) -> list[slice]:
    """The positions of each pass."""
    return [slice(0, 2), *(slice(at, at + 1) for at in range(2, codebooks))]


def _positions(rows: int, span: slice, device: torch.device) -> Tensor:
    return torch.arange(span.start, span.stop, device=device).repeat(rows)[:, None].expand(-1, 3)


def _exact_passes(
    weights: Weights, config: DecoderConfig, variant: Variant, heads: Sequence[Tensor], cache: Tensor
) -> Passes:
    decoder = Decoder(weights, config, variant)
    most, codebooks = cache.shape[1:3]

    def make_pass(group: int, span: slice) -> Kernel:
        head, new = linear(weights, heads[group]), span.stop - span.start
        cos, sin = decoder.rotary(_positions(most, span, weights.device))
        attention = _in_place(cache, span) if weights.triton else partial(_cached, cache, span)

        def run(x: Tensor) -> Tensor:
            output, _ = decoder(x, (cos[: len(x)], sin[: len(x)]), attention)
            return head(output[new - 1 :: new].contiguous())

        return run

    passes = [make_pass(*each) for each in enumerate(_spans(codebooks))]
    return lambda _: passes


def _store(cache: Tensor, span: slice, keys_values: Tensor) -> Tensor:
    """Returns the histories of the rows in use."""
    by_row = torch.unflatten(keys_values, 0, (-1, span.stop - span.start))
    cache[: len(by_row), span] = by_row
    return cache[: len(by_row), : span.stop]


def _cached(cache: Tensor, span: slice, layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
    history = _store(cache[layer], span, keys_values)
    mask = None if span.start else torch.ones(span.stop, span.stop, dtype=torch.bool, device=cache.device).tril()
    return attend(torch.unflatten(queries, 0, (len(history), -1)), history, mask)


def _in_place(cache: Tensor, span: slice) -> Attend:
    """Paged attention, where each row's frame is one block."""
    from ..layers.gpu.attention import paged_attention

    rows, new = range(cache.shape[1]), span.stop - span.start
    lines = [(row, at + 1, new * (at == span.start)) for row in rows for at in range(span.start, span.stop)]
    tables, tiles = torch.tensor(rows, device=cache.device)[:, None], torch.tensor(lines, device=cache.device)

    def run(layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
        _store(cache[layer], span, keys_values)
        return paged_attention(queries, cache[layer], tables, tiles, new, 0)

    return run


def _rounded_passes(
    weights: Weights, config: DecoderConfig, variant: Variant, heads: Sequence[Tensor], cache: Tensor
) -> Passes:
    """A pass is one call of ONNX Runtime, head included, on buffers that are bound once for each size of batch."""
    from ..layers.compiled import CompiledDecoder

    codebooks = cache.shape[2]
    decoder = CompiledDecoder(weights, config, variant, heads)

    @lru_cache(1)
    def passes(rows: int) -> list[Kernel]:
        slots, bound = torch.arange(rows * codebooks).view(rows, codebooks), []
        for head, span in enumerate(_spans(codebooks)):
            history = History(cache.flatten(1, 2), slots[:, span], slots[:, : span.stop], torch.full([rows], span.stop))
            bound.append(decoder.bind_head(_positions(rows, span, weights.device), history, head))
        return bound

    return passes
