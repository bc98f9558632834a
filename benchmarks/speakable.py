"""Text normalisation: how many lines it says rightly, what it costs, and how the aligner agrees with Piper.

python benchmarks/speakable.py
"""

import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.harness import build, pieces, run, start, whole
from support.spoken import LINES, say, score

from omni_orchestrate.stages import Request
from omni_orchestrate.stages.aligner.stage import Aligner
from omni_orchestrate.stages.families.piper.codec import PiperCodec
from omni_orchestrate.stages.families.piper.talker import PiperTalker

VOICES = "rhasspy/piper-voices"


def timed(function, *arguments, **keywords):
    began = time.perf_counter()
    return function(*arguments, **keywords), time.perf_counter() - began


def through(stage, inputs, **settings):
    job = start(stage, **settings)
    for port, data in inputs.items():
        for piece in data:
            stage.receive(job, port, piece)
        stage.end(job, port)
    run(stage, job)
    return job


def main():
    for name in ("development", "held_out"):
        count, wrong = score(LINES / f"{name}.tsv")
        print(f"{name}: {count - len(wrong)} of {count} lines right")
    lines = [line.split("\t")[2] for line in (LINES / "development.tsv").read_text("utf-8").splitlines()[1:]]
    for times in (1, 10, 100):
        text = " ".join(lines * times)
        print(f"{len(text):>9,} characters: {timed(say, text)[1] / len(text) * 1e6:.1f} µs each")

    talker, codec = build(PiperTalker, VOICES, voices=["en_US-john-medium"]), build(PiperCodec, VOICES)
    aligner = build(Aligner, "facebook/wav2vec2-base-960h")
    text = " ".join(lines[::11])
    for voice in ("ljspeech", "john"):
        frames, talking = timed(through, talker, {"text": [text]}, timed=True, request=Request(voice=voice))
        spoken, decoding = timed(through, codec, {"frames": pieces(frames, "frames")})
        aligned, aligning = timed(through, aligner, {"text": [text], "audio": pieces(spoken, "audio")})
        pairs = zip(whole(spoken, "words").words, whole(aligned, "words").words, strict=True)
        errors = 1000 * np.abs([[own.start - found.start, own.end - found.end] for own, found in pairs])
        print(
            f"{voice}: normalising is {timed(say, text)[1] / (talking + decoding):.2%} of the request. "
            f"Over {len(errors)} words, the aligner's starts and ends are off by {np.median(errors, 0).round()} ms at "
            f"the median and {np.quantile(errors, 0.95, 0).round()} at p95. It takes {aligning / frames.made:.2f} s "
            "for each second."
        )


if __name__ == "__main__":
    main()
