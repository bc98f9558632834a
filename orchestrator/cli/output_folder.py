"""A batch run's output folder: ID.wav, or ID in another audio format, for each request, and a line in results.jsonl.

A transcript is ID.txt. Subtitles are ID.srt or ID.vtt. A further audio output is ID~OUTPUT.wav. No id makes such a
name, since `~` in an id is escaped. An output that holds arrays is ID~OUTPUT.npy or ID~OUTPUT.npz.
The last sound of a request that was cut, stuck or rejected is failed/ID.wav. It stays as long as its line does.

The line is written after the sounds, so a request is done exactly when its line is there and has no error. Until
then, a mark says that each sound is ours, so that a resumed run replaces no file but its own.

A request that is done again keeps its old result until the new one is in hand. Its mark holds the new digest. If the
last line for that id has another, the sound may be of either request, and so neither is done.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote

import msgspec
from msgspec.structs import asdict

from ..audio.encoding import encode_file
from ..audio.subtitles import format_subtitles
from ..errors import UsageError
from ..files.writing import atomic_write
from ..results import Result
from ..stages import Audio, Embedding, ErrorCode
from .array_files import ARRAY_FORMATS, Arrays
from .attempts import RETRIED

_NAME_BYTES = 200
_FAILED = "failed"


def file_name(id: str, output: str | None = None, audio_format: str = "wav") -> str:
    """Returns a name that is unique to the id, and is neither a path nor hidden. Raises ValueError."""
    if len((name := _escaped(id)).encode()) > _NAME_BYTES:
        raise ValueError(f"`id` must make a file name of at most {_NAME_BYTES} bytes")
    return f"{name}.{audio_format}" if output is None else f"{name}~{_escaped(output)}.{audio_format}"


def _escaped(name: str) -> str:
    return re.sub(r"^[.-]|[^\w .,()+=@-]", lambda bad: "".join(f"%{byte:02X}" for byte in bad[0].encode()), name)


def id_key(id: str) -> int:
    """Returns a small key that is equal for ids which some file system would treat as one name."""
    folded = unicodedata.normalize("NFC", id).casefold().encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(folded, digest_size=12).digest())


class Origin(NamedTuple):
    """What a result was made from."""

    request: str | None  # a digest of the row's fields. A request from the command line has none.
    graph: dict[str, str] | None  # as `provenance` gives it. Release 45456bc recorded none.

    @classmethod
    def of(cls, record: dict[str, Any]) -> "Origin":
        return cls(record.get("request"), record.get("graph"))

    @property
    def digest(self) -> str:
        return " ".join([self.request or "", *(self.graph or {}).values()])


class OutputFolder:
    def __init__(
        self,
        path: Path,
        *,
        exclusive: bool,
        audio_format: str = "wav",
        subtitles: Literal["srt", "vtt"] | None = None,
        texts: bool = False,
    ) -> None:
        self._subtitles, self._texts = subtitles, texts
        self.path, self._log, self._format = path, path / "results.jsonl", audio_format
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(path, os.O_RDONLY)
            if not os.access(path, os.W_OK):
                raise PermissionError("it is read-only")
        except OSError as error:
            raise UsageError(f"--out {path} cannot be used as a folder: {error}") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_NB | (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH))
        except BlockingIOError:
            self.close()
            raise UsageError(f"another run is writing to {path}. Wait for it, or choose another --out.") from None
        except OSError:
            pass  # some network file systems have no locks
        self.done: dict[int, Origin] = {}  # by its id's key
        self.graphs: dict[str, dict[str, str]] = {}  # the distinct graphs that made the results
        self.audio_formats: set[str] = set()  # the formats of the stored results
        self.subtitle_formats: set[str] = set()  # "" stands for a result without subtitles
        # Passages are numbered as release 45456bc did. Later lines say so, since they may replace all of its own.
        self.has_earlier_ids = False
        self._owned: set[int] = set()  # the hashes of the results' file names
        for _, record in self._records():
            self._note(record)
        for mark in path.glob(".*.pending") if exclusive else ():
            origin, new_digest = self.done.get(key := _marked_key(mark)), mark.read_text()
            if origin and new_digest not in ("", origin.digest):
                del self.done[key]
        self._replaced: dict[int, str] = {}  # the new digests

    def _note(self, record: dict[str, Any]) -> None:
        """Notes a stored line's files, and what it was made from."""
        if record["error"]:
            self._owned.add(hash(record.get("failed_audio")))
            return
        graph = record.get("graph") and self.graphs.setdefault(json.dumps(record["graph"]), record["graph"])
        self.done[id_key(record["id"])] = Origin(record.get("request"), graph)
        self.has_earlier_ids |= bool(record.get("earlier_ids") or (record.get("request") and not graph))
        audio, subtitles, transcript = (record.get(key) or "" for key in ("audio", "subtitles", "transcript"))
        if record.get("request") and audio:
            self.audio_formats.add(audio.rpartition(".")[2])
        if record.get("request") and (audio or transcript):
            self.subtitle_formats.add(subtitles.rpartition(".")[2])
        outputs = record.get("outputs", {}).values()
        others = (output.get("file") if isinstance(output, dict) else output for output in outputs)
        self._owned.update(hash(name) for name in (audio, subtitles, transcript, *others) if isinstance(name, str))

    def forget_unfinished(self) -> None:
        """Drops what a resumed run will do again: failed requests, a line that was cut off, and partial files."""
        for partial in self.path.glob(".*.partial"):
            partial.unlink()
        self._remove_failed_audio()
        if self._log.exists():
            self._keep(lambda key, record: not record["error"] and self.done.get(key) == Origin.of(record))
        for mark in self.path.glob(".*.pending"):
            if _marked_key(mark) not in self.done:
                mark.with_name(mark.stem[1:]).unlink(missing_ok=True)
            mark.unlink()

    def _remove_failed_audio(self) -> None:
        folder = self.path / _FAILED
        sounds = [path for path in folder.glob("[!.]*") if self._is_ours(f"{_FAILED}/{path.name}")]
        for path in (ours := [*sounds, *folder.glob(".*.pending"), *folder.glob(".*.partial")]):
            path.unlink()
        self._owned -= {hash(f"{_FAILED}/{path.name}") for path in sounds}
        if ours and not any(folder.iterdir()):
            folder.rmdir()

    def forget_replaced(self) -> None:
        """Drops the earlier line of each request that was done again."""
        if replaced := self._replaced:
            self._keep(lambda key, record: key not in replaced or replaced[key] == Origin.of(record).digest)

    def _keep(self, wanted: Callable[[int, dict[str, Any]], bool]) -> None:
        with atomic_write(self._log) as file:
            file.writelines(line for line, record in self._records() if wanted(id_key(record["id"]), record))

    def foreign_file(self, id: str, outputs: list[str], array_outputs: Iterable[str] = ()) -> Path | None:
        """Returns a file that is not ours, and that this request's subtitles, audio outputs or arrays could replace."""
        names = [file_name(id, output, "txt" if self._texts else self._format) for output in (None, *outputs)]
        names += [file_name(id, output, format) for output in array_outputs for format in ARRAY_FORMATS]
        names += [file_name(id, None, self._subtitles)] if self._subtitles else []
        names += [self._failed_name(id)] if outputs else []
        present = (name for name in names if os.path.lexists(self.path / name))
        return next((self.path / name for name in present if not self._is_ours(name)), None)

    def _is_ours(self, name: str) -> bool:
        return hash(name) in self._owned or _pending_marker(self.path / name).exists()

    def _failed_name(self, id: str) -> str:
        return f"{_FAILED}/{file_name(id, None, self._format)}"

    def write(self, result: Result, **extra: Any) -> dict[str, Any]:
        """Writes a result's files and line. On OSError it removes them, unless it had begun to replace older ones."""
        sounds = {} if result.error else _sounds(result)
        contents: dict[str, Audio | Arrays | str] = {
            file_name(result.id, output, self._format): sound for output, sound in sounds.items()
        }
        files: dict[str | None, str | None] = dict(zip(sounds, contents, strict=True))
        record = {
            "id": result.id,
            "text": result.text,
            "finish_reason": result.finish_reason,
            "error": result.error,
            "error_code": result.error_code,
            "ended_by": result.ended_by,
            "seed": result.seed,
            "timings": {name: round(seconds, 4) for name, seconds in result.timings.items()},
            "audio": files.get(None),
            "duration": round(result.duration or 0, 4) if None in files else None,
            "sample_rate": result.sample_rate if None in files else None,
            **({"warnings": result.warnings} if result.warnings else {}),
            **_as_json(extra),
        }
        try:
            for output, value in result.outputs.items():
                if output not in result.sample_rates and (arrays := Arrays.of(value)):
                    files[output] = None
                    if not result.error:
                        files[output] = name = file_name(result.id, output, arrays.format)
                        contents[name] = arrays
            record |= {"outputs": others} if (others := _other_outputs(result, files)) else {}
        except (TypeError, ValueError, RecursionError) as error:
            record |= {"finish_reason": "error", "error": f"an output cannot be saved: {error}"}
            record |= {"error_code": ErrorCode.OUTPUT_FAILED, "ended_by": None}
            record |= dict.fromkeys(("audio", "duration", "sample_rate"))
            contents = {}
        if result.error_code in RETRIED and result.duration:
            record["failed_audio"] = self._failed_name(result.id)
            contents[record["failed_audio"]] = _sounds(result)[None]
        if self._texts and not record["error"]:
            record["transcript"] = file_name(result.id, None, "txt")
            contents[record["transcript"]] = f"{result.text}\n" if result.text else ""
        if self._subtitles and not record["error"]:
            record["subtitles"] = file_name(result.id, None, self._subtitles)
            contents[record["subtitles"]] = format_subtitles(result.words or [], self._subtitles)
        replaces = not record["error"] and id_key(result.id) in self.done
        self._commit(contents, encode_record(record), Origin.of(record).digest if replaces else "")
        if replaces:
            self._replaced[id_key(result.id)] = Origin.of(record).digest
        return record

    def _commit(self, contents: dict[str, Audio | Arrays | str], line: str, replacing: str) -> None:
        paths = [self.path / name for name in contents]
        marked: list[Path] = []
        try:
            with contextlib.ExitStack() as files:  # none takes its place before all are written
                for path, content in zip(paths, contents.values(), strict=True):
                    file = files.enter_context(atomic_write(path))
                    if isinstance(content, str):
                        file.write(content.encode())
                    elif isinstance(content, Arrays):
                        content.write(file)
                    else:
                        encode_file(file, path.suffix, content.samples, content.sample_rate)
                    file.flush()
                for path in paths:
                    marked.append(path)
                    _pending_marker(path).write_text(replacing)
            self._append(line)
        except OSError:
            for path in () if replacing else marked:
                path.unlink(missing_ok=True)
                _pending_marker(path).unlink(missing_ok=True)
            raise
        for path in paths:
            _pending_marker(path).unlink()

    def close(self) -> None:
        os.close(self._lock)

    def _append(self, line: str) -> None:
        with self._log.open("ab+", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            cut_off = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            data = memoryview(f"{chr(10) if cut_off else ''}{line}\n".encode())
            try:
                while data:
                    data = data[file.write(data) :]
                os.fsync(file.fileno())
            except OSError:
                file.truncate(size)
                raise

    def _records(self) -> Iterator[tuple[bytes, dict[str, Any]]]:
        with contextlib.suppress(FileNotFoundError), self._log.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    record = json.loads(line)
                except ValueError:
                    if not line.strip() or line.startswith(b'{"id": '[: len(line.rstrip())]):  # cut off by a crash
                        continue
                    record = None
                if not isinstance(record, dict) or not isinstance(record.get("id"), str) or "error" not in record:
                    raise UsageError(f"{self._log}:{number} is not a result of this program. Choose another --out.")
                yield line.rstrip() + b"\n", record


def _pending_marker(sound: Path) -> Path:
    return sound.with_name(f".{sound.name}.pending")


def _marked_key(mark: Path) -> int:
    return id_key(unquote(mark.stem[1:].rpartition(".")[0].partition("~")[0]))


def encode_record(record: dict[str, Any]) -> str:
    """Returns one line of JSON. It escapes the characters that some readers take for line ends."""
    text = json.dumps(record, ensure_ascii=False)
    return re.sub("[\x85\u2028\u2029\ud800-\udfff]", lambda found: f"\\u{ord(found[0]):04x}", text)


def _sounds(result: Result) -> dict[str | None, Audio]:
    """Returns each audio output by name. The key of `result.audio` is None."""
    return {
        None if result.outputs[name] is result.audio else name: Audio(result.outputs[name], rate)
        for name, rate in result.sample_rates.items()
    }


def _other_outputs(result: Result, files: dict[str | None, str | None]) -> dict[str, Any]:
    """Returns the other outputs as JSON values. One with a file is its name, or None if the request failed."""
    shown = (result.text, result.audio)
    others = {name: value for name, value in result.outputs.items() if not any(value is main for main in shown)}
    for name in others.keys() & (result.sample_rates.keys() | files.keys()):
        is_vector = isinstance(others[name], Embedding)  # which is short enough to stand in the line too
        others[name] = asdict(others[name]) | {"file": files[name]} if is_vector else files.get(name)
    return _as_json(others)


def _as_json(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the values as they come back from JSON, in which NaN is null."""
    plain: dict[str, Any] = json.loads(msgspec.json.encode(values, enc_hook=lambda tensor: tensor.tolist()))
    return plain
