"""Numbers that count or measure: with their units, as fractions, as ranges, as years and as versions."""

import re
import unicodedata

from .context import Context, Said
from .digit_strings import CALLS, is_announced
from .money import SCALES, SUFFIXES, is_attribute, is_currency, say_price
from .numbers import DECIMAL_COMMA, INTEGER, NUMBER, YEAR, digits, plural, with_point
from .numerals import HEADINGS
from .tables import table, words
from .units import MODIFIERS, is_unit, rate, unit_name

_VULGAR = "¼½¾⅐⅑⅒⅓⅔⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞"
_FRACTION = re.compile(rf"(?:(\d{{1,3}})-?(?=[{_VULGAR}])|(\d{{1,3}})-)?(?:(\d{{1,3}})/(\d{{1,4}})|([{_VULGAR}]))(.*)")
_QUANTITY = re.compile(
    rf"(?P<minus>-?)(?:(?P<low>{NUMBER})(?P<first>%|°[CF]?)?[-–—](?P<sign>[-+]?))?(?P<high>{NUMBER})(?P<rest>.*)"
)
_SCIENTIFIC = re.compile(r"(-?)(\d(?:\.\d+)?|\d+(?=e[-+]))[eE]([-+]?)0*(\d{1,3})")
_VERSION = re.compile(r"([vV]\.?)?(\d{1,4}(?:\.(?:\d{1,5}|x))*)(?:-([a-z]+\d*))?")
_YEAR_CUES = words("in since by until till from before after year circa around of ad born died early late mid pre post")
_SCORE_CUES = words("won win wins lost lose loss score scored scores beat drew draw tied led lead defeat vote voted")
_HOURS_CUES = words("open opens work works working hours from daily weekdays shift job")
_RATING_CUES = words("rated rating rate rates score scored scores gave got give gets marks")
_WHOSE = words("the his her their my your our early late mid")
_NUMBERED = words("room flight suite route apartment apt unit gate")
_LETTERED = _NUMBERED | HEADINGS | words("seat seats row rows flat floor platform bus form exhibit")  # as in 12K
_IN_A_SERIES = words("track step lesson day week season slide page issue module")
_LABELS = words("figure fig listing table exercise example equation")  # as in Figure 7-21
_SOFTWARE = words("version release build firmware ios macos ipados python ubuntu android windows java node php ruby")
_OPERATORS = table("*=times x=times ×=times ·=times /=divided_by <=is_less_than >=is_greater_than")
_OPERATORS |= dict.fromkeys(("^", "**"), "to the power of")
_RELATIONS = words("= == < > <= >= ≤ ≥ ≠ ≈ + * × / ÷")
_TERM = re.compile(rf"-?(?:{NUMBER})?[A-Za-zα-ω]?(?:\^\d|[²³])?(?<=\w)")
_SHORT_NAMES = words("Mon Tue Wed Thu Fri Sat Sun Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec")
_KINDS_OF_NUMBER = ("number", "fraction")


def version(context: Context) -> Said | None:
    if not (match := _VERSION.fullmatch(context.text)):
        return None
    parts = match[2].split(".")
    if match[1] == "V" and len(parts) == 1:  # an engine, as often as a version
        return None
    if [len(part) for part in context.text.split(".")][-3:] == [3, 3, 4]:  # a telephone number
        return None
    if not (match[1] or len(parts) > 2 or "x" in parts or (len(parts) == 2 and context.follows(_SOFTWARE))):
        return None
    if len(parts) == 4 and not match[1] and not context.follows(_SOFTWARE):  # an IP address
        return Said(" dot ".join(part if part == "x" else digits(part) for part in parts))
    said = " point ".join("X" if part == "x" else context.numbers.cardinal(part) for part in parts)
    lead = "version " if match[1] and not context.follows(("version",)) else ""
    return Said(f"{lead}{said} {match[3] or ''}")


def fraction(context: Context) -> Said | None:
    text, numbers = context.text, context.numbers
    if rating := re.fullmatch(rf"({NUMBER})/(5|10|20|100)", text):
        is_rating = "." in text or context.follows(_RATING_CUES, 4) or context.following in ("stars", "rating")
        if is_rating or rating[1] == rating[2] != "20":
            return Said(f"{numbers.cardinal(rating[1])} out of {numbers.cardinal(rating[2])}")
    if not (match := _FRACTION.fullmatch(text)):
        return None
    top, bottom = map(int, unicodedata.normalize("NFKC", match[5]).split("⁄") if match[5] else match.group(3, 4))
    rest = match[6].lstrip("-")
    if rest and not (rest.isalpha() or rest in "′″"):
        return None
    if not 0 < top < bottom or (bottom > 10 and top > 1 and bottom not in (12, 16, 32, 64, 100, 1000)):
        is_idiom = text in ("24/7", "9/11", "20/20") or top + bottom == 100  # and else a blood pressure, or a sum
        gap = " " if is_idiom else " out of " if top <= bottom and top <= 60 else " over "
        return None if rest or match[1] or match[2] else Said(gap.join(map(numbers.cardinal, (top, bottom))))
    whole = match[1] or match[2]
    is_mixed = bool(whole) or (context.previous.kind == "number" and context.previous.text.isdecimal())
    said = numbers.fraction(top, bottom, after_whole=is_mixed)
    if context.follows(("a",)):
        said = said.removeprefix("one ")
    if rest not in ("", "th", "ths", "rd", "rds"):
        said += f" {unit_name(rest, one=not is_mixed) or rest}"
    return Said(f"{numbers.cardinal(whole)} {said}" if whole else said, "number" if is_mixed else "fraction")


def in_groups(context: Context) -> Said | None:
    """Reads a number with spaces between its groups or with a decimal comma: 1 000 000, or 0,5 kg."""
    text, last = context.text, context.last
    if last.more and last.kind == "number":  # its first group has said it all
        return Said("", "number", more=last.more - 1)
    currency = context.previous.text if is_currency(context.previous.text) else ""  # as in EUR 1 000
    if not currency and (comma := re.fullmatch(rf"({DECIMAL_COMMA})(\D*)", text)):
        number, after = with_point(comma[1]), "" if comma[2] else context.following
        is_amount = is_unit(comma[2] or after) or is_currency(after) or after in SCALES
        if is_amount or (number.startswith("0.") and not is_currency(comma[2])):
            unit = unit_name(comma[2], one=False) or comma[2]
            return Said(f"{context.numbers.cardinal(number)} {unit}", "unit" if unit else "number")
    first = re.fullmatch(r"([$€£]?)([1-9]\d{0,2})", text)
    if not first or last.more or context.follows(CALLS, 5) or is_announced(context):
        return None
    groups = [context.token]
    while len(groups) < 5 and not groups[-1].mark and re.match(r"\d", (group := context.ahead(len(groups))).text):
        groups.append(group)
    others = [group.text for group in groups[1:]]
    if not all(re.fullmatch(r"\d{3}", other) for other in others) or context.token.closes:
        return None
    if "000" not in others and not (len(others) > 1 and len(first[2]) < 3):  # 5 100 may be two numbers
        return None
    number, currency = first[2] + "".join(others), first[1] or currency
    said = say_price(number, currency, context.numbers) if currency else context.numbers.cardinal(number)
    return Said(said, "number", binds=True, more=len(others))


def scientific(context: Context) -> Said | None:
    if not (match := _SCIENTIFIC.fullmatch(context.text)) or (match[0].isalnum() and match[0].isupper()):
        return None
    number, power = (context.numbers.cardinal(digits) for digits in match.group(2, 4))
    sign = "minus " * (match[3] == "-")
    return Said(f"{'minus ' * bool(match[1])}{number} times ten to the power of {sign}{power}", "number")


def quantity(context: Context) -> Said | None:
    """Reads a number or a range, and any unit that is attached to it."""
    if not (match := _QUANTITY.fullmatch(context.text)):
        return None
    low, high, rest, numbers = match["low"], match["high"], match["rest"], context.numbers
    if not (low or match["minus"]) and (special := _special(context, high, rest)):
        return special
    if low and (match["sign"] or match["minus"]):
        sign = {"-": "minus ", "+": "plus "}.get(match["sign"], "")
        said = f"{numbers.cardinal(low)} {context.range_word} {sign}{numbers.cardinal(high)}"
    else:
        said = _range(context, low, high, rest) if low else numbers.cardinal(high)
    said = "minus " * bool(match["minus"]) + said
    if not rest:
        return Said(said + (f" {unit_name(match['first'], one=False)}" if match["first"] else ""), "number")
    if rest in ("x", "×"):
        return Said(f"{said} times")
    if rest in ("K", "M", "B") and context.text[:-1].isdecimal() and _is_label(context):
        return None
    if rest in ("k", "K", "M", "B", "bn"):
        return Said(f"{said} {'K' if rest in 'kK' and len(high) == 1 else SUFFIXES[rest.lower()]}", "number")
    symbol = rest.removeprefix("-")
    if (symbol == "in" and symbol != rest) or not is_unit(symbol) and symbol != "in":  # noqa: RUF021
        return None
    is_one = (high == "1" and not low) or symbol != rest or is_attribute(context, 1)
    return Said(f"{said} {unit_name(symbol, one=is_one) or MODIFIERS[symbol]}", "unit")


def _is_label(context: Context) -> bool:
    """True for the seat 12B, and False for 12B people. Where it is in doubt, a B stays a letter."""
    if context.follows(_LETTERED):
        return True
    return (context.text.endswith("B") or context.follows(_LETTERED, 5)) and not context.counts_things


def _special(context: Context, number: str, rest: str) -> Said | None:
    numbers = context.numbers
    if rest in ("s", "'s") and number in ("100", "1000", "1,000") and context.following == "of":
        return Said("hundreds" if number == "100" else "thousands")
    if rest in ("s", "'s") and number.endswith("0") and number.isdecimal():
        is_age = len(number) == 2 and (context.follows(_WHOSE) or context.token.written[:1] in "'’‘" or rest == "'s")
        is_age |= context.follows(("and", "or", "to")) and context.back(2).text.endswith("0s")
        if is_age or YEAR.fullmatch(number):
            return Said(plural(numbers.cardinal(number) if is_age else numbers.year(number)))
    if height := re.fullmatch(r"′-?(\d\d?)″?", rest):
        return Said(f"{numbers.cardinal(number)} foot {numbers.cardinal(height[1])}", "unit")
    if re.fullmatch(r"[1-9]\d\d", number) and re.fullmatch(r"\([a-z](?:\)\(?\d)?", rest):  # a 401(k)
        return Said(f"{numbers.year(number)} {rest.upper()}")
    if number + rest.lower() in ("401k", "403b") and context.follows(("a", "my", "your", "the", "her", "his", "their")):
        return Said(f"{numbers.year(number)} {rest.upper()}")
    if YEAR.fullmatch(number) and re.fullmatch(r"/\d\d", rest):  # a season, or a tax year
        return Said(f"{numbers.year(number)} to {numbers.year(rest[1:])}")
    is_counted = context.follows(HEADINGS | _IN_A_SERIES) or (context.token.in_heading and not context.before)
    if not rest and re.fullmatch(r"0[1-9]" if not context.before else r"0+[1-9]\d?", number) and is_counted:
        return Said(numbers.cardinal(int(number)), "number")
    if ratio := re.fullmatch(rf":({INTEGER})", rest):
        return Said(f"{numbers.cardinal(number)} to {numbers.cardinal(ratio[1])}")
    if not rest and re.fullmatch(r"[1-9]\d{2,3}", number) and _is_in_halves(context, number):
        return Said(numbers.year(number), "number")
    return None


def _is_in_halves(context: Context, number: str) -> bool:
    """True if the number is said in two halves, as a year, a room or a house is."""
    if context.follows(_NUMBERED):
        return True
    if len(number) < 4:
        return False
    word = context.following
    if is_unit(word) or word in SCALES:
        return False
    if YEAR.fullmatch(number) and context.follows(("in", "since")) and int(number) % 100:
        return True
    if context.counts_things or context.follows(("page", "about", "than", "over", "nearly", "only")):
        return False
    is_year = 1400 <= int(number) <= 2099 or (bool(YEAR.fullmatch(number)) and context.follows(_YEAR_CUES))
    return is_year or word.istitle()


def _range(context: Context, low: str, high: str, rest: str) -> str:
    numbers, gap = context.numbers, f" {context.range_word} "
    if context.follows(_LABELS) and len(low) < 3 and not rest:
        gap = " dash "
    if YEAR.fullmatch(low) and (YEAR.fullmatch(high) or re.fullmatch(r"\d\d", high)) and not rest:
        is_count = low.endswith("00") and (context.counts_things or is_unit(context.following))
        if not is_count:
            return gap.join(map(numbers.year, (low, high)))
    if low.isdecimal() and high.isdecimal() and len(low + high) <= 6 and not rest and gap != " dash ":
        is_hours = int(low) <= 12 and (context.follows(_HOURS_CUES, 3) or context.last.kind == "weekday")
        if (int(low) >= int(high) and not is_hours) or (context.follows(_SCORE_CUES, 3) and not context.counts_things):
            gap = " "  # a score
    return gap.join(map(numbers.cardinal, (low, high)))


def unit(context: Context) -> Said | None:
    """Reads a unit that is a separate token."""
    text, previous, back = context.text, context.previous, 1
    if previous.kind in ("money", "unit", "number") and text[0] == "/" and (text[1:2].isalpha() or text == "/"):
        if previous.kind == "number" and "/" in text[1:]:  # a path
            return None
        if text != "/":
            return Said(rate(text[1:]), "unit")
        return None if context.following[:1].isdecimal() else Said("per", "unit")
    is_rate = previous.text in ("per", "/") or previous.text.endswith("/sq")
    if previous.text in MODIFIERS and previous.kind == "unit":
        previous, back = context.back(2), 2
        is_rate = previous.text == "per"
    elif previous.text in SCALES and context.back(2).kind == "number":
        previous = previous._replace(kind="number")
    if not (previous.kind in _KINDS_OF_NUMBER or is_rate):
        return None
    if text in ("bn", "mn", "tn"):
        return Said(SUFFIXES[text], "number")
    if text in MODIFIERS:
        return Said(MODIFIERS[text], "unit", "" if context.mark == "." else None, binds=True)
    if context.previous.text.endswith("°") or text in ("C", "F"):
        return None
    if text == "in" and back == 1 and not (context.mark == "." and context.after_dot.islower()):
        return None
    if text in ("W", "V", "L") and (context.after_dot.istitle() or context.after_dot[:1].isdecimal()):
        return None  # 12 W. Main Street
    is_one = previous.text in ("1", "-1") or previous.kind == "fraction" or is_rate
    if not (said := unit_name(text, one=is_one)):
        return None
    if is_attribute(context, back + 1):
        said = unit_name(text, one=True) or said
    return Said(said, "unit", "" if context.mark == "." and context.after_dot[:1].islower() else None)


def operator(context: Context) -> Said | None:
    """Reads a sign between two numbers, or a dash anywhere."""
    text, kind = context.text, context.previous.kind
    if text in ("-", "--", "–", "—"):
        if kind and kind != "digits" and _is_like(kind, context.following):
            is_sum = kind == "number" and (context.back(2).text in (*_OPERATORS, "+", "=") or _ends_sum(context))
            return Said("minus" if is_sum else "and" if context.follows(("between",), 3) else "to")
        if text in "-–" and (context.previous.text in _RELATIONS or _is_between_terms(context)):
            return Said("minus")
        return Said("", mark=context.mark or ",")
    if text in _OPERATORS and kind in (*_KINDS_OF_NUMBER, "unit") and context.following[:1].isdecimal():
        is_size = text in "x×" and (kind == "unit" or (not context.ahead().mark and is_unit(context.ahead(2).text)))
        return Said("by" if is_size else _OPERATORS[text])
    if text in ("*", "**", "^", "/", "·") and _is_between_terms(context):
        return Said(_OPERATORS[text])
    if text == "**" or (text == "©" and context.follows(("copyright",))):
        return Said("")
    if text in ("~", "#") and re.match(r"[-$€£]?\d", context.following):
        return Said("number" if text == "#" else "to" if kind else "about")
    return Said("", mark=context.mark or ",") if text in ("·", "•") else None


def _is_between_terms(context: Context) -> bool:
    """True between two terms of a formula, each a number or one letter. "I" and "a" may be words."""
    before = context.previous.text
    if not _TERM.fullmatch(before) or not _TERM.fullmatch(after := context.following):
        return False
    if context.back(2).text in _RELATIONS or (before.isalpha() and before.islower()):
        return True
    return after not in ("a", "A", "I") and not (before.isupper() and context.text in "-–")


def _is_like(kind: str, following: str) -> bool:
    if kind in ("weekday", "month"):
        return following.istitle() and following[:3] in _SHORT_NAMES
    return bool(re.match(r"[$€£]?\d", following)) or (kind == "date" and following[:3] in _SHORT_NAMES)


def _ends_sum(context: Context) -> bool:
    token = context.ahead()
    return token.mark == "?" or (not token.mark and context.ahead(2).text in ("=", "+", "*", "is", "equals"))
