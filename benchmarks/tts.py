"""qwen3_tts and qwen3_tts_cpu beside the makers' `qwen-tts` in float32, on the same cores and weights.

    python benchmarks/tts.py FOLDER --reference-python VENV/bin/python

A FOLDER that does not exist is filled with random weights of the 0.6B shape. tests/fixtures/record_tts.py says how to
make the makers' environment.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from omni_orchestrate import Pipeline
from omni_orchestrate.cluster.placement import local_cpus
from omni_orchestrate.graph.document import parse_override
from omni_orchestrate.stages.loading.checkpoint import Checkpoint

FRAMES = 40
SETTINGS = {  # the graph, and the quantization of its talker and of its code predictor
    "cpu": ("qwen3_tts_cpu", "int8", "int4"),
    "int8": ("qwen3_tts_cpu", "int8", "int8"),
    "exact": ("qwen3_tts", "none", "none"),
}
TEXTS = [
    "The river ran past the old stone mill.",
    "Seven clouds drifted over the harbour.",
    "A parcel should reach you before noon.",
    "Turn left at the bakery, then walk on.",
    "The wind will drop late this afternoon",
    "Bees carry nectar home from the field.",
    "Trains leave here every twenty minutes",
    "Thank you for calling us this morning.",
]


class Run(NamedTuple):
    seconds: float
    first_audio: float
    codes: np.ndarray
    audio: np.ndarray


def listen(pipeline: Pipeline, text: str, frames: int) -> tuple[float, np.ndarray, np.ndarray]:
    """Seconds to first audio, the codes and the audio."""
    params = {"talker": {"temperature": 0, "max_frames": frames}}
    pieces: dict[str, list[np.ndarray]] = {"codes": [], "audio": []}
    with pipeline.stream({"text": text, "voice": "ryan", "language": "english", "params": params}) as stream:
        for event in stream:
            pieces[event.output].append(event.data)
    return stream.result.timings["first_audio"], np.concatenate(pieces["codes"]), np.concatenate(pieces["audio"])


def run(pipeline: Pipeline, streams: int, frames: int) -> Run:
    began = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        first, codes, audio = zip(*pool.map(partial(listen, pipeline, frames=frames), TEXTS[:streams]), strict=True)
    return Run(time.perf_counter() - began, statistics.median(first), np.stack(codes), np.stack(audio))


def run_reference(reference: subprocess.Popen, scratch: Path, streams: int, frames: int) -> Run:
    print(json.dumps([TEXTS[:streams], frames]), file=reference.stdin, flush=True)
    seconds = float(reference.stdout.readline())
    with np.load(scratch) as answer:
        return Run(seconds, seconds, answer["codes"], answer["audio"])


def frame_bytes(folder: str, talker: str, predictor: str) -> float:
    """Of the layers' weights that one frame reads, scales included. Heads, the KV cache and the codec are left out."""
    checkpoint, sizes = Checkpoint(folder), {"none": 2, "int8": 1, "int4": 0.5 + 2 / 32}
    parts = {"talker.model.layers": sizes[talker], "talker.code_predictor.model.layers": 15 * sizes[predictor]}
    names = [(name, size) for name in checkpoint.files for part, size in parts.items() if name.startswith(part)]
    return sum(checkpoint.read(name).numel() * size for name, size in names)


def report(name: str, streams: int, ours: list[Run], theirs: list[Run]) -> float:
    """Returns our seconds for a frame."""
    frame, their_frame = (statistics.median(r.seconds for r in runs) / (FRAMES * streams) for runs in (ours, theirs))
    first, their_first = (statistics.median(each.first_audio for each in runs) for runs in (ours, theirs))
    print(f"{name}, {streams} at once: {frame * 1000:.1f} ms a frame, qwen-tts {their_frame * 1000:.0f}", end="")
    print(f": {their_frame / frame:.2f} x\n  first audio: {first:.2f} s, qwen-tts {their_first:.1f} s")
    print("  seconds of each run:", *(f"{r.seconds:.2f}" for r in ours), "and", *(f"{r.seconds:.1f}" for r in theirs))
    if name == "exact":
        same = (ours[0].codes == theirs[0].codes).all((1, 2))
        error = np.abs(ours[0].audio - theirs[0].audio)[same].max(initial=0)
        print(f"  equal codes in {same.sum()} of {streams} streams, whose audio is within {error:.1e}")
    return frame


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--reference-python", required=True)
    parser.add_argument("--rounds", type=int, default=3, help="of ours")
    parser.add_argument("--once", action="store_true", help="qwen-tts runs before ours, and not after them as well")
    parser.add_argument("--streams", type=int, nargs="+", choices=range(1, len(TEXTS) + 1), default=[1, 8])
    parser.add_argument("--only", choices=SETTINGS, action="append")
    parser.add_argument("--set", action="append", default=[], metavar="PATH=VALUE")
    arguments, ours, theirs = parser.parse_args(), defaultdict(list), defaultdict(list)
    names = arguments.only or SETTINGS
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder) / "answer.npz"
        command = [arguments.reference_python, Path(__file__).with_name("tts_reference.py"), arguments.folder, scratch]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as reference:
            if not reference.stdout.readline():
                raise SystemExit("the makers' code did not start")
            overrides = {"model": arguments.folder, "device": "cpu"} | dict(map(parse_override, arguments.set))
            run_reference(reference, scratch, 1, 2)  # to warm up
            for streams in arguments.streams:
                theirs[streams].append(run_reference(reference, scratch, streams, FRAMES))
            for name in names:
                graph, talker, predictor = SETTINGS[name]
                bits = {"stages.talker.quantization": talker, "stages.talker.predictor_quantization": predictor}
                with Pipeline.from_yaml(graph, bits | overrides) as pipeline:
                    for streams in arguments.streams:
                        run(pipeline, streams, 8)
                        ours[name, streams] = [run(pipeline, streams, FRAMES) for _ in range(arguments.rounds)]
            for streams in [] if arguments.once else arguments.streams:
                theirs[streams].append(run_reference(reference, scratch, streams, FRAMES))
    from cpu_kernels import bandwidth  # here, since beside_commit.py imports this file into older commits

    most = bandwidth()
    print(f"{torch.cpu.get_capabilities()['cpu_name']}, {local_cpus()} cores, {most / 1e9:.1f} GB/s")
    for name in names:
        for streams in arguments.streams:
            frame = report(name, streams, ours[name, streams], theirs[streams])
            if streams == 1:
                rate = frame_bytes(arguments.folder, *SETTINGS[name][1:]) / frame
                print(f"  it reads {rate / 1e9:.1f} GB/s of weights, {rate / most:.0%} of the bandwidth")


if __name__ == "__main__":
    main()
