"""Rotary positions on three axes (time, row, column), which are all the same outside a picture."""

from typing import Any

import torch
from torch import Tensor

from ..errors import SetupError
from .config import DecoderConfig

_SHAPE = ("hidden_size", "num_attention_heads", "head_dim", "max_position_embeddings")


class Rotary:
    def __init__(self, config: DecoderConfig, device: torch.device, dtype: torch.dtype) -> None:
        rope, half = config.rope_parameters, config.head_dim // 2
        frequencies, self._scale = _frequencies(config)
        axes = torch.zeros(half, dtype=torch.int64)
        for axis, count in enumerate(rope.get("mrope_section", [0])[1:], 1):
            axes[axis : 3 * count : 3] = axis
        self._frequencies, self._axes, self._dtype = frequencies.to(device), axes.to(device), dtype

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the factors of x and of x rolled by half, each [tokens, 1, head_dim], for [tokens, 3] positions."""
        angles = (positions[:, self._axes].float() * self._frequencies)[:, None]
        cos, sin = angles.cos() * self._scale, angles.sin() * self._scale
        return torch.cat([cos, cos], -1).to(self._dtype), torch.cat([-sin, sin], -1).to(self._dtype)


def _frequencies(config: DecoderConfig) -> tuple[Tensor, float]:
    """Returns the frequencies, and the factor of the sines and cosines."""
    rope, width = config.rope_parameters, config.head_dim
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, width, 2).float() / width), 1.0
    if kind not in ("linear", "llama3", "yarn"):  # the others change with the length of a sequence
        raise SetupError(f"its rope scaling '{kind}' is not supported. The native engine has: linear, llama3, yarn.")
    from transformers import ROPE_INIT_FUNCTIONS, PreTrainedConfig  # slow to import, and a codec needs none of it

    shape: Any = PreTrainedConfig()
    shape.update({name: getattr(config, name) for name in _SHAPE})
    shape.rope_parameters = rope | {"rope_type": kind}
    return ROPE_INIT_FUNCTIONS[kind](shape)
