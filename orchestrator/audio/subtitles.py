"""Gathers timed words into cues, and writes them as SubRip or WebVTT."""

import html
import re
import textwrap
from collections.abc import Iterable, Iterator
from typing import Literal

from ..stages import Word
from ..stages.payloads import is_unspaced, join_texts
from ..stages.text.words import ends_sentence

_LINE = 42  # characters, of which a cue has about two lines
_LONGEST = 7  # seconds
_PAUSE = 1  # seconds of silence that end a cue
_AFTER_HEADING = 0.25


def format_subtitles(words: Iterable[Word], format: Literal["srt", "vtt"] = "srt") -> str:
    """Returns the text of a subtitle file, with a cue for each sentence, or for each part of a long one."""
    if format not in ("srt", "vtt"):
        raise ValueError(f"the format of subtitles is srt or vtt, not {format!r}")
    blocks = ["WEBVTT\n"] if format == "vtt" else []
    for number, cue in enumerate(cues(words), 1):
        line = _LINE * len(cue.text) // _width(cue.text)
        text = "\n".join(textwrap.wrap(cue.text, line, break_on_hyphens=False))
        # SubRip has no escapes, so a word joiner keeps a player from taking the text for a tag or a time.
        text = html.escape(text, quote=False) if format == "vtt" else re.sub(r"([<{]|--(?=>))", "\\1\u2060", text)
        times = " --> ".join(_stamp(seconds, "." if format == "vtt" else ",") for seconds in (cue.start, cue.end))
        blocks.append(f"{number}\n{times}\n{text}\n")
    return "".join(f"{block}\n" for block in blocks)


def cues(words: Iterable[Word]) -> Iterator[Word]:
    cue: Word | None = None
    for word in (word for word in words if word.text.strip()):
        if cue and _ends_before(cue, word):
            yield cue
            cue = None
        cue = Word(join_texts([cue.text, word.text]), cue.start, word.end) if cue else word
    if cue:
        yield cue


def _ends_before(cue: Word, word: Word) -> bool:
    length, last = _width(cue.text), cue.text.rpartition(" ")[2]
    if length + _width(word.text) >= 2 * _LINE - 6 or word.end - cue.start > _LONGEST or word.start - cue.end > _PAUSE:
        return True
    if word.text.lstrip("\"'“‘(*_")[:1].islower() or word.text[0].isdecimal():
        return length > _LINE and last[-1] in ",;:"
    if is_unspaced(last[-1]) and last[-1].isalnum():  # a word may be half of one, so only a long pause ends the cue
        return False
    if last[-1].isalnum():  # a heading has no mark
        return word.start - cue.end > _AFTER_HEADING
    is_title = len(last) <= 4 and last.istitle() and last.endswith(".")
    return ends_sentence(f"{last} ") and not is_title


def _width(text: str) -> int:
    """Returns the text's width in Latin letters. A Chinese or Japanese character takes two."""
    return len(text) + sum(map(is_unspaced, text))


def _stamp(seconds: float, point: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{point}{milliseconds % 1000:03}"
