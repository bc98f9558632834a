"""Mimi's encoder: a whole clip to its codes."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kit import Array, Kernel, Weights, load_decoder
from .config import MimiConfig
from .parts import TRANSFORMER, quantisers

_BLOCK = 256


def _convolution(weight: Tensor, bias: Tensor | None, stride: int = 1, padding: str = "constant") -> Kernel:
    """Returns a causal convolution. It also pads the end, to a whole stride."""
    return lambda x: F.conv1d(F.pad(x, (weight.shape[2] - stride, -x.shape[2] % stride), padding), weight, bias, stride)


class LatentEncoder:
    """The part before the quantisers. It runs in float32, since the nearest code is often a close call."""

    def __init__(self, weights: Weights, seanet: str, config: MimiConfig, outputs: int, window: int) -> None:
        """`seanet` is the prefix of the convolutions."""
        weights = replace(weights, dtype=torch.float32, triton=False)
        self._device, self._window = weights.device, window

        def layer(name: str | int, inputs: int, outputs: int, taps: int, stride: int = 1) -> Kernel:
            own = weights / f"{seanet}.layers.{name}.conv"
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
        self._transformer = load_decoder(weights / "encoder_transformer", config.transformer, TRANSFORMER)
        kernel = weights.get("downsample.conv.weight", outputs, hidden, 2 * config.latent_stride)
        self._downsample = _convolution(kernel, None, config.latent_stride, "replicate")

    def __call__(self, samples: Tensor) -> Tensor:
        """Returns the latents, as [1, outputs, frames]."""
        x = samples.to(self._device)[None, None]
        for layer in self._layers:
            x = layer(x)
        rotation = self._transformer.rotary(torch.arange(x.shape[2], device=self._device)[:, None].expand(-1, 3))
        return self._downsample(self._transformer(x[0].T.contiguous(), rotation, self._attend)[0].T[None])

    def _attend(self, _: int, queries: Tensor, keys_values: Tensor) -> Tensor:
        """Attends in blocks of queries, so that the work and the mask grow with the window, and not with the clip."""
        positions, blocks = torch.arange(len(queries), device=self._device), []
        for start in range(0, len(queries), _BLOCK):
            now, seen = slice(start, start + _BLOCK), slice(max(0, start - self._window), start + _BLOCK)
            gaps, own = positions[now, None] - positions[seen], queries[None, now].transpose(1, 2)
            keys, values = keys_values[None, seen].transpose(1, 2).chunk(2, 1)
            mask = (gaps >= 0) & (gaps < self._window)
            blocks.append(F.scaled_dot_product_attention(own, keys, values, mask, enable_gqa=True)[0])
        return torch.cat(blocks, 1).transpose(0, 1).flatten(1)


class MimiEncoder:
    def __init__(self, weights: Weights, config: MimiConfig, count: int, *, windowed: bool = True) -> None:
        """Loads only the first `count` codebooks."""
        weights, hidden = replace(weights, dtype=torch.float32), config.hidden_size
        self._latents = LatentEncoder(weights, "encoder", config, hidden, config.sliding_window if windowed else 2**31)
        self._quantisers = [
            (own.get("input_proj.weight", config.codebook_dim, hidden, 1), weights.place(torch.stack(tables)))
            for own, tables in quantisers(weights, config, count)
        ]

    def __call__(self, samples: Tensor) -> Array:
        """Returns the codes, as [frames, codebooks]."""
        latents, codes = self._latents(samples), []
        for projection, tables in self._quantisers:
            rest = F.conv1d(latents, projection)[0].T
            for table in tables:
                codes.append(torch.cdist(rest[None], table[None])[0].argmin(1))
                rest = rest - table[codes[-1]]
        return torch.stack(codes, 1).cpu().numpy()
