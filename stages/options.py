"""Options and params that several built-in stages share. This imports no torch, so the driver can check them."""

from typing import Annotated, Literal

from msgspec import Meta

from .contract import Settings

Count = Annotated[int, Meta(ge=1, le=2**31)]
Temperature = Annotated[float, Meta(ge=0, le=100)]
TopK = Annotated[int, Meta(ge=0)]
TopP = Annotated[float, Meta(gt=0, le=1)]
Quantization = Literal["none", "int8", "int4"]
Kernels = Literal["auto", "torch", "triton"]  # auto: Triton's on a GPU
# fastest: as auto on a GPU. A CPU takes int16 for its products.
CodecDType = Literal["auto", "fastest", "float32", "bfloat16", "float16"]

CODEC_CHUNKS = (1, 2, 4, 8, 16, 25)  # frames. Few, so that streams share batches. A larger one costs less a frame.


class ModelOptions(Settings, frozen=True):
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # auto: float32 on the CPU, bfloat16 on a GPU
    weights: Literal["checkpoint", "random"] = "checkpoint"
    max_batch: Annotated[int, Meta(ge=1, le=4096)] = 16
    pad_batches: bool = True
    cuda_graphs: bool = True
    kernels: Kernels = "auto"


class EngineOptions(ModelOptions, frozen=True):
    prefill_chunk: Count | None = 256
    context: Count | None = None
    memory_gib: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    cache_tokens: Count | None = None
    prefix_cache: bool = True
    quantization: Quantization = "none"
    overlap: bool | None = None  # None: on a GPU, with Triton's kernels


class SamplingParams(Settings, frozen=True):
    """None takes the model's own default."""

    temperature: Temperature | None = None
    top_k: TopK | None = None
    top_p: TopP | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
