"""The decoder on rounded weights: all of its layers are one ONNX Runtime graph, so a step is one call.

It has the structure of decoder.py. With weights this small, a call from Python for each operator would cost a third
of the step.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from onnxruntime import OrtValue
from torch import Tensor

from ..errors import SetupError
from ..loading.checkpoint import Weights
from ..payloads import Array
from .config import DecoderConfig
from .decoder import History, Variant, read_qk_norm
from .kernels import Kernel, read_linear
from .onnx_graph import CONTRIB, FLOAT, INT64, OnnxGraph, building
from .rotary import Rotary
from .rounding import column_sizes


class _LayerWeights:
    def __init__(self, weights: Weights, config: DecoderConfig, variant: Variant) -> None:
        assert weights.bits
        width, inner, dim = config.hidden_size, config.intermediate_size, config.head_dim
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        attention, mlp, self.bits = weights / "self_attn", weights / "mlp", weights.bits
        sizes = {"q_proj": heads * dim, "k_proj": kv_heads * dim, "v_proj": kv_heads * dim}
        self.norm = weights.get("input_layernorm.weight", width)
        self.qkv = read_linear(attention, width, sizes, config.attention_bias or variant.qkv_bias)
        self.out = read_linear(attention, heads * dim, {"o_proj": width}, config.attention_bias)
        self.qk_norm = read_qk_norm(attention, config) if variant.qk_norm else None
        self.mlp_norm = weights.get("post_attention_layernorm.weight", width)
        self.gate_up = read_linear(mlp, width, {"gate_proj": inner, "up_proj": inner}, config.mlp_bias)
        self.down = read_linear(mlp, inner, {"down_proj": width}, config.mlp_bias)
        if self.bits == 4:
            self._balance()

    def _balance(self) -> None:
        """Moves the sizes of a matrix's columns into the weights that make its input, at no cost to a step."""
        into_qkv, into_mlp, into_down = (column_sizes(each[0]) for each in (self.qkv, self.gate_up, self.down))
        self.norm, self.mlp_norm = self.norm * into_qkv, self.mlp_norm * into_mlp
        self.qkv = self.qkv[0] / into_qkv, self.qkv[1]
        (weight, bias), rows = self.gate_up, torch.cat([torch.ones_like(into_down), into_down])
        self.gate_up = (weight / into_mlp).mul_(rows[:, None]), None if bias is None else bias * rows
        self.down = self.down[0] / into_down, self.down[1]


class _BoundStep:
    """A run of the graph, on fixed buffers."""

    def __init__(self, session: Any, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        self._session, self._binding = session, session.io_binding()
        self._buffers = inputs, outputs  # the binding holds only their addresses
        for name, value in inputs.items():
            self._binding.bind_ortvalue_input(name, value)
        for name, value in outputs.items():
            self._binding.bind_ortvalue_output(name, value)

    def __call__(self) -> None:
        self._session.run_with_iobinding(self._binding)


class CompiledDecoder:
    triton = False

    def __init__(self, weights: Weights, config: DecoderConfig, variant: Variant, heads: Sequence[Tensor] = ()) -> None:
        """Each of `heads` is a linear layer to the vocabulary. A step may run one of them on each row's last output."""
        if config.num_experts:
            raise SetupError(
                f"`quantization` cannot round model '{weights.checkpoint.model}', which is a mixture of experts. "
                "Set `quantization: none`."
            )
        assert not variant.layer_scale
        self.config, self.device, self.dtype = config, weights.device, weights.dtype
        self._rotary, self._variant = Rotary(config, weights.device, weights.dtype), variant
        self._layers, half = range(config.num_hidden_layers), config.head_dim // 2
        self._windows = {config.window(index) for index in self._layers}
        inputs: dict[str, tuple[int, list[int | str]]] = {
            "state0": (FLOAT, ["rows", "new", config.hidden_size]),
            "cos": (FLOAT, ["rows", "new", half]),
            "sin": (FLOAT, ["rows", "new", half]),
            "written": (INT64, ["rows", "new", 1]),
            "keys": (INT64, ["rows", "length"]),
            "values": (INT64, ["rows", "length"]),
        }
        inputs |= {f"mask{window}": (FLOAT, ["rows", 1, "new", "length"]) for window in self._windows}
        position = 2 * config.num_key_value_heads * config.head_dim
        inputs |= {f"cache{index}": (FLOAT, ["slots", position]) for index in self._layers}
        outputs = [name for index in self._layers for name in (f"state{index + 1}", f"cache{index}_after")]
        with building() as graph:
            hidden = self._all_layers(graph, weights)
            if heads:
                last = graph.node("Gather", hidden, graph.constant([-1]), axis=1)
                cases = [partial(graph.linear, last, head, None, 8) for head in heads]
                outputs.append(graph.node("Identity", graph.switch("head", cases), name="logits"))
                inputs["head"] = (INT64, [])
            self._session = graph.session(inputs, outputs)

    def __call__(
        self, x: Tensor, positions: Tensor, history: History, capture: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor]:
        """As `Decoder`, for rows that each have the same count of new tokens."""
        last, shape = len(self._layers), (*history.written.shape, x.shape[1])
        states = {index: torch.empty(shape) for index in {*capture, last}}
        states[0] = x.contiguous().view(shape)
        self._bind(states[0], positions, history, {f"state{index}": states[index] for index in states if index})()
        captured = [states[index].view_as(x) for index in capture]
        return states[last].view_as(x), torch.stack(captured, 1) if capture else x.new_empty(len(x), 0, x.shape[1])

    def bind_head(self, positions: Tensor, history: History, head: int) -> Kernel:
        """A step to run many times: from the new tokens to one head's logits, which the next run overwrites."""
        rows, new = history.written.shape
        buffer, logits = torch.empty(rows * new, self.config.hidden_size), torch.empty(rows, self.config.vocab_size)
        outputs = {"logits": logits[:, None]}
        step = self._bind(buffer.view(rows, new, -1), positions, history, outputs, head=np.array(head))

        def run(x: Tensor) -> Tensor:
            buffer.copy_(x)
            step()
            return logits

        return run

    def _bind(
        self, x: Tensor, positions: Tensor, history: History, outputs: Mapping[str, Tensor], **more: Any
    ) -> _BoundStep:
        (rows, new), half, slots = history.written.shape, self.config.head_dim // 2, history.slots.numpy()
        cos, sin = (factors.numpy()[..., half:].reshape(rows, new, half) for factors in self._rotary(positions))
        own = history.lengths.numpy()[:, None] - np.arange(new, 0, -1)
        ages = own[:, None, :, None] - np.arange(slots.shape[1])
        arrays = {
            "state0": x.numpy(),
            "cos": cos,
            "sin": sin,
            "written": history.written.numpy()[..., None],
            "keys": 2 * slots,
            "values": 2 * slots + 1,
            **{f"mask{window}": _mask(ages, window) for window in self._windows},
            **more,
        }
        # The cache is an input and an output at one address, so the graph writes to it in place.
        cache = [_value(layer) for layer in history.cache.flatten(2).numpy()]
        inputs = {name: _value(array) for name, array in arrays.items()}
        inputs |= {f"cache{index}": layer for index, layer in enumerate(cache)}
        results = {name: _value(tensor.numpy()) for name, tensor in outputs.items()}
        results |= {f"cache{index}_after": layer for index, layer in enumerate(cache)}
        return _BoundStep(self._session, inputs, results)

    def _all_layers(self, graph: OnnxGraph, weights: Weights) -> str:
        eps = self.config.rms_norm_eps

        def add_and_norm(x: str, update: str, scale: Tensor, normed: str | None, total: str | None) -> list[str]:
            kind, outputs = "SkipSimplifiedLayerNormalization", [normed, "", "", total]
            return graph.nodes(kind, x, update, graph.constant(scale), outputs=outputs, domain=CONTRIB, epsilon=eps)

        x, update = "state0", ""
        for index in self._layers:
            layer = _LayerWeights(weights / "layers" / index, self.config, self._variant)
            if index:
                normed, *_, x = add_and_norm(x, update, layer.norm, None, f"state{index}")
            else:
                normed = graph.node("RMSNormalization", x, graph.constant(layer.norm), epsilon=eps)
            update = self._attention(graph, layer, normed, f"cache{index}", f"mask{self.config.window(index)}")
            normed, *_, x = add_and_norm(x, update, layer.mlp_norm, None, None)
            gate, up = graph.split(
                graph.linear(normed, *layer.gate_up, layer.bits), *[self.config.intermediate_size] * 2
            )
            gated = graph.node("Mul", graph.node("QuickGelu", gate, domain=CONTRIB, alpha=1.0), up)  # at 1, it is SiLU
            update = graph.linear(gated, *layer.down, layer.bits)
        scale = weights.stored("norm.weight", self.config.hidden_size)
        return add_and_norm(x, update, scale, f"state{len(self._layers)}", "")[0]

    def _attention(self, graph: OnnxGraph, layer: _LayerWeights, x: str, cache: str, mask: str) -> str:
        config, dim = self.config, self.config.head_dim
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        qk, values = graph.split(graph.linear(x, *layer.qkv, layer.bits), (heads + kv_heads) * dim, kv_heads * dim)
        if layer.qk_norm is not None:
            by_head, scales = graph.reshape(qk, 0, 0, -1, dim), graph.constant(layer.qk_norm)
            qk = graph.reshape(graph.node("RMSNormalization", by_head, scales, epsilon=config.rms_norm_eps), 0, 0, -1)
        qk = graph.node("RotaryEmbedding", qk, "cos", "sin", num_heads=heads + kv_heads)
        queries, keys = graph.split(qk, heads * dim, kv_heads * dim)
        new = graph.node("Concat", keys, values, axis=-1)
        stored = graph.node("ScatterND", cache, "written", new, name=f"{cache}_after")
        halves = graph.reshape(stored, -1, kv_heads * dim)
        history = [graph.node("Gather", halves, indices) for indices in ("keys", "values")]
        mixed = graph.node("Attention", queries, *history, mask, q_num_heads=heads, kv_num_heads=kv_heads)
        return graph.linear(mixed, *layer.out, layer.bits)


def _mask(ages: Array, window: int) -> Array:
    """`ages` is how far each position lies before each new token. A window of 0 hides nothing of the past."""
    return np.where((ages < 0) | (ages >= (window or np.inf)), np.float32(-np.inf), np.float32(0))


def _value(array: Any) -> OrtValue:
    """It shares the memory of a contiguous array."""
    return OrtValue.ortvalue_from_numpy(np.require(array, requirements="C"))
