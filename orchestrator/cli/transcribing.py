"""What `run` does for a graph that only transcribes: each row is a file, and its progress is in seconds of sound."""

import contextlib
import itertools
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..driver.local_files import media_message
from ..driver.recording import parts_in
from ..errors import PipelineError
from ..graph.capabilities import Capabilities
from ..pipeline import Pipeline
from ..results import Result
from ..stages import RequestError
from ..stages.inputs.file_bytes import FileBytes
from .input_file import InputRow, with_params
from .output_folder import OutputFolder, id_key

_BAR = "{percentage:3.0f}%|{bar}| {n:.1f}/{total:.1f} minutes of sound [{elapsed}<{remaining}]"


class Transcribing:
    def __init__(self, graph: Capabilities) -> None:
        self._graph = graph
        self._lock = threading.Lock()
        self._bar: tqdm[Any] | None = None

    def rows(self, paths: list[str], folder: OutputFolder) -> Iterator[InputRow]:
        """Yields a row for each --audio. Its id is the file's name, with a number if that is taken."""
        taken: set[int] = set()
        for path in paths:
            stem = Path(path).stem.encode(errors="replace")[:60].decode(errors="ignore") or "sound"
            ids = (f"{stem}-{number}" if number > 1 else stem for number in itertools.count(1))
            free = (id for id in ids if id_key(id) not in taken and id_key(id) not in folder.done)
            taken.add(id_key(id := next(id for id in free if not folder.foreign_file(id, []))))
            yield InputRow(0, {"id": id, "messages": media_message(None, [path], [])})

    def as_request(self, row: InputRow) -> InputRow:
        """Takes a text by itself for a file's name, and gives `language` and `prompt` to the listener."""
        fields = dict(row.fields)
        if isinstance(path := fields.get("audio", fields.get("text")), str) and "messages" not in fields:
            fields = {name: value for name, value in fields.items() if name not in ("audio", "text")}
            fields["messages"] = media_message(None, [path], [])
        if not (row.error or "messages" in fields):
            return replace(row, error="it names no `audio` file")
        own = self._graph.listener_params(fields.pop("language", None), prompt=fields.pop("prompt", None))
        return replace(row, fields=with_params(fields, own))

    def answer(self, pipeline: Pipeline, row: InputRow, fields: dict[str, Any]) -> Result:
        """Runs a row's request, whose files have been opened. Its words and segments do not go into the log."""
        from ..stages.inputs.sounds import stated_seconds

        graph, text, words = self._graph, list[str](), []
        if fields.get("outputs") is not None or not graph.segments:
            return pipeline.generate_many([fields])[0]
        files = (sound.get("data") for sound in parts_in(fields.get("messages"), "input_audio").values())
        left = total = sum(stated_seconds(FileBytes.of(data)) for data in files if isinstance(data, bytes | FileBytes))
        self._progress(added=total)
        try:
            with pipeline.stream(fields | {"outputs": [graph.text, graph.segments]}) as stream:
                for event in stream:
                    if event.output == graph.text:
                        text.append(event.data)
                    else:
                        words += event.data.words
                        self._progress(heard=left - (left := min(left, max(0, total - event.data.end))))
        except (RequestError, PipelineError) as error:
            failed = Result(id=fields["id"], text="".join(text) or None).fail(error)
            for field, sound in parts_in(row.fields.get("messages"), "input_audio").items():
                failed.error = str(failed.error).replace(f"`{field}`", str(sound.get("path", f"`{field}`")))
            return failed
        finally:
            self._progress(heard=left)
        assert stream.result
        return replace(stream.result, text="".join(text), words=words)

    @contextlib.contextmanager
    def showing_progress(self) -> Iterator[None]:
        """Shows a bar once the work has taken a moment."""
        line = None if sys.stderr.isatty() else 0  # a log gets no codes that move the cursor
        with tqdm(total=1e-9, bar_format=_BAR, delay=2, mininterval=1, miniters=0, position=line) as self._bar:
            yield

    def _progress(self, *, added: float = 0, heard: float = 0) -> None:
        with self._lock:
            if self._bar is not None:
                total = self._bar.total = (self._bar.total or 0) + added / 60
                self._bar.update(min(heard / 60, total - self._bar.n))
