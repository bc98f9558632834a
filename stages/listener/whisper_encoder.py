"""Whisper's encoder, for a window of any length, and the parts of a layer that the decoder shares with it."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import WhisperConfig

from ..layers.decoder import load_layer_norm
from ..layers.kernels import Kernel, linear, load_linear
from ..layers.pointwise import pointwise_for
from ..loading.checkpoint import Weights


def load_projections(weights: Weights, width: int, *names: str) -> Kernel:
    """Joins some of an attention's projections into one. The keys' has no bias."""
    matrices = [weights.stored(f"{name}_proj.weight", width, width) for name in names]
    biases = [
        matrices[0].new_zeros(width) if name == "k" else weights.stored(f"{name}_proj.bias", width) for name in names
    ]
    return linear(weights, torch.cat(matrices), torch.cat(biases))


class Layer:
    """Self-attention and the MLP."""

    def __init__(self, weights: Weights, width: int, inner: int) -> None:
        self._norm = load_layer_norm(weights / "self_attn_layer_norm", width)
        self._mlp_norm = load_layer_norm(weights / "final_layer_norm", width)
        self._qkv = load_projections(weights / "self_attn", width, "q", "k", "v")
        self._out = load_projections(weights / "self_attn", width, "out")
        self._up = load_linear(weights, width, {"fc1": inner}, bias=True)
        self._down = load_linear(weights, inner, {"fc2": width}, bias=True)
        self._width, self._gelu = width, pointwise_for(weights).gelu

    def attend(
        self, x: Tensor, update: Tensor | None, attention: Callable[[Tensor, Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Returns the residual stream and its next update. `attention` takes the queries, and the keys and values."""
        x, normed = self._norm(x, update)
        qkv = self._qkv(normed)
        return x, self._out(attention(qkv[:, : self._width], qkv[:, self._width :]))

    def mlp(self, x: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
        x, normed = self._mlp_norm(x, update)
        return x, self._down(self._gelu(self._up(normed), False))


class WhisperEncoder:
    def __init__(self, weights: Weights, config: WhisperConfig) -> None:
        width, self._heads, self._gelu = config.d_model, config.encoder_attention_heads, pointwise_for(weights).gelu
        # Eight bits would bury the quiet parts of the spectrogram.
        self._first = _convolution(replace(weights, bits=weights.bits and 16) / "conv1", config.num_mel_bins, width, 1)
        self._second = _convolution(weights / "conv2", width, width, 2)
        self._positions = weights.get("embed_positions.weight", config.max_source_positions, width)
        self._layers = [
            Layer(weights / "layers" / index, width, config.encoder_ffn_dim) for index in range(config.encoder_layers)
        ]
        self._norm = load_layer_norm(weights / "layer_norm", width)
        self._length = torch.tensor([config.max_source_positions])
        self._run: Callable[[Tensor], list[Tensor]] = lambda x: self._through_layers(x, self._attend)
        if weights.bits:
            self._run = self._record()

    def __call__(self, features: Tensor) -> Tensor:
        """Turns [frames, mel bins] into [frames / 2, width]. The next call may overwrite the result."""
        x = self._gelu(self._second(self._gelu(self._first(features), False)), False)
        self._length[0] = len(x)
        return self._run(x.add_(self._positions[: len(x)]))[0]

    def _through_layers(self, x: Tensor, attention: Callable[[Tensor, Tensor], Tensor]) -> list[Tensor]:
        update = None
        for layer in self._layers:
            x, update = layer.mlp(*layer.attend(x, update, attention))
        return [self._norm(x, update)[1]]

    def _attend(self, queries: Tensor, keys_values: Tensor) -> Tensor:
        parts = queries, *keys_values.chunk(2, 1)
        queries, keys, values = (part.view(1, len(part), self._heads, -1).transpose(1, 2) for part in parts)
        return F.scaled_dot_product_attention(queries, keys, values)[0].transpose(0, 1).flatten(1)

    def _record(self) -> Callable[[Tensor], list[Tensor]]:
        from ..layers.cpu.full_attention import PackedSignals
        from ..layers.cpu.launch import Program

        packed = PackedSignals(self._length, self._heads)

        def attend(queries: Tensor, keys_values: Tensor) -> Tensor:
            packed.put(0, keys_values)
            return packed.attend(queries)

        return Program(lambda x: self._through_layers(x, attend), self._positions)


def _convolution(weights: Weights, inputs: int, outputs: int, stride: int) -> Kernel:
    """Returns a convolution of three taps, as a product with each three neighbouring rows."""
    weight = weights.stored("weight", outputs, inputs, 3).mT.flatten(1)
    multiply = linear(weights, weight, weights.stored("bias", outputs))
    return lambda x: multiply(F.pad(x, (0, 0, 1, 1)).flatten().unfold(0, 3 * inputs, stride * inputs).contiguous())
