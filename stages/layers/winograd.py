"""A convolution by Winograd's minimal filtering: with 7 taps, 8 outputs take 14 products in place of 56.

A convolution is a product of polynomials. So both sides are evaluated at a few points, multiplied there, and the result
is interpolated. In float32 it errs by about 2e-5, some fifty times what the plain sum does.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

_TILE = 8  # outputs that are made together. More would save little, and err more.


def _powers(points: int, terms: int) -> Tensor:
    """[points, terms]: evaluates a polynomial. The points are tangents of even angles, which keeps the error small."""
    angles, degrees = torch.arange(points, dtype=torch.float64)[:, None] * torch.pi / points, torch.arange(terms)
    return angles.sin() ** degrees * angles.cos() ** degrees.flip(0)


def winograd(weight: Tensor, bias: Tensor, dilation: int) -> Callable[[Tensor], Tensor]:
    """From [batch, time, inputs] to [batch, time - reach, outputs]. `weight` is [outputs, taps, inputs]."""
    outputs, taps, inputs = weight.shape
    points, span, bias = _TILE + taps - 1, _TILE * dilation, bias.to(torch.float32, copy=True)
    filters = torch.tensordot(_powers(points, taps).float(), weight.float().permute(1, 2, 0), 1)
    before = _powers(points, points).inverse().T.float().contiguous()
    after = _powers(points, _TILE).T.float().contiguous()

    def convolve(x: Tensor) -> Tensor:
        batch, length = len(x), x.shape[1] - (taps - 1) * dilation
        if extra := -length % span:
            x = F.pad(x, (0, 0, 0, extra))
        # Columns that are `dilation` apart make up a tile, so that many tiles lie side by side.
        tiles = x.reshape(batch, -1, dilation * inputs).unfold(1, points, _TILE).mT.flatten(0, 1)
        values = torch.bmm(before.expand(len(tiles), -1, -1), tiles).transpose(0, 1)
        products = torch.bmm(values.reshape(points, -1, inputs), filters).view(points, len(tiles), -1)
        made = torch.bmm(after.expand(len(tiles), -1, -1), products.transpose(0, 1))
        return made.view(batch, -1, outputs)[:, :length].add_(bias)

    return convolve
