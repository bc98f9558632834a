"""Turns streamed text into the words that a voice says.

This module cuts the stream into whole words, and all that follows (markup, wording, clauses) sees only those. That is
why the result cannot depend on where the pieces were cut.
"""

import re
from array import array
from bisect import bisect_right
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from .elements import Elements
from .lexicon import Lexicon
from .locales import VoiceLocale
from .markup import Markup, PlainText
from .punctuation import part_marks
from .scanner import FROM_LITERAL, Scanner
from .ssml import LONGEST_PROLOG, OPENING, Ssml
from .wording import Wording, WordingState, with_s
from .words import SENTENCE_ENDS, STOP, Span, Stretch, Token, Word

# A longer run without a space is taken in parts, which bounds the work of every pattern that sees a word.
MAX_WORD = 200
# Stands before a word that will be slow to write: a thinker writes a number one digit a token.
DELAY = Word("")

_EXAMPLES = 5  # in one warning
_UNFINISHED_ESCAPE = re.compile(r"\x1b(?:\[[0-9;]{0,24})?\Z")
# A terminal's colour codes, control characters, invisible ones, and lone surrogates.
_UNSPEAKABLE = re.compile(
    r"\x1b\[[0-9;]{0,24}[A-Za-z]|[\x00-\x08\x0e-\x1f\x7f-\x9f\xad\u200b\u2060\ufeff\ud800-\udfff]"
)
_LONG_NUMBER = re.compile(r"[*$€£]*\d{1,3},\d")
_WIDE_MARKS = "。！？，、；"  # they end a word in the scripts that have no spaces
_RUNS = re.compile(rf"(?P<space>\s+)|[^\s{_WIDE_MARKS}]{{0,{MAX_WORD - 1}}}\S")


class ReaderState(NamedTuple):
    """A reader's state after its parser. A parser is not saved: it is quick, and expat cannot be."""

    position: int
    element: Token | None
    partial: str
    partial_spans: list[Span]
    layout: dict[str, bool | int | str]
    wording: WordingState
    warnings: dict[str, dict[str, None]]


class Reader:
    """`read` gives the words that have become certain. It raises `RequestError` for bad SSML."""

    def __init__(
        self,
        locale: VoiceLocale,
        lexicons: Sequence[Lexicon] = (),
        *,
        normalize: bool = True,
        markup: bool = True,
        ssml: bool = False,
        alphabet: Container[str] | None = None,
        any_script: bool = False,
    ) -> None:
        """With `ssml`, a text that starts with <speak> is SSML. `alphabet` has the phonemes that the voice takes."""
        self._normalize = normalize
        self._elements = Elements(locale, alphabet, self._warn)
        self._parser: Scanner | Ssml | None = None
        self._layout: Markup | PlainText = PlainText()
        if markup and normalize:
            self._parser, self._layout = Scanner(self._elements, locale.english, self._warn), Markup(self._warn)
        self._wording = Wording(locale, lexicons, self._warn, any_script=any_script)
        self._opening = "" if ssml and self._parser else None  # the text so far, while it may yet be SSML
        self._element: Token | None = None  # SSML's, until the punctuation after it is known
        self._partial = ""  # a word that may not be whole yet
        self._partial_spans: list[Span] = []  # of each of its characters
        self._escape = ""  # the start of a colour code
        self._kept = 0  # characters that were not deleted as unspeakable. Spans count only those, until `_placed`.
        self._deleted = array("q")  # for each of the others, the kept ones before it
        self._warnings: dict[str, dict[str, None]] = {}
        self.position = 0  # the characters and tokens that the parser has given
        self._sought: ReaderState | None = None  # until `position` reaches it

    def state(self) -> ReaderState:
        """Returns what `seek` takes. Call it between reads."""
        layout = {name: value for name, value in vars(self._layout).items() if name != "_warn"}
        warnings = {what: dict(examples) for what, examples in self._warnings.items()}
        wording = self._wording.state()
        return ReaderState(self.position, self._element, self._partial, self._partial_spans, layout, wording, warnings)

    def seek(self, state: ReaderState) -> None:
        """Have a new reader go on from another's state. It is given the same text from the start, and skims it."""
        self._sought, self._warnings = state, state.warnings
        self._element, self._partial, self._partial_spans = state.element, state.partial, state.partial_spans
        self._wording.restore(state.wording)

    @property
    def warnings(self) -> list[str]:
        return [f"{what}: {', '.join(examples)}" for what, examples in self._warnings.items()]

    def _warn(self, what: str, example: str) -> None:
        examples, example = self._warnings.setdefault(what, {}), example[:100]
        examples[example if len(examples) < _EXAMPLES or example in examples else "and more"] = None

    def check(self, whole: str) -> None:
        """Refuse bad SSML before any of it is said."""
        if self._opening is not None and OPENING.match(whole := _UNSPEAKABLE.sub("", whole), 0, LONGEST_PROLOG):
            ssml = Ssml(self._elements)
            for start in range(0, len(whole), LONGEST_PROLOG):
                ssml.feed(whole[start : start + LONGEST_PROLOG], last=start + LONGEST_PROLOG >= len(whole))

    def read(self, piece: str, *, last: bool = False) -> Iterator[Word]:
        """Take all of its words before the next call. A short piece may release much text that was held back."""
        for item in self._unread(self._parse(self._speakable(piece, last=last), last=last)):
            yield from map(self._placed, self._scan(item) if isinstance(item, Stretch) else self._insert(item))
        if last:
            yield from map(self._placed, (*self._scan(Stretch("\n\n")), *self._say([STOP])))
            if isinstance(self._parser, Scanner) and self._parser.hidden_until:
                self._warn("the end of the text was left out, for want of the closing tag", self._parser.hidden_until)

    def _unread(self, items: Iterable[Stretch | Token]) -> Iterator[Stretch | Token]:
        """Counts the parser's items, and leaves out those before the state that is sought."""
        for item in items:
            self.position += len(item.text) if isinstance(item, Stretch) else 1
            if self._sought is None:
                yield item
            elif (beyond := self.position - self._sought.position) >= 0:
                vars(self._layout).update(self._sought.layout)  # only now is its class known
                self._sought = None
                if beyond and isinstance(item, Stretch):
                    yield Stretch(item.text[-beyond:], (item.spans[-beyond][0], item.span[1]))

    def _speakable(self, piece: str, *, last: bool) -> str:
        piece, self._escape = self._escape + piece, ""
        if not last and (escape := _UNFINISHED_ESCAPE.search(piece)):
            piece, self._escape = piece[: escape.start()], escape[0]
        before = len(self._deleted)
        for found in _UNSPEAKABLE.finditer(piece):
            self._deleted.extend([self._kept + found.start() - (len(self._deleted) - before)] * len(found[0]))
        self._kept += len(piece := _UNSPEAKABLE.sub("", piece))
        return piece

    def _placed(self, word: Word) -> Word:
        """Adds the span in the original text."""
        if not (self._deleted and word.written):
            return word
        start, end = word.span
        start, end = start + bisect_right(self._deleted, start), end + bisect_right(self._deleted, end - 1)
        return word._replace(span=(start, end))

    def _parse(self, piece: str, *, last: bool) -> Iterable[Stretch | Token]:
        if self._opening is not None:
            piece, self._opening = self._opening + piece, None
            opening = OPENING.match(piece, 0, LONGEST_PROLOG, partial=not last and len(piece) < LONGEST_PROLOG)
            if opening and opening.partial:
                self._opening = piece
                return []
            if opening:
                self._parser, self._layout = Ssml(self._elements), PlainText()
        if self._parser:
            return self._parser.feed(piece, last=last)
        return [Stretch(piece, (self._kept - len(piece), self._kept))]

    def _insert(self, token: Token) -> Iterator[Word]:
        """Takes a token that the parser made: an element, a pause, or only the end of a word."""
        yield from self._scan(Stretch(" "))
        if token.text:
            self._layout.element()
            self._element = token if token.said else token._replace(said=self._wording.alone(token.text))
        elif token.said or token.mark:
            yield from self._say([token._replace(said=token.said or "")])

    def _scan(self, stretch: Stretch) -> Iterator[Word]:
        text, spans = self._partial + stretch.text, self._partial_spans + stretch.spans
        self._partial, self._partial_spans = "", []
        for run in _RUNS.finditer(text):
            following, own = text[run.end() : run.end() + 1], spans[run.start() : run.end()]
            # Matches the start of a word alone, so a partial word and the whole one have the same effect.
            if _LONG_NUMBER.match(run[0]):
                yield DELAY
            if run["space"]:
                element, self._element = self._element, None
                yield from self._say([element] if element else [])
                for _ in range(run[0].count("\n")):
                    yield from self._say(self._layout.newline())
            elif not following:
                self._partial, self._partial_spans = run[0], own
            elif not self._normalize:
                yield _as_written(run[0])._replace(span=(own[0][0], own[-1][1]))
            else:
                yield from self._say(self._tokens(run[0], following, own))

    def _tokens(self, run: str, following: str, spans: list[Span]) -> Iterator[Token]:
        element, self._element = self._element, None
        end = 0
        for token in self._layout.word(run, following):
            if token.written:
                start = run.index(token.written, end)
                end = start + len(token.written)
                written = token.written.translate(FROM_LITERAL)
                token = token._replace(written=written, span=(spans[start][0], spans[end - 1][1]))
            yield from _after_element(element, token) if element else [token]
            element = None
        if element:
            yield element

    def _say(self, tokens: Iterable[Token]) -> Iterator[Word]:
        return (word for token in tokens for word in self._wording.add(token) if word.text or word.mark or word.written)


def _after_element(element: Token, token: Token) -> list[Token]:
    """Joins the element and the token, if the token is only punctuation or 's."""
    after = part_marks(Token(f"x{token.text}"))
    if not token.text or after.text not in ("x", "x's"):
        return [element, token]
    said = with_s(element.said) if element.said and after.text == "x's" else element.said
    span = (element.span[0] if element.written else token.span[0], token.span[1])
    return [element._replace(said=said, mark=after.mark, written=element.written + token.written, span=span)]


def _as_written(run: str) -> Word:
    text = run.rstrip(",;:" + "".join(SENTENCE_ENDS))
    return Word(run, written=run) if len(run) - len(text) != 1 else Word(text, run[-1], written=run)
