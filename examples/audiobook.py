"""Reads a text as an M4B with chapters and subtitles. A second voice says what stands in quotation marks.

python examples/audiobook.py examples/story.md story.m4b
"""

import re
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from omni_orchestrate import Pipeline, Request, format_subtitles
from omni_orchestrate.stages import Word

RATE = 22_050  # of both voices
NARRATOR, SPEAKER = "en_US-ljspeech-medium", "en_US-john-medium"

source, target = map(Path, sys.argv[1:])
words, chapters, made = [], [], 0
with (
    Pipeline.from_yaml("piper_tts", {"stages.talker.voices": [SPEAKER]}) as pipeline,
    av.open(str(target), "w", "ipod") as book,
):
    track = book.add_stream("aac", RATE, layout="mono")
    for chapter in filter(str.strip, re.split(r"^(?=#+ )", source.read_text("utf-8-sig"), flags=re.MULTILINE)):
        requests = [
            Request(text=part, voice=SPEAKER if part[0] in '"“' else NARRATOR, outputs=["audio", "words"])
            for paragraph in re.split(r"\n\s*\n", chapter)
            for part in re.split(r'(["“][^"”]*["”])', paragraph)
            if part.strip()
        ]
        start = made
        for result in pipeline.generate_many(requests):
            if result.error:
                sys.exit(result.error)
            for warning in result.warnings:
                print(f"warning: {warning}", file=sys.stderr)
            words += [Word(word.text, word.start + made / RATE, word.end + made / RATE) for word in result.words]
            frame = av.AudioFrame.from_ndarray(np.pad(result.audio, (0, RATE // 4))[None], "flt", "mono")
            frame.sample_rate, frame.pts = RATE, made
            book.mux(track.encode(frame))
            made += frame.samples
        title = {"title": chapter.strip().partition("\n")[0].lstrip("# ")[:80]}
        span = {"start": start, "end": made, "time_base": Fraction(1, RATE)}
        chapters.append({"id": len(chapters), "metadata": title, **span})
    book.mux(track.encode(None))
    book.set_chapters(chapters)
target.with_suffix(".srt").write_text(format_subtitles(words), "utf-8")
print(f"{target}: {len(chapters)} chapters, {made / RATE:.0f} seconds")
