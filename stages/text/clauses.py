"""Gathers words into clauses: a short one first, so that sound starts early, then ever longer ones."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from .english import function_words as english
from .reader import DELAY
from .words import SENTENCE_ENDS, Word

MAX_CLAUSE = 280  # characters
# Even a slow thinker writes about four times as fast as a voice speaks, so a clause of twice all the words before it is
# ready, with time to spare for synthesis, before their sound runs out.
GROWTH = 2

_FAIR = 2  # the naturalness of a cut with nothing for or against it
_LONGEST = MAX_CLAUSE - 2  # of one word, which leaves room for its mark and a space
_PART = re.compile(rf"(?:\[\[[^\]]{{0,{_LONGEST - 4}}}\]\]|\S.{{0,{_LONGEST - 1}}})(?<!\s)(?=\s|$)|\S{{1,{_LONGEST}}}")

ClausesState = tuple[list[Word], int]


class Clause(NamedTuple):
    words: list[Word]  # the last has a mark. There are none for a pause alone.
    pause: float | None = None  # seconds, where the text asks for them

    @property
    def text(self) -> str:
        return " ".join(word.text + word.mark for word in self.words)

    @property
    def ends_sentence(self) -> bool:
        return bool(self.words) and self.words[-1].mark in SENTENCE_ENDS


class Clauses:
    """Cuts a stream of words into clauses. With `first_words` of 0, it cuts only at the ends of sentences."""

    def __init__(self, first_words: int, *, keep_short_whole: bool = False) -> None:
        """With `keep_short_whole`, a first sentence of up to twice `first_words` is not cut."""
        self._first_words, self._whole_words = first_words, 2 * first_words * keep_short_whole
        self._words: list[Word] = []
        self._released = 0  # words

    def state(self) -> ClausesState:
        return list(self._words), self._released

    def restore(self, state: ClausesState) -> None:
        self._words, self._released = state

    def add(self, word: Word) -> Iterator[Clause]:
        if word == DELAY:  # while little has been said, say what there is to cover the wait
            if self._released < self._first_words and len(self._words) >= 2:
                yield self._release(len(self._words))
        elif word.pause is not None:
            yield self._release(len(self._words))._replace(pause=word.pause)
        else:
            for part in _parts(word):
                yield from self._add(part)

    def _add(self, word: Word) -> Iterator[Clause]:
        if word.text:
            while sum(len(held.text) + 2 for held in (*self._words, word)) > MAX_CLAUSE:  # 2: a mark and a space
                yield self._release(self._best_cut())
            self._words.append(word)
        elif self._words and word.mark:
            last_word = self._words[-1]
            mark = word.mark if word.mark in SENTENCE_ENDS else last_word.mark or word.mark
            word = self._words[-1] = last_word._replace(mark=mark)
        else:
            return

        if word.mark in SENTENCE_ENDS:
            yield self._release(len(self._words))
        elif self._released or not self._whole_words:
            yield from self._cut_early()
        elif len(self._words) > self._whole_words:  # the sentence is not short, so cut it as if it had not been held
            held, self._words = self._words, []
            for held_word in held:
                self._words.append(held_word)
                yield from self._cut_early()

    def _cut_early(self) -> Iterator[Clause]:
        """Yields a clause from within a sentence, if one is due after the last word."""
        if not self._first_words:
            return
        word, count = self._words[-1], len(self._words)
        # Whole sentences sound best, so a comma ends a clause only while little has been said. It never ends one of a
        # single word, whose sound is too short to cover the wait for the next.
        if word.mark and not word.binds and count >= max(2, self._released / GROWTH):
            yield self._release(count)
        elif count >= self._limit():
            cut = self._best_cut()
            # One more word often completes the phrase.
            if self._naturalness(cut) >= _FAIR or count > self._limit():
                yield self._release(cut)

    def _limit(self) -> int:
        return max(3, GROWTH * self._released) if self._released else self._first_words

    def _best_cut(self) -> int:
        """Returns how many words to release: at least half, up to the most natural pause. The latest wins a tie."""
        count = len(self._words)
        return max(range(count, (count - 1) // 2, -1), key=self._naturalness)

    def _naturalness(self, cut: int) -> int:
        before = self._words[cut - 1]
        after = self._words[cut].text.lower() if cut < len(self._words) else ""
        if before.binds:
            return 0
        if before.mark:
            return 6
        if before.text.lower() in english.FUNCTION_WORDS:
            return 1
        if after in english.CONJUNCTIONS:
            return 5
        if after in english.PREPOSITIONS or after in english.AUXILIARIES:
            return 4
        if after in english.FUNCTION_WORDS:
            return 3
        # The word after an article may well be an adjective.
        return 1 if cut > 1 and self._words[cut - 2].text.lower() in english.DETERMINERS else _FAIR

    def _release(self, count: int) -> Clause:
        words, self._words = self._words[:count], self._words[count:]
        self._released += count
        # Without a mark the voice swallows the last word; with a full stop its pitch falls.
        return Clause([*words[:-1], *(word._replace(mark=word.mark or ",") for word in words[-1:])])


def _parts(word: Word) -> Iterator[Word]:
    """Splits a word that is too long for a clause, and divides its written form among the parts."""
    if len(word.text) <= _LONGEST:
        yield word
        return
    for part in _PART.finditer(word.text):
        start, stop = (len(word.written) * at // len(word.text) for at in (max(part.start() - 1, 0), part.end()))
        mark = word.mark if part.end() == len(word.text) else ""
        first, last = word.span
        span = (first + start, first + stop) if last - first == len(word.written) else word.span
        yield Word(part[0].rstrip(","), mark, written=word.written[start:stop], span=span)
