"""SSML's say-as: the text is read as the kind that the user names, whatever stands around it."""

import re

from ..locales import VoiceLocale
from ..punctuation import sayable
from .dates import say_date
from .digit_strings import characters
from .numbers import INTEGER, NUMBER, Numbers
from .rules import read_alone
from .symbols import spell_out
from .times import duration, say_time

_SPELLED = ("characters", "spell-out", "verbatim", "digits", "telephone")
_BY_THE_RULES = ("currency", "unit", "address")
_KINDS = (*_SPELLED, "cardinal", "number", "ordinal", "fraction", "date", "time", "duration", *_BY_THE_RULES)


def say_as(kind: str, format: str, text: str, locale: VoiceLocale) -> str:
    """Raises ValueError, with the cause."""
    if (kind := kind.strip().lower()) not in _KINDS:
        raise ValueError(f"`interpret-as` must be one of {', '.join(_KINDS)}")
    if locale.unreadable.search(text) or (said := _say(kind, format.lower(), text, locale)) is None:
        raise ValueError(f"{text!r} cannot be said as {kind}" + (f" in the format {format[:10]}" if format else ""))
    return sayable(said)


def _say(kind: str, format: str, text: str, locale: VoiceLocale) -> str | None:
    numbers = Numbers(locale.british)
    if kind in _SPELLED:
        text = re.sub(r"[().]", " ", text) if kind == "telephone" else text
        return spell_out(characters(text, words_too=kind != "telephone").replace(".", " dot "), numbers)
    if kind in ("cardinal", "number"):
        return spell_out(text, numbers) if re.fullmatch(rf"[-+]?{NUMBER}", text) else None
    if kind == "ordinal":
        return numbers.ordinal(match[1]) if (match := re.fullmatch(rf"({INTEGER})(?:st|nd|rd|th|\.)?", text)) else None
    if kind == "fraction":
        if not (match := re.fullmatch(r"(?:(\d{1,9})[-+ ])?(\d{1,9})/([1-9]\d{0,8})", text)):
            return None
        said = numbers.fraction(int(match[2]), int(match[3]), after_whole=bool(match[1]))
        return f"{numbers.cardinal(match[1])} {said}" if match[1] else said
    if kind == "duration":
        return duration(text, numbers) if re.fullmatch(r"\d{1,4}(:\d\d){1,2}", text) else None
    if kind == "time":
        return say_time(text.replace(" ", ""), numbers)
    if kind == "date" and re.fullmatch(r"\d{1,4}([-/. ]\d{1,4}){0,2}", text):
        return _date(re.findall(r"\d+", text), format, locale)
    return read_alone(text, locale)


def _date(parts: list[str], format: str, locale: VoiceLocale) -> str | None:
    order = "".join(dict.fromkeys(filter(str.isalpha, format)))
    order = order or ("ymd" if len(parts[0]) == 4 else "dmy" if locale.day_first else "mdy")[: len(parts)]
    if len(order) != len(parts) or not set(order) <= set("dmy"):
        return None
    fields, numbers = dict(zip(order, parts, strict=True)), Numbers(locale.british)
    if order in ("y", "d"):
        return numbers.year(parts[0]) if order == "y" else numbers.ordinal(parts[0])
    return say_date(int(fields["d"]) if "d" in fields else None, int(fields.get("m", 0)), fields.get("y"), locale)
