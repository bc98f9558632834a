"""Winograd's convolution against torch's."""

import pytest
import torch
import torch.nn.functional as F

from omni_orchestrate.stages.layers.winograd import winograd


@pytest.mark.parametrize(("taps", "dilation"), [(2, 1), (3, 2), (7, 1), (7, 9)])
@pytest.mark.parametrize(("batch", "length"), [(1, 1), (1, 72), (3, 100)])
def test_it_equals_the_plain_sum_whether_or_not_the_tiles_fill_the_signal(taps, dilation, batch, length):
    generator = torch.Generator().manual_seed(length)
    shapes = (batch, length + (taps - 1) * dilation, 12), (5, taps, 12), (5,)
    x, weight, bias = (torch.randn(shape, generator=generator) for shape in shapes)
    expected, given = F.conv1d(x.mT, weight.mT, bias, dilation=dilation).mT, winograd(weight, bias, dilation)(x)
    assert given.shape == expected.shape
    assert (given - expected).norm() < 1e-4 * expected.norm()
