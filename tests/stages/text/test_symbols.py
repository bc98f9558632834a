"""No symbol that carries meaning is dropped. The readings are model-labelled."""

import sys
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.spoken import bare, say

SAID = {
    "Keep it < 5 mg, > 2 ms, p<.05, x <y.": "Keep it less than five milligrams greater than two milliseconds "
    "p less than zero point zero five x less than y",
    "x=-4, y = - 2, 7-3=4, 2x-3=5, n-1": "x equals minus four y equals minus two seven minus three equals four "
    "two x minus three equals five n minus one",
    "5 − 3, –2°C, -10–-5°C, age=18-65": "five minus three minus two degrees Celsius minus ten to minus five degrees "
    "Celsius age equals eighteen to sixty five",
    "lib>=0.4.2, ≤10mg, ±2%": "lib at least zero point four point two at most ten milligrams plus or minus two percent",
    "1.5e-3, 10⁻³, 2**8": "one point five times ten to the power of minus three ten to the power of minus three "
    "two to the power of eight",
    "14\" wide, 18' long, 5'11\", a 27″ one": "fourteen inches wide eighteen feet long five foot eleven "
    "a twenty seven inch one",
    "He said \"I am 14\" and 'it is 18' too": "He said I am fourteen and it is eighteen too",
    "At 40°26'46\"N it is 180ºC": "At forty degrees twenty six minutes forty six seconds N it is one hundred eighty "
    "degrees Celsius",
    "Ada (1902-1987), 250-1024 MB": "Ada nineteen oh two to nineteen eighty seven two hundred fifty to one thousand "
    "twenty four megabytes",
    "mid-1970s, post-1945, 1950s-1970s": "mid nineteen seventies post nineteen forty five nineteen fifties to "
    "nineteen seventies",
    "5kg-10kg, 3-4x, 1st-3rd, COVID-19": "five kilograms to ten kilograms three to four times first to third "
    "COVID nineteen",
    "$40 bn, 1 000 000 cats, 0,5 mg": "forty billion dollars one million cats zero point five milligrams",
    "The H100's 401(k), Chapter 01": "The H one hundred's four oh one K Chapter one",
    "On 14 mar 2021 at 40 N 3rd st we may mar it": "On the fourteenth of March twenty twenty one at forty North "
    "third Street we may mar it",
    "A* is *not* a*b, O-, he/she, #tag, $HOME": "A asterisk is not a times b O minus he slash she hash tag dollar HOME",
    "Figure 7-21, a V8, x -= 1, Option<Box<dyn Error>>": "Figure seven dash twenty one a V eight x minus equals one "
    "Option Box dyn Error",
    "Dial *69\n\nor *5 times*, ^1.2.3, 1999's, Track 01, mar 14, 2021": "Dial asterisk sixty nine or five times "
    "caret one point two point three nineteen ninety nine's Track one March fourteenth twenty twenty one",
    "Linux ✓, Windows ❌, ★★☆ ├── 🎉 =====": "Linux check mark Windows cross mark two out of three stars",
}


@pytest.mark.parametrize(("written", "said"), SAID.items(), ids=range(len(SAID)))
def test_signs_units_and_ranges_are_said(written, said):
    assert bare(say(written)) == bare(said)


COMMON = "<>=+*/\\^~|#$%&@§¶†‰°′″©®™←→↑↓✓✗♯♭½²⁴₂"
# All of Unicode's mathematical and currency signs, but for the shapes and arrows that are emoji or bullets.
SIGNS = [
    sign
    for sign in map(chr, range(sys.maxunicode // 8))
    if unicodedata.category(sign) in ("Sm", "Sc") and not ("\u25a0" <= sign <= "\u25ff" or sign in "⤴⤵\u2adc")
]
OPERANDS = st.sampled_from(["x", "dose", "5", "0.25", "1902", "12kg", "$3", "10:30", "v2.1", "(n)"])


def test_every_sign_has_a_name():
    assert len(SIGNS) > 900
    assert [sign for sign in SIGNS if len(bare(say(f"left {sign} right"))) < 3] == []


@settings(derandomize=True, deadline=None, max_examples=600, database=None)
@given(OPERANDS, st.sampled_from(COMMON) | st.sampled_from(SIGNS), OPERANDS, st.sampled_from(["", " "]), st.booleans())
def test_a_symbol_between_two_words_is_heard(left, symbol, right, gap, markup):
    if markup and ((symbol == "|" and left == "$3") or (symbol == "\\" and not gap)):  # a divider, or an escape
        return
    said = say(f"so {left}{gap}{symbol}{gap}{right} then", markup=markup)
    assert bare(said) != bare(say(f"so {left} {right} then", markup=markup))
    assert said.isascii() and not set(said) & set(COMMON)


def test_another_language_keeps_its_symbols_for_the_voice():
    assert say("Dose < 5 mg, x=-4, -3 °C, 10³, 3-4.", "fr") == "Dose < 5 mg, x=−4, −3 °C, 10³, 3-4."
