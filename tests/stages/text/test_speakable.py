"""Text becomes clauses that a voice can say, early, and the same wherever the stream was cut."""

import json
from itertools import pairwise

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.spoken import Reader

from omni_orchestrate.stages.text.clauses import MAX_CLAUSE, Clauses
from omni_orchestrate.stages.text.intake import BACKLOG, TextIntake
from omni_orchestrate.stages.text.locales import find_locale
from omni_orchestrate.stages.text.reader import DELAY, ReaderState


class Speakable:
    def __init__(self, first_words, english=True, keep_short_whole=False, **settings):
        self.reader, self.gathering = (
            Reader(find_locale("en-US" if english else "fr"), **settings),
            Clauses(first_words, keep_short_whole=keep_short_whole),
        )

    def feed(self, piece):
        return self.gather(self.reader.feed(piece))

    def end(self):
        return self.gather(self.reader.end())

    def gather(self, words):
        return [clause.text for word in words for clause in self.gathering.add(word)]


def clauses(*pieces, first_words=0, english=True, keep_short_whole=False):
    speakable = Speakable(first_words, english, keep_short_whole)
    return [clause for piece in pieces for clause in speakable.feed(piece)] + speakable.end()


# A bar stands between clauses.
SAID = {
    "This is **very** _good_, ~~not~~ *bad*!": "This is very good, bad!",
    "# Title\nSome text": "Title.|Some text.",
    "**Title**\nSome text": "Title, Some text.",
    "A line that was\nwrapped.\r\n\r\nNext": "A line that was wrapped.|Next.",
    "Pack:\n- a hat\n  * [x] a towel\n\n---\n": "Pack.|a hat.|a towel.",
    "1. **Rest**: sleep well.\n2) Eat": "one, Rest: sleep well.|two, Eat.",
    "| Name | Age |\n|:--|--:|\n|Ann|30|\n": "Name, Age.|Ann, thirty.",
    '> She said, "go." Then left.': "She said, go.|Then left.",
    'See [the docs](https://a.org/x_(y) "A title") and ![a cat](cat.png).': "See the docs and a cat.",
    "It is true[1].<br>Salt &amp; <b>pepper</b>": "It is true.|Salt and pepper.",
    "Run:\n```python\nprint('no.')\n\nx = 1\n```\nDone.": "Run.|Code omitted.|Done.",
    "Call `load_file()` in `main.py`.": "Call load file in main dot py.",
    "Go to https://www.example.com/a?b=1, or <http://x.org>.": "Go to example dot com, or x dot org.",
    f"At https://example.com/{'a/' * 300} now.": "At example dot com now.",
    "See https://a.org/my-refund/ now": "See a dot org slash my-refund now.",
    "Write to jo.doe@mail.org.": "Write to jo dot doe at mail dot org.",
    "Great 😀! I ❤️ it 👩‍👩‍👧.": "Great!|I it.",
    "It is $3.50, $1 or £0.01.": "It is three dollars and fifty cents, one dollar or one penny.",
    "Won $2.5 million, €3bn.": "Won two point five million dollars, three billion euros.",
    "$1999": "one thousand nine hundred ninety-nine dollars.",
    "From $5-$10 each": "From five to ten dollars each.",
    "Dr. Lee met Mr. J. K. Smith on Elm St. They sat.": "Doctor Lee met Mister J K Smith on Elm Street.|They sat.",
    "The U.S. Army, e.g. in St. Louis": "The U-S Army, for example in Saint Louis.",
    "At 5 p.m. It is.": "At five P-M.|It is.",
    "It is about 12,000 km.": "It is about twelve thousand kilometers.",
    "Figs, pears, etc. are No. 1. No. Stop.": "Figs, pears, et cetera are number one.|No.|Stop.",
    "Pi is 3.14, up .5% or 7-9%.": "Pi is three point one four, up zero point five percent or seven to nine percent.",
    "It was -5°C, 1 km or 20km off.": "It was minus five degrees Celsius, one kilometer or twenty kilometers off.",
    "World War II, 1939–1945": "World War two, nineteen thirty-nine to nineteen forty-five.",
    "Not the 1990s or 2005.": "Not the nineteen nineties or two thousand five.",
    "At 3:05, 2 * 3 - 1 = 5.": "At three oh five, two times three minus one equals five.",
    "Wait—no (not yet) - go... now": "Wait, no, not yet, go, now.",
    "He\x00llo\x1b \ud800wor\udfffld.": "Hello world.",
    "Say [[h@loU]].": "Say h at loU.",
    "<think>A plan.\n\nMore.</think>Hi <THINK>hm</THINK>there.": "Hi there.",
    '<p class="a b">One</p><ul><li>two<!-- no --></li></ul><script>x()</script>3': "One.|two.|three.",
    '<a href="/x">Go</a> <my-tag/>on': "Go on.",
    "If a <b and c> d, use List<String>.": "If a b and c d, use List String.",
    "The `<think>` tag": "The think tag.",
    "```\n<script>\n```\nNext": "Code omitted.|Next.",
    "Add π and 5 ₽.": "Add pi and five ruble.",
    "Call (312) 555-0147 24 hours": "Call three one two, five five five, zero one four seven twenty-four hours.",
    "Size XL, I am sure": "Size XL, I am sure.",
    # A mark with no partner hides nothing.
    "One.\n\n~~~\n\nTwo.\n\n~~~\n\nThree.": "One.|Two.|Three.",
    "Title\n~~~~~\nOne.\n\nOther\n~~~~~\nTwo.": "Title.|One.|Other.|Two.",
    "See you ~~~\nBring it.\n```\nAnd this.": "See you, Bring it.|And this.",
    "~~~ The End ~~~\nMore": "The End.|More.",
    "```\nProse.\n\n```py\nx\n```\nEnd": "Prose.|Code omitted.|End.",
    "Run:\n```python\nx = 1\n\nThen rest.": "Run.|Code omitted.|Then rest.",
    "Run:\n~~~\nx = 1\n~~~\nDone <!-- and more": "Run.|Code omitted.|Done and more.",
    "Put a <script> or a <div> in <title>, not <your name>.": "Put a script or a div in title, not your name.",
    "The <think> tag is odd.": "The think tag is odd.",
    "A `lone tick, ~~and tildes\n\nstay~~ here": "A lone tick, and tildes.|stay here.",
    # What is struck out, cited or quoted as code.
    "It was ~~$50 or so~~ <del>$40</del> only <s>ten</s> $3.": "It was only three dollars.",
    "<s>Hello</s> <speak>and <s>bye</s></speak>": "Hello and.|bye.",
    "See [150], x[0] and the rest.[12] Or this[^a].": "See one hundred fifty, x zero and the rest.|Or this.",
    "Use `a <b> ~~c~~ *d*` or \\*e": "Use a b tilde tilde c tilde tilde asterisk d asterisk or asterisk e.",
    "Name | Age\n---|---\nann | 30\n\ncat | more": "Name, Age.|ann, thirty.|cat bar more.",
    '10<sup>6</sup> <img src="a.png" alt="A cat">': "ten to the power of six A cat.",
    "Let $x^2$ and $a + b$ be \\(\\le 5\\)": "Let x squared and a plus b be at most five.",
    # A > that begins a line is a sign before an amount, unless a quotation goes on.
    "> 5 mg: stop.\n> $2: go.": "greater than five milligrams: stop.|greater than two dollars: go.",
    "> Take it,\n> 5 mg,\n> 2 times.\n> > 3 is bad.": "Take it, five milligrams, two times.|greater than three is bad.",
    "> Hi.\n\n> -1.5 is hot.": "Hi.|greater than minus one point five is hot.",
    "> 1. Go\n\n> 1999 came.\n\n> 2nd try": "one, Go.|nineteen ninety-nine came.|second try.",
    "## IV ##\n# I\n# I am\nI": "four.|one.|I am.|I.",
}


@pytest.mark.parametrize(("text", "said"), SAID.items(), ids=range(len(SAID)))
def test_text_is_made_speakable(text, said):
    assert "|".join(clauses(text)) == said


@pytest.mark.parametrize("text", ["", " \n\t", "...", "😀 🎉", "\x00\ud800", "---\n***\n| |"], ids=ascii)
def test_text_with_nothing_to_say_gives_no_clause(text):
    assert clauses(text) == []


def test_another_language_loses_its_markup_and_gains_no_english():
    assert clauses("**Ça** coûte 3,50€ 😀.\n```\nx\n```", english=False) == ["Ça coûte 3,50€."]


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("The sky appears blue because ", "The sky appears blue,"),
        ("Bees make honey through a ", "Bees make honey,"),
        ("A sunset is a beautiful sight ", "A sunset is a beautiful sight,"),
        ("I'm sorry, ", "I'm sorry,"),
        ("Sure, here is a list of ", "Sure, here is a list,"),
        ("The Moon is roughly 239,0", "The Moon is roughly,"),
        ("Yes. ", "Yes."),
        ("**No closing mark. ", "No closing mark."),
        ("[Nor here. ", "Nor here."),
        ("## A heading\n", "A heading."),
    ],
)
def test_first_clause_is_released_as_soon_as_the_text_allows(text, first):
    speakable = Speakable(first_words=5)
    assert speakable.feed(text[:-1]) == []
    assert speakable.feed(text[-1]) == [first]


def test_clauses_grow_no_faster_than_the_speech_before_them():
    assert [len(clause.split()) for clause in clauses("red " * 100, first_words=5)] == [5, 10, 30, 55]


def test_no_first_cut_keeps_a_sentence_whole():
    sentence = "Well, the sky appears blue, because the air scatters blue light more than it scatters red."
    assert clauses(sentence) == [sentence]


def test_a_short_first_sentence_may_be_kept_whole_and_a_longer_one_is_cut_as_ever():
    short = "Well, yes, the sky is blue on most clear days."
    longer = short.replace("days", "summer days too")
    assert len(clauses(short, first_words=5)) > 1
    assert clauses(*short, first_words=5, keep_short_whole=True) == [short]
    assert clauses(*longer, first_words=5, keep_short_whole=True) == clauses(longer, first_words=5)
    assert Speakable(5, keep_short_whole=True).feed("red " * 11) == ["red red red red red,"]


FRAGMENTS = [word for text in SAID for word in text.split(" ")] + ["\n", "\n\n", " ", " ", "```", "x" * 199]
FRAGMENTS += [
    "+44",
    "20",
    "7946",
    "Feb.",
    "9",
    "Sun",
    "-",
    "1/2",
    "km",
    "USD",
    "I",
    "Henry",
    "OR",
    "97205",
    "SW1A",
    "1AA",
    "am",
    "ft.",
    "出口。",
    "٣",
    "½",
    "<b",
    "</b>",
    "<!--",
    "-->",
    "~~~",
    "~~",
    "`",
    "\\",
    "<spell>",
    "</spell>",
    '<break time="1s"/>',
    '14"',
    "000",
]
TEXTS = st.lists(
    st.tuples(st.sampled_from(FRAGMENTS) | st.text(st.characters(), max_size=5), st.sampled_from([" ", " ", ""])),
    max_size=40,
).map(lambda pairs: "".join(word + gap for word, gap in pairs))


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(TEXTS, st.lists(st.floats(0, 1), max_size=12), st.sampled_from([0, 1, 5]), st.booleans())
def test_clauses_are_the_same_wherever_the_pieces_were_cut(text, places, first_words, keep_short_whole):
    settings = {"first_words": first_words, "keep_short_whole": keep_short_whole}
    whole = clauses(text, **settings)
    cuts = [0, *sorted(int(place * len(text)) for place in places), len(text)]
    assert clauses(*(text[start:stop] for start, stop in pairwise(cuts)), **settings) == whole
    assert clauses(*text, **settings) == whole
    assert all(clause.isprintable() and 1 < len(clause) <= MAX_CLAUSE for clause in filter(None, whole))


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(TEXTS, st.floats(0, 1), st.integers(1, 300))
def test_a_reader_goes_on_from_the_state_of_another_that_was_given_other_pieces(text, place, size):
    first, second, cut = Reader(find_locale("en-US")), Reader(find_locale("en-US")), int(place * len(text))
    first.feed(text[:cut])
    if first.position:
        second.seek(msgspec.convert(json.loads(json.dumps(first.state())), ReaderState))
    expected = first.feed(text[cut:]) + first.end()
    words = [word for start in range(0, len(text), size) for word in second.feed(text[start : start + size])]
    assert [*filter(DELAY.__ne__, words + second.end())] == [*filter(DELAY.__ne__, expected)]
    assert sorted(second.warnings) == sorted(first.warnings)


def test_plain_text_has_no_markup():
    reader = Reader(find_locale("en-US"), ssml=True, markup=False)
    words = reader.feed("<speak> opens it.\n1. Use <think>, [2] or *a*—now\n```\nok") + reader.end()
    said = "speak opens it one Use think two or asterisk a asterisk now ok"
    assert (" ".join(word.text for word in words if word.text), reader.warnings) == (said, [])


def test_what_is_left_out_on_a_guess_is_reported():
    reader = Reader(find_locale("fr"))
    reader.feed("Voir[3].\n```\ncode\n```\n")
    assert [example in warning for example, warning in zip(("[3]", "code"), reader.warnings, strict=True)] == [True] * 2


@pytest.mark.parametrize("mark", ["```\n", "<!--"])
def test_text_behind_a_mark_with_no_partner_is_held_within_a_bound_and_read_in_steps(mark, monkeypatch):
    monkeypatch.setattr("omni_orchestrate.stages.text.scanner.LONGEST_BLOCK", 6000)
    intake, steps = TextIntake(Reader(find_locale("en-US"))), []
    intake.add(mark + "go " * 3000)
    while intake.has_work:
        steps.append(sum(word.text == "go" for word in intake.read()))
    assert sum(steps) == 3000 and max(steps) <= BACKLOG


@pytest.mark.parametrize(
    "unit", ["a", "word ", "9", "$1,000", "a%", "[a](b)", "a*_`", "ﷺ", "1.", "Dr. ", "你好", "12 ", "<a b="]
)
def test_endless_text_flows_in_capped_clauses_and_is_not_kept(unit):
    speakable = Speakable(first_words=0, any_script=True)
    released = speakable.feed(unit * (20_000 // len(unit)))
    assert max(map(len, released)) <= MAX_CLAUSE
    assert len(speakable.end()) <= len(released) / 10
