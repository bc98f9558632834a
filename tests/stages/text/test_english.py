"""English is said as people say it. The lines in fixtures/spoken are model-labelled."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.spoken import LINES, Reader, bare, is_right, say, score

from omni_orchestrate.stages.text.locales import find_locale

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def test_the_development_lines_are_right_but_for_those_that_need_a_parser():
    count, wrong = score(LINES / "development.tsv")
    assert count == 330
    assert [row["written"] for row in wrong] == ["Which of the 2 am I seeing?"]


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("Ring +33 1 42 68 53 00.", "Ring plus three three, one, four two, six eight, five three, zero zero."),
        ("Try 1-800-555-0199 x12", "Try one, eight zero zero, five five five, zero one nine nine extension one two"),
        ("Order 250 units.", "Order two hundred fifty units."),
        ("The number of guests is 1200.", "The number of guests is one thousand two hundred."),
        ("It holds 1500 people.", "It holds one thousand five hundred people."),
        ("Expect 500-1000.", "Expect five hundred to one thousand."),
        ("He scored 3-2.", "He scored three two."),
        ("We are open 9-5.", "We are open nine to five."),
        ("It took 1:02:03.", "It took one hour, two minutes and three seconds."),
        ("Bring a $5 bill.", "Bring a five dollar bill."),
        ("It falls at 9.8 m/s².", "It falls at nine point eight meters per second squared."),
        ("I told Henry I would.", "I told Henry I would."),
        ("The Sun is up.", "The Sun is up."),
        ("Use v2.10.1.", "Use version two point ten point one."),
        ("On 31/12/2026.", "On December thirty first, twenty twenty six."),
        ("Your seat is 12B, not 14K.", "Your seat is twelve B, not fourteen K."),
        ("Apt. 4B, Form 10K, gate 3M", "apartment four B, Form ten K, gate three M"),
        ("The class has 3M pupils", "The class has three million pupils"),
        ("8B people, 1.5B, 40K", "eight billion people, one point five billion, forty thousand"),
        ("$5 million/year, £2 billion+", "five million dollars a year, two billion pounds plus"),
        ("€1 billion–€2 billion", "one billion to two billion euros"),
        ("$900 million-$1bn", "nine hundred million to one billion dollars"),
        ("the $4 billion-a-year trade", "the four billion dollar a year trade"),
        ("a $3 million-dollar home", "a three million dollar home"),
        ("€12,50 or 0,99€", "twelve euros and fifty cents or ninety nine cents"),
        ("1.234,5 € or 1,5 million", "one thousand two hundred thirty four point five euros or one point five million"),
        ("$1 000 000 or ₹1,00,000", "one million dollars or one hundred thousand rupees"),
        ("1h30m, 1h 30m, 5m 30s", "one hour and thirty minutes, one hour thirty minutes, five minutes thirty seconds"),
        ("EUR 3,5 million or USD 2 000", "three point five million euros or two thousand U S dollars"),
        ("100s of cats, 1,000s of dogs, in 100s", "hundreds of cats, thousands of dogs, in one hundred seconds"),
        ("Run 30m.", "Run thirty meters."),
        ("2027-02-09 10:00:00", "February ninth, twenty twenty seven, ten o'clock"),
        ("2027-02-09T10:15-05:00", "February ninth, twenty twenty seven, at ten fifteen U T C minus five hours"),
    ],
)
def test_a_line_is_said_by_its_context(written, said):
    assert bare(say(written)) == bare(said)


def test_a_numeric_date_follows_the_locale():
    assert is_right(say("03/04/2027", "en-US"), "March fourth, twenty twenty seven")
    assert is_right(say("03/04/2027", "en_GB"), "the third of April, twenty twenty seven")


@pytest.mark.parametrize("count", [16, 40, 450])
def test_every_digit_of_a_long_number_is_said(count):
    number = ("8675309142" * 45)[:count]
    assert bare(say(number)) == [DIGITS[int(digit)] for digit in number]


def test_prose_waits_for_nothing_but_the_end_of_each_word():
    reader = Reader(find_locale("en-US"), ssml=True)
    for word in "May I say, A man sat in the sun. It's what we want; No wonder March is here".split():  # noqa: SIM905
        assert [token.written for token in reader.feed(f"{word} ") if token.text] == [word]


PIECES = "0 1 07 12 1999 31 , . - – / : $ £ % ° ' ( ) + # x k m s am p st th ½ ² v I X Jan Mon e ٣ A T Z USD in".split()  # noqa: SIM905
WORDS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=6).map("".join)
CUES = st.sampled_from(
    ["call", "code", "on", "a", "Chapter", "between", "version", "million", "per", "sq", "exp", "St."]
)


@settings(derandomize=True, deadline=None, max_examples=1500, database=None)
@given(st.lists(WORDS | CUES, max_size=6).map(" ".join), st.sampled_from(["en-US", "en-GB"]))
def test_no_text_raises_or_leaves_a_digit(text, locale):
    assert not set(say(text.replace("½", "").replace("²", ""), locale)) & set("0123456789")
    say(text, locale)
