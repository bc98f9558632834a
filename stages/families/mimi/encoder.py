"""Mimi's encoder: a whole clip to its codes."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kit import Array, Kernel, Weights
from .config import MimiConfig
from .parts import MimiTransformer, codebooks


def _convolution(weight: Tensor, bias: Tensor | None, stride: int = 1, padding: str = "constant") -> Kernel:
    """Causal. It also pads the end, to a whole stride."""
    return lambda x: F.conv1d(F.pad(x, (weight.shape[2] - stride, -x.shape[2] % stride), padding), weight, bias, stride)


class MimiEncoder:
    def __init__(self, weights: Weights, config: MimiConfig, count: int, *, windowed: bool = True) -> None:
        """It gives the first `count` codebooks. It runs in float32, since the nearest code is often a close call."""
        weights = replace(weights, dtype=torch.float32)
        self._device, self._window = weights.device, config.sliding_window if windowed else 2**31

        def layer(name: str | int, inputs: int, outputs: int, taps: int, stride: int = 1) -> Kernel:
            own = weights / f"encoder.layers.{name}.conv"
            return _convolution(own.get("weight", outputs, inputs, taps), own.get("bias", outputs), stride)

        def residual(index: int, width: int) -> Kernel:
            narrow = layer(f"{index}.block.1", width, width // config.compress, config.residual_kernel_size)
            widen = layer(f"{index}.block.3", width // config.compress, width, 1)
            return lambda x: x + widen(F.elu(narrow(F.elu(x))))

        width, hidden = config.num_filters, config.hidden_size
        self._layers = [layer(0, 1, width, config.kernel_size)]
        for stride in reversed(config.upsampling_ratios):
            index = len(self._layers)
            self._layers += [
                residual(index, width),
                F.elu,
                layer(index + 2, width, width := 2 * width, 2 * stride, stride),
            ]
        self._layers += [F.elu, layer(len(self._layers) + 1, width, hidden, config.last_kernel_size)]
        self._transformer = MimiTransformer(weights / "encoder_transformer", config)
        self._halve = _convolution(weights.get("downsample.conv.weight", hidden, hidden, 4), None, 2, "replicate")
        self._quantisers = [
            (own.get("input_proj.weight", config.codebook_dim, hidden, 1), weights.place(tables))
            for own, tables in codebooks(weights, config, count)
        ]

    def __call__(self, samples: Tensor) -> Array:
        """[frames, codebooks]"""
        x = samples.to(self._device)[None, None]
        for layer in self._layers:
            x = layer(x)
        positions = torch.arange(x.shape[2], device=self._device)
        gaps = positions[:, None] - positions

        def attend(_: int, queries: Tensor, keys_values: Tensor) -> Tensor:
            keys, values = keys_values.transpose(0, 1)[None].chunk(2, 1)
            mask = (gaps >= 0) & (gaps < min(self._window, len(gaps)))
            mixed = F.scaled_dot_product_attention(queries.transpose(0, 1)[None], keys, values, mask, enable_gqa=True)
            return mixed[0].transpose(0, 1).flatten(1)

        latents, codes = self._halve(self._transformer(x[0].T.contiguous(), positions, attend).T[None]), []
        for projection, tables in self._quantisers:
            rest = F.conv1d(latents, projection)[0].T
            for table in tables:
                codes.append(torch.cdist(rest[None], table[None])[0].argmin(1))
                rest = rest - table[codes[-1]]
        return torch.stack(codes, 1).cpu().numpy()
