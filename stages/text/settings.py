"""The options and params that every stage which reads text aloud shares."""

from typing import Annotated

from msgspec import Meta

from ..contract import Settings

Tag = Annotated[str, Meta(pattern=r"^[A-Za-z]{2,3}([-_][A-Za-z0-9]+)*\Z")]  # of a locale
_Spelling = Annotated[str, Meta(min_length=1, max_length=200)]


class Phonemes(Settings, frozen=True):
    phonemes: _Spelling  # IPA


Entries = Annotated[dict[_Spelling, _Spelling | Phonemes], Meta(max_length=100_000)]


class TextOptions(Settings, frozen=True):
    lexicon: Entries = {}

    def __post_init__(self) -> None:
        check_lexicon(self.lexicon)


class TextParams(Settings, frozen=True):
    lexicon: Entries = {}  # looked at before the graph's
    normalize: bool = True
    markup: bool = True  # false for plain text, in which nothing is Markdown, HTML or SSML

    def __post_init__(self) -> None:
        check_lexicon(self.lexicon)


def check_lexicon(lexicon: Entries) -> None:
    for word in lexicon:
        if len(word.split()) != 1:
            raise ValueError(f"`lexicon` has {word!r}, which is not one word. Give each word an entry of its own.")
