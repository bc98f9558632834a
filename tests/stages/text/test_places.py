"""Each word knows where it stands in the text as that was written."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.spoken import Reader

from omni_orchestrate.stages.text.clauses import Clauses
from omni_orchestrate.stages.text.locales import find_locale


def places(text, **settings):
    """The same for the whole text as for one character at a time."""
    found = []
    for pieces in [text], text:
        reader, clauses = Reader(find_locale("en-US"), ssml=True, **settings), Clauses(0)
        words = [word for piece in pieces for word in reader.feed(piece)] + reader.end()
        words = [word for read in words for clause in clauses.add(read) for word in clause.words]
        found.append([(word.written, word.span) for word in words if word.written])
    assert found[0] == found[1]
    return found[0]


# Braces stand around each word that is said.
@pytest.mark.parametrize(
    "marked",
    [
        "{Dr.} {Lee} {paid} {$3.50.}",
        "# {the}\n- {**the**} 🎉 {the}\r\n\r\n{1.} {the}",
        "{Run} {it:}\n```\nRun it\n```\n{Run} {it}",
        '<think>a b</think><a href="a b">{a}</a> {b<i>c</i>d} <!-- e --> {e}',
        '{`<a>`} ~~no~~ {\\*} <img alt="{a} {cat}"> <spell>{A1</spell>,} <break time="1s"/>{10<sup>3}</sup>',
        "{Wait—}{no} | {No}\n\n|{a}|{a}|",
        "\ufeff{so\xadft} \x00\x00{hy\u200bphen}\x00 \x1b[1;32m{end}\x1b[0m {1}",
        '\n <?xml version="1.0"?>\r\n<speak>{é} {speak}\r\n{R&amp;D} {&#233;t&#233;} <break/>{break}</speak>',
        '<speak><sub alias="W3"> {W3}\n</sub> {is} <say-as interpret-as="digits">{1 2</say-as>,} {ok}</speak>',
        "<speak>🎉 <![CDATA[{a&b;}]]> <emphasis>{c}</emphasis> <phoneme ph='a'>{d}</phoneme></speak>",
    ],
    ids=range(10),
)
def test_a_word_has_its_place_through_markup_and_ssml(marked):
    words = re.finditer(r"\{.*?\}", marked)
    expected = [(word.start() - 2 * count, word.end() - 2 * count - 2) for count, word in enumerate(words)]
    assert [span for _, span in places(re.sub("[{}]", "", marked))] == expected


PARTS = [
    "the",
    "$5",
    "**b**",
    "—",
    "|",
    " ",
    " ",
    "\n",
    "\n\n",
    "`",
    "é",
    "🎉",
    "1.",
    "# ",
    "[a](b)",
    "~~",
    "\\",
    "9" * 120,
    "-",
]


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.lists(st.sampled_from(PARTS), max_size=20).map("".join), st.booleans())
def test_without_tags_the_place_holds_the_word_and_places_never_overlap(text, normalize):
    found = places(text, normalize=normalize)
    assert all(text[start:end] == written or "~~" in text[start:end] for written, (start, end) in found)
    assert (bounds := [bound for _, span in found for bound in span]) == sorted(bounds)
