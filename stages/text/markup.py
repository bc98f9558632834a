"""Takes Markdown apart a word at a time. No mark waits for its partner, so nothing is held back."""

import html
import re
from collections.abc import Iterator

from .words import PAUSE, STOP, Token

_FENCE = re.compile(r"(`{3,}|~{3,})[^`~]*")
_BLOCK = re.compile(r"#{1,6}|[-*+•◦▪]|[-*_=]{3,}")
_NUMBER = re.compile(r"[*_]*(\d{1,2})[.)][*_]*")
_TARGET = re.compile(r"\]\((?:[^()]|\([^()]*\))*(\))?")
_SILENT = re.compile(r"\[\^\w+\]|\[\d{1,3}\](?![(`])|!(?=\[)|\\[()\[\]]")
_BREAK = re.compile(r"(\||(?<!\d)[—―]|[—―](?!\d)|(?<=[a-z]{2})(?:--|–)(?=[a-z]))")


class Markup:
    """Yields the words that are left, with their punctuation, and a token for each pause that the layout implies."""

    def __init__(self, english: bool) -> None:
        self._english = english
        self._line_start = True  # nothing yet on this line but block marks
        self._blank = True  # nothing at all yet on this line
        self._line_is_block = False  # a heading, an item or a row, which ends with its line
        self.fence = ""  # the mark that will close the code block
        self._skip_until = ""  # ")" in a link's target, " " in an overlong address

    def newline(self) -> Iterator[Token]:
        # A lone line break in a paragraph may be mere wrapping.
        if self._blank or self._line_is_block:
            yield STOP
        self._line_start = self._blank = True
        self._line_is_block = False
        self._skip_until = ""

    def word(self, word: str, following: str) -> Iterator[Token]:
        """`following` is the next character: white space, unless the word is a part of an overlong one."""
        self._blank = False
        if self.fence:
            if word.endswith(self.fence):
                self.fence = ""
        elif (fence := _FENCE.fullmatch(word)) and (self._line_start or following in "\r\n"):
            self.fence = fence[1]
            yield from (STOP, Token("Code"), Token("omitted.")) if self._english else (STOP,)
        elif self._line_start:
            yield from self._opening(word, following)
        else:
            yield from self._inline(word, following)

    def _opening(self, word: str, following: str) -> Iterator[Token]:
        if not word.strip(">") or (self._line_is_block and word in ("[", "]", "[x]", "[X]")):
            return
        number = _NUMBER.fullmatch(word)
        marker = number or _BLOCK.fullmatch(word)
        if marker or word[0] == "|":
            self._line_is_block = True
            yield STOP
        if number:
            yield Token(f"{number[1]},", written=word, binds=True)
        elif not marker:
            self._line_start = False
            if not self._line_is_block and word.lstrip('*_"“')[:1].isupper():
                yield PAUSE  # a line of verse, or the line after a title
            yield from self._inline(word.lstrip(">"), following)

    def _inline(self, written: str, following: str) -> Iterator[Token]:
        if self._skip_until == " ":
            self._skip_until = "" if following.isspace() else " "
            return
        if self._skip_until:
            _, closed, written = written.partition(")")
            if not closed:
                return
            self._skip_until = ""
        word = _SILENT.sub("", written)
        if any(not target[1] for target in _TARGET.finditer(word)):
            self._skip_until = ")"
        elif not following.isspace() and "://" in word:
            self._skip_until = " "
        word = _TARGET.sub("", word)
        if "&" in word and ";" in word and "://" not in word:
            word = html.unescape(word)
        parts = _BREAK.split(word)
        for part, gap in zip(parts[::2], [*parts[1::2], ""], strict=True):
            if part.strip():
                yield Token(" ".join(part.split()), written=written if len(parts) == 1 else part + gap.strip("|"))
            if gap:
                yield PAUSE
