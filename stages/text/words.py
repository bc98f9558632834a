"""What passes between the steps of text normalisation: tokens as they were written, then words as they are said."""

import re
from collections.abc import Callable
from typing import NamedTuple

SENTENCE_ENDS = (".", "!", "?")
_CLOSERS = r"[\"'”’»)*_]*"  # quotes, brackets and Markdown's emphasis
_END = re.compile(rf"(?:(?:[^\W\d_][.!?]|[。！？]){_CLOSERS}\s*|[.!?]{_CLOSERS}\s+)\Z")

Warn = Callable[[str, str], None]  # takes what happened, and one example of it
Span = tuple[int, int]  # where something starts and ends in the whole text, as in a slice


class Stretch(NamedTuple):
    """Consecutive characters that are left when the tags are taken out."""

    text: str
    span: Span = (0, 0)  # of another length than `text` where that replaces something, such as an entity

    @property
    def spans(self) -> list[Span]:
        """The span of each character."""
        start, end = self.span
        return (
            [(at, at + 1) for at in range(start, end)]
            if end - start == len(self.text)
            else [self.span] * len(self.text)
        )


class Token(NamedTuple):
    """A written word without its markup. One with no text is a pause that the layout implies."""

    text: str = ""
    mark: str = ""  # the punctuation after it: one of .!?,;: or none
    written: str = ""  # as it stood in the text
    opens: bool = False  # a bracket
    closes: bool = False
    said: str | None = None  # how to say it, where no rule has a say
    binds: bool = False
    pause: float | None = None
    span: Span = (0, 0)  # of `written`
    in_heading: bool = False


class Word(NamedTuple):
    text: str  # several words for one such as $3.50; none where there is only a mark, for the word before
    mark: str = ""
    binds: bool = False  # a title or an item's number, which belongs with the next word
    written: str = ""  # none for a word that was not written, such as those of "Code omitted."
    pause: float | None = None  # seconds of silence after it, in place of the usual ones
    span: Span = (0, 0)  # of `written`


STOP = Token(mark=".")
PAUSE = Token(mark=",")


def ends_sentence(text: str) -> bool:
    """More text may follow, so a mark after a digit counts only before a space: "3." may become "3.5"."""
    return _END.search(text[-16:]) is not None
