"""The paged KV cache. Lengths and block tables are data, so one graph serves every length."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..layers.decoder import Attend, Decoder
from ..layers.uploads import staged
from ..payloads import Array
from .block_pool import BLOCK, RESERVED, SCRATCH, blocks_for
from .sequence import POSITION_STEP, WHOLE_POSITION, Row


def position_bytes(decoder: Decoder) -> int:
    """Returns the size of one position's keys and values, in one layer."""
    return 2 * decoder.config.num_key_value_heads * decoder.config.head_dim * decoder.dtype.itemsize


class PagedCache:
    """Runs a decoder over the cache with Triton's attention. Its subclasses attend with other kernels.

    The block tables stay on the device, with a row for each slot. So a step uploads nothing that grows with a history.
    Its layout is one table, with a line for each token:

    | Columns | Hold |
    |---|---|
    | 0 to 2 | Its three rotary positions |
    | 3 | Where in the cache it is stored |
    | 4, 5 | The entry of the block tables that covers it, and that entry's block |
    | 6, 7 | Its slot, and the length of its history with itself |
    | 8 | How many tokens its tile has, as Triton's `paged_attention` takes it |
    """

    decode_shape, prefill_shape = 1, 8  # the most tokens in a tile

    def __init__(self, decoder: Decoder, blocks: int, slots: int, context: int) -> None:
        self._decoder, config = decoder, decoder.config
        shape = (config.num_hidden_layers, RESERVED + blocks, BLOCK, 2 * config.num_key_value_heads, config.head_dim)
        self._data = self._allocate(shape)
        self._by_block, self._by_position = list(self._data), list(self._data.flatten(1, 2))
        self._windows = [config.window(layer) for layer in range(config.num_hidden_layers)]
        self._width = blocks_for(context)
        self._tables = torch.full((slots + 1, self._width), SCRATCH, device=decoder.device)  # the last is for padding
        self.padding = [torch.tensor([0, 0, 0, SCRATCH * BLOCK, slots * self._width, SCRATCH, slots, 1, 1])]

    def _allocate(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=self._decoder.dtype, device=self._decoder.device)

    def clear(self, blocks: list[int]) -> None:
        """Readies blocks for another sequence. A kernel that reads nothing past a history's end needs nothing done."""

    def describe(self, rows: Sequence[Row[Any]], decode_step: bool) -> tuple[Hashable, list[Tensor]]:
        """Returns a step's shape, which picks its graph, and its layout on the host. Decode rows come first."""
        most, numbers = self.decode_shape if decode_step else self.prefill_shape, list[int]()
        for row in rows:
            if not row.is_prefill:
                sequence = row.sequence
                numbers += sequence.slot, row.computed, sequence.block_table[row.computed // BLOCK], sequence.shift
        slots, at, blocks, shifts = np.array(numbers, np.int64).reshape(-1, 4).T
        lines = [self._lines((at * WHOLE_POSITION + shifts)[:, None], slots, at, blocks, 1)]
        lines += [self._prefill_lines(row, most) for row in rows[len(slots) :]]
        return most, [torch.from_numpy(np.concatenate(lines))]

    def _prefill_lines(self, row: Row[Any], most: int) -> Array:
        sequence, at = row.sequence, np.arange(row.computed, row.end)
        table = np.array(sequence.block_table)
        if row.computed:  # blocks from the prefix cache, which no token of its own will enter
            blocks = staged(torch.from_numpy(table), self._tables.device)
            self._tables[sequence.slot, : len(table)].copy_(blocks, non_blocking=True)
        tiles = np.where((at - row.computed) % most, 0, np.minimum(most, row.end - at))
        positions = sequence.rotary_positions(row.computed, row.end)
        return self._lines(positions, sequence.slot, at, table[at // BLOCK], tiles)

    def _lines(self, positions: Array, slots: Array | int, at: Array, blocks: Array, tiles: Array | int) -> Array:
        lines = np.empty((len(at), 9), np.int64)
        lines[:, :3] = positions
        columns = blocks * BLOCK + at % BLOCK, slots * self._width + at // BLOCK, blocks, slots, at + 1, tiles
        for index, column in enumerate(columns, 3):
            lines[:, index] = column
        return lines

    def forward(
        self, x: Tensor, shape: Any, layout: Sequence[Tensor], capture: Sequence[int], additions: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Runs the decoder over this cache, with the layout on the device."""
        (lines,) = layout
        self._enter_blocks(lines)
        rotation = self._decoder.rotary(lines[:, :3] * POSITION_STEP)
        hidden, *states = self._decoder(x, rotation, self._attention(shape, lines), capture, additions)
        return hidden, torch.stack(states, 1) if states else x.new_empty(len(x), 0, x.shape[1])

    def _attention(self, shape: Any, lines: Tensor) -> Attend:
        from ..layers.gpu.attention import paged_attention

        def attend(layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
            self._by_position[layer].index_copy_(0, lines[:, 3], keys_values)
            window = self._windows[layer]
            return paged_attention(queries, self._by_block[layer], self._tables, lines[:, 6:], shape, window)

        return attend

    def _enter_blocks(self, lines: Tensor) -> None:
        self._tables.view(-1).index_copy_(0, lines[:, 4], lines[:, 5])
