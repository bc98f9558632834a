"""Reads the manual's pages, and follows their examples as a reader would.

Every fenced example runs, in the order of its page and in one folder. A comment on the line above a fence says more:

    <!-- file: NAME -->             save it as NAME, for the examples that follow
    <!-- prints: TEXT -->           its output must hold TEXT
    <!-- requests for: GRAPH -->    it is JSON requests, which GRAPH must answer
    <!-- not run: REASON -->        it cannot run here; it is still parsed

A fence marked `text` or `mermaid` is a diagram or a message, not an example.
"""

import base64
import contextlib
import io
import json
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from omni_orchestrate import Pipeline
from support.serving import Server

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

_FENCE = re.compile(r"^(?:<!-- ([a-z ]+): ([^\n]+) -->\n)?[ \t]*```([^\n]*)\n(.*?)^[ \t]*```$", re.M | re.S)
_PROGRAM = re.compile(r"(?:^|(?<= -- ))(?:omni-orchestrate|\./omni(?! test| setup)) ")


@dataclass(frozen=True)
class Example:
    place: str  # page and line
    language: str
    code: str
    directive: str | None
    argument: str | None

    @property
    def runs(self):
        """A graph is only checked, and a file only saved, until another example uses it."""
        return self.language in ("sh", "python", "json", "jsonl") and self.directive not in ("file", "not run")

    @property
    def commands(self):
        lines = self.code.replace("\\\n", " ").splitlines()
        return [line for line in lines if shlex.split(line, comments=True)]

    @property
    def requests(self):
        return [json.loads(text) for text in (self.code.splitlines() if self.language == "jsonl" else [self.code])]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def examples_of(page):
    text, examples = page.read_text("utf-8"), []
    for fence in _FENCE.finditer(text):
        directive, argument, language, code = fence.groups()
        if language not in ("text", "mermaid"):
            line = text.count("\n", 0, fence.start(3)) + 1
            examples.append(Example(f"{name_of(page)}:{line}", language, code, directive, argument))
    return examples


def prose_of(page):
    return _FENCE.sub("", page.read_text("utf-8"))


def links_of(page):
    """Relative links only."""
    prose = re.sub(r"`[^`\n]*`", "", prose_of(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in link]


def anchors_of(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)$", prose_of(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def arguments_of(command):
    """What a line of shell gives to our command line, or None if it runs another program."""
    if not (program := _PROGRAM.search(command)):
        return None
    words = shlex.split(command[program.end() :], comments=True)
    return words[: next((index for index, word in enumerate(words) if word in (">", "|")), None)]


def save_files(examples, folder):
    for example in examples:
        if example.directive == "file":
            (folder / example.argument).write_text(example.code, "utf-8")


class Reader:
    """Follows one page in the working directory. `stand_ins` has overrides that make a shipped graph fit a test."""

    def __init__(self, stand_ins):
        self._stand_ins, self._start = stand_ins, Pipeline.from_yaml
        self._names = {}  # a page's Python examples share one namespace
        self._running = contextlib.ExitStack()
        self._pipelines, self._server = {}, None

    def follow(self, example):
        save_files([example], Path())
        if not example.runs:
            return
        if example.directive == "requests for":
            self._send(example)
            return
        printed = self._python(example) if example.language == "python" else "".join(map(self._shell, example.commands))
        if example.directive == "prints":
            assert example.argument in printed, f"{example.place} printed {printed!r}"

    def close(self):
        self._running.close()
        self._pipelines, self._server = {}, None

    def _pipeline(self, graph, overrides=None, **options):
        return self._start(graph, self._stand_ins.get(graph, {}) | (overrides or {}), **options)

    def _python(self, example):
        code = example.code.replace("http://127.0.0.1:8000", self._server.url) if self._server else example.code
        assert "127.0.0.1:8000" not in code, f"{example.place} needs a `serve` command before it"
        printed = io.StringIO()
        with mock.patch.object(Pipeline, "from_yaml", self._pipeline), contextlib.redirect_stdout(printed):
            exec(compile(code, example.place, "exec"), self._names)
        return printed.getvalue()

    def _shell(self, command):
        verb, *rest = arguments_of(command)
        overrides = self._stand_ins.get(rest[0], {}) if verb in ("run", "serve", "bench") else {}
        flags = [f"--set={path}={value}" for path, value in overrides.items()]
        if verb == "serve":
            self.close()  # the reader stops one server to start the next
            self._server = self._running.enter_context(Server(Path.cwd(), *rest, *flags))
            return ""
        ours = shlex.join([sys.executable, "-m", "omni_orchestrate", verb, *flags])
        line = ours + command.partition(f" {verb}")[2]
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", line], stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        return done.stdout

    def _send(self, example):
        graph = example.argument
        if graph not in self._pipelines:
            self._pipelines[graph] = self._running.enter_context(self._pipeline(graph))
        for request in example.requests:
            text = json.dumps(request)
            for before, file in [('"data": "', "question.wav"), ("image/jpeg;base64,", "photo.jpg")]:
                if f"{before}BASE64" in text:
                    text = text.replace(f"{before}BASE64", before + base64.b64encode(Path(file).read_bytes()).decode())
            result = self._pipelines[graph].generate(json.loads(text))
            assert result.token_ids or len(result.audio), example.place
