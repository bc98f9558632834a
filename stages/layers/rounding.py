"""Rounds a weight matrix: to 8 bits with a scale for each row, or to 4 with one for each group of a row's columns."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_GROUP, _FINE_GROUP = 64, 32  # columns at 4 bits. A larger group is faster, and errs more.
_PART_ELEMENTS = 1 << 19  # rounded at a time, which stays in the CPU's cache
_SHRINKS = (1, 0.95, 0.9)  # of a group's range. Clipping its extremes makes the steps finer for all the rest.


class Int8(NamedTuple):
    """A column of `levels`, times its scale, is a row of the weight after its `rotation`."""

    levels: Tensor  # [columns, rows]
    scales: Tensor  # [rows]


class Int4(NamedTuple):
    """A weight is (level - zero) * scale. A byte holds two levels or zeros, the first in its low half."""

    levels: Tensor  # [rows, groups, bytes]
    scales: Tensor  # [rows, groups]
    zeros: Tensor  # [rows, bytes]
    group: int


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


def round_to_int4(weight: Tensor, fine: bool = False) -> Int4:
    """`fine` is for a matrix that is sensitive to rounding. A row that its groups do not fill is padded."""
    rows, columns = weight.shape
    group = _FINE_GROUP if fine or columns % _GROUP else _GROUP
    groups = -(-columns // group)
    levels = torch.empty(rows, groups, group // 2, dtype=torch.uint8)
    scales, zeros = torch.empty(rows, groups), torch.zeros(rows, groups + groups % 2, dtype=torch.uint8)
    for here in _parts(weight):
        part = F.pad(weight[here].float(), (0, groups * group - columns)).reshape(-1, groups, group)
        halves, scales[here], zeros[here, :groups] = _with_zero_points(part)
        levels[here] = _paired(halves)
    return Int4(levels, scales, _paired(zeros), group)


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


def _with_zero_points(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Tries a few ranges for each group, fits a scale to the levels of each, and keeps the one that errs least."""
    low, high = groups.amin(-1, keepdim=True).clamp_(max=0), groups.amax(-1, keepdim=True).clamp_(min=0)
    whole = (high - low).div_(15).clamp_(min=1e-30)
    zeros = (-low / whole).round_()
    steps = (groups / whole) / torch.tensor(_SHRINKS).view(-1, 1, 1, 1)
    steps = steps.round_().clamp_(-zeros, 15 - zeros)
    overlap = (steps * groups).sum(-1)
    scales = overlap / steps.square().sum(-1).clamp_(min=1)
    best = (overlap * scales).max(0, keepdim=True).indices  # the squared error is the group's own square less this
    levels = steps.take_along_dim(best[..., None], 0)[0].add_(zeros)
    return levels, scales.gather(0, best)[0], zeros[..., 0]


def _paired(levels: Tensor) -> Tensor:
    return levels[..., 0::2] + 16 * levels[..., 1::2]
