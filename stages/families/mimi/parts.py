"""What Mimi's encoder and decoder share: the transformer, and the codebooks."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kit import Kernel, Weights, load_linear
from .config import MimiConfig


def codebooks(weights: Weights, config: MimiConfig, count: int) -> list[tuple[Weights, Tensor]]:
    """For the semantic and then the acoustic quantiser: its weights, and its tables as [books, size, width]."""

    def table(book: Weights) -> Tensor:
        usage = book.stored("cluster_usage", config.codebook_size).float().clamp(min=1e-5)
        return book.stored("embed_sum", config.codebook_size, config.codebook_dim).float() / usage[:, None]

    counts = {"semantic": config.num_semantic_quantizers, "acoustic": count - config.num_semantic_quantizers}
    groups = [(weights / f"quantizer.{name}_residual_vector_quantizer", books) for name, books in counts.items()]
    return [(own, torch.stack([table(own / f"layers.{n}.codebook") for n in range(books)])) for own, books in groups]


class _Layer:
    def __init__(self, weights: Weights, config: MimiConfig) -> None:
        width, dim, attention = config.hidden_size, config.head_width, weights / "self_attn"
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads

        def norm(name: str) -> Kernel:
            scale, shift = weights.get(f"{name}.weight", width), weights.get(f"{name}.bias", width)
            return lambda x: F.layer_norm(x, (width,), scale, shift, config.norm_eps)

        self.norm, self.mlp_norm = norm("input_layernorm"), norm("post_attention_layernorm")
        self.qkv = load_linear(
            attention, width, {"q_proj": heads * dim, "k_proj": kv_heads * dim, "v_proj": kv_heads * dim}
        )
        self.out = load_linear(attention, heads * dim, {"o_proj": width})
        self.up = load_linear(weights / "mlp", width, {"fc1": config.intermediate_size})
        self.down = load_linear(weights / "mlp", config.intermediate_size, {"fc2": width})
        self.scale, self.mlp_scale = (weights.get(f"{name}_layer_scale.scale", width) for name in ("self_attn", "mlp"))


class MimiTransformer:
    def __init__(self, weights: Weights, config: MimiConfig) -> None:
        self._config = config
        self._layers = [_Layer(weights / "layers" / index, config) for index in range(config.num_hidden_layers)]
        base, dim = config.rope_parameters.get("rope_theta", config.rope_theta), config.head_width
        self._frequencies = (1.0 / base ** (torch.arange(0, dim, 2).float() / dim)).repeat(2).to(weights.device)

    def __call__(self, x: Tensor, positions: Tensor, attend: Callable[[int, Tensor, Tensor], Tensor]) -> Tensor:
        """On rows of [columns, width]. `attend` takes a layer, its queries, and its keys and then values."""
        heads, dim = self._config.num_attention_heads, self._config.head_width
        angles = positions.float()[:, None, None] * self._frequencies
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        sin[..., : dim // 2].neg_()
        for index, layer in enumerate(self._layers):
            qkv = layer.qkv(layer.norm(x)).view(len(x), -1, dim)
            turning = qkv[:, : heads + self._config.num_key_value_heads]
            turning.copy_(turning * cos + turning.roll(dim // 2, -1) * sin)
            x = x.addcmul(layer.out(attend(index, qkv[:, :heads], qkv[:, heads:])), layer.scale)
            x = x.addcmul(layer.down(F.gelu(layer.up(layer.mlp_norm(x)))), layer.mlp_scale)
        return x
