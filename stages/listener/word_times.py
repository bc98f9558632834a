"""When each of Whisper's words was said, from what its decoder attended to."""

import unicodedata
from collections.abc import Callable, Iterator

import numpy as np

from ..payloads import Array, Word
from ..turn_taking.voice_activity import RATE, Segment


def ordered_places(attention: Array) -> list[int]:
    """For [tokens, positions]: a position for each token, never going back, with the most attention in all."""
    totals = attention.copy()
    for token in range(1, len(totals)):
        totals[token] += np.maximum.accumulate(totals[token - 1])
    places = [totals.shape[1]]
    for row in totals[::-1]:
        places.append(int(row[: places[-1] + 1].argmax()))
    return places[:0:-1]


def group_words(ids: list[int], decode: Callable[[list[int]], str]) -> Iterator[tuple[str, int]]:
    """Each word, and the index of its first token. In a script with no spaces, a word is a token's whole characters."""
    first = 0
    for index in range(1, len(ids) + 1):
        word, following = decode(ids[first:index]), decode(ids[index : index + 3])[:1]
        is_wide = following.isalpha() and unicodedata.east_asian_width(following) == "W" and " " not in word
        if not following or following == " " or is_wide:
            if word.strip():
                yield word.strip(), first
            first = index


def timed_words(starts: list[tuple[str, int]], speech: list[Segment], window: Segment) -> list[Word]:
    """A word lasts until the next one begins, or until the speech pauses. `starts` count samples in the whole sound."""
    spans = [span for span in speech if span.stop > window.start and span.start < window.stop] or [window]
    words, ended = [], window.start
    for (text, start), following in zip(starts, [*(start for _, start in starts[1:]), window.stop], strict=False):
        span = max(spans, key=lambda span: min(span.stop, following) - max(span.start, start))
        begins = min(max(start, span.start, ended), following)
        ended = max(begins, min(following, span.stop))
        words.append(Word(text, round(begins / RATE, 3), round(ended / RATE, 3)))
    return words
