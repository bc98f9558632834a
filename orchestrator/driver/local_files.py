"""Reads the local files that a request names. Only the caller's own process does this, never a stage."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..stages import RequestError
from ..stages.inputs.file_bytes import FileBytes
from ..stages.inputs.messages import MEDIA_BYTES
from ..stages.inputs.tensor_files import SUFFIXES, read_tensor
from ..transport.wire import MESSAGE_LIMIT
from .recording import SMALL_SOUND, parts_in

_LONGEST_PATH = 1024  # a longer text is base64: no clip is so small


def media_message(
    text: str | None, audio: list[str], images: list[str], videos: Sequence[str] = ()
) -> list[dict[str, Any]]:
    """Returns `messages` for one user turn with these files."""
    parts: list[Any] = [{"type": "input_audio", "input_audio": {"path": path}} for path in audio]
    parts += [{"type": "image_url", "image_url": {"path": path}} for path in images]
    parts += [{"type": "video_url", "video_url": {"path": path}} for path in videos]
    return [{"role": "user", "content": parts + ([{"type": "text", "text": text}] if text else [])}]


def read_files(fields: dict[str, Any], folder: Path) -> None:
    """Replace each path in a request with what the file holds, in place. What is malformed is left for later checks."""
    if isinstance(path := fields.get("prompt_embeds"), str | os.PathLike):
        fields["prompt_embeds"] = _tensor(folder, path, "prompt_embeds")
    extras = fields.get("additional_information")
    for name, path in extras.items() if isinstance(extras, dict) else ():
        if isinstance(path, str | os.PathLike):
            fields["additional_information"][name] = _tensor(folder, path, f"additional_information.{name}")
    clips: Any = fields.get("reference")
    for clip in clips if isinstance(clips, list) else [clips]:
        match clip:
            case {"audio": {"path": str() | os.PathLike()}}:
                clip["audio"]["data"] = _read(folder, clip["audio"].pop("path"), "reference.audio", MEDIA_BYTES)
            case {"audio": str() | os.PathLike() as path} if len(os.fspath(path)) <= _LONGEST_PATH:
                clip["audio"] = _read(folder, path, "reference.audio", MEDIA_BYTES)
    for field, sound in parts_in(fields.get("messages"), "input_audio").items():
        if isinstance(sound.get("path"), str | os.PathLike):
            sound["data"] = _open(folder, sound.pop("path"), field)
    for field, seen in parts_in(fields.get("messages"), "image_url", "video_url").items():
        if isinstance(seen.get("path"), str | os.PathLike):
            seen["url"] = _read(folder, seen.pop("path"), field, MEDIA_BYTES)


def _tensor(folder: Path, name: str | os.PathLike[str], field: str) -> Any:
    if (suffix := Path(name).suffix.lower()) not in SUFFIXES:
        raise RequestError(f"`{field}` must be a tensor, a list, or the path of a {' or '.join(SUFFIXES)} file")
    return read_tensor(_read(folder, name, field, MESSAGE_LIMIT), suffix, field)


def _read(folder: Path, name: str | os.PathLike[str], field: str, limit: int) -> bytes:
    with _found(folder, name, field) as path:
        if path.stat().st_size > limit:
            raise RequestError(f"`{field}`: {path} is larger than {limit >> 20} MiB")
        return path.read_bytes()


def _open(folder: Path, name: str | os.PathLike[str], field: str) -> bytes | FileBytes:
    """Leaves a large sound on the disk, since the listener may take it as a stream."""
    with _found(folder, name, field) as path, path.open("rb") as file:
        return file.read() if path.stat().st_size <= SMALL_SOUND else FileBytes.open(file.fileno())


@contextmanager
def _found(folder: Path, name: str | os.PathLike[str], field: str) -> Iterator[Path]:
    try:
        if not (path := folder / Path(name).expanduser()).is_file():
            raise RequestError(f"`{field}`: there is no file {path}")
        yield path
    except (OSError, RuntimeError, UnicodeError) as error:
        raise RequestError(f"`{field}`: {name} cannot be read: {error}") from None
