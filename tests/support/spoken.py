"""Scores text normalisation against a list of lines, each with every reading that is right."""

import csv
import re
from itertools import product
from pathlib import Path

from omni_orchestrate.stages.text import reader as text_reader
from omni_orchestrate.stages.text.locales import find_locale

LINES = Path(__file__).parents[1] / "fixtures" / "spoken"


class Reader(text_reader.Reader):
    """Gives its words as lists."""

    def feed(self, piece):
        return list(self.read(piece))

    def end(self):
        return list(self.read("", last=True))


def say(text, locale="en-US", lexicons=(), **settings):
    reader = Reader(find_locale(locale), lexicons, **settings)
    return " ".join(word.text + word.mark for word in reader.feed(text) + reader.end() if word.text)


def bare(text):
    return re.sub(r"[^\w']+", " ", text.lower()).split()


def is_right(said, readings):
    """`readings` has its choices in braces: "{zero|oh} five"."""
    choices = [part.split("|") for part in re.split(r"[{}]", readings)]
    return any(bare("".join(choice)) == bare(said) for choice in product(*choices))


def score(path):
    """The number of lines, and those that are said wrongly."""
    with Path(path).open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    said = [row | {"got": say(row["written"], row.get("locale", "en-US"))} for row in rows]
    return len(rows), [row for row in said if not is_right(row["got"], row["said"])]
