"""Rounds a weight matrix: to 8 bits with a scale for each row, or to 4 with one for each group of a row's columns."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 32  # columns. Zero points would allow larger groups, but they cost more time than that saves.
_PART_ELEMENTS = 1 << 19  # rounded at a time, which stays in the CPU's cache
_REACHES = (-7.0, -7.5, -8.0, -8.5)  # the level of a group's extreme. Clipping it makes the steps finer for the rest.


class Int8(NamedTuple):
    """A column of `levels`, times its scale, is a row of the weight after its `rotation`."""

    levels: Tensor  # [columns, rows]
    scales: Tensor  # [rows]


class Int4(NamedTuple):
    """A weight is (level - 8) * scale. A byte holds two levels, the first in its low half."""

    levels: Tensor  # [rows, groups, bytes]
    scales: Tensor  # [rows, groups]


@lru_cache(16)
def rotation(columns: int) -> tuple[Tensor, Tensor]:
    """Two orthogonal matrices. A row is folded into a matrix, and rotated as `left @ folded @ right`.

    That spreads each outlier over the whole row, so that one scale suits all of it. The input and the weight are
    rotated alike, which leaves their product as it was.
    """
    height = max(each for each in range(1, math.isqrt(columns) + 1) if columns % each == 0)
    return _hartley(height).T.contiguous(), _hartley(columns // height)


def _hartley(size: int) -> Tensor:
    """Its entries are all small. Its rows get random signs, or a constant or a wave would become an outlier."""
    angles = torch.outer(*[torch.arange(size, dtype=torch.float64)] * 2) * (2 * math.pi / size)
    signs = torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(size)) * 2 - 1
    return ((angles.cos() + angles.sin()) * signs / math.sqrt(size)).float()


def round_to_int8(weight: Tensor) -> Int8:
    rows, columns = weight.shape
    left, right = rotation(columns)
    levels, scales = torch.empty(columns, rows, dtype=torch.int8), torch.empty(rows)
    for here in _parts(weight):
        part = (left @ (weight[here].float().reshape(-1, len(left), len(right)) @ right)).flatten(1)
        # Without VNNI, x86 adds two neighbouring products in 16 bits. So the sum of their levels must fit a byte too.
        pairs = part[:, :-1:2] + part[:, 1::2] if columns > 1 else part
        scales[here] = torch.maximum(part.abs().amax(1), pairs.abs().amax(1)).div_(127).clamp_(min=1e-30)
        levels[:, here] = part.div_(scales[here, None]).round_().to(torch.int8).T
    return Int8(levels, scales)


def round_to_int4(weight: Tensor) -> Int4:
    """A row that its groups do not fill is padded."""
    rows, columns = weight.shape
    groups = -(-columns // GROUP)
    levels, scales = torch.empty(rows, groups, GROUP // 2, dtype=torch.uint8), torch.empty(rows, groups)
    for here in _parts(weight):
        part = F.pad(weight[here].float(), (0, groups * GROUP - columns)).reshape(-1, groups, GROUP)
        halves, scales[here] = _fitted(part)
        levels[here] = halves[..., 0::2] + 16 * halves[..., 1::2]
    return Int4(levels, scales)


def _parts(weight: Tensor) -> list[slice]:
    step = max(1, _PART_ELEMENTS // weight.shape[1])
    return [slice(start, start + step) for start in range(0, len(weight), step)]


def column_sizes(weight: Tensor) -> Tensor:
    """Each column's size beside the rest of its rows, near 1.

    A small column tends to meet large inputs, so its rounding error counts most. Divide the columns by their sizes and
    multiply the inputs by them: the product is the same, and it rounds better.
    """
    squares = weight.float().square()
    return squares.div_(squares.mean(1, keepdim=True).clamp_(min=1e-30)).mean(0).sqrt_().clamp_(0.1, 10)


def _fitted(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Tries a few steps for each group, fits a scale to the levels of each, and keeps the one that errs least."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    extreme = torch.where(high > -low, high, low)  # it goes on the negative side, which has one more level
    shares, reaches = (groups / extreme).nan_to_num_(), torch.tensor(_REACHES)
    steps = (shares * reaches.view(-1, 1, 1, 1)).round_().clamp_(-8, 7)
    overlap = torch.linalg.vecdot(steps, groups)
    scales = overlap / torch.linalg.vector_norm(steps, dim=-1).square_().clamp_(min=1)
    best = (overlap * scales).max(0).indices  # the squared error is the group's own square less this
    return shares.mul_(reaches[best, None]).round_().clamp_(-8, 7).add_(8), scales.gather(0, best[None])[0]
