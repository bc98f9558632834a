"""Reads a request's `messages`, which are as in OpenAI's chat API. It opens no file and fetches no URL."""

import binascii
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from ..errors import RequestError, suggest
from ..payloads import ToolCall

MEDIA_BYTES = 32 << 20
MEDIA_ITEMS = 32

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_PARTS = {  # what a part of each type must hold
    "text": "`text`",
    "input_audio": '`input_audio`: {"data": BASE64, "format": "wav"}',
    "image_url": '`image_url`: {"url": "data:image/png;base64,..."}',
    "video_url": '`video_url`: {"url": "data:video/mp4;base64,..."}',
}


@dataclass(frozen=True)
class Media:
    """A sound, a picture or a video, still encoded."""

    kind: Literal["audio", "image", "video"]
    data: bytes  # empty for a recording that the driver streams to the listener
    label: str | None  # the format that the caller says it has, such as "wav" or "png"
    field: str  # where in the request it stands, for errors

    @property
    def content(self) -> bytes:
        """Returns the data, for a reader that needs all of it."""
        if not self.data:
            raise RequestError(f"`{self.field}` is larger than {MEDIA_BYTES >> 20} MiB, which only a listener takes")
        return self.data


@dataclass(frozen=True)
class Turn:
    role: str
    parts: list[str | Media]
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None  # of the call that it answers

    @property
    def characters(self) -> int:
        texts = [self.role, self.tool_call_id or "", *(part for part in self.parts if isinstance(part, str))]
        return sum(map(len, texts)) + sum(len(call.id + call.name + call.arguments) for call in self.tool_calls)

    def message(self, media_part: Callable[[Media], dict[str, Any]]) -> dict[str, Any]:
        """Returns the turn as a chat message. Its `content` is one text, unless the turn has media."""
        parts = [{"type": "text", "text": part} if isinstance(part, str) else media_part(part) for part in self.parts]
        message = {"role": self.role, "content": parts if media_in([self]) else "".join(map(str, self.parts))}
        if self.tool_calls:
            return message | {"tool_calls": [call_field(call) for call in self.tool_calls]}
        return message | {"tool_call_id": self.tool_call_id} if self.tool_call_id else message


def call_field(call: ToolCall) -> dict[str, Any]:
    field = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return field | {"extra_content": call.extra_content} if call.extra_content else field


def read_turns(messages: list[dict[str, Any]]) -> list[Turn]:
    if not messages:
        raise RequestError("`messages` is empty")
    turns = [_turn(message, f"messages[{index}]") for index, message in enumerate(messages)]
    if len(media_in(turns)) > MEDIA_ITEMS:
        raise RequestError(f"`messages` may hold at most {MEDIA_ITEMS} sounds, pictures and videos")
    return turns


def media_in(turns: list[Turn]) -> list[Media]:
    return [part for turn in turns for part in turn.parts if isinstance(part, Media)]


def _turn(message: dict[str, Any], field: str) -> Turn:
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role not in _ROLES:
        raise RequestError(f"`{field}.role` cannot be {role!r}. {suggest(role, _ROLES)}")
    given, answered = message.get("tool_calls") or [], message.get("tool_call_id")
    if not isinstance(given, list):
        raise RequestError(f"`{field}.tool_calls` must be a list")
    calls = tuple(_call(call, f"{field}.tool_calls[{index}]") for index, call in enumerate(given))
    if content is None and role in ("assistant", "tool"):
        content = ""
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise RequestError(f"`{field}.content` must be text or a list of parts")
    parts = [_part(part, f"{field}.content[{index}]") for index, part in enumerate(content)]
    return Turn(_ROLES[role], parts, calls, answered if isinstance(answered, str) else None)


def _call(call: Any, field: str) -> ToolCall:
    if isinstance(call, ToolCall):
        return call
    match call.get("function", call) if isinstance(call, dict) else None:
        case {"name": str(name), "arguments": str() | dict() as given}:
            arguments, extra = given if isinstance(given, str) else json.dumps(given), call.get("extra_content")
            return ToolCall(str(call.get("id", "")), name, arguments, extra if isinstance(extra, dict) else None)
    raise RequestError(f'`{field}` must be {{"id": ID, "function": {{"name": NAME, "arguments": JSON}}}}')


def _part(part: Any, field: str) -> str | Media:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "input_audio", "input_audio": {"data": str() | bytes() as data} as audio}:
            return read_media("audio", data, audio.get("format"), field)
        case {"type": "input_audio", "input_audio": {"streamed": True}}:
            return Media("audio", b"", None, field)
        case {"type": "image_url", "image_url": {"url": str() | bytes() as url} | (str() | bytes() as url)}:
            return read_media("image", url, None, field)
        case {"type": "video_url", "video_url": {"url": str() | bytes() as url} | (str() | bytes() as url)}:
            return read_media("video", url, None, field)
        case {"type": str(kind)} if kind in _PARTS:
            raise RequestError(f"`{field}` needs {_PARTS[kind]}")
        case {"type": kind}:
            raise RequestError(f"`{field}.type` cannot be {kind!r}. {suggest(kind, _PARTS)}")
    raise RequestError(f"`{field}` must be an object with a `type`: {', '.join(_PARTS)}")


def read_media(kind: Literal["audio", "image", "video"], data: str | bytes, label: object, field: str) -> Media:
    too_large = RequestError(f"`{field}` is larger than {MEDIA_BYTES >> 20} MiB")
    if isinstance(data, str):
        if len(data) > MEDIA_BYTES * 3 // 2:
            raise too_large
        if data.startswith("data:"):
            header, _, data = data.removeprefix("data:").partition(",")
            family, _, subtype = header.partition(";")[0].partition("/")
            if family == "video" != kind:
                raise RequestError(f"`{field}` is a video: send it as `video_url`")
            label = label or (subtype if family == kind else None)
        elif "://" in data[:16]:
            raise RequestError(f"`{field}`: URLs are not fetched. Send the file's bytes as base64.")
        try:
            text = "".join(data.split()).replace("-", "+").replace("_", "/")
            data = binascii.a2b_base64(text + "=" * (-len(text) % 4), strict_mode=True)
        except ValueError as error:
            raise RequestError(f"`{field}` is not base64: {error}") from None
    if len(data) > MEDIA_BYTES:
        raise too_large
    if not data:
        raise RequestError(f"`{field}` is empty")
    return Media(kind, data, str(label).lower() if label else None, field)
