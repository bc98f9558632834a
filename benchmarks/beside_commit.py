"""The quantised CPU graphs of this checkout beside those of an earlier commit, which take turns on the same cores.

    python benchmarks/beside_commit.py FOLDER --commit 45456bc

FOLDER is a Qwen3-TTS checkpoint, such as the one that tts.py makes. Each side is a pipeline in a process of its own,
with its graph's shipped settings. It exits with 1 if a ratio is under what the table asks for.
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from tts import FRAMES, TEXTS

from omni_orchestrate import Pipeline

ROOT = Path(__file__).parents[1]
LEAST = {  # what each figure's ratio must reach
    "1 stream, ms a frame": 1.4,
    "8 streams, ms a frame": 1.4,
    "Earliest start with no gap, ms": 1.8,
    "SmolLM2 decoding, ms a token": 1,
    "SmolLM2 prefill of 512 tokens, ms": 1,
    "qwen3_tts_cpu, a later start, ms": 1,
    "voice_chat in int8, a later start, ms": 1,
}
_SALTS = map(str, itertools.count())  # no request finds another's prompt in the prefix cache


def earliest_start(pipeline: Pipeline, text: str, frames: int = FRAMES, delay: float = 0) -> tuple[float, float]:
    """The soonest that a player could start and never run dry, and when the first audio came."""
    time.sleep(delay)
    request = {"text": text, "voice": "ryan", "language": "english", "params": {"talker": {"max_frames": frames}}}
    began, seconds, starts = time.perf_counter(), 0.0, []
    for event in pipeline.stream(request | {"outputs": ["audio"], "cache_salt": next(_SALTS)}):
        starts.append(time.perf_counter() - began - seconds)
        seconds += len(event.data) / event.sample_rate
    return max(starts), starts[0]


def speech(pipeline: Pipeline) -> dict[str, float]:
    began, (start, _) = time.perf_counter(), earliest_start(pipeline, TEXTS[0])
    one = time.perf_counter() - began
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda text: earliest_start(pipeline, text), TEXTS))
    eight = time.perf_counter() - began - one
    return dict(zip(LEAST, [one / FRAMES, eight / (8 * FRAMES), start], strict=False))


def text(pipeline: Pipeline) -> dict[str, float]:
    def timings(prompt: int, tokens: int) -> dict[str, float]:
        params = {"thinker": {"max_tokens": tokens, "ignore_eos": True}}
        request = {"token_ids": list(range(100, 100 + prompt)), "outputs": ["text"], "params": params}
        return pipeline.generate(request | {"cache_salt": next(_SALTS)}).timings

    decoding, prefill = timings(32, 65), timings(512, 1)
    return dict(
        zip(list(LEAST)[3:], [(decoding["total"] - decoding["first_text"]) / 64, prefill["total"]], strict=False)
    )


def buffers_needed(pipeline: Pipeline) -> list[float]:
    """For 1 to 4 streams of 12 s, begun half a second apart: the seconds of buffer with which none has a gap."""
    needed = []
    for count in range(1, 5):
        with ThreadPoolExecutor(count) as pool:
            starts = list(pool.map(lambda index: earliest_start(pipeline, TEXTS[index], 150, index / 2), range(count)))
        needed.append(round(max(start - first for start, first in starts), 2))
    return needed


def idle_share(pipeline: Pipeline) -> float:
    """Of a core, by the stages' workers."""
    workers = [psutil.Process(pid) for pid in {replica.pid for replica in pipeline.status()}]
    before = sum(sum(worker.cpu_times()[:2]) for worker in workers)
    time.sleep(5)
    return round((sum(sum(worker.cpu_times()[:2]) for worker in workers) - before) / 5, 3)


def serve(graph: str, overrides: str) -> None:
    """One side. It answers the name of a function with its result."""
    began = time.perf_counter()
    with Pipeline.from_yaml(graph, json.loads(overrides)) as pipeline:
        print(time.perf_counter() - began, flush=True)
        for line in sys.stdin:
            print(json.dumps(globals()[line.strip()](pipeline)), flush=True)


class Side(subprocess.Popen):
    def __init__(self, tree: Path, graph: str, overrides: dict[str, Any]) -> None:
        command = [
            sys.executable,
            "-c",
            "import beside_commit as b, sys; b.serve(*sys.argv[1:])",
            graph,
            json.dumps(overrides),
        ]
        environment = os.environ | {"PYTHONPATH": f"{tree}{os.pathsep}{ROOT / 'benchmarks'}"}
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment, cwd=tree)
        self.start_seconds = float(self.stdout.readline())

    def ask(self, function: Any) -> Any:
        print(function.__name__, file=self.stdin, flush=True)
        return json.loads(self.stdout.readline())


@contextlib.contextmanager
def installed(commit: str | None) -> Iterator[Path]:
    """A folder with the package as it is installed: from a commit, or from this checkout."""
    with tempfile.TemporaryDirectory() as name:
        source, package = Path(name) if commit else ROOT, Path(name) / "site/omni_orchestrate"
        if commit:
            subprocess.run(
                ["tar", "-xC", name], input=subprocess.check_output(["git", "archive", commit], cwd=ROOT), check=True
            )
        shutil.copytree(source / "orchestrator", package, ignore=shutil.ignore_patterns("__pycache__"))
        for folder in ("stages", "transport", "stage_configs"):
            shutil.copytree(source / folder, package / folder, ignore=shutil.ignore_patterns("__pycache__"))
        yield package.parent


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--commit", default="45456bc")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--starts", type=int, default=3, help="that are timed, after a first")
    arguments, figures = parser.parse_args(), defaultdict(lambda: ([], []))
    works = [
        (speech, "qwen3_tts_cpu", {"model": str(arguments.folder.resolve())}, "qwen3_tts_cpu, a later start, ms"),
        (text, "voice_chat", {"stages.thinker.quantization": "int8"}, "voice_chat in int8, a later start, ms"),
    ]
    with installed(arguments.commit) as before, installed(None) as now:
        for work, graph, overrides, start in works:
            with Side(before, graph, overrides) as old, Side(now, graph, overrides) as new:
                old.ask(work), new.ask(work)  # to warm up
                for _, (index, side) in itertools.product(range(arguments.rounds), enumerate([old, new])):
                    for name, seconds in side.ask(work).items():
                        figures[name][index].append(seconds)
                for function in [buffers_needed, idle_share] if work is speech else []:
                    print(f"{function.__name__}: {old.ask(function)} before, {new.ask(function)} now", flush=True)
            for _, (index, tree) in itertools.product(range(arguments.starts), enumerate([before, now])):
                with Side(tree, graph, overrides) as side:
                    figures[start][index].append(side.start_seconds)
    print(f"| Median | {arguments.commit} | Now | Ratio | Must |\n|---|---|---|---|---|")
    medians = {name: [1000 * statistics.median(side) for side in figures[name]] for name in LEAST if name in figures}
    for name, (old, new) in medians.items():
        print(f"| {name} | {old:.1f} | {new:.1f} | {old / new:.2f} × | {LEAST[name]} × |")
    return int(any(old / new < LEAST[name] for name, (old, new) in medians.items()))


if __name__ == "__main__":
    raise SystemExit(main())
