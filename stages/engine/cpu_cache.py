"""The paged KV cache for a quantised decoder on a CPU. All of the decoder's layers are one call of the CPU kernels."""

import math
from collections.abc import Sequence

import torch
from cachetools import LRUCache
from torch import Tensor

from ..layers.cpu.attention import paged_attention
from ..layers.cpu.launch import Program
from ..layers.cpu.memory import aligned_bytes
from ..layers.decoder import Decoder
from .paged_cache import PagedCache
from .sequence import POSITION_STEP

_MOST_TOKENS = 320  # of one call: the default prefill chunk, and decode rows beside it. A longer step takes several.
_MOST_PROGRAMS = 4  # each set of hidden layers that is asked for has its own, with its own buffers


class CpuPagedCache(PagedCache):
    def __init__(self, decoder: Decoder, blocks: int, slots: int, context: int) -> None:
        super().__init__(decoder, blocks, slots, context)
        self._programs: LRUCache[tuple[int, ...], Program] = LRUCache(_MOST_PROGRAMS)
        self._programs[()] = self._capture(())

    def _allocate(self, shape: tuple[int, ...]) -> Tensor:
        return aligned_bytes(4 * math.prod(shape)).view(torch.float32).view(shape)

    def forward(
        self, x: Tensor, shape: int, layout: Sequence[Tensor], capture: Sequence[int], additions: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        assert additions is None
        (lines,), layers = layout, tuple(capture)
        self._enter_blocks(lines)
        if layers not in self._programs:
            self._programs[layers] = self._capture(layers)
        inputs = x, *self._decoder.rotary(lines[:, :3] * POSITION_STEP), lines[:, 6:8]
        hidden, states = torch.empty_like(x), x.new_empty(len(x), len(layers), x.shape[1])
        for start in range(0, len(x), _MOST_TOKENS):
            part = slice(start, start + _MOST_TOKENS)
            hidden[part], *captured = self._programs[layers](*(tensor[part] for tensor in inputs))
            if captured:
                states[part] = torch.stack(captured, 1)
        return hidden, states

    def _capture(self, layers: tuple[int, ...]) -> Program:
        def step(x: Tensor, cos: Tensor, sin: Tensor, lines: Tensor) -> Sequence[Tensor]:
            def attend(layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
                cache, window = self._by_block[layer], self._windows[layer]
                return paged_attention(queries, keys_values, cache, self._tables, lines, window)

            return self._decoder(x, (cos, sin), attend, layers)

        config = self._decoder.config
        x, factors = torch.empty(_MOST_TOKENS, config.hidden_size), torch.empty(_MOST_TOKENS, 1, config.head_dim)
        return Program(step, x, factors, factors, torch.empty(_MOST_TOKENS, 2, dtype=torch.int64))
