"""The decoder's functions of ../pointwise.py, and an embedding.

In a capture, the residual joins the product before it, and the norm joins the product after it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .compiler import Compiled
from .launch import by_rows, constant, empty, launch, take_last
from .maths import copy, load_some, rms_norm, store_some
from .products import multiply
from .rounding import norm_command
from .vectors import LANES, Bytes, Floats, Longs, load_bfloat16


def add_and_norm(x: Tensor, update: Tensor | None, scale: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    if update is not None and (product := take_last(multiply, update)):
        launch(product.bind(residual=x))
        x = update
    elif update is not None:
        x = update.add_(x)
    launch(norm_command(x := x.contiguous(), scale, eps, normed := empty(*x.shape)))
    return x, normed


@Compiled
def _rotate(
    first: int,
    end: int,
    _: int,
    scratch: Floats,
    heads: Floats,
    stride: int,
    count: int,
    dim: int,
    scales: Floats,
    eps: Floats,
    cos: Floats,
    sin: Floats,
) -> None:
    half = dim // 2
    for token in range(first, end):
        for index in range(count):
            head = heads + (token * stride + index * dim)
            if scales:
                rms_norm(head, dim, scales + index * dim, eps[0], scratch)
            else:
                copy(head, scratch, dim)
            for start in range(0, dim, half):
                for at in range(start, start + half, LANES):
                    left, place = start + half - at, token * dim + at
                    own, other = load_some(scratch + at, left), load_some(scratch + (at + half - 2 * start), left)
                    store_some(
                        head + at, own * load_some(cos + place, left) + other * load_some(sin + place, left), left
                    )


def rotate(heads: Tensor, scales: Tensor | None, cos: Tensor, sin: Tensor, eps: float) -> None:
    tokens, count, dim = heads.shape
    command = by_rows(_rotate, tokens, count * dim, 4 * dim).bind(cos=cos.contiguous(), sin=sin.contiguous())
    launch(command.bind(heads=heads, stride=heads.stride(0), count=count, dim=dim, scales=scales, eps=constant(eps)))


@Compiled
def _embed(
    first: int, end: int, _: int, __: Floats, ids: Longs, table: Bytes, last: int, pitch: int, out: Floats, width: int
) -> None:
    for row in range(first, end):
        source = table + min(ids[row], last) * pitch
        for at in range(0, width, LANES):
            store_some(out + (row * width + at), load_bfloat16(source + 2 * at), width - at)


class Embedding:
    """A table in bfloat16, for ids that a kernel has drawn. One past its end reads its last row."""

    def __init__(self, table: Tensor) -> None:
        self._width, table = table.shape[1], table.to(torch.bfloat16).contiguous()
        self._table = F.pad(table, (0, spare)) if (spare := -self._width % LANES) else table

    def __call__(self, ids: Tensor) -> Tensor:
        out, command = empty(len(ids), self._width), by_rows(_embed, len(ids), self._width)
        command.bind(table=self._table, last=len(self._table) - 1, pitch=2 * self._table.stride(0))
        launch(command.bind(ids=ids, out=out, width=self._width))
        return out
