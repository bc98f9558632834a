"""Turns each token into the words to say and the mark after them. Only a token that is ambiguous waits for the next."""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from .english.context import WINDOW, Context, Past, Said, Undecided
from .english.rules import read, read_alone
from .lexicon import Lexicon, parts
from .locales import VoiceLocale
from .punctuation import part_marks, sayable
from .words import SENTENCE_ENDS, Token, Word

_URL = re.compile(r"(?:[a-z]+://(?:[^/@]*@)?(?:www\.)?|www\.)([\w.-]*).*", re.IGNORECASE)


class Wording:
    def __init__(
        self, locale: VoiceLocale, lexicons: Sequence[Lexicon], left_out: Callable[[str], None] | None
    ) -> None:
        """`left_out` hears of the letters that the voice cannot read. Without it, the voice reads every script."""
        self._locale, self._lexicons, self._left_out = locale, [each for each in lexicons if each], left_out
        self._waiting: deque[Token] = deque()
        self._before: deque[Past] = deque(maxlen=WINDOW)

    def add(self, token: Token) -> Iterator[Word]:
        self._waiting.append(self._prepare(token))
        while self._waiting:
            token = self._waiting[0]
            try:
                said = self._read(token)
            except Undecided:
                return
            self._waiting.popleft()
            mark = (token.mark or "," * token.closes) if said.mark is None else said.mark
            if mark in SENTENCE_ENDS:
                self._before.clear()
            elif token.text or self._before:
                self._before.append(Past(token.text, token.mark if mark else "", said.kind, said.more))
            if token.opens and not said.more:
                yield Word("", ",")
            text = said.text if token.said is not None else sayable(said.text)
            yield Word(text, mark, token.binds or said.binds, token.written, token.pause, token.span)

    def _prepare(self, token: Token) -> Token:
        if token.said is not None:
            return token
        token = part_marks(token)
        if self._lexicons and (known := self._look_up(token)):
            return known
        if address := _URL.fullmatch(token.text):
            token = token._replace(text=address[1])  # nobody could use the rest by ear
        return token._replace(text=self._readable(token.text))

    def _readable(self, text: str) -> str:
        if self._left_out and not text.isascii():
            for letters in self._locale.unreadable.findall(text):
                self._left_out(letters)
            text = self._locale.unreadable.sub(" ", text).strip()
        return text

    def _look_up(self, token: Token) -> Token | None:
        if token.mark == "." and (said := self._entry(token.text + ".")):
            return token._replace(said=said, mark="")
        if said := self._entry(token.text) or self._entry(token.written):
            return token._replace(said=said)
        pieces = parts(token.text)
        if not any(map(self._entry, pieces)):
            return None
        said = " ".join(self._entry(piece) or self.alone(piece) for piece in pieces if piece not in ("-", "/", "'s"))
        return token._replace(said=with_s(said) if pieces[-1] == "'s" else said)

    def _entry(self, word: str) -> str | None:
        return next(filter(None, (lexicon.get(word) for lexicon in self._lexicons)), None)

    def alone(self, text: str) -> str:
        """How to say words that have no context."""
        text = self._readable(text)
        return sayable(read_alone(text, self._locale) if self._locale.english else text)

    def _read(self, token: Token) -> Said:
        if token.said is not None:
            return Said(token.said)
        if self._locale.english and token.text and not self._locale.unreadable.search(token.text):
            return read(Context(self._locale, self._before, self._waiting))
        return Said("", mark=token.mark or ",") if token.text in ("-", "--", "–") else Said(token.text)


def with_s(said: str) -> str:
    """The possessive of words or of phonemes."""
    if not said.endswith("]]"):
        return f"{said}'s"
    return said[:-2] + ("ɪz" if said[-3] in "szʃʒ" else "s" if said[-3] in "ptkfθ" else "z") + "]]"
