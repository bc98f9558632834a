"""Parts a word from the punctuation around it, and clears from a word what a voice would name or stumble on."""

import re
import textwrap
import unicodedata

from .words import Token

_OPENERS = "\"'“‘«„([{<*_~`¿¡「『"
_CLOSERS = "\"'”’»)]}>*_~`」』"
_MARKS = ".!?,;:"
_PLAIN = str.maketrans(dict(zip("’。！？，、；：।؟،−‑‐‒⁄′″", "'.!?,,;:.?,----/'\"", strict=True)) | {"…": "..."})
_LEFTOVER = re.compile(r"(?<!\d):|:(?!\d)|,(?![\d ])|(?<!\w),|(?<!\w)['-]|['-](?!\w)|\.(?!\d)")
_LONGEST_WORD = 48  # letters. espeak drops the end of a much longer one.
_LONG_WORD = re.compile(rf"[A-Za-z\u00c0-\u052f'-]{{{_LONGEST_WORD + 1},}}")
_LONG_NUMBER = re.compile(r"\d{13,}")  # and some of these digits


def part_marks(token: Token) -> Token:
    """The token without its quotes, emphasis and emoji, and with the strongest mark that ended it."""
    whole = token.text
    if not whole or (whole.isalpha() and whole.isascii()):
        return token
    whole = unicodedata.normalize("NFC", whole).translate(_PLAIN)
    whole = "".join(" " if _is_picture(character) else character for character in whole).strip()
    if whole in ("*", "<", ">", "~", "<=", ">=", "->", "=>", "!="):
        return token._replace(text=whole)
    text = whole.rstrip(_CLOSERS + _MARKS + " ")
    tail = whole[len(text) :]
    mark = next((mark for mark in "?!,;:." if mark in tail), "")
    mark = "," if mark == "." and ".." in tail else mark
    closes = ")" in tail and "(" not in text[1:]
    bare = text.lstrip(_OPENERS + " ")
    sign = text[: len(text) - len(bare)][-1:]
    if sign in ("~", "<") and text[:2] != "~~" and re.match(r"[$€£]?\d", bare):
        bare = sign + bare
    return token._replace(text=bare, mark=mark or token.mark, opens=whole[:1] == "(" and bool(bare), closes=closes)


def _is_picture(character: str) -> bool:
    if character in "\ufe0e\ufe0f\u20e3":  # what makes an emoji of the character before
        return True
    category = unicodedata.category(character)
    return category in ("So", "Sk", "Cf", "Co", "Cn") and character > "~" and character not in "°℃℉№©"


def sayable(text: str) -> str:
    """Letters and digits, with the punctuation that is inside a word or a number. espeak would name the rest."""
    if text.isalpha() and text.isascii() and len(text) <= _LONGEST_WORD:
        return text
    text = unicodedata.normalize("NFKC", text.replace("*", ""))
    text = "".join(c if _is_kept(c) else " " for c in text)
    text = _LONG_NUMBER.sub(lambda number: " ".join(number[0]), _LEFTOVER.sub(" ", text))
    text = _LONG_WORD.sub(lambda word: " ".join(textwrap.wrap(word[0], _LONGEST_WORD)), text)
    return " ".join(text.split()).rstrip(",") if any(map(str.isalnum, text)) or text in "%$€£" else ""


def _is_kept(character: str) -> bool:
    return unicodedata.category(character)[0] in "LNM" or character in "'-.,:%$€£"
