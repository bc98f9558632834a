"""Reads requests lazily from JSON Lines, plain text, Markdown, or a CSV or TSV table."""

import argparse
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..driver.local_files import media_message
from ..errors import UsageError
from ..files.reading import as_text, encoding_fault
from ..graph.entry import enter
from ..graph.graph import REQUEST, Graph
from ..stages.text.settings import TextParams
from .earlier_markdown import earlier_passages
from .markdown import passages
from .tables import TITLE_LINES, Header, Line, Table, short_list

LINE_CHARACTERS = 64 << 20  # room for the largest sound or picture, in base64
MARKDOWN_CHARACTERS = 8_000_000  # it is parsed whole; War and Peace has 3 million
MARKDOWN_SUFFIXES = (".md", ".markdown")
_TAB_SUFFIXES = (".tsv", ".tab")
_SUFFIXES = dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl") | dict.fromkeys((".csv", *_TAB_SUFFIXES), "table")
_SUFFIXES |= dict.fromkeys(MARKDOWN_SUFFIXES, "markdown")
_JSON_DOCUMENT = r"\s*(\[\s*\{\s*\"|[\[{]\s*$)"
_WHICH_FORMAT = "Pass `--format table` if it is, or `--format text` for one prompt a line."


@dataclass(frozen=True)
class InputRow:
    line: int
    fields: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    is_plain: bool = False  # its text has been parsed, so nothing in it is markup
    earlier_text: str | None = None  # of a passage, as release 45456bc read it

    def request(self, graph: Graph) -> dict[str, Any]:
        """Returns the row's fields, with the params that keep the graph from parsing plain text as markup."""
        if not self.is_plain:
            return self.fields
        edges = enter(graph, self.fields["enter_at"]) if "enter_at" in self.fields else graph.edges
        readers = [edge.target for edge in edges if edge.source == REQUEST]
        params = {name: {"markup": False} for name in readers if issubclass(graph.nodes[name].kind.Params, TextParams)}
        return with_params(self.fields, params)


def with_params(fields: dict[str, Any], params: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Returns the fields with those params, under any that they have."""
    for stage, values in params.items():
        if isinstance(given := fields.get("params", {}), dict) and isinstance(given.get(stage, {}), dict):
            fields = fields | {"params": given | {stage: values | given.get(stage, {})}}
    return fields


@dataclass(frozen=True)
class Layout:
    """The flags that say how to read an input file."""

    format: str | None = None
    header_line: int | None = None
    quotes: str | None = None
    ignored_columns: tuple[str, ...] = ()
    earlier_ids: bool = False  # number a document's passages as release 45456bc did, to resume a folder of its
    transcribes: bool = False  # a table may then have a `prompt` column

    @classmethod
    def of(cls, arguments: argparse.Namespace, *, transcribes: bool = False) -> "Layout":
        format, ignored = arguments.format, tuple(arguments.ignore_column)
        if arguments.header_line or arguments.quotes or ignored:
            if format not in (None, "table"):
                raise UsageError(f"--header-line, --quotes and --ignore-column cannot go with --format {format}")
            format = "table"
        return cls(format, arguments.header_line, arguments.quotes, ignored, transcribes=transcribes)


def read_rows(path: Path | None, layout: Layout, notify: Callable[[str], object]) -> Iterator[InputRow]:
    """Yields the rows of a file, or else of standard input."""
    name = str(path or "<stdin>")
    try:
        # Not sys.stdin: the interpreter cannot exit while another thread waits on that.
        file = path.open("rb") if path else open(0, "rb", closefd=False)  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"{name} cannot be read: {error.strerror}") from None
    with as_text(file) as text:
        yield from InputFile(text, name, path.suffix if path else "", layout, notify)


class InputFile:
    """Yields rows. A bad row carries its error, and a bad file raises `UsageError`. `notify` gets the notices."""

    def __init__(
        self, file: io.TextIOWrapper, name: str, suffix: str, layout: Layout, notify: Callable[[str], object]
    ) -> None:
        self._file, self._name, self._layout, self._notify = file, name, layout, notify
        self._suffix = suffix.lower()
        self._kind = layout.format or _SUFFIXES.get(self._suffix)

    def __iter__(self) -> Iterator[InputRow]:
        lines: Iterator[Line] = itertools.dropwhile(self._is_empty, self._lines())
        if (first := next(lines, None)) is None:
            return
        if "\0" in first.text:
            raise UsageError(f"{self._name} is not UTF-8 text. Save it as UTF-8: as CSV, if it is a spreadsheet.")
        head = [first]
        kind = self._kind or self._recognize(head, lines)
        lines = itertools.chain(head, lines)
        if kind in ("table", "markdown"):
            yield from self._table_rows(lines) if kind == "table" else self._passages(first.number, lines)
            return
        or_text = "" if self._kind else " If the file is one prompt a line, pass `--format text`."
        if kind == "jsonl" and re.match(r"\s*(\[|\{\s*$)", first.text):
            raise UsageError(
                f"{self._name}:{first.number}: this is one JSON document. Put one object on each line.{or_text}"
            )
        for line in itertools.filterfalse(self._is_empty, lines):
            if line.fault:
                yield InputRow(line.number, error=line.fault)
            elif text := line.text.lstrip("\ufeff").strip():  # joined files have a mark at each start
                if kind == "jsonl":
                    yield _json_row(line.number, text, or_text if line is first else "")
                    continue
                if not self._kind and line.number <= TITLE_LINES and (header := Header.of(line)) and header.is_certain:
                    raise UsageError(f"{self._name}:{line.number}: this may be a table's header. {_WHICH_FORMAT}")
                yield InputRow(line.number, {"text": text})

    def _is_empty(self, line: Line) -> bool:
        return not (line.text.strip() or line.fault) or (line.is_fence and self._kind != "markdown")

    def _lines(self) -> Iterator[Line]:
        try:
            for number in itertools.count(1):
                if not (text := self._file.readline(LINE_CHARACTERS + 1)):
                    return
                if len(text) <= LINE_CHARACTERS:
                    yield Line(number, text, encoding_fault(text))
                    continue
                yield Line(number, "\n", f"this line is longer than {LINE_CHARACTERS >> 20} MiB")
                while text and not text.endswith("\n"):
                    text = self._file.readline(1 << 20)
        except (UnicodeError, OSError) as error:
            raise UsageError(f"{self._name} cannot be read: {error}") from None

    def _recognize(self, head: list[Line], below: Iterator[Line]) -> str:
        """Detects the format of a file whose name does not give it. A line that it reads ahead goes into `head`."""
        (first,) = head
        if re.match(r'\s*\{\s*"', first.text) or re.match(_JSON_DOCUMENT, first.text):
            return "jsonl"
        header = Header.of(first)
        if header is None or header.is_sentence or header.known < 2:
            return "text"
        if header.is_certain:
            return "table"
        head += itertools.islice(itertools.filterfalse(self._is_empty, below), 1)
        if len(head) > 1 and header.known == len(header.names) == len(head[1].cells(header.delimiter)):
            return "table"
        raise UsageError(f"{self._name}:{first.number}: this may be a table's header. {_WHICH_FORMAT}")

    def _passages(self, first_line: int, lines: Iterator[Line]) -> Iterator[InputRow]:
        """Yields a row for each passage. Its id is its number, since an edit above it can change its line."""
        document = io.StringIO()
        document.write("\n" * (first_line - 1))
        for line in lines:
            if line.fault:
                raise UsageError(f"{self._name}:{line.number}: {line.fault}")
            document.write(line.text.lstrip("\ufeff"))
            if document.tell() > MARKDOWN_CHARACTERS:
                raise UsageError(f"{self._name} has more than {MARKDOWN_CHARACTERS:,} characters. Split it up.")
        found = list(passages(document.getvalue()))
        if left_out := [passage.line for passage in found if passage.text is None]:
            self._notify(f"Ignoring the front matter, code or HTML that starts on these lines: {short_list(left_out)}")
        earlier = earlier_passages(document.getvalue()) if self._layout.earlier_ids else None
        number = added = 0
        for passage in (passage for passage in found if passage.text):
            if earlier is not None and passage.line not in earlier:
                earlier_text, added = None, added + 1
            else:
                (number, earlier_text), added = (number + 1, None) if earlier is None else earlier.pop(passage.line), 0
            fields = {"id": f"{number:06d}_{added:03d}" if added else f"{number:06d}", "text": passage.text}
            yield InputRow(passage.line, fields, is_plain=True, earlier_text=earlier_text)

    def _table_rows(self, lines: Iterator[Line]) -> Iterator[InputRow]:
        layout = self._layout
        table = Table(lines, self._name, layout.header_line, layout.quotes, is_tsv=self._suffix in _TAB_SUFFIXES)
        for notice in table.choose_columns(layout.ignored_columns, ["prompt"] if layout.transcribes else []):
            self._notify(notice)
        for line, cells in table:
            yield InputRow(line, error=cells) if isinstance(cells, str) else _table_row(line, cells)


def _table_row(line: int, cells: dict[str, str]) -> InputRow:
    fields: dict[str, Any] = dict(cells)
    for name in {"seed", "priority"} & fields.keys():
        # A spreadsheet may write 7 as 7.0. But 1.000 may be a thousand.
        if not (number := re.fullmatch(r"([-+]?\d{1,19})([.,]0{1,2})?", fields[name])):
            return InputRow(line, fields, f"`{name}` must be a whole number in plain digits, not '{fields[name]}'")
        fields[name] = int(number[1])
    audio, images = ([fields.pop(name)] if name in fields else [] for name in ("audio", "image"))
    if audio or images:
        fields["messages"] = media_message(fields.pop("text", None), audio, images)
    return InputRow(line, fields)


def _json_row(line: int, text: str, advice: str) -> InputRow:
    try:
        fields = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        return InputRow(line, error=f"this is not JSON: {error.msg}, at column {error.colno}.{advice}")
    except (ValueError, RecursionError) as error:
        return InputRow(line, error=f"this JSON cannot be used: {error}")
    return (
        InputRow(line, fields) if isinstance(fields, dict) else InputRow(line, error="a line must be one JSON object")
    )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"'{key}' is given twice")
        fields[key] = value
    return fields
