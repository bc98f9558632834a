"""Parses SSML as it arrives, into plain text and the tokens that its elements fix."""

import re
from collections.abc import Callable, Container
from typing import NoReturn
from xml.parsers import expat

import regex

from ..errors import RequestError
from .english.say_as import say_as
from .lexicon import as_phonemes
from .locales import VoiceLocale
from .words import STOP, Span, Stretch, Token

OPENING = regex.compile(r"\s{0,200}+(?:<\?xml\s[^<>]{0,200}>\s{0,200}+)?<speak[\s>/]", regex.IGNORECASE)

_LONGEST_BREAK = 10  # seconds
_LONGEST_TAG = 8192  # bytes
_LONGEST_CONTENT = 200  # characters in a phoneme, say-as or sub, and in its attribute
_STRENGTHS = {"none": 0, "x-weak": 0.05, "weak": 0.15, "medium": 0.4, "strong": 0.75, "x-strong": 1.2}
_TIME = re.compile(r"\s*(\d{1,9}(?:\.\d*)?|\.\d+)\s*(ms|s)\s*", re.IGNORECASE)
_NEEDS = {"phoneme": "ph", "say-as": "interpret-as", "sub": "alias"}


class Ssml:
    """Raises `RequestError`, with the line and column."""

    def __init__(self, locale: VoiceLocale, alphabet: Container[str] | None, warn: Callable[[str, str], None]) -> None:
        self._locale, self._alphabet, self._warn = locale, alphabet, warn
        self._parser = parser = expat.ParserCreate("utf-8")
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.CharacterDataHandler = self._text
        parser.StartCdataSectionHandler = parser.EndCdataSectionHandler = self._toggle_cdata
        self._found: list[Stretch | Token] = []
        self._open: tuple[str, dict[str, str], str] | None = None  # the element being gathered, and its place
        self._content = self._indent = ""
        self._content_span: Span | None = None
        self._in_cdata = False
        self._fed = 0  # bytes
        self._unparsed = bytearray()  # the last of those
        self._parsed = 0  # characters before them

    def feed(self, piece: str, *, last: bool = False) -> list[Stretch | Token]:
        if not self._fed:  # XML allows nothing before its declaration
            self._indent, piece = piece[: len(piece) - len(piece.lstrip())], piece.lstrip()
            self._parsed += len(self._indent)
        data = piece.encode()
        self._unparsed += data
        self._fed += len(data)
        try:
            self._parser.Parse(data, last)
        except expat.ExpatError as error:
            cause = expat.ErrorString(error.code)
            if cause == expat.errors.XML_ERROR_NO_ELEMENTS:
                cause = "the text ends before </speak>"
            elif cause in (expat.errors.XML_ERROR_INVALID_TOKEN, expat.errors.XML_ERROR_UNDEFINED_ENTITY):
                cause += ". Put attributes in quotes, and write & as &amp; and < as &lt;"
            self._refuse(cause, self._place())
        if self._fed - self._parser.CurrentByteIndex > 2 * _LONGEST_TAG:
            self._refuse(f"a tag is longer than {_LONGEST_TAG} bytes", self._place())
        self._advance()
        found, self._found = self._found, []
        return found

    def _advance(self) -> None:
        """Count the characters up to the parser's place, which it gives in bytes."""
        count = max(self._parser.CurrentByteIndex - (self._fed - len(self._unparsed)), 0)
        self._parsed += len(self._unparsed[:count].decode())
        del self._unparsed[:count]

    def _toggle_cdata(self) -> None:
        self._in_cdata = not self._in_cdata

    def _place(self) -> str:
        line, column = self._parser.CurrentLineNumber, self._parser.CurrentColumnNumber + 1
        column += len(self._indent.rpartition("\n")[2]) if line == 1 else 0
        return f"line {line + self._indent.count(chr(10))}, column {column}"

    def _refuse(self, cause: str, place: str) -> NoReturn:
        raise RequestError(f"the SSML is wrong at {place}: {cause}.") from None

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        name = name.lower()
        if self._open:
            self._refuse(f"<{self._open[0]}> may hold only text", self._place())
        if name in _NEEDS:
            if not 0 < len(attributes.get(_NEEDS[name], "").strip()) <= _LONGEST_CONTENT:
                self._refuse(f"<{name}> needs `{_NEEDS[name]}`, of 1 to {_LONGEST_CONTENT} characters", self._place())
            self._open, self._content = (name, attributes, self._place()), ""
            self._content_span = None
        elif name == "break":
            if seconds := self._seconds(attributes):
                self._found.append(Token(mark=",", pause=seconds))
        elif name in ("p", "s"):
            self._found.append(STOP)
        elif name != "speak":
            self._warn("these SSML elements have no effect, though their text is read", f"<{name}>")

    def _seconds(self, attributes: dict[str, str]) -> float:
        if "time" not in attributes:
            if (strength := attributes.get("strength", "medium")) not in _STRENGTHS:
                self._refuse(f"the `strength` of a <break> must be one of {', '.join(_STRENGTHS)}", self._place())
            return _STRENGTHS[strength]
        time = _TIME.fullmatch(attributes["time"])
        if not time or (seconds := float(time[1]) / (1000 if len(time[2]) == 2 else 1)) > _LONGEST_BREAK:
            self._refuse(f"the `time` of a <break> must be like 500ms or 2s, up to {_LONGEST_BREAK}s", self._place())
        return seconds

    def _text(self, text: str) -> None:
        self._advance()
        is_entity = self._unparsed.startswith(b"&") and not self._in_cdata
        start, end = self._parsed, self._parsed + (self._unparsed.index(b";") + 1 if is_entity else len(text))
        if not self._open:
            self._found.append(Stretch(re.sub(r"\s", " ", text), (start, end)))  # its lines are only layout
            return
        if text.strip():
            start = self._content_span[0] if self._content_span else start + len(text) - len(text.lstrip())
            self._content_span = (start, end - len(text) + len(text.rstrip()))
        self._content = re.sub(r"\s+", " ", self._content + text)
        if len(self._content) > _LONGEST_CONTENT + 2:
            self._refuse(f"<{self._open[0]}> holds more than {_LONGEST_CONTENT} characters", self._open[2])

    def _end(self, name: str) -> None:
        if name.lower() in ("p", "s"):
            self._found.append(STOP)
        if self._open:
            (name, attributes, place), self._open = self._open, None
            try:
                found = self._read(name, attributes, self._content.strip())
                self._found.append(found._replace(span=self._content_span or (0, 0)))
            except ValueError as error:
                self._refuse(str(error), place)

    def _read(self, name: str, attributes: dict[str, str], content: str) -> Stretch | Token:
        if name == "sub":
            return Token(attributes["alias"], written=content)
        if name == "phoneme" and attributes.get("alphabet", "ipa").lower() != "ipa":
            raise ValueError("the `alphabet` of a <phoneme> must be ipa")
        if name == "phoneme" and self._alphabet is not None:
            return Token(content, written=content, said=as_phonemes(attributes["ph"], self._alphabet))
        if name == "say-as" and self._locale.english:
            said = say_as(attributes["interpret-as"], attributes.get("format", ""), content, self._locale)
            return Token(content, written=content, said=said)
        self._warn("these SSML elements have no effect, though their text is read", f"<{name}>")
        return Stretch(content)
