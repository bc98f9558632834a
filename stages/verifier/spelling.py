"""Spells spoken text in one way, whatever its case, accents and punctuation, and however its numbers were grouped."""

import unicodedata
from collections.abc import Iterator

import regex

_UNITS = "zero one two three four five six seven eight nine"
_TEENS = "ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_VALUES = dict(zip(f"{_UNITS} {_TEENS} {_TENS}".split(), [*range(20), *range(20, 100, 10)], strict=True)) | {
    "oh": 0,
    "nought": 0,
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
# A zero is one letter, so that 1000000 is about as long as "one million".
_DIGIT_LETTERS = str.maketrans(dict(zip("0123456789", _UNITS.split(), strict=True)) | {"0": "o"})
_SYLLABLE = r"[\p{Han}\p{Hiragana}\p{Katakana}]"
_WORD = regex.compile(rf"(?V1)\d|{_SYLLABLE}|[[\p{{L}}\p{{M}}]--{_SYLLABLE}]+")
_UNHEARD = regex.compile(r"['’\u0300-\u036f]")  # apostrophes and accents


class Spelling:
    """Collects the words of a text. Each digit is a word, so "nineteen eighty" equals "one nine eight oh"."""

    def __init__(self) -> None:
        self.words: list[str] = []
        self._parts: list[int] = []  # of a number that may go on, as 2000, 300 and 40

    def add(self, text: str) -> None:
        """Takes whole words, in which English numbers are spelled."""
        for word in _WORD.findall(_UNHEARD.sub("", unicodedata.normalize("NFKD", text.casefold()))):
            if word == "half" and self.words[-2:] == ["and", "a"]:  # which is also written as .5
                del self.words[-2:]
                word = "five"
            self.words += self._take(word)

    def end(self) -> None:
        self.words += self._digits()

    def _take(self, word: str) -> Iterator[str]:
        last, value = self._parts[-1] if self._parts else None, _VALUES.get(word)
        if value is None:
            if word == "and" and last and last >= 100:
                return
            yield from self._digits()
            if word != "point" or last is None:
                yield word
        elif value >= 100:
            multiplier = sum(part for part in self._parts if part < value)
            self._parts = [sum(part for part in self._parts if part >= value), (multiplier or 1) * value]
        else:
            goes_on = last and value and (last % 100 == 0 or (last >= 20 and last % 10 == 0 and value < 10))
            yield from "" if goes_on else self._digits()
            self._parts.append(value)

    def _digits(self) -> str:
        parts, self._parts = self._parts, []
        return str(sum(parts)) if parts else ""


def letters(words: list[str]) -> str:
    """Joins the words into letters whose count follows the time that they take to say."""
    return regex.sub(_SYLLABLE, r"\g<0>\g<0>", "".join(words).translate(_DIGIT_LETTERS))


def quote(words: list[str]) -> str:
    text = regex.sub(rf"(?<=\d) (?=\d)|(?<={_SYLLABLE}) (?={_SYLLABLE})", "", " ".join(words))
    return f'"{unicodedata.normalize("NFC", text[:80])}{"…" if len(text) > 80 else ""}"'
