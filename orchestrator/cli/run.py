"""`omni-orchestrate run`: requests from the command line, a file or standard input, into an output folder."""

import argparse
import contextlib
import copy
import functools
import hashlib
import json
import os
import queue
import secrets
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..driver.local_files import media_message, read_files
from ..errors import UsageError
from ..graph.capabilities import Capabilities
from ..graph.entry import enter
from ..graph.graph import Graph
from ..pipeline import Pipeline
from ..results import Result
from ..server.trace import TraceFile
from ..stages import Audio, RequestError, Verdict, Words
from .attempts import RETRIED, Attempt, Attempts
from .graph_argument import load_graph
from .input_file import MARKDOWN_SUFFIXES, InputRow, Layout, read_rows, with_params
from .logs import shows_progress
from .output_folder import Origin, OutputFolder, encode_record, file_name, id_key
from .provenance import SHARED_FIELDS, differences, provenance, without_shared_fields
from .ray_job import check_kept
from .standard_output import show
from .transcribing import Transcribing

Answer = tuple[InputRow, Result, list[Attempt]]


def main(arguments: argparse.Namespace) -> int:
    return 1 if BatchRun(arguments, load_graph(arguments)).run() else 0


class BatchRun:
    def __init__(self, arguments: argparse.Namespace, graph: Graph) -> None:
        self._arguments, self._graph, self._capabilities = arguments, graph, Capabilities(graph)
        self._input = None if arguments.input in (None, "-") else Path(arguments.input)
        self._is_single = arguments.text is not None or bool(arguments.audio or arguments.image or arguments.video)
        self._is_interactive = not self._is_single and not self._input and sys.stdin.isatty()
        transcribes = self._capabilities.only_transcribes and self._capabilities.segments in graph.outputs
        self._transcribing = Transcribing(self._capabilities) if transcribes else None
        self._words = self._capabilities.words if arguments.subtitles else None
        self._check_flags()
        arguments.resume |= arguments.redo_changed
        arguments.concurrency = min(arguments.concurrency, graph.limits.requests)
        arguments.subtitles = arguments.subtitles or ("srt" if transcribes else None)
        self._layout = Layout.of(arguments, transcribes=transcribes)
        self._attempts = Attempts(graph, arguments.attempts)
        self._provenance = provenance(graph, arguments) if arguments.input else {}
        self._audio_outputs = [name for name, edge in graph.outputs.items() if edge.payload is Audio]
        edges = (graph.outputs | graph.taps).items()
        self._array_outputs = [name for name, edge in edges if edge.payload not in (Audio, Words, str)]
        self._notify = functools.cache(_log)  # once, though a file is read twice
        self._skipped = self._outdated = self._unlisted = 0

    def run(self) -> int:
        """Returns the number of requests that failed."""
        arguments, graph = self._arguments, self._graph
        formats = {"audio_format": arguments.audio_format, "subtitles": arguments.subtitles}
        folder = OutputFolder(
            Path(arguments.out), exclusive=bool(arguments.input), texts=bool(self._transcribing), **formats
        )
        with contextlib.closing(folder) as self._folder:
            if arguments.input:
                self._check_formats()
            if arguments.resume:
                self._check_graph()
                self._check_layout()
            total = self._count_pending() if self._input and self._input.is_file() else None
            if arguments.resume:
                self._folder.forget_unfinished()
            if total == 0:
                return 0
            with (
                contextlib.closing(TraceFile(arguments.trace or os.devnull)) as self._trace,
                ThreadPoolExecutor(arguments.concurrency) as pool,
                Pipeline(graph, shows_progress(arguments), spill=folder.path) as pipeline,
                tqdm(total=total, unit="request", disable=not arguments.input, mininterval=1, file=sys.stderr) as bar,
                self._transcribing.showing_progress() if self._transcribing else contextlib.nullcontext(),
            ):
                failures = 0
                for row, result, attempts in self._results(pipeline, pool):
                    with bar.external_write_mode() if sys.stderr.isatty() else contextlib.nullcontext():
                        failures += not self._report(row, result, attempts)
                    bar.update()
                folder.forget_replaced()
                return failures

    def _check_flags(self) -> None:
        arguments = self._arguments
        for flag, path in {"--out": arguments.out, "--trace": arguments.trace}.items():
            if path:
                check_kept(flag, Path(path))
        if arguments.input and self._is_single:
            raise UsageError("--input cannot go with --text, --audio, --image or --video")
        if arguments.reference_text and not arguments.reference:
            raise UsageError("--reference-text needs --reference")
        if (arguments.resume or arguments.redo_changed) and not arguments.input:
            raise UsageError(f"{'--redo-changed' if arguments.redo_changed else '--resume'} needs --input")
        if self._input and (not self._input.exists() or self._input.is_dir()):
            raise UsageError(f"--input {self._input}: there is no such file")
        if self._transcribing and (arguments.text is not None or arguments.image or arguments.video):
            raise UsageError("this graph only transcribes. Give it --audio FILE, which may be a video, or --input.")
        if arguments.prompt and not self._capabilities.listener_has("prompt"):
            raise UsageError("--prompt is for a graph with a listener, such as transcribe. For a request, use --text.")
        if arguments.subtitles and not (self._words or self._transcribing):
            raise UsageError(
                "--subtitles needs a graph that times its words. Add the output `words: codec.words` for Piper or "
                "Kokoro, or an `aligner` stage for any other."
            )
        if arguments.enter_at is not None:
            try:
                enter(self._graph, arguments.enter_at)
            except RequestError as error:
                raise UsageError(f"--enter-at: {error}") from None

    def _count_pending(self) -> int:
        """Reads the whole file once, so that a fault in it stops the run before any work."""
        total = sum(1 for _ in self._pending())
        if not total and not self._skipped:
            raise UsageError(f"{self._input} holds no requests")
        if self._skipped:
            _log(f"{self._skipped} requests are already done")
        if self._arguments.resume and self._unlisted:
            _log(f"{self._folder.path} also has {self._unlisted} results for rows that {self._input} does not have")
        if self._outdated:
            _log(f"{self._outdated} of them are now read differently. Pass --redo-changed to make those again.")
        return total

    def _check_formats(self) -> None:
        arguments, folder = self._arguments, self._folder
        for flag, others in {
            "--audio-format": folder.audio_formats - {arguments.audio_format},
            "--subtitles": folder.subtitle_formats - {arguments.subtitles, ""},
        }.items():
            if others:
                raise UsageError(
                    f"{folder.path} holds {min(others)} files. Pass {flag} {min(others)}, or another --out."
                )
        if arguments.subtitles and arguments.resume and "" in folder.subtitle_formats:
            _log(f"some results in {folder.path} were made without --subtitles, and get none now")

    def _check_graph(self) -> None:
        graphs = list(self._folder.graphs.values())
        if graphs and self._provenance not in graphs and not self._arguments.redo_changed:
            raise UsageError(
                f"{self._folder.path} was made with another graph or other flags, so its results would not match. "
                f"These have changed: {differences(graphs[-1], self._provenance)}. Change them back, "
                "pass --redo-changed to make every result again, or choose another --out."
            )

    def _check_layout(self) -> None:
        """Makes sure that a Markdown file is cut into rows as it was for the stored results."""
        done = self._folder.done
        self._layout = replace(self._layout, earlier_ids=self._folder.has_earlier_ids)
        if self._layout.format or not (done and self._input and self._input.suffix.lower() in MARKDOWN_SUFFIXES):
            return

        def count_done(layout: Layout) -> int:
            rows = map(self._with_defaults, self._rows(layout))
            return sum(done.get(id_key(row.fields["id"]), Origin("", None)).request in _digests(row) for row in rows)

        if self._input.is_file() and count_done(Layout("text")) > count_done(self._layout):
            raise UsageError(
                f"{self._folder.path} was made from the lines of {self._input}, and not from its paragraphs. "
                "Pass `--format text` to go on with it, or choose another --out."
            )

    def _rows(self, layout: Layout) -> Iterator[InputRow]:
        arguments = self._arguments
        if self._is_single and self._transcribing:
            yield from self._transcribing.rows(arguments.audio, self._folder)
        elif self._is_single:
            has_media = arguments.audio or arguments.image or arguments.video
            messages = media_message(arguments.text, arguments.audio, arguments.image, arguments.video)
            yield InputRow(0, {"messages": messages} if has_media else {"text": arguments.text})
        else:
            yield from read_rows(self._input, layout, self._notify)

    def _with_defaults(self, row: InputRow) -> InputRow:
        """Returns the row with an id, and with the flags' values for the fields that it leaves out."""
        arguments = self._arguments
        shared = {name: value for name in SHARED_FIELDS if (value := vars(arguments)[name]) is not None}
        own = {name: value for name, value in row.fields.items() if value is not None}
        if (given := own.pop("id", "")) == "":
            given = f"{row.line:06d}" if arguments.input else secrets.token_hex(4)
        if arguments.reference and not own.keys() & {"voice", "reference"}:
            own["reference"] = {
                "audio": {"path": str(Path(arguments.reference).absolute())},
                "text": arguments.reference_text,
            }
        error = None if type(given) in (str, int) else f"`id` must be text or a whole number, not {given!r}"
        row = replace(row, fields={**shared, **own, "id": str(given)}, error=row.error or error)
        row = self._transcribing.as_request(row) if self._transcribing else row
        return replace(
            row, fields=with_params(row.fields, self._capabilities.listener_params(None, prompt=arguments.prompt))
        )

    def _pending(self) -> Iterator[InputRow]:
        """Yields the rows still to do, each with an id."""
        arguments = self._arguments
        lines: dict[int, int] = {}  # where each id was first seen
        self._skipped = self._outdated = 0
        for row in map(self._with_defaults, self._rows(self._layout)):
            try:
                file_name(id := row.fields["id"])
                if (first := lines.setdefault(key := id_key(id), row.line)) != row.line:
                    raise ValueError(f"line {first} has the same `id`, '{id}' (letter case aside)")
            except ValueError as error:
                yield replace(row, error=row.error or str(error))
                continue
            origin = self._folder.done.get(key)
            change = origin and self._change(row, origin)
            if (change or not origin) and (
                foreign := self._folder.foreign_file(id, self._audio_outputs, self._array_outputs)
            ):
                raise UsageError(f"{foreign} is not a result of this job. Choose another --out.")
            if origin and not arguments.resume:
                raise UsageError(
                    f"{self._folder.path} already has a result for '{id}'. "
                    "Pass --resume to skip what is done, or choose another --out."
                )
            if not origin or row.error or (change and arguments.redo_changed):
                yield row
            elif change:
                advice = "Pass --redo-changed, or give this one a new `id`."
                yield replace(row, error=f"'{id}' is done, but {change}. {advice}")
            else:
                self._skipped += 1
                self._outdated += origin.request not in (None, _digest(row.fields))
        self._unlisted = sum(key not in lines for key, origin in self._folder.done.items() if origin.request)

    def _change(self, row: InputRow, origin: Origin) -> str | None:
        """Returns why a stored result does not match this row, or None if it does."""
        if origin.request not in (None, *_digests(row)[: 1 if self._arguments.redo_changed else None]):
            return "for another request"
        if origin.graph and without_shared_fields(origin.graph) != without_shared_fields(self._provenance):
            return "by another graph"
        return None

    def _results(self, pipeline: Pipeline, pool: ThreadPoolExecutor) -> Iterator[Answer]:
        """Yields the results as they finish. A thread reads the rows, because standard input may block."""
        room = threading.Semaphore(1 if self._is_interactive else self._arguments.concurrency)
        ended: queue.SimpleQueue[Future[Answer] | int] = queue.SimpleQueue()
        faults: list[Exception] = []

        def read() -> None:
            count, rows = 0, self._pending()
            try:
                while room.acquire():
                    if self._is_interactive:
                        print("> ", end="", file=sys.stderr, flush=True)
                    if (row := next(rows, None)) is None:
                        return
                    pool.submit(self._answer, pipeline, row).add_done_callback(ended.put)
                    count += 1
            except Exception as error:
                faults.append(error)
            finally:
                ended.put(count)

        threading.Thread(target=read, daemon=True).start()
        reported, total = 0, None
        while reported != total:
            if isinstance(item := ended.get(), int):
                total = item
            else:
                yield item.result()
                reported += 1
                room.release()
        if faults:
            raise faults[0]

    def _answer(self, pipeline: Pipeline, row: InputRow) -> Answer:
        try:
            if row.error:
                raise RequestError(row.error)
            fields = copy.deepcopy(row.request(self._graph))
            read_files(fields, self._input.parent if self._input else Path())
        except (RequestError, RecursionError) as error:
            return row, Result(id=row.fields["id"]).fail(RequestError(str(error))), []
        attempts = []
        for result, attempt in self._attempts.make(fields, functools.partial(self._generate, pipeline, row)):
            self._trace.add(result)
            attempts.append(attempt)
        return row, result, attempts

    def _generate(self, pipeline: Pipeline, row: InputRow, fields: dict[str, Any]) -> Result:
        if self._transcribing:
            return self._transcribing.answer(pipeline, row, fields)
        usual = self._graph.default_outputs(fields.get("enter_at"))
        if not isinstance(named := fields.get("outputs", usual), list):
            return pipeline.generate_many([fields])[0]  # which says what is wrong
        added = [self._words] if self._words and self._words not in named else []
        if any(name in named for name in self._audio_outputs):  # no sound goes unchecked
            added += [name for name in usual if self._graph.outputs[name].payload is Verdict and name not in named]
        (result,) = pipeline.generate_many([fields | {"outputs": named + added}])
        if self._words in added:
            result.outputs.pop(self._words, None)  # they are for the subtitles, and not for the log
        return result

    def _report(self, row: InputRow, result: Result, attempts: list[Attempt]) -> bool:
        """Writes and shows a result. Returns False if the request failed."""
        extra: dict[str, Any] = (
            {"line": row.line, "request": None if row.error else _digest(row.fields)} if row.line else {}
        )
        extra |= {"graph": self._provenance} if self._provenance else {}
        extra |= {"earlier_ids": True} if row.is_plain and self._layout.earlier_ids else {}
        if attempts and (self._arguments.attempts or result.error_code in RETRIED):
            extra["attempts"] = attempts
        try:
            record = self._folder.write(result, **extra)
        except OSError as error:
            raise OSError(
                f"cannot write to {self._folder.path}: {error.strerror}. Finished results are intact"
                + (", and --resume will do the rest." if self._arguments.input else ".")
            ) from error
        where = f"{self._input or '<stdin>'}:{row.line}: " if row.line else ""
        for number, attempt in enumerate(attempts[:-1], 1):
            _log(f"warning: {where}attempt {number}: {attempt.error}")
        for warning in result.warnings:
            _log(f"warning: {where}{warning}")
        if result.finish_reason in ("length", "content_filter") and sys.stdout.isatty():  # a pipe gets the reason
            _log(f"warning: {where}stage '{result.ended_by}' cut this result short ({result.finish_reason})")
        if error_text := record["error"]:
            kept = f" (its audio is {self._folder.path / record['failed_audio']})" if "failed_audio" in record else ""
            _log(f"error: {where}{error_text}{kept}")
        if not sys.stdout.isatty():
            show(encode_record(record))
        elif not error_text:
            file = record["audio"] or record.get("transcript")
            sound = file and f"-> {self._folder.path / file}"
            others = [f"{name}: {value}" for name, value in record.get("outputs", {}).items()]
            text = "\n".join(filter(None, [*others, result.text, sound]))
            show("".join(character for character in text if character.isprintable() or character in "\n\t"))
        return not error_text


def _digests(row: InputRow) -> list[str]:
    """Returns the row's digest, and its digest in release 45456bc if that read the row differently."""
    earlier = [row.fields | {"text": row.earlier_text}] if row.earlier_text else []
    return [_digest(fields) for fields in (row.fields, *earlier)]


def _digest(fields: dict[str, Any]) -> str:
    """Tells a resumed run whether an id still stands for the same request."""
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:16]


def _log(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
