"""The `pooler` stage: its ports, options and params."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from ..contract import Role, Settings, Setup, Stage
from ..loading.download import ModelStage
from ..options import Count
from ..payloads import Embedding, Scores
from ..registry import choose_engine, load_on_engine


class PoolerOptions(Settings, frozen=True):
    engine: Literal["auto", "native", "vllm"] = "auto"  # auto: vLLM on a GPU where it is installed
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # auto: float32 on the CPU
    max_batch: Annotated[int, Meta(ge=1, le=4096)] = 32
    batch_tokens: Count = 2048  # in one step
    context: Count | None = None
    # For vLLM alone.
    engine_args: dict[str, Any] = {}
    memory_gib: Annotated[float, Meta(gt=0, le=1e6)] | None = None


class PoolerParams(Settings, frozen=True):
    truncate: bool = False  # True reads only as much of a long text as fits


class Pooler(ModelStage):
    inputs = {"text": str}
    optional = frozenset(inputs)
    outputs = {"embedding": Embedding, "scores": Scores}
    Options = PoolerOptions
    Params = PoolerParams
    role = Role.POOLS
    reads_prompt = False
    resumable = True

    @classmethod
    def load(cls, setup: Setup) -> Stage:
        return load_on_engine("pooler", choose_engine(setup), setup)

    @classmethod
    def loads_alone(cls, options: PoolerOptions) -> bool:
        return options.engine != "native"  # vLLM counts what its neighbours allocate meanwhile as its own
