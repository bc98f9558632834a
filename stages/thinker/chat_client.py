"""A client of OpenAI's chat route: a job to a request body, and the streamed answer to journal entries."""

import asyncio
import base64
import contextlib
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any

import httpx2
import msgspec
from msgspec import Struct

from ..contract import FinishReason, Job
from ..errors import ErrorCode, Outage, RequestError
from ..inputs.formats import PICTURES, SOUNDS, blame_field, identify
from ..inputs.messages import Media, Turn
from ..inputs.tools import read_tools
from .turns import turns_of

REPLY_CHARACTERS = 1 << 18  # of one reply, with its calls. It is all that is read ahead.

_CONNECT_SECONDS = 10
_QUIET_SECONDS = 0.15  # after the end of a sentence. Many servers send nothing while the model writes a call.
_ERROR_BYTES = 2048
_ENDS_SENTENCE = re.compile(r"[^\W\d_][.!?]$")
_ABOUT_CONTEXT = re.compile(r"context[_ ](length|size|window)|maximum model length", re.IGNORECASE)
_REFUSES_REQUEST = (400, 413, 422)
_REASONS: dict[str, FinishReason] = {"length": "length", "content_filter": "content_filter"}
_UNSENT = ("ignore_eos", "lora", "stop_token_ids", "logprobs")


class Call(Struct, tag=True):
    id: str = ""
    name: str = ""
    arguments: str = ""


class Ending(Struct, tag=True):
    reason: FinishReason = "stop"
    warnings: list[str] = []
    prompt_tokens: int | None = None
    reply_tokens: int | None = None
    failure: tuple[ErrorCode, str] | None = None  # the reply broke off


Entry = str | Call | Ending | None  # None ends a spoken reply's text


class _Function(Struct):
    name: str | None = None
    arguments: str | None = None


class _CallDelta(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Delta(Struct):
    content: str | None = None
    refusal: str | None = None
    tool_calls: list[_CallDelta] | None = None


class _Choice(Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


def chat_body(job: Job, received: dict[str, list[Any]]) -> dict[str, Any]:
    """Only what was set is sent, since many servers refuse a field that they do not know."""
    request, params = job.request, job.params
    if request.token_ids is not None or request.prompt_embeds is not None:
        raise RequestError("`engine: openai` takes `text` or `messages`, not tokens or embeddings")
    for name in _UNSENT:
        if getattr(params, name) not in (None, False, []):
            raise RequestError(f"`{name}` needs a local engine, and the stage has `engine: openai`")
    body = {
        "messages": [_message(turn) for turn in turns_of(job, received)],
        "stream": True,
        "stream_options": {"include_usage": True},
        "stop": params.stop or None,
        "chat_template_kwargs": None if params.thinking is None else {"enable_thinking": params.thinking},
        "cache_salt": request.cache_salt,
    }
    body |= {name: getattr(params, name) for name in ("temperature", "top_p", "top_k", "repetition_penalty")}
    body["max_tokens"] = params.max_tokens
    read_tools(request)
    if request.tools:
        parallel = None if request.parallel_tool_calls else False
        body |= {"tools": request.tools, "tool_choice": request.tool_choice, "parallel_tool_calls": parallel}
    return {name: value for name, value in body.items() if value is not None}


def _message(turn: Turn) -> dict[str, Any]:
    plain = all(isinstance(part, str) for part in turn.parts)
    content = "".join(map(str, turn.parts)) if plain else [_part(part) for part in turn.parts]
    return {"role": turn.role, "content": (content or None) if turn.tool_calls else content, **turn.tool_fields()}


def _part(part: str | Media) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.kind == "video":
        url = f"data:video/{part.label or 'mp4'};base64,{base64.b64encode(part.data).decode()}"
        return {"type": "video_url", "video_url": {"url": url}}
    formats = SOUNDS if part.kind == "audio" else PICTURES
    with blame_field(part, formats):
        format, data = identify(part.data, part.label, formats).lower(), base64.b64encode(part.data).decode()
    if part.kind == "audio":
        return {"type": "input_audio", "input_audio": {"data": data, "format": format}}
    return {"type": "image_url", "image_url": {"url": f"data:image/{format};base64,{data}"}}


class ChatClient:
    def __init__(self, base_url: str, key: str | None, timeout: float) -> None:
        self._url, self._key, self._timeout = f"{base_url.rstrip('/')}/chat/completions", key, timeout
        self._http = httpx2.AsyncClient(
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=httpx2.Timeout(timeout, connect=min(timeout, _CONNECT_SECONDS)),
            limits=httpx2.Limits(max_connections=None),  # `limits.requests` bounds them
        )

    async def stream(self, body: dict[str, Any], *, spoken: bool) -> AsyncGenerator[Entry]:
        """It ends with an `Ending`, or raises `Outage` or `RequestError`. Closing it closes the connection."""
        try:
            async with self._http.stream("POST", self._url, json=body) as response:
                if not response.is_success:
                    raise await self._refusal(response)
                answer = _Answer(spoken)
                async with contextlib.aclosing(self._chunks(response)) as chunks:
                    async for chunk in chunks:
                        for entry in answer.read(chunk) if chunk else answer.pause():
                            yield entry
                for entry in answer.end():
                    yield entry
        except (httpx2.TimeoutException, TimeoutError):
            raise Outage(f"its `base_url` sent nothing for {self._timeout:g} s, its `timeout_seconds`") from None
        except (httpx2.HTTPError, msgspec.DecodeError) as error:
            raise Outage(f"its `base_url` failed: {type(error).__name__}: {self._quoted(str(error))}") from None

    async def _chunks(self, response: httpx2.Response) -> AsyncGenerator[_Chunk | None]:
        """None marks a quiet moment."""
        events: AsyncIterator[httpx2.ServerSentEvent] = aiter(httpx2.EventSource(response))
        while True:
            coming = asyncio.ensure_future(anext(events, None))
            try:
                if not (await asyncio.wait([coming], timeout=_QUIET_SECONDS))[0]:
                    yield None
                event = await asyncio.wait_for(coming, self._timeout)  # comments keep the socket's own timeout away
            finally:
                coming.cancel()
                await asyncio.wait([coming])
            if event is None or event.data.strip() == "[DONE]":
                return
            if event.data:
                if (chunk := msgspec.json.decode(event.data, type=_Chunk)).error:
                    raise Outage(f"its `base_url` sent an error: {self._quoted(str(chunk.error))}")
                yield chunk

    async def _refusal(self, response: httpx2.Response) -> Exception:
        said = (await anext(response.aiter_bytes(_ERROR_BYTES), b"")).decode(errors="replace")
        if response.status_code in (401, 403):  # such a body may quote a part of the key
            return Outage(f"its `base_url` answered {response.status_code}. Check `api_key_env`.")
        message = f"its `base_url` answered {response.status_code}: {self._quoted(said)}"
        if response.status_code not in _REFUSES_REQUEST:
            return Outage(message)
        if _ABOUT_CONTEXT.search(said):
            too_long = f"the prompt is longer than the model's context: {message}"
            return RequestError(too_long, code=ErrorCode.CONTEXT_LENGTH_EXCEEDED)
        return RequestError(message)

    def _quoted(self, text: str) -> str:
        return " ".join((text.replace(self._key, "KEY") if self._key else text).split())[:500]


class _Answer:
    def __init__(self, spoken: bool) -> None:
        self._spoken, self._ending, self._finished = spoken, Ending(), False
        self._calls: dict[int | str | None, Call] = {}
        self._characters = 0
        self._tail = ""  # of the text
        self._spaced = False  # a space was sent before it came

    def read(self, chunk: _Chunk) -> Iterator[Entry]:
        if chunk.usage:
            self._ending.prompt_tokens = chunk.usage.prompt_tokens
            self._ending.reply_tokens = chunk.usage.completion_tokens
        for choice in (chunk.choices or [])[:1]:
            delta = choice.delta or _Delta()
            yield from self._text(delta.content or delta.refusal or "")
            for call in delta.tool_calls or ():
                if self._spoken and not self._calls:
                    yield None
                self._add(call)
            if choice.finish_reason:
                self._finished = True
                self._ending.reason = _REASONS.get(choice.finish_reason, "stop")

    def pause(self) -> Iterator[Entry]:
        """A voice holds the last word of a sentence until a space follows it."""
        if self._spoken and not self._calls and not self._finished and _ENDS_SENTENCE.search(self._tail):
            self._tail, self._spaced = " ", True
            yield " "

    def end(self) -> Iterator[Entry]:
        if not self._finished:
            raise Outage("its `base_url` ended the stream with no `finish_reason`")
        if self._ending.reason == "stop":
            yield from (Call(call.id, call.name, call.arguments or "{}") for call in self._calls.values())
        elif self._calls:
            self._ending.warnings.append("a tool call was left out, since it was cut short")
        yield self._ending

    def _text(self, text: str) -> Iterator[str]:
        self._count(text)
        if text and self._spaced:
            text, self._spaced = text.removeprefix(" "), False
        if self._spoken and self._calls:
            self._ending.warnings = (
                ["the text after a tool call was left out"] if text.strip() else self._ending.warnings
            )
        elif text:
            self._tail = (self._tail + text)[-2:]
            yield text

    def _add(self, delta: _CallDelta) -> None:
        # Some servers give no index, and some give 0 to every call.
        function, last = delta.function or _Function(), self._calls.get(delta.index)
        if last and delta.id and last.id not in ("", delta.id):
            self._calls = {last.id if at == delta.index else at: call for at, call in self._calls.items()}
        call = self._calls.setdefault(delta.index, Call())
        self._count(f"{delta.id}{function.name}{function.arguments}")
        call.id, call.name = delta.id or call.id, function.name or call.name
        call.arguments += function.arguments or ""

    def _count(self, text: str) -> None:
        self._characters += len(text)
        if self._characters > REPLY_CHARACTERS:
            raise Outage(f"its `base_url` sent more than {REPLY_CHARACTERS:,} characters")
