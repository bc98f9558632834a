"""The one transformer: Llama, Qwen2, Qwen3, Qwen3-MoE, the talkers, the code predictor and the codecs'."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import SetupError
from ..loading.checkpoint import Weights
from .config import DecoderConfig
from .kernels import GroupedExperts, Kernel, LoopedExperts, load_linear, load_mlp, load_projection, scaled
from .pointwise import pointwise_for
from .rotary import Rotary

# (layer, queries [tokens, heads, dim], keys then values [tokens, 2 * kv_heads, dim]) to [tokens, heads * dim].
# Whoever calls the decoder owns the KV cache, and knows which token may see which.
Attend = Callable[[int, Tensor, Tensor], Tensor]


class Variant(NamedTuple):
    """What tells the families apart, and is not in their configs."""

    qk_norm: bool = True
    qkv_bias: bool = False
    layer_scale: bool = False
    layer_norm: bool = False  # in place of the RMS norm
    gated: bool = True  # or else the MLP is `fc1`, GELU and `fc2`
    final_norm: bool = True


# From the residual stream and its update, to their sum and its norm.
Norm = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]


def load_layer_norm(weights: Weights, width: int, eps: float = 1e-5) -> Norm:
    scale, shift, pointwise = weights.get("weight", width), weights.get("bias", width), pointwise_for(weights)
    return lambda x, update: pointwise.add_and_layer_norm(x, update, scale, shift, eps)


def _load_norm(weights: Weights, config: DecoderConfig, variant: Variant) -> Norm:
    if variant.layer_norm:
        return load_layer_norm(weights, config.hidden_size, config.layer_norm_eps)
    pointwise, scale = pointwise_for(weights), weights.get("weight", config.hidden_size)
    return lambda x, update: pointwise.add_and_norm(x, update, scale, config.rms_norm_eps)


def _no_norm(x: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
    return (x := x if update is None else update.add_(x)), x


def _load_gelu_mlp(weights: Weights, config: DecoderConfig, scale: Tensor | None) -> Kernel:
    width, inner, gelu = config.hidden_size, config.intermediate_size, pointwise_for(weights).gelu
    up = load_projection(weights, width, {"fc1": inner}, config.mlp_bias)
    down = load_projection(weights, inner, {"fc2": width}, config.mlp_bias, scale)
    return lambda x: down(gelu(up(x), config.hidden_act != "gelu"))


def _read_qk_norm(attention: Weights, config: DecoderConfig) -> Tensor:
    """Returns the scales of the queries' norm, and then of the keys': [heads + kv_heads, dim]."""
    queries, keys = (attention.get(f"{name}_norm.weight", config.head_dim) for name in "qk")
    return torch.cat([queries.expand(config.num_attention_heads, -1), keys.expand(config.num_key_value_heads, -1)])


class _Mixture:
    def __init__(self, weights: Weights, config: DecoderConfig) -> None:
        width, inner, count = config.hidden_size, config.moe_intermediate_size, config.num_experts
        experts = weights / "experts"

        def read(index: int) -> tuple[Tensor, Tensor]:
            if experts.has("gate_up_proj"):
                gate_up = experts.stored("gate_up_proj", count, 2 * inner, width)
                return gate_up[index], experts.stored("down_proj", count, width, inner)[index]
            gate, up = (experts.stored(f"{index}.{name}_proj.weight", inner, width) for name in ("gate", "up"))
            return torch.cat([gate, up]), experts.stored(f"{index}.down_proj.weight", width, inner)

        self._config = config
        self._router = load_linear(weights, width, {"gate": count})
        loops = weights.device.type == "cpu" and not weights.triton
        self._experts = (LoopedExperts if loops else GroupedExperts)(weights, count, read)
        self._shared: tuple[Kernel, Kernel] | None = None
        if shared := config.shared_expert_intermediate_size:
            gate = load_linear(weights, width, {"shared_expert_gate": 1})
            self._shared = gate, load_mlp(weights / "shared_expert", width, shared)

    def __call__(self, x: Tensor) -> Tensor:
        top = self._config.num_experts_per_tok
        shares, chosen = self._router(x).softmax(-1, torch.float32).topk(top)
        if self._config.norm_topk_prob:
            shares = shares / shares.sum(-1, keepdim=True)
        experts, order = chosen.flatten().sort(stable=True)
        answers = self._experts(x[order // top], experts)
        answers = torch.empty_like(answers).index_copy_(0, order, answers).view(len(x), top, -1)
        mixed = (answers * shares[..., None].to(x.dtype)).sum(1)
        if self._shared:
            gate, expert = self._shared
            mixed += gate(x).sigmoid() * expert(x)
        return mixed


class _Layer:
    def __init__(self, weights: Weights, config: DecoderConfig, variant: Variant, index: int) -> None:
        width, dim = config.hidden_size, config.head_dim
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        attention = weights / "self_attn"
        out_scale, mlp_scale = (
            weights.get(f"{name}_layer_scale.scale", width) if variant.layer_scale else None
            for name in ("self_attn", "mlp")
        )
        self.norm = _load_norm(weights / "input_layernorm", config, variant)
        sizes = {"q_proj": heads * dim, "k_proj": kv_heads * dim, "v_proj": kv_heads * dim}
        self.qkv = load_projection(attention, width, sizes, config.attention_bias or variant.qkv_bias)
        self.out = load_projection(attention, heads * dim, {"o_proj": width}, config.attention_bias, out_scale)
        self.qk_norm = _read_qk_norm(attention, config) if variant.qk_norm else None
        self.mlp_norm = _load_norm(weights / "post_attention_layernorm", config, variant)
        self.mlp: Kernel
        if config.has_experts(index):
            self.mlp = scaled(_Mixture(weights / "mlp", config), mlp_scale)
        elif variant.gated:
            self.mlp = load_mlp(weights / "mlp", width, config.intermediate_size, config.mlp_bias, mlp_scale)
        else:
            self.mlp = _load_gelu_mlp(weights / "mlp", config, mlp_scale)


class Decoder:
    def __init__(self, weights: Weights, config: DecoderConfig, variant: Variant) -> None:
        if weights.bits and config.num_experts:
            raise SetupError(
                f"`quantization` cannot quantise model '{weights.checkpoint.model}', which is a mixture of experts. "
                "Set `quantization: none`."
            )
        if variant.gated != (config.hidden_act == "silu"):
            raise SetupError(
                f"model '{weights.checkpoint.model}' has `hidden_act: {config.hidden_act}`, but a gated MLP takes "
                "SiLU, and any other GELU"
            )
        self.config, self.device, self.dtype, self.bits = config, weights.device, weights.dtype, weights.bits
        self.triton, self._pointwise = weights.triton, pointwise_for(weights)
        self.rotary = Rotary(config, weights.device, weights.dtype)
        count = config.num_hidden_layers
        self._layers = [_Layer(weights / "layers" / index, config, variant, index) for index in range(count)]
        self._norm = _load_norm(weights / "norm", config, variant) if variant.final_norm else _no_norm

    def __call__(
        self,
        x: Tensor,
        rotation: tuple[Tensor, Tensor],
        attend: Attend,
        capture: Sequence[int] = (),
        additions: Tensor | None = None,
    ) -> list[Tensor]:
        """Returns the output after the final norm, and then each captured layer.

        `rotation` is from `rotary`. `additions` is [layers, tokens, width], added after each of the first few layers.
        Without them it only calls kernels, so a CPU program can record it.
        """
        config = self.config
        eps, dim, heads = config.rms_norm_eps, config.head_dim, config.num_attention_heads
        captured, update = {}, None
        for index, layer in enumerate(self._layers):
            x, normed = layer.norm(x, update)
            if index in capture:
                captured[index] = x
            qkv = layer.qkv(normed).view(len(x), -1, dim)
            self._pointwise.rotate(qkv[:, : heads + config.num_key_value_heads], layer.qk_norm, *rotation, eps)
            x, normed = layer.mlp_norm(x, layer.out(attend(index, qkv[:, :heads], qkv[:, heads:])))
            update = layer.mlp(normed)
            if additions is not None and index < len(additions):
                x, update = update.add_(x), additions[index].clone()
        x = captured[len(self._layers)] = self._norm(x, update)[1]
        return [x, *(captured[index] for index in capture)]
