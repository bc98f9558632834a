"""Aligns the words that were heard with those of the text, a window at a time, and judges each passage that differs.

A listener mishears a name as something of about the same length. A talker's fault makes a passage longer or shorter.
So a difference in length counts for much more than a difference in letters.
"""

from collections.abc import Iterator

import regex
from rapidfuzz.distance import Indel, Levenshtein, Opcode

from ..payloads import Verdict
from .spelling import Spelling, letters, quote

WINDOW = 256  # words of each side

_ANCHOR = 3  # equal words in a row, at which a window may be cut
_CHANCE_LETTERS = 3  # A match so short, such as "the", does not part two differences.
_MISHEARD = 3  # A passage may have this many wrong letters for each that may be missing.
_MISHEARD_LENGTH = 3  # Its length may differ by a further letter for each that was misheard, up to this many.
_DIGIT_LETTERS = 6  # that a digit may stand for beyond its English name, in another language
_PHONEMES = regex.compile(r"[\u0250-\u02ff]")
_REASONS = 3
# A listener writes "five to ten dollars" as $5 to $10, and "three dollars fifty" as $3.50. It leaves out fillers.
_IMPLIED = frozenset({"dollar", "dollars", "pound", "pounds", "euro", "euros", "cents", "pence", "percent", "oclock"})
_FILLERS = frozenset({"um", "umm", "uh", "er", "erm", "hm", "hmm", "mm"})


class Comparison:
    def __init__(self, max_letters: int, min_score: float, *, is_english: bool) -> None:
        self._max_letters, self._min_score, self._is_english = max_letters, min_score, is_english
        self.text, self.heard = Spelling(), Spelling()
        self._letters = self._errors = self._faults = 0
        self._reasons: list[str] = []  # of the first faults

    def settle(self, *, last: bool) -> None:
        """Judges and forgets the first window's words. Unless it is the `last`, those after its last anchor stay."""
        text, heard = self.text.words[:WINDOW], self.heard.words[:WINDOW]
        steps = Indel.opcodes(text, heard).as_list()
        anchors = [
            (end, heard_end) for tag, start, end, _, heard_end in steps if tag == "equal" and end - start >= _ANCHOR
        ]
        if anchors and not last:
            text, heard = text[: anchors[-1][0]], heard[: anchors[-1][1]]
        del self.text.words[: len(text)], self.heard.words[: len(heard)]
        self._letters += max(len(letters(text)), len(letters(heard)))
        for passage in _differences(text, heard):
            meant, said = text[passage.src_start : passage.src_end], heard[passage.dest_start : passage.dest_end]
            self._judge(meant, said, at_end=last and passage.src_end == len(text))

    def verdict(self) -> Verdict:
        score = round(max(1 - self._errors / max(self._letters, 1), 0), 4)
        reason = "; ".join(self._reasons)
        if self._faults > _REASONS:
            reason += f"; and {self._faults - _REASONS} more"
        if not reason and score < self._min_score:
            reason = f"the score is under {self._min_score:g}"
        return Verdict(not reason, score, reason)

    def _judge(self, meant: list[str], said: list[str], *, at_end: bool) -> None:
        if not meant and len(said) == 1 and said[0] in _IMPLIED:
            return
        meant_letters, said_letters = letters(meant), letters(said)
        shorter, longer = sorted((len(meant_letters), len(said_letters)))
        unknown = sum(map(self._unknown_letters, meant + said)) if shorter else 0
        distance, gap = Levenshtein.distance(meant_letters, said_letters), longer - shorter
        wrong, excused = max(distance - unknown, 0), unknown + min(distance - gap, _MISHEARD_LENGTH)
        self._errors += wrong
        if at_end and not said and not _FILLERS.issuperset(meant):
            reason = f"cut off before {quote(meant)}"
        elif gap - excused <= self._max_letters and wrong <= _MISHEARD * self._max_letters:
            return
        elif shorter:
            reason = f"heard {quote(said)} for {quote(meant)}"
        else:
            reason = f"skipped {quote(meant)}" if meant else f"added {quote(said)}"
        self._faults += 1
        self._reasons = [*self._reasons, reason][:_REASONS]

    def _unknown_letters(self, word: str) -> int:
        """Returns the letters that a word excuses, if its spelling does not tell how it is said."""
        if word.isdigit():
            return 0 if self._is_english else _DIGIT_LETTERS
        return len(word) if _PHONEMES.search(word) else 0


def _differences(text: list[str], heard: list[str]) -> Iterator[Opcode]:
    passage = None
    for step in Indel.opcodes(text, heard):
        if step.tag != "equal":
            passage = passage or step
            passage.src_end, passage.dest_end = step.src_end, step.dest_end
        elif passage and len(letters(text[step.src_start : step.src_end])) > _CHANCE_LETTERS:
            yield passage
            passage = None
    if passage:
        yield passage
