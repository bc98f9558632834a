"""The passages that a Markdown document had for release 45456bc, whose output folders record no graph.

That release numbered other passages, and dropped words from some. A resumed run needs both to know what is done.
"""

from markdown_it import MarkdownIt
from markdown_it.token import Token

from .markdown import without_front_matter


def earlier_passages(document: str) -> dict[int, tuple[int, str]]:
    """Returns each passage's number and text, by its line."""
    found: dict[int, tuple[int, str]] = {}
    line, parts, in_row = 0, list[str](), False
    for token in MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(without_front_matter(document)[0]):
        line = token.map[0] + 1 if token.map else line
        if token.type == "inline" and (text := " ".join(_text(token).split())):
            parts.append(text)
        elif token.type in ("tr_open", "tr_close"):
            in_row = token.type == "tr_open"
        if parts and not in_row:
            found[line], parts = (len(found) + 1, ", ".join(parts)), []
    return found


def _text(token: Token) -> str:
    if token.type in ("inline", "image"):
        return "".join(map(_text, token.children or []))
    if token.type == "html_inline":
        return " " * token.content.lower().startswith("<br")
    return " " if token.type in ("softbreak", "hardbreak") else token.content
