"""Measures each stage's peak memory while it loads, against the size of the tensors that it reads, in its dtype.

    python benchmarks/loading.py Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice
    python benchmarks/loading.py HuggingFaceTB/SmolLM2-360M-Instruct

Each load runs on the CPU in a new process (Linux only). The peak is the rise in resident memory, pages of the
checkpoint's files included, from after the imports until the stage is ready. It exits with 1 if a ratio is over 1.3.
Quantised weights are counted at their quantised size, and their peak may hold the largest tensor besides.
"""

import argparse
import math
import multiprocessing
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

LIMIT = 1.3
MIB = 1 << 20
STAGES = {"qwen3_omni_moe": ["thinker", "talker", "codec"], "qwen3_tts": ["talker", "codec"]}
# Bytes for each weight. One of 4 bits has its share of its group's scale.
SIZES = {"float32": 4, "bfloat16": 2, "int8": 1, "int4": 0.5 + 2 / 32}
QUANTISED = ("int8", "int4")


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def loaded_size(name: str, shape: tuple[int, ...], stored: int, precision: str, tied: bool) -> float:
    """`stored` is its bytes in the checkpoint."""
    if precision not in QUANTISED:
        return math.prod(shape) * SIZES[precision]
    if "embed" in name:  # it is kept as it is stored, and a tied head is a quantised copy
        return stored + tied * math.prod(shape) * SIZES["int8"]
    return math.prod(shape) * SIZES["float32" if len(shape) == 1 else precision if ".layers." in name else "int8"]


def measure(model: str, stage: str, precision: str) -> tuple[int, int, int, float]:
    """The size of the tensors, that of the largest as it is stored, the peak, and the seconds."""
    import msgspec
    import torch

    from omni_orchestrate.stages import Setup
    from omni_orchestrate.stages.codec.stage import Codec
    from omni_orchestrate.stages.loading.checkpoint import Checkpoint, Weights
    from omni_orchestrate.stages.loading.tokenizer import Tokenizer
    from omni_orchestrate.stages.talker.stage import Talker
    from omni_orchestrate.stages.thinker.stage import Thinker

    kind = {"thinker": Thinker, "talker": Talker, "codec": Codec}[stage]
    checkpoint = Checkpoint(model)
    inputs = {"text" if checkpoint.model_type == "qwen3_tts" else "tokens"} if kind is Talker else set()
    # The smallest batch and cache, because their memory is a matter of settings and not of loading.
    options = {"quantization" if precision in QUANTISED else "dtype": precision, "max_batch": 1}
    options |= {} if kind is Codec else {"prefill_chunk": 1, "cache_tokens": 16}
    setup = Setup(options=msgspec.convert(options, kind.Options), model=model, inputs=frozenset(inputs), threads=2)
    tensors, read = {}, Checkpoint.read

    def counting(self: Checkpoint, name: str) -> torch.Tensor:
        tensor = read(self, name)
        tensors[name] = tensor.shape, tensor.nbytes
        return tensor

    Checkpoint.read = counting
    Tokenizer(Weights.of(setup))  # for its imports
    import_module("omni_orchestrate.stages.layers.cpu.linear")  # and Numba, which a stage imports as it loads
    before, began = resident("VmRSS"), time.perf_counter()
    kind.load(setup)
    peak, seconds = resident("VmHWM") - before, time.perf_counter() - began
    tied = kind is Thinker and not any(name.endswith("lm_head.weight") for name in tensors)
    size = sum(loaded_size(name, *tensor, precision, tied) for name, tensor in tensors.items())
    return int(size), max(stored for _, stored in tensors.values()), peak, seconds


def main() -> int:
    from omni_orchestrate.stages.loading.checkpoint import Checkpoint

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("--dtype", choices=SIZES, action="append")
    arguments, worst = parser.parse_args(), 0.0
    print(
        "| Stage | dtype | Tensors, MiB | Largest, MiB | Peak, MiB | Ratio | Seconds |\n|---|---|---|---|---|---|---|"
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for stage in STAGES.get(model_type := Checkpoint(arguments.model).model_type, ["thinker"]):
            for dtype in arguments.dtype or SIZES:
                if dtype in QUANTISED and (stage == "codec" or model_type == "qwen3_omni_moe"):
                    continue
                size, largest, peak, seconds = pool.submit(measure, arguments.model, stage, dtype).result()
                worst = max(worst, ratio := (peak - largest * (dtype in QUANTISED)) / size)
                sizes = " | ".join(str(count // MIB) for count in (size, largest, peak))
                print(f"| {stage} | {dtype} | {sizes} | {ratio:.2f} | {seconds:.1f} |", flush=True)
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
