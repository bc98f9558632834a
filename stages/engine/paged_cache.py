"""The KV cache for paged attention. Lengths and block tables are data, so one graph serves every length."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..layers.decoder import Decoder
from .block_pool import BLOCK, SCRATCH, blocks_for
from .kv_cache import KVCache
from .sequence import POSITION_STEP, Row
from .transfers import staged


class PagedCache(KVCache):
    """Its layout is one table, with a line for each token:

    its three positions; where it is stored; the entry of the block tables that covers it, and that entry's block;
    and its tile, as `paged_attention` takes it. The block tables stay on the device, with a row for each slot. So a
    step uploads nothing that grows with a history.
    """

    decode_shape, prefill_shape = 1, 8  # the most tokens in a tile

    def __init__(self, decoder: Decoder, blocks: int, slots: int, context: int) -> None:
        super().__init__(decoder, blocks)
        self._width = blocks_for(context)
        self._tables = torch.full((slots + 1, self._width), SCRATCH, device=decoder.device)  # the last is for padding
        self.padding = [torch.tensor([0, 0, 0, SCRATCH * BLOCK, slots * self._width, SCRATCH, slots, 1, 1])]

    def clear(self, blocks: list[int]) -> None:
        """The kernel reads nothing past a history's end."""

    def describe(self, rows: Sequence[Row[Any]], decode_step: bool) -> tuple[int, list[Tensor]]:
        most, lines = self.decode_shape if decode_step else self.prefill_shape, []
        for row in rows:
            slot, table = row.sequence.slot, row.sequence.block_table
            if row.is_prefill and row.computed:  # blocks from the prefix cache, which no token of its own will enter
                blocks = staged(torch.tensor(table), self._tables.device)
                self._tables[slot, : len(table)].copy_(blocks, non_blocking=True)
            for at in range(row.computed, row.end):
                block, count = table[at // BLOCK], 0 if (at - row.computed) % most else min(most, row.end - at)
                place = block * BLOCK + at % BLOCK, slot * self._width + at // BLOCK, block
                lines.append((*row.sequence.position(at), *place, slot, at + 1, count))
        return most, [torch.from_numpy(np.array(lines, np.int64))]

    def forward(
        self, x: Tensor, shape: int, layout: Sequence[Tensor], capture: Sequence[int], additions: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        from ..layers.gpu.attention import paged_attention

        (lines,) = layout
        self._enter_blocks(lines)

        def attend(layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
            self._by_position[layer].index_copy_(0, lines[:, 3], keys_values)
            window = self._windows[layer]
            return paged_attention(queries, self._by_block[layer], self._tables, lines[:, 6:], shape, window)

        return self._decoder(x, self._decoder.rotary(lines[:, :3] * POSITION_STEP), attend, capture, additions)

    def _enter_blocks(self, lines: Tensor) -> None:
        self._tables.view(-1).index_copy_(0, lines[:, 4], lines[:, 5])
