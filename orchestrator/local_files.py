"""Reads the local files that a request names. Only the caller's own process does this, never a stage."""

import os
from pathlib import Path
from typing import Any

from .stages import RequestError
from .stages.chat import MEDIA_BYTES


def media_message(text: str | None, audio: list[str], images: list[str]) -> list[dict[str, Any]]:
    """`messages` for one user turn with these files."""
    parts: list[Any] = [{"type": "input_audio", "input_audio": {"path": path}} for path in audio]
    parts += [{"type": "image_url", "image_url": {"path": path}} for path in images]
    return [{"role": "user", "content": parts + ([{"type": "text", "text": text}] if text else [])}]


def read_files(fields: dict[str, Any], folder: Path) -> None:
    """Replace each path in a request with what the file holds, in place. What is malformed is left for later checks."""
    messages = fields.get("messages")
    for index, message in enumerate(messages if isinstance(messages, list) else []):
        content = message.get("content") if isinstance(message, dict) else None
        for position, part in enumerate(content if isinstance(content, list) else []):
            field = f"messages[{index}].content[{position}]"
            match part:
                case {"input_audio": {"path": str() | os.PathLike()} as audio}:
                    audio["data"] = _read(folder, audio.pop("path"), field, MEDIA_BYTES)
                case {"image_url": {"path": str() | os.PathLike()} as image}:
                    image["url"] = _read(folder, image.pop("path"), field, MEDIA_BYTES)


def _read(folder: Path, name: str | os.PathLike[str], field: str, limit: int) -> bytes:
    try:
        path = folder / Path(name).expanduser()
        if not path.is_file():
            raise RequestError(f"`{field}`: there is no file {path}")
        if path.stat().st_size > limit:
            raise RequestError(f"`{field}`: {path} is larger than {limit >> 20} MiB")
        return path.read_bytes()
    except (OSError, RuntimeError) as error:
        raise RequestError(f"`{field}`: {name} cannot be read: {error}") from None
