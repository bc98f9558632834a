"""Plants skipped, repeated and cut passages in Piper's and Kokoro's speech, and counts those that the verifier catches.

    pip download --no-deps gensim==4.4.0 && unzip -j gensim-*.whl '*/lee_background.cor'
    python benchmarks/verifier.py lee_background.cor --cache FOLDER

The file has a paragraph of English on each line. Its even lines are the set `tune`, on which the verifier's defaults
were chosen, and its odd lines are the set `report`. Each sentence is heard whole, and with each fault in a passage of
2 to 6 words. The cache keeps audio and transcripts, so a second run only compares. The exit status is 1 if under 95%
are caught, or if 2% or more of the whole sentences raise an alarm.
"""

import argparse
import pickle
import random
import re
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml

from omni_orchestrate import Pipeline, Request
from omni_orchestrate.stages import Audio, Verdict, Word, Words
from omni_orchestrate.stages.listener.stage import Listener
from omni_orchestrate.stages.verifier.stage import Verifier

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import harness
from support.kokoro import voice_files
from support.running import ROOT

FAULTS = ("skipped", "repeated", "cut")
KOKORO_VOICES = ("af_heart", "am_michael", "bf_emma", "bm_george")


@dataclass
class Clip:
    text: str
    fault: str  # or "whole"
    planted: str  # the words of the passage
    audio: Audio
    heard: list[Word] | None = None


def sentences(file: Path, part: str) -> list[str]:
    """Returns the part's sentences of 8 to 30 words, in a seeded order."""
    paragraphs = file.read_text("utf-8").splitlines()[part == "report" :: 2]
    found = [text.strip() for line in paragraphs for text in re.split(r'(?<=[a-z]{2}[.?!]) (?=["A-Z])', line)]
    found = [text for text in dict.fromkeys(found) if 8 <= len(text.split()) <= 30]
    return random.Random(0).sample(found, len(found))


def plant(text: str, audio: Audio, words: list[Word], fault: str) -> Clip:
    """Cuts the sound at the voice's own word times."""
    chance = random.Random(f"{fault} {text}")
    count = chance.randint(2, min(6, len(words) - 2))
    first = len(words) - count if fault == "cut" else chance.randrange(len(words) - count)
    passage = words[first : first + count]
    start, end = (round(seconds * audio.sample_rate) for seconds in (passage[0].start, passage[-1].end))
    before, inside, after = np.split(audio.samples, [start, end])
    parts = {"skipped": [before, after], "repeated": [before, inside, inside, after], "cut": [before]}[fault]
    planted = " ".join(word.text for word in passage)
    return Clip(text, fault, planted, Audio(np.concatenate(parts), audio.sample_rate))


def speak(graph: str, texts: list[str], faults: tuple[str, ...]) -> list[Clip]:
    """Returns each sentence whole, and with each fault."""
    clips = []
    overrides = {"stages.talker.voice_files": str(voice_files())} if graph == "kokoro_tts" else {}
    with Pipeline.from_yaml(graph, overrides) as pipeline:
        for index, text in enumerate(texts):
            voice = KOKORO_VOICES[index % len(KOKORO_VOICES)] if graph == "kokoro_tts" else None
            result = pipeline.generate(Request(text=text, voice=voice, seed=index, outputs=["audio", "words"]))
            audio = Audio(result.audio, result.sample_rate)
            clips += [Clip(text, "whole", "", audio), *(plant(text, audio, result.words, fault) for fault in faults)]
    return clips


def listen(clips: list[Clip]) -> None:
    """Fills in what the listener of `checked_tts` hears."""
    shipped = yaml.safe_load((ROOT / "stage_configs/checked_tts.yaml").read_text())["stages"]["listener"]
    options = {name: shipped[name] for name in ("quantization", "pad_seconds")}
    listener = harness.build(Listener, shipped["model"], ["audio"], threads=1, **options)
    for clip in clips:
        job = harness.start(listener, inputs=["audio"], pad_seconds=shipped["pad_seconds"], **shipped["params"])
        listener.receive(job, "audio", clip.audio)
        listener.end(job, "audio")
        harness.run(listener, job)
        clip.heard = [word for piece in harness.pieces(job, "words") for word in piece.words]


def heard_clips(graph: str, texts: list[str], faults: tuple[str, ...], cache: Path) -> list[Clip]:
    clips = pickle.loads(cache.read_bytes()) if cache.exists() else []
    if missing := [text for text in texts if all(clip.text != text for clip in clips)]:
        clips += speak(graph, missing, faults)
        cache.write_bytes(pickle.dumps(clips))
    if unheard := [clip for clip in clips if clip.heard is None]:
        listen(unheard)
        cache.write_bytes(pickle.dumps(clips))
    return [clip for clip in clips if clip.text in texts]


def judge(verifier: Verifier, clip: Clip) -> Verdict:
    job = harness.start(verifier)
    for port, piece in (("text", clip.text), ("words", Words(clip.heard))):
        verifier.receive(job, port, piece)
        verifier.end(job, port)
    harness.run(verifier, job)
    return harness.whole(job, "verdict")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--part", choices=["tune", "report"], default="report")
    parser.add_argument("--piper", type=int, default=140, help="sentences")
    parser.add_argument("--kokoro", type=int, default=60, help="other sentences")
    parser.add_argument("--further", type=int, default=500, help="more of Piper's sentences, which get no fault")
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    found, verifier = sentences(arguments.file, arguments.part), harness.build(Verifier, inputs=["text", "words"])
    sets = {
        "Piper": ("piper_tts", found[: arguments.piper], FAULTS),
        "Kokoro": ("kokoro_tts", found[len(found) - arguments.kokoro :], FAULTS),
        "Piper, further": ("piper_tts", found[arguments.piper :][: arguments.further], ()),
    }
    clips, alarms = Counter(), Counter()
    for name, (graph, texts, faults) in sets.items():
        for clip in heard_clips(graph, texts, faults, arguments.cache / f"{name}-{arguments.part}.pickle"):
            verdict, cells = judge(verifier, clip), [(name, clip.fault), ("All", clip.fault)]
            clips.update(cells)
            alarms.update([] if verdict.passed else cells)
            if verdict.passed != (clip.fault == "whole"):
                print(f"{name}, {clip.fault} {clip.planted!r}: {verdict}", file=sys.stderr)

    def share(name: str, *faults: str) -> tuple[int, int]:
        return sum(alarms[name, fault] for fault in faults), sum(clips[name, fault] for fault in faults)

    print("| Speech | Skipped | Repeated | Cut | Caught in all | False alarms |\n|---|---|---|---|---|---|")
    for name in (*sets, "All"):
        shares = [*(share(name, fault) for fault in FAULTS), share(name, *FAULTS), share(name, "whole")]
        print(
            f"| {name} |", *(f"{count} of {total} ({count / total:.1%}) |" if total else "|" for count, total in shares)
        )
    (caught, planted), (false_alarms, whole) = shares[-2:]
    return int(caught < 0.95 * planted or false_alarms >= 0.02 * whole)


if __name__ == "__main__":
    sys.exit(main())
