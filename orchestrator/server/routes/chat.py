"""POST /v1/chat/completions."""

import asyncio
import time
from collections import defaultdict
from typing import Any

import msgspec
from fastapi import APIRouter
from msgspec.structs import replace

from ...audio.encoding import AudioEncoder
from ...graph.capabilities import CHAT
from ...results import Result
from ...stages import ToolCall
from ...stages.errors import suggest
from ...stages.inputs.messages import call_field, media_in, read_turns
from ..api_errors import ApiError
from ..bodies import BodyRoute
from ..caller import new_id, request_id
from ..host import HostParam, Suits
from ..model import check_rate
from ..response import JSON, SSE, GraphResponse, Pieces, event, media_types
from ..schemas import ChatBody, ChatMessage, voice_name
from ..service import REMEMBERED, TRANSCRIPT_SECONDS, Service
from ..whole_audio import WholeAudio

router = APIRouter(route_class=BodyRoute)


@router.post(CHAT, responses=media_types(JSON, SSE))
async def create_chat_completion(host: HostParam, body: ChatBody) -> GraphResponse:
    speaks = "audio" in body.modalities
    service = await host.choose(CHAT, body.model, suits_chat(body))
    model = service.model
    if name := body.unsupported():
        raise ApiError(f"`{name}` is not supported. Leave it out.", name, code="unsupported_parameter")
    if body.tools and model.thinker:
        await service.describe([model.thinker])
    offers_tools = bool(body.tools) and model.takes_tools
    if body.tools and not offers_tools and body.tool_choice != "none":
        message = (
            f"'{model.name}' takes no `tools`: its model's chat template ignores them, or writes calls in a "
            "form other than Qwen's. Leave them out, or use a model such as Qwen3, or `engine: openai`."
        )
        raise ApiError(message, "tools", code="unsupported_parameter")
    if speaks and not model.audio:
        message = f"'{model.name}' makes no audio. Serve a graph that does, such as voice_chat or qwen3_omni."
        raise ApiError(message, "modalities")
    for name in body.extra_outputs:
        if name not in model.other_texts:
            raise ApiError(f"there is no extra output {name!r}. {suggest(name, model.other_texts)}", "extra_outputs")
    format = (body.audio.format or ("pcm16" if body.stream else "wav")).removesuffix("16")
    if speaks:
        check_rate(format, body.audio.sample_rate, "audio.sample_rate")
        model.check_words(body.word_timestamps, bool(model.words))
    sampling = {
        "max_tokens": body.max_completion_tokens or body.max_tokens,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "stop": body.stop,
        "thinking": body.chat_template_kwargs.enable_thinking,
    }
    messages = _messages(service, body.messages)
    spoken = [model.audio, *[model.words] * body.word_timestamps] if speaks else []
    id = request_id()
    request = {
        "id": id,
        **({"messages": messages} if model.takes_messages else {"text": _last_text(messages)}),
        "voice": model.voice(voice_name(body.audio.voice), "audio.voice") if speaks else None,
        **(body.model_dump(include={"tools", "tool_choice", "parallel_tool_calls"}) if offers_tools else {}),
        "language": body.language,
        "seed": body.unsigned_seed,
        "cache_salt": body.cache_salt,
        "outputs": [model.text, *spoken, *body.extra_outputs],
        "params": model.params(body.params, sampling),
    }
    completion = _Completion(service, request, (format, body.audio.sample_rate) if speaks else None)
    if body.stream:
        return GraphResponse(service, id, completion.streamed(body.stream_options.include_usage), SSE)
    return GraphResponse(service, id, completion.whole(), JSON)


def suits_chat(body: ChatBody) -> Suits:
    """Returns the test of whether a graph suits the chat: it answers, hears its sounds, and speaks if it must."""
    parts = (part for message in body.messages if isinstance(message.content, list) for part in message.content)
    hears, speaks = any(part.input_audio for part in parts), "audio" in body.modalities
    return lambda model: (model.answers, hears and model.surely_takes_sound, speaks and bool(model.audio))


def _messages(service: Service, given: list[ChatMessage]) -> list[dict[str, Any]]:
    """Puts transcripts in place of spoken replies. Only the fields of `Message` pass, so a path never does."""
    messages, looked_up, most = [], 0, service.model.graph.conversation.history_characters
    for index, message in enumerate(given):
        fields = message.model_dump(include={"role", "content", "tool_calls", "tool_call_id"}, exclude_none=True)
        if message.audio and not _has_content(message):
            if (transcript := message.audio.transcript) is None:
                transcript = _stored_transcript(service, message.audio.id, f"messages[{index}].audio.id")
                looked_up += len(transcript)
            fields["content"] = transcript
        messages.append(fields)
    if looked_up > most:  # a short id stands for a whole transcript, and may be repeated
        limit = f"{most:,} characters, the graph's `conversation.history_characters`"
        raise ApiError(f"the transcripts of the spoken replies in `messages` have more than {limit}", "messages")
    return messages


def _stored_transcript(service: Service, id: str, param: str) -> str:
    if (transcript := service.transcripts.get(id)) is None:
        cause = f"is not that of one of the last {REMEMBERED} spoken replies of the past hour"
        raise ApiError(f"`{param}` {cause}. Send its transcript as `content`.", param)
    return transcript


def _has_content(message: ChatMessage) -> bool:
    """False for null, "" (which LangChain sends beside an audio id), no parts, or only empty text parts."""
    if isinstance(message.content, list):
        return any(part.type != "text" or (part.text or "").strip() for part in message.content)
    return bool((message.content or "").strip())


def _last_text(messages: list[dict[str, Any]]) -> str:
    """Returns the last message's text, for a graph that reads `request.text` and takes no history."""
    turns = read_turns(messages)
    if media := media_in(turns):
        message = f"`{media[0].field}`: this graph reads only text. Use speech_to_speech or qwen3_omni."
        raise ApiError(message, media[0].field)
    return "".join(map(str, turns[-1].parts))


class _Completion:
    def __init__(self, service: Service, request: dict[str, Any], coding: tuple[str, int] | None) -> None:
        """`coding` is the format and the rate of its audio, if it has any."""
        self._service, self._request, self._coding = service, request, coding
        self._head = {
            "id": f"chatcmpl-{request['id']}",
            "created": int(time.time()),
            "model": service.model.name,
        }
        self._audio_id = f"audio_{new_id()}"  # not the request's, which is in the log
        self._texts: defaultdict[str | None, list[str]] = defaultdict(list)  # by output
        self._calls: list[dict[str, Any]] = []
        self._opened = False

    async def whole(self) -> Pieces:
        if not self._coding:
            yield msgspec.json.encode(await self._reply(None))
            return
        with WholeAudio(*self._coding, 1, self._service.model.graph.serve.reply_mib) as audio:
            async for piece in audio.in_json(await self._reply(audio)):
                yield piece

    async def _reply(self, audio: WholeAudio | None) -> dict[str, Any]:
        words = []
        async with self._service.run(self._request, played=False) as run:
            async for piece in run:
                if audio and piece.sample_rate:
                    await audio.add(piece)
                elif piece.output == self._service.model.words:
                    words += piece.data
                elif isinstance(piece.data, ToolCall):
                    self._calls.append(call_field(piece.data))
                else:
                    self._texts[piece.output].append(piece.data)
        text = "".join(self._texts.pop(self._service.model.text, []))
        message: dict[str, Any] = {"role": "assistant", "content": None if audio else text, "refusal": None}
        if audio:
            await audio.end()
            data = audio.placeholder
            message["audio"] = {"id": self._audio_id, "data": data, "transcript": text, "expires_at": self._keep(text)}
        if self._calls:
            message |= {"content": message["content"] or None, "tool_calls": self._calls}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": self._reason(run.result)}
        reply = {**self._head, "object": "chat.completion", "choices": [choice], "usage": _usage(run.result)}
        if self._service.model.words in self._request["outputs"]:
            reply["words"] = words
        reply |= _warnings(run.result)
        if self._texts:
            reply["extra_outputs"] = {output: "".join(pieces) for output, pieces in self._texts.items()}
        return reply

    async def streamed(self, include_usage: bool) -> Pieces:
        encoder = AudioEncoder(*self._coding) if self._coding else None
        text, held = self._service.model.text, b""
        async with self._service.run(self._request) as run:
            async for piece in run:
                if encoder and piece.sample_rate:
                    # Clients join the base64 before they decode it, or decode each piece into 16-bit samples. So no
                    # piece but the last may need padding, or end inside a sample.
                    held += await encoder.apush(piece.data, piece.sample_rate)
                    if cut := len(held) - len(held) % 6:
                        yield self._chunk({"audio": {"data": held[:cut]}})
                        held = held[cut:]
                elif piece.output == text:
                    self._texts[text].append(piece.data)
                    yield self._chunk({"audio": {"transcript": piece.data}} if encoder else {"content": piece.data})
                elif piece.output == self._service.model.words:
                    yield self._chunk({}, words=piece.data)
                elif isinstance(piece.data, ToolCall):
                    yield self._call_chunks(piece.data)
                else:
                    yield self._chunk({}, extra_outputs={piece.output: piece.data})
        last: dict[str, Any] = {}
        if encoder:
            yield self._chunk({"audio": {"data": held + await asyncio.to_thread(encoder.end)}})
            last = {"audio": {"expires_at": self._keep("".join(self._texts[text]))}}
        yield self._chunk(last, self._reason(run.result), **_warnings(run.result))
        if include_usage:
            yield event({**self._head, "object": "chat.completion.chunk", "choices": [], "usage": _usage(run.result)})
        yield b"data: [DONE]\n\n"

    def _call_chunks(self, call: ToolCall) -> bytes:
        index = {"index": len(self._calls)}
        self._calls.append(call_field(call))
        opening = index | call_field(replace(call, arguments=""))
        rest = index | {"function": {"arguments": call.arguments}}
        return self._chunk({"tool_calls": [opening]}) + self._chunk({"tool_calls": [rest]})

    def _reason(self, result: Result) -> str:
        return "tool_calls" if self._calls and result.finish_reason == "stop" else result.finish_reason

    def _chunk(self, delta: dict[str, Any], finish_reason: str | None = None, **more: Any) -> bytes:
        opening = b""
        if not self._opened:  # once, because clients join the strings of all deltas
            self._opened = True
            empty = {"audio": {"id": self._audio_id, "transcript": ""}} if self._coding else {"content": ""}
            opening = self._chunk({"role": "assistant", **empty})
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return opening + event({**self._head, "object": "chat.completion.chunk", "choices": [choice], **more})

    def _keep(self, transcript: str) -> int:
        """Stores it, since a later request may give only the audio's id. Returns the time at which it expires."""
        self._service.transcripts[self._audio_id] = transcript
        return int(time.time()) + TRANSCRIPT_SECONDS


def _warnings(result: Result) -> dict[str, list[str]]:
    return {"warnings": result.warnings} if result.warnings else {}


def _usage(result: Result) -> dict[str, int]:
    read, made = result.prompt_tokens or 0, result.reply_tokens or 0
    return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}
