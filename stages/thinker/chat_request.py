"""Builds a chat completions request from a job. chat_dialect.py then adapts it to the server."""

import base64
from dataclasses import dataclass
from typing import Any

from ..contract import Job
from ..errors import RequestError
from ..inputs.formats import PICTURES, SOUNDS, blame_field, identify
from ..inputs.messages import Media, Turn
from ..inputs.tools import read_tools
from .turns import stricter_forms, turns_of

_SENT = ("temperature", "top_p", "top_k", "repetition_penalty", "max_tokens")
_UNSENT: dict[str, object] = {"ignore_eos": False, "lora": None, "stop_token_ids": [], "logprobs": None}  # defaults


@dataclass(frozen=True)
class ChatRequest:
    turns: list[Turn]
    fields: dict[str, Any]  # only what was set, since many servers refuse a field that they do not know
    spoken: bool
    thinking: bool | None
    call_id: str | None = None

    @classmethod
    def of(cls, job: Job, received: dict[str, list[Any]]) -> "ChatRequest":
        request, params = job.request, job.params
        if request.token_ids is not None or request.prompt_embeds is not None:
            raise RequestError("`engine: openai` takes `text` or `messages`, not tokens or embeddings")
        for name, default in _UNSENT.items():
            if getattr(params, name) != default:
                raise RequestError(f"`{name}` needs a local engine, and the stage has `engine: openai`")
        fields = {"stream": True, "stream_options": {"include_usage": True}, "stop": params.stop or None}
        fields |= {"cache_salt": request.cache_salt} | {name: getattr(params, name) for name in _SENT}
        read_tools(request)
        if request.tools:
            parallel = None if request.parallel_tool_calls else False
            fields |= {"tools": request.tools, "tool_choice": request.tool_choice, "parallel_tool_calls": parallel}
        fields = {name: value for name, value in fields.items() if value is not None}
        return cls(turns_of(job, received), fields, "text" in job.spoken, params.thinking, params.call_id)

    def messages(self, strictness: int = 0) -> list[dict[str, Any]]:
        """`strictness` picks one of `stricter_forms`, and 0 is the turns as they were given."""
        return [_message(turn) for turn in (stricter_forms(self.turns)[strictness - 1] if strictness else self.turns)]


def _message(turn: Turn) -> dict[str, Any]:
    message = turn.message(_media_part)
    return message | {"content": None} if turn.tool_calls and not message["content"] else message


def _media_part(part: Media) -> dict[str, Any]:
    if part.kind == "video":
        url = f"data:video/{part.label or 'mp4'};base64,{base64.b64encode(part.data).decode()}"
        return {"type": "video_url", "video_url": {"url": url}}
    formats = SOUNDS if part.kind == "audio" else PICTURES
    with blame_field(part, formats):
        format, data = identify(part.content, part.label, formats).lower(), base64.b64encode(part.data).decode()
    if part.kind == "audio":
        return {"type": "input_audio", "input_audio": {"data": data, "format": format}}
    return {"type": "image_url", "image_url": {"url": f"data:image/{format};base64,{data}"}}
