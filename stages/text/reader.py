"""Streamed text to the words that a voice says.

This module cuts the stream into whole words, and all that follows (markup, wording, clauses) sees only those. That is
why the result cannot depend on where the pieces were cut.
"""

import re
from array import array
from bisect import bisect_right
from collections.abc import Container, Iterable, Iterator, Sequence

from .lexicon import Lexicon
from .locales import VoiceLocale
from .markup import Markup
from .punctuation import part_marks
from .ssml import OPENING, Ssml
from .tags import Tags
from .wording import Wording, with_s
from .words import SENTENCE_ENDS, STOP, Span, Stretch, Token, Word

# A longer run without a space is taken in parts, which bounds the work of every pattern that sees a word.
MAX_WORD = 200
# Stands before a word that will be slow to write: a thinker writes a number one digit a token.
DELAY = Word("")

_EXAMPLES = 5  # in one warning
_UNSPEAKABLE = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f\xad\u200b\u2060\ufeff\ud800-\udfff]")
_LONG_NUMBER = re.compile(r"[*$€£]*\d{1,3},\d")
_WIDE_MARKS = "。！？，、；"  # they end a word in the scripts that have no spaces
_RUNS = re.compile(rf"(?P<space>\s+)|[^\s{_WIDE_MARKS}]{{0,{MAX_WORD - 1}}}\S")


class Reader:
    """`feed` and `end` return the words that have become certain. They raise `RequestError` for bad SSML."""

    def __init__(
        self,
        locale: VoiceLocale,
        lexicons: Sequence[Lexicon] = (),
        *,
        normalize: bool = True,
        ssml: bool = False,
        alphabet: Container[str] | None = None,
        any_script: bool = False,
    ) -> None:
        """With `ssml`, a text that starts with <speak> is SSML. `alphabet` has the phonemes that the voice takes."""
        self._locale, self._alphabet, self._normalize = locale, alphabet, normalize
        self._markup = Markup(locale.english)
        self._tags = Tags(lambda: bool(self._markup.fence))
        self._wording = Wording(locale, lexicons, None if any_script else self._left_out)
        self._opening = "" if ssml and normalize else None  # the text so far, while it may yet be SSML
        self._ssml: Ssml | None = None
        self._element: Token | None = None  # SSML's, until the punctuation after it is known
        self._partial = ""  # a word that may not be whole yet
        self._partial_spans: list[Span] = []  # of each of its characters
        self._kept = 0  # characters that were not deleted as unspeakable. Spans count only those, until `_placed`.
        self._deleted = array("q")  # for each of the others, the kept ones before it
        self._warnings: dict[str, dict[str, None]] = {}

    @property
    def warnings(self) -> list[str]:
        return [f"{what}: {', '.join(examples)}" for what, examples in self._warnings.items()]

    def check(self, whole: str) -> None:
        """Refuse bad SSML before any of it is said."""
        if self._opening is not None and OPENING.match(whole := _UNSPEAKABLE.sub("", whole)):
            ssml = Ssml(self._locale, self._alphabet, self._warn)
            for start in range(0, len(whole), 4096):
                ssml.feed(whole[start : start + 4096], last=start + 4096 >= len(whole))

    def feed(self, piece: str) -> list[Word]:
        self._deleted.extend(self._kept + found.start() - n for n, found in enumerate(_UNSPEAKABLE.finditer(piece)))
        self._kept += len(piece := _UNSPEAKABLE.sub("", piece))
        return [self._placed(word) for word in self._read(piece, last=False)]

    def end(self) -> list[Word]:
        words = [*self._read("", last=True), *self._scan(Stretch("\n\n")), *self._say([STOP])]
        if self._tags.hidden_until:
            self._warn("the end of the text was left out, for want of the closing tag", self._tags.hidden_until)
        return [self._placed(word) for word in words]

    def _placed(self, word: Word) -> Word:
        """With its span in the text as it was fed."""
        if not (self._deleted and word.written):
            return word
        start, end = word.span
        return word._replace(
            span=(start + bisect_right(self._deleted, start), end + bisect_right(self._deleted, end - 1))
        )

    def _left_out(self, letters: str) -> None:
        self._warn("the voice cannot read this script, so it left out", repr(letters[:20]))

    def _warn(self, what: str, example: str) -> None:
        examples = self._warnings.setdefault(what, {})
        examples[example[:40] if len(examples) < _EXAMPLES or example in examples else "and more"] = None

    def _read(self, piece: str, *, last: bool) -> Iterator[Word]:
        if self._opening is not None:
            piece, self._opening = self._opening + piece, None
            if (opening := OPENING.match(piece, partial=not last)) and opening.partial:
                self._opening = piece
                return
            self._ssml = Ssml(self._locale, self._alphabet, self._warn) if opening else None
        found: Iterable[Stretch | Token] = [Stretch(piece, (self._kept - len(piece), self._kept))]
        if self._normalize:
            found = self._ssml.feed(piece, last=last) if self._ssml else self._tags.feed(piece, last=last)
        for item in found:
            yield from self._scan(item if isinstance(item, Stretch) else Stretch(" "))
            if isinstance(item, Token) and item.text:
                self._element = item if item.said else item._replace(said=self._wording.alone(item.text))
            elif isinstance(item, Token):
                yield from self._say([item._replace(said=item.said or "")])

    def _scan(self, stretch: Stretch) -> Iterator[Word]:
        text, spans = self._partial + stretch.text, self._partial_spans + stretch.spans
        self._partial, self._partial_spans = "", []
        for run in _RUNS.finditer(text):
            following = text[run.end() : run.end() + 1]
            own = spans[run.start() : run.end()]
            span = (own[0][0], own[-1][1])
            # Matches the start of a word alone, so a partial word and the whole one have the same effect.
            if _LONG_NUMBER.match(run[0]):
                yield DELAY
            if run["space"]:
                yield from self._say(self._close_element("", span))
                for _ in range(run[0].count("\n")):
                    yield from self._say(self._markup.newline())
            elif not following:
                self._partial, self._partial_spans = run[0], own
            elif not self._normalize:
                yield _as_written(run[0])._replace(span=span)
            elif self._ssml:
                yield from self._say(self._close_element(run[0], span))
            else:
                yield from self._say(_with_spans(self._markup.word(run[0], following), run[0], own))

    def _close_element(self, rest: str, span: Span) -> Iterator[Token]:
        """`rest` is a run of SSML's text, which may be the punctuation or the 's of the element before it."""
        element, self._element = self._element, None
        after = part_marks(Token(f"x{rest}"))
        if element and after.text in ("x", "x's"):
            said = with_s(element.said) if element.said and after.text == "x's" else element.said
            if rest:
                element = element._replace(span=(element.span[0] if element.written else span[0], span[1]))
            yield element._replace(said=said, mark=after.mark, written=element.written + rest)
            return
        if element:
            yield element
        if rest:
            yield Token(rest, written=rest, span=span)

    def _say(self, tokens: Iterable[Token]) -> Iterator[Word]:
        return (word for token in tokens for word in self._wording.add(token) if word != DELAY)


def _with_spans(tokens: Iterable[Token], run: str, spans: list[Span]) -> Iterator[Token]:
    """The tokens that were made of `run`, each with its part of the run's `spans`."""
    end = 0
    for token in tokens:
        if token.written:
            found = run.find(token.written, end)
            start, end = (found, found + len(token.written)) if found >= 0 else (min(end, len(run) - 1), len(run))
            token = token._replace(span=(spans[start][0], spans[end - 1][1]))
        yield token


def _as_written(run: str) -> Word:
    text = run.rstrip(",;:" + "".join(SENTENCE_ENDS))
    return Word(run, written=run) if len(run) - len(text) != 1 else Word(text, run[-1], written=run)
