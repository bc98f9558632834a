"""Tries each rule on a token, the most specific first."""

from collections import deque
from collections.abc import Callable

from ..locales import VoiceLocale
from ..punctuation import part_marks
from ..words import STOP, Token
from . import dates, digit_strings, money, quantities, times
from .abbreviations import abbreviation
from .compounds import compound
from .context import WINDOW, Context, Past, Said
from .numerals import numeral
from .symbols import spell_out

Rule = Callable[[Context], Said | None]

_WITH_DIGITS: tuple[Rule, ...] = (
    money.scale,
    quantities.in_groups,
    lambda context: digit_strings.telephone(context) if context.last.more else None,
    dates.numeric,
    money.price,
    times.time,
    times.length,
    dates.beside_month,
    quantities.version,
    digit_strings.telephone,
    quantities.unit,
    lambda context: digit_strings.code(context) if not any(map(str.isalpha, context.text)) else None,
    lambda context: digit_strings.code(context) if context.last.more else None,
    quantities.fraction,
    quantities.scientific,
    quantities.quantity,
    digit_strings.code,
    lambda context: compound(context, read),
)
_WITHOUT_DIGITS: tuple[Rule, ...] = (
    money.scale,
    times.half_of_day,
    quantities.operator,
    money.beside_amount,
    quantities.unit,
    quantities.fraction,
    dates.name,
    digit_strings.region,
    numeral,
    abbreviation,
)


def read(context: Context) -> Said:
    """Raises `Undecided` if it needs a later token."""
    has_digits = not context.text.isalpha() and any(map(str.isdecimal, context.text))
    for rule in _WITH_DIGITS if has_digits else _WITHOUT_DIGITS:
        if said := rule(context):
            return said._replace(text=spell_out(said.text, context.numbers)) if has_digits else said
    is_plain = context.text.isalpha() and context.text.isascii()
    return Said(context.text if is_plain else spell_out(context.text, context.numbers))


def read_alone(text: str, locale: VoiceLocale) -> str:
    """Reads a complete phrase that has no context."""
    tokens = deque([*(part_marks(Token(word, written=word)) for word in text.split()), STOP])
    before: deque[Past] = deque(maxlen=WINDOW)
    words = []
    while len(tokens) > 1:
        said = read(Context(locale, before, tokens)) if tokens[0].text else Said("")
        token = tokens.popleft()
        mark = token.mark if said.mark is None else said.mark
        before.append(Past(token.text, token.mark if mark else "", said.kind, said.more))
        words.append(said.text + "," * bool(mark))
    return " ".join(words).rstrip(",")
