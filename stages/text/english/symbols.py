"""The last resort for any token: its numbers and symbols in words, with nothing known of what they stand for."""

import re
import unicodedata

from .numbers import INTEGER, NUMBER, Numbers
from .tables import table

_SYMBOLS = table(
    "%=percent &=and +=plus @=at ×=times ÷=divided_by ±=plus_or_minus ≈=about ≤=at_most ≥=at_least →=to °=degrees "
    "²=squared ³=cubed ¢=cents $= €=euros £=pounds ==equals ≠=does_not_equal √=the_square_root_of §=section "
    "№=number ©=copyright ‰=per_mille ←= ↔= ∑=the_sum_of µ=mu"
)
_BEFORE_NUMBERS = [
    (r"^-(?=[$€£]?\.?\d)", "minus "),
    (r"^~(?=\S)", "about "),
    (r"^<(?=[$€£]?\d)", "less than "),
    (r"^>(?=[$€£]?\d)", "more than "),
    (r"^#(?=\d)", "number "),
    (r"(?<=^[CF])#", " sharp"),
    (r"(?<=\w)\^2\b", "²"),
    (r"(?<=\w)\^(?=-)", " to the power of minus "),
    (r"(?<=\w)\^(?=\w)", " to the power of "),
    (r"(?<=\d)\*(?=\d)", " times "),
    (r"(?<=\d)x(?=\d)", " by "),
    (r"(?<=\d)x$", " times"),
    (r"(?<=[a-z\d])\.(?=[a-z]{2})", " dot "),
    (r"!=", "≠"),
    (r"<=", "≤"),
    (r">=", "≥"),
    (r"[-=]>", "→"),
    (r"={2,}", "="),
]
_REWRITES = [(re.compile(pattern), replacement) for pattern, replacement in _BEFORE_NUMBERS]
_NUMBERS = re.compile(rf"(?P<ordinal>{INTEGER})(?i:st|nd|rd|th)(?![a-zA-Z])|(?<![\w.]){NUMBER}|{INTEGER}(?:\.\d+)?")
_OTHERS = re.compile(r"[%&+@$=]|[^\x00-\x7f]")


def spell_out(text: str, numbers: Numbers) -> str:
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)

    def number(match: re.Match[str]) -> str:
        return f" {numbers.ordinal(match['ordinal']) if match['ordinal'] else numbers.cardinal(match[0])} "

    return _OTHERS.sub(_symbol, _NUMBERS.sub(number, text))


def _symbol(match: re.Match[str]) -> str:
    symbol = match[0]
    if symbol in _SYMBOLS:
        return f" {_SYMBOLS[symbol]} "
    name = unicodedata.name(symbol, "").lower()
    if unicodedata.category(symbol) in ("Sm", "Sc"):
        return f" {name.removesuffix(' sign')} "
    return f" {name.partition(' letter ')[2].partition(' with ')[0]} " if name.startswith("greek ") else symbol
