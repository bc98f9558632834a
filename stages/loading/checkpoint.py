"""Reads a model's JSON files, and its tensors one at a time, so that a stage loads only what it uses."""

import math
import zlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import msgspec
import torch
from torch import Tensor

from ..contract import Setup
from ..errors import SetupError
from ..options import CodecDType, ModelOptions, Quantization
from .devices import prepare_device, uses_triton
from .hub import audio_tokenizer_of, find_file, pin, read_json, read_weight_map, require_file
from .shard import Shard

T = TypeVar("T")

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_MOST_DRAWN = 65_521  # random values for one tensor. A larger one repeats them, and a prime keeps its rows apart.


class Checkpoint:
    def __init__(self, model: str, subfolder: str = "") -> None:
        self.model, self._subfolder = pin(model), subfolder
        self._shards: dict[str, Shard] = {}
        self.config = self.json("config.json", required=True)
        self.model_type = str(self.config.get("model_type"))
        # Before any weights: with no network, a cache that has the weights is taken to be whole.
        self.generation = self.json("generation_config.json")
        if self.config.get("quantization_config"):
            raise SetupError(f"model '{model}' is quantised, and the native engine reads only plain weights")

    def json(self, name: str, *, required: bool = False) -> dict[str, Any]:
        return read_json(self.model, self._subfolder + name, required=required)

    def section(self, path: str, kind: type[T]) -> T:
        """Returns a part of config.json, by its dotted path."""
        data: Any = self.config
        for key in filter(None, path.split(".")):
            if not isinstance(data := data.get(key), dict):
                raise SetupError(f"model '{self.model}' has no `{path}` in its config.json")
        try:
            return msgspec.convert({key: value for key, value in data.items() if value is not None}, kind)
        except msgspec.ValidationError as error:
            raise SetupError(f"model '{self.model}', config.json {path}: {error}") from None

    @property
    def audio_tokenizer(self) -> str | None:
        """The codec's model, where the processor names one."""
        return audio_tokenizer_of(self.model)

    @cached_property
    def files(self) -> dict[str, str]:
        """The file that holds each tensor."""
        # CSM's folder also holds the makers' own layout under the usual name.
        name = str(self.config.get("transformers_weights") or _INDEX)
        if name.endswith(".json") and find_file(self.model, self._subfolder + name):
            return read_weight_map(self.model, self._subfolder + name)
        name = _SINGLE if name.endswith(".json") else name
        return dict.fromkeys(self._shard(name).tensors, name)

    def read(self, name: str) -> Tensor:
        """Returns a view of the file. Its pages are unmapped when the view is dropped."""
        if name not in self.files:
            raise SetupError(f"model '{self.model}' has no tensor {name}")
        if name not in (shard := self._shard(self.files[name])).tensors:
            raise SetupError(f"model '{self.model}' has no tensor {name} in {self.files[name]}")
        return shard.read(name)

    def _shard(self, name: str) -> Shard:
        if name not in self._shards:  # it is downloaded only when one of its tensors is read
            self._shards[name] = Shard(require_file(self.model, self._subfolder + name))
        return self._shards[name]


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix, and where they are going."""

    checkpoint: Checkpoint
    device: torch.device
    dtype: torch.dtype
    random: bool = False
    prefix: str = ""
    triton: bool = False  # or plain torch
    bits: int | None = None  # of quantised weights, which run on the CPU kernels

    @classmethod
    def of(cls, setup: Setup, checkpoint: Checkpoint | None = None) -> "Weights":
        """Returns the weights of a stage that has the options `weights` and `dtype`, and readies torch for it."""
        assert setup.model
        options, device = setup.options, prepare_device(setup)
        triton = isinstance(options, ModelOptions) and uses_triton(options.kernels, device)
        source = checkpoint or Checkpoint(setup.model)
        return cls(source, device, torch.float32, options.weights == "random", triton=triton).in_dtype(options.dtype)

    def in_dtype(self, name: CodecDType) -> "Weights":
        on_cpu = self.device.type == "cpu"
        bits = 16 if name == "fastest" and on_cpu and not self.triton else None
        if name in ("auto", "fastest"):
            name = "float32" if on_cpu else "bfloat16"
        dtypes = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
        return replace(self, dtype=dtypes[name], bits=bits)

    def quantized(self, quantization: Quantization, option: str = "quantization") -> "Weights":
        """Returns the same tensors, to be quantised as the stage's `option` says."""
        if quantization != "none" and (self.device.type != "cpu" or self.triton):
            raise SetupError(
                f"`{option}: {quantization}` runs only on a CPU, but the stage is on {self.device.type}. "
                f"Set `device: cpu`, or `{option}: none`."
            )
        if quantization != "none" and self.dtype != torch.float32:
            name = str(self.dtype).removeprefix("torch.")
            raise SetupError(f"`{option}: {quantization}` computes in float32, so it cannot have `dtype: {name}`")
        return replace(self, bits={"none": None, "int8": 8, "int4": 4}[quantization])

    def for_talker(self, options: Any) -> tuple["Weights", "Weights"]:
        """Returns the weights for a talker and for its code predictor, each quantised as the options say."""
        talker, own = self.quantized(options.quantization), options.predictor_quantization
        return talker, self.quantized(own, "predictor_quantization") if own else talker

    def __truediv__(self, name: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.") if name != "" else self

    def has(self, name: str) -> bool:
        return not self.random and self.prefix + name in self.checkpoint.files

    def stored(self, name: str, *shape: int) -> Tensor:
        """Returns a tensor as the checkpoint has it, to be converted and dropped."""
        name = self.prefix + name
        if self.random:
            return self._made_up(name, shape)
        tensor = self.checkpoint.read(name)
        if tensor.shape != shape:
            raise SetupError(
                f"model '{self.checkpoint.model}': {name} has shape {tuple(tensor.shape)}, "
                f"but its config implies {shape}"
            )
        return tensor

    def get(self, name: str, *shape: int) -> Tensor:
        return self.place(self.stored(name, *shape))

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype, copy=True)

    def module(self, kind: Any, config: Any) -> Any:
        """Returns one of transformers' modules, with these tensors as its parameters."""
        from transformers.initialization import no_init_weights

        # The parameters are allocated but never touched. The buffers, which no checkpoint holds, are computed.
        with no_init_weights(), torch.device("meta" if self.device.type == "meta" else "cpu"):
            module = kind(config)
        state = {name: self.get(name, *value.shape) for name, value in module.state_dict().items()}
        module.load_state_dict(state, assign=True)
        return module.to(self.device).eval().requires_grad_(False)

    def _made_up(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if self.device.type == "meta":
            return torch.empty(shape, dtype=torch.bfloat16, device="meta")
        size = math.prod(shape)
        noise = torch.empty(min(size, _MOST_DRAWN), dtype=torch.bfloat16)  # as released, so the same kernels are chosen
        noise.normal_(generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        if len(shape) > 1:
            noise.div_(math.sqrt(math.prod(shape[1:])))
        else:
            noise.mul_(0.05).add_(1 if name.endswith(("weight", "usage")) else 0)
        return noise.repeat(-(-size // _MOST_DRAWN))[:size].view(shape)
