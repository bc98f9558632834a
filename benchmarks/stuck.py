"""Counts the talker's alarms on Mimi's codes of real speech: as it is, and with silences and loops planted in it.

    python benchmarks/stuck.py --sentences a.wav b.flac ... --words five_1.wav five_2.wav ...

Give recordings of a few seconds of speech each, and of single words. Words whose names start with the same two fields,
as in `5_jackson_1.wav`, are takes of one word by one speaker. No talker runs: the codes come from Mimi's released
encoder. The exit status is 1 after a false alarm, or if a planted silence or loop of codes is missed.
"""

import argparse
import math
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
import torch
from scipy.signal import resample_poly

from omni_orchestrate.stages import kit
from omni_orchestrate.stages.families.mimi.config import MimiConfig
from omni_orchestrate.stages.families.mimi.encoder import MimiEncoder
from omni_orchestrate.stages.talker.stage import STUCK_SECONDS
from omni_orchestrate.stages.talker.stuck import StuckWatch

RATE, FRAME_SECONDS = 24_000, 0.08
LOOP_SECONDS = 16
FLOORS = (-200, -70, -55, -40)  # of the noise in a pause, in dB
WATCH = StuckWatch(STUCK_SECONDS, FRAME_SECONDS)
chance = np.random.default_rng(0)


def read(file: Path) -> np.ndarray:
    samples, rate = soundfile.read(file, dtype="float32", always_2d=True)
    return resample_poly(samples.mean(1), RATE, rate)


def pause(seconds: float, decibels: float = -65) -> np.ndarray:
    return chance.standard_normal(round(seconds * RATE)) * 10 ** (decibels / 20)


def sounds(sentences: list[np.ndarray], takes: list[list[np.ndarray]]) -> Iterator[tuple[str, list[np.ndarray]]]:
    """Yields each case's kind and parts. In a planted one, the fault begins after the first part."""
    yield "speech", sentences
    for index, sentence in enumerate(sentences):
        floor = FLOORS[index % len(FLOORS)]
        yield "pauses of 3 s", [sentence[-2 * RATE :], pause(3, floor), takes[index][0], pause(3, floor), takes[-1][0]]
        yield "planted silence", [sentence[-2 * RATE :], pause(7, floor)]
        start, passage = sentence[:RATE], sentence[RATE:][: chance.integers(RATE // 2, 4 * RATE)]
        copies = [passage] * math.ceil(LOOP_SECONDS * RATE / len(passage))
        yield "planted loop of sound", [start, *copies]
        if index % 3 == 0:
            varied = [resample_poly(copy, chance.integers(97, 104), 100) for copy in copies]
            yield "the same, with each copy's speed changed by up to 3%", [start, *varied]
    for word in sorted(takes, key=len, reverse=True)[: len(sentences)]:
        said = [part for count in range(20) for part in (word[count % len(word)], pause(chance.uniform(0.05, 0.3)))]
        yield "a word 20 times", said


def loops(codes: list[int]) -> Iterator[tuple[str, list[int], int]]:
    """Yields speech that falls into a loop of its last codes, and the frame at which it does."""
    for period in range(1, round(STUCK_SECONDS / FRAME_SECONDS) + 1):
        for kind, strays in (("planted loop of codes", 0), ("the same, with 5% of codes changed", 0.05)):
            end = chance.integers(period, len(codes))
            loop = np.resize(codes[end - period : end], 250)
            loop = np.where(chance.random(len(loop)) < strays, chance.integers(2048, size=len(loop)), loop)
            yield kind, codes[:end] + loop.tolist(), end


def first_alarm(codes: list[int]) -> int | None:
    return next((count for count in range(1, len(codes) + 1) if WATCH.check(codes[:count])), None)


def frame_microseconds(codes: list[int]) -> float:
    began = time.process_time()
    for _ in range(256):
        so_far = []
        for code in codes:
            so_far.append(code)
            WATCH.check(so_far)
    return (time.process_time() - began) / 256 / len(codes) * 1e6


@torch.inference_mode()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sentences", type=Path, nargs="+", required=True)
    parser.add_argument("--words", type=Path, nargs="+", required=True)
    arguments, takes = parser.parse_args(), defaultdict(list)
    for file in arguments.words:
        takes[tuple(file.stem.split("_")[:2])].append(read(file))
    encode = MimiEncoder(
        kit.Weights(kit.Checkpoint("kyutai/mimi"), torch.device("cpu"), torch.float32), MimiConfig(), 2
    )
    cases = []
    for kind, parts in sounds([read(file) for file in arguments.sentences], list(takes.values())):
        codes = encode(torch.from_numpy(np.concatenate(parts)).float())[:, 0].tolist()
        cases.append((kind, codes, len(parts[0]) / RATE / FRAME_SECONDS))
    speech, delays, seconds = cases[0][1], defaultdict(list), defaultdict(float)
    for kind, codes, start in [*cases, *loops(speech)]:
        alarm = first_alarm(codes)
        delays[kind].append(alarm and (alarm - start) * FRAME_SECONDS)
        seconds[kind] += len(codes) * FRAME_SECONDS
    print("| Codes of | Cases | Seconds | Alarms | Median and longest delay |\n|---|---|---|---|---|")
    for kind, own in delays.items():
        found = [delay for delay in own if delay is not None]
        delay = f"{np.median(found):.1f} s, {max(found):.1f} s" if found else ""
        print(f"| {kind.capitalize()} | {len(own)} | {seconds[kind]:.0f} | {len(found)} | {delay} |")
    print(f"\nThe watch takes {frame_microseconds(speech):.2f} µs for a frame of speech.")
    is_wrong = any(any(delays[kind]) for kind in ("speech", "pauses of 3 s", "a word 20 times"))
    return int(is_wrong or None in delays["planted silence"] + delays["planted loop of codes"])


if __name__ == "__main__":
    sys.exit(main())
