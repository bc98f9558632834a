"""Takes HTML tags out of streamed text, and with them what is not for the ear: <think> blocks, comments, scripts."""

from collections.abc import Callable, Iterator

import regex

from .words import Stretch

_LONGEST = 8192  # characters of a tag. What is longer is text.
_HIDDEN = {"think", "thinking", "script", "style"}
_BLOCKS = "p|div|ul|ol|li|dl|dt|dd|h[1-6]|hr|tr|table|blockquote|section|article|header|footer|title|summary|figcaption"
_INLINE = (
    "a|b|i|u|s|q|em|strong|code|pre|sub|sup|span|mark|small|big|del|ins|kbd|abbr|cite|font|center|img|html|head|body|"
    "main|nav|figure|details|thead|tbody|tfoot|caption|button|label|input|time|speak|break|emphasis|prosody|br|td|th"
)
_ATTRIBUTE = r"""\s+(?:[\w:-]+\s*=\s*(?:"[^"<]*+"|'[^'<]*+'|[^\s"'<>]++)|hidden|disabled|checked|open|controls)"""
# Without an attribute or a slash, only a known name makes a tag: List<String> and <your name> are words.
_TAG = regex.compile(
    r"<!--|<!doctype\s[^<>]*+>|<\?xml\s[^<>]*+>"
    rf"|<(?P<closes>/)(?P<name>[a-z][\w:-]*+)\s*>"
    rf"|<(?P<name>[a-z][\w:-]*+)(?:(?:{_ATTRIBUTE})++\s*(?P<closes>/)?|\s*(?P<closes>/))>"
    rf"|<(?P<name>{_BLOCKS}|{_INLINE}|{'|'.join(sorted(_HIDDEN))})\s*>",
    regex.IGNORECASE,
)
_IN_PLACE = dict.fromkeys(_BLOCKS.replace("h[1-6]", "h1|h2|h3|h4|h5|h6").split("|"), "\n\n")
_IN_PLACE |= dict.fromkeys(("br", "td", "th", "break"), " | ")


class Tags:
    def __init__(self, in_code: Callable[[], bool]) -> None:
        """`in_code` is asked at each tag, once all the text before it has been taken."""
        self._in_code = in_code
        self._held = self._last = ""
        self._fed = 0  # characters
        self.hidden_until = ""  # the tag that will end what is being left out

    def feed(self, piece: str, *, last: bool = False) -> Iterator[Stretch]:
        text, at, base = self._held + piece, 0, self._fed - len(self._held)
        self._fed += len(piece)
        self._held = ""
        while at < len(text):
            if self.hidden_until:
                if not (end := regex.search(self.hidden_until, text, regex.IGNORECASE, pos=at)):
                    self._held = text[max(at, len(text) - len(self.hidden_until)) :]
                    return
                at, self.hidden_until = end.end(), ""
                yield Stretch(" ")
                continue
            stop = text.find("<", at) % (len(text) + 1)
            if stop == at:
                tag = _TAG.match(text, at, at + _LONGEST, partial=True)
                if tag and tag.partial and not last and len(text) < at + _LONGEST:
                    self._held = text[at:]
                    return
                if tag and not tag.partial:
                    at = tag.end()
                    yield Stretch(self._in_place_of(tag), (base + tag.start(), base + at))
                    continue
                stop += 1
            self._last = text[stop - 1]
            yield Stretch(text[at:stop], (base + at, base + stop))
            at = stop

    def _in_place_of(self, tag: regex.Match[str]) -> str:
        name = (tag["name"] or "").lower()
        if self._in_code():
            return " "
        if self._last == "`":  # the text speaks of the tag
            return name
        if tag[0] == "<!--":
            self.hidden_until = "-->"
        elif name in _HIDDEN and not tag["closes"]:
            self.hidden_until = f"</{name}>"
        return _IN_PLACE.get(name, "")
