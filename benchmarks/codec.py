"""The Qwen codec with `dtype: fastest` beside float32: the time for a frame, and the signal-to-noise ratio.

    python benchmarks/codec.py FOLDER

FOLDER is a Qwen3-TTS checkpoint or hub name, such as the one that tts.py makes. The two take turns on the same random
codes. It exits with 1 under 35 dB.
"""

import argparse
import statistics
import time

import numpy as np

from omni_orchestrate.cluster.placement import local_cpus
from omni_orchestrate.stages import Setup
from omni_orchestrate.stages.codec.stage import LONGEST_CHUNK, CodecOptions
from omni_orchestrate.stages.engine.cores import spin_briefly

CHUNKS, LEAST_DECIBELS = 6, 35


def main() -> int:
    spin_briefly("cpu")  # as the stage does, before torch is imported
    from omni_orchestrate.stages.codec.streaming import load_vocoder
    from omni_orchestrate.stages.loading.checkpoint import Weights

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--chunk-frames", type=int, nargs="+", default=[1, 8, 16])
    arguments, vocoders, least = parser.parse_args(), [], np.inf
    for dtype in ("float32", "fastest"):
        setup = Setup(options=CodecOptions(dtype=dtype), model=arguments.folder, threads=local_cpus())
        vocoders.append(load_vocoder(Weights.of(setup), setup.options, LONGEST_CHUNK))
    print("| Chunk | float32, ms a frame | fastest | Speed-up | Signal to noise |\n|---|---|---|---|---|")
    for frames in arguments.chunk_frames:
        shape = (CHUNKS, 1, frames, vocoders[0].codebooks)
        runs = [(vocoder, vocoder.new_state(), [], []) for vocoder in vocoders]
        for codes in np.random.default_rng(0).integers(0, vocoders[0].codebook_size, shape):
            for vocoder, state, seconds, sounds in runs:
                began = time.perf_counter()
                sounds += vocoder.decode([state], codes)
                seconds.append(time.perf_counter() - began)
        slow, fast = (statistics.median(seconds) / frames * 1000 for _, _, seconds, _ in runs)
        exact, given = (np.concatenate(sounds) for *_, sounds in runs)
        decibels = 10 * np.log10(np.square(exact).sum() / np.square(given - exact).sum())
        print(f"| {frames} | {slow:.1f} | {fast:.1f} | {slow / fast:.2f} × | {decibels:.0f} dB |")
        least = min(least, decibels)
    return int(least < LEAST_DECIBELS)


if __name__ == "__main__":
    raise SystemExit(main())
