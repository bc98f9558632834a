"""Turns the chunks of a streamed chat completion into journal entries. It does no I/O."""

import json
import time
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from ..contract import FinishReason
from ..errors import ErrorCode, Outage
from ..text.words import SENTENCE_ENDS, ends_sentence
from .chat_request import ChatRequest
from .inline_reasoning import InlineReasoning
from .reasoning import ONLY_REASONING

REPLY_CHARACTERS = 1 << 18  # of one reply, with its calls and its reasoning. It is all that is read ahead.

_OPENING_SECONDS = 0.05  # the first words wait so long, in case a </think> comes in the same burst
_WHOLE = (
    "stop",
    "tool_calls",
    "function_call",
    "eos",
    "eos_token",
    "end_turn",
    "stop_sequence",
    "tool_use",
    "complete",
)
# Any other, such as vLLM's "abort", means that the reply broke off.
_REASONS: dict[str, FinishReason] = {
    **dict.fromkeys(_WHOLE, "stop"),
    **dict.fromkeys(("length", "model_length", "max_tokens"), "length"),
    **dict.fromkeys(("content_filter", "safety", "recitation", "refusal"), "content_filter"),
}


class Call(Struct, tag=True):
    id: str = ""
    name: str = ""
    arguments: str = ""
    extra_content: dict[str, Any] | None = None


class Ending(Struct, tag=True):
    reason: FinishReason = "stop"
    warnings: list[str] = []
    prompt_tokens: int | None = None
    reply_tokens: int | None = None
    failure: tuple[ErrorCode, str] | None = None  # the reply broke off


Entry = str | Call | Ending | None  # None ends a spoken reply's text


class _Function(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _CallDelta(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: dict[str, Any] | None = None


class _Part(Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    thinking: Any = None


class _Delta(Struct):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: list[_CallDelta] | None = None


class _Choice(Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Details(Struct):
    reasoning_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    completion_tokens_details: _Details | None = None


class Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class Answer:
    """The answer to one HTTP request. It calls `emit` with each entry as soon as that is certain."""

    def __init__(self, request: ChatRequest, emit: Callable[[Entry], None], *, may_open_in_reasoning: bool) -> None:
        self._emit = emit
        self._spoken, self._one_call = request.spoken, "parallel_tool_calls" in request.fields
        self._hides_reasoning = request.spoken or request.thinking is False
        self.inline = InlineReasoning(may_be_open=may_open_in_reasoning and self._hides_reasoning)
        self.ending, self.finish_reason = Ending(), ""  # the latter as the server gave it
        self.characters = 0  # received so far. Only a chunk that adds some counts as progress.
        self.reasons_apart = False  # in a field of its own, or unseen
        self.has_begun = False  # some text or a call has come
        self._calls: list[Call] = []
        self._open_calls: dict[int | None, Call] = {}  # by index
        self._release_at: float | None = None  # for the first words
        self._tail = ""  # the last characters of the text
        self._spaced = False  # a space was sent before it came

    @property
    def reasoned(self) -> bool:
        return self.reasons_apart or self.inline.found

    @property
    def only_reasoned(self) -> bool:
        """True if the finished reply held only reasoning. OpenAI's models hide theirs, and run out of tokens."""
        if self._tail or self._calls or self.ending.reason == "content_filter":
            return False
        return self.reasoned or self.ending.reason == "length"

    def read(self, chunk: Chunk) -> None:
        if usage := chunk.usage:
            self.ending.prompt_tokens, self.ending.reply_tokens = usage.prompt_tokens, usage.completion_tokens
            self.reasons_apart |= bool((usage.completion_tokens_details or _Details()).reasoning_tokens)
        for choice in (chunk.choices or [])[:1]:
            delta = choice.delta or _Delta()
            parts = delta.content if isinstance(delta.content, list) else [_Part(text=delta.content)]
            self._reasoning(delta.reasoning or delta.reasoning_content)
            for part in [*parts, _Part(text=delta.refusal)]:
                if part.type in ("thinking", "reasoning"):
                    self._reasoning(part.thinking or part.text)
                elif text := part.text or part.refusal:
                    self._text(text)
            for call in delta.tool_calls or ():
                self._call(call)
            if choice.finish_reason:
                self._finish(choice.finish_reason)

    def pause(self) -> None:
        """Call it when the server is quiet. It adds a space after a sentence, so that a talker says the last word."""
        self.release()
        needs_space = self._tail.endswith(SENTENCE_ENDS) and ends_sentence(self._tail)
        if needs_space and self._spoken and not self._calls and not self.finish_reason:
            self._tail, self._spaced = " ", True
            self._emit(" ")

    def release(self) -> None:
        """Emits the text that is known not to be reasoning."""
        for text in self.inline.take():
            self._send(text)

    def end(self) -> None:
        """Emits the tool calls, and then the `Ending`."""
        calls, warnings = [call for call in self._calls if call.name], self.ending.warnings
        if self._calls and (self.ending.reason != "stop" or len(calls) < len(self._calls)):
            warnings.append("a tool call was left out, since it was cut short")
            calls = calls if self.ending.reason == "stop" else []
        if self._one_call and len(calls) > 1:
            warnings.append("the calls after the first were left out, since `parallel_tool_calls` is false")
            del calls[1:]
        if self.only_reasoned:
            warnings.append(ONLY_REASONING)
        if self.inline.leaked:
            warnings.append("the start of the text is reasoning, which the server did not mark until it had ended")
        ids: set[str] = set()
        for call in calls:  # the stage gives an id to a call that has none of its own
            call.id, call.arguments = "" if call.id in ids else call.id, call.arguments or "{}"
            ids.add(call.id)
            self._emit(call)
        self._emit(self.ending)

    def _reasoning(self, reasoning: Any) -> None:
        if reasoning:
            self._count(str(reasoning))
            self.reasons_apart = True
            self.inline.settle()

    def _text(self, text: str) -> None:
        self._count(text)
        self.has_begun = True
        if not self._hides_reasoning:
            return self._send(text)
        self.inline.push(text)
        self._release_at = self._release_at or time.monotonic() + _OPENING_SECONDS
        if self._calls or self.reasoned or self.finish_reason or time.monotonic() > self._release_at:
            self.release()

    def _send(self, text: str) -> None:
        if self._spaced:
            text, self._spaced = text.removeprefix(" "), False
        if self._spoken and self._calls:
            if text.strip():
                self.ending.warnings = ["the text after a tool call was left out"]
        elif text:
            if self._tail or not text.isspace():
                self._tail = (self._tail + text)[-2:]
            self._emit(text)

    def _call(self, delta: _CallDelta) -> None:
        function = delta.function or _Function()
        arguments = function.arguments if isinstance(function.arguments, str | None) else json.dumps(function.arguments)
        new = Call(delta.id or "", function.name or "", arguments or "", delta.extra_content)
        if new == Call():
            return
        if not self._calls:
            self.inline.settle()
            self.release()
            if self._spoken:
                self._emit(None)
        call, self.has_begun = self._open_calls.get(delta.index), True
        if call is None or _is_another(call, new):
            self._count(f"{new.id}{new.name} ")
            call = self._open_calls[delta.index] = Call(name=call.name if call else "")
            self._calls.append(call)
        if new.extra_content and not call.extra_content:
            self._count(str(new.extra_content))
            call.extra_content = new.extra_content
        self._count(new.arguments)
        call.id, call.name, call.arguments = new.id or call.id, new.name or call.name, call.arguments + new.arguments

    def _finish(self, given: str) -> None:
        if (reason := _REASONS.get(given.lower().partition(":")[0])) is None:
            raise Outage(f"its `base_url` ended the reply with `finish_reason` {given[:64]!r}")
        if not self.finish_reason or reason != "stop":  # a last chunk may say "stop" whatever came before
            self.finish_reason, self.ending.reason = given, reason
        if self.ending.reason == "stop":
            self.inline.settle()
        else:
            self.inline.cut()
        self.release()

    def _count(self, text: str) -> None:
        self.characters += len(text)
        if self.characters > REPLY_CHARACTERS:
            raise Outage(f"its `base_url` sent more than {REPLY_CHARACTERS:,} characters")


def _is_another(call: Call, delta: Call) -> bool:
    """True if a delta starts a new call. Some servers reuse or omit the index, omit ids, or repeat the name."""
    if (call.id and delta.id not in ("", call.id)) or (call.name and delta.name not in ("", call.name)):
        return True
    if not (delta.arguments.lstrip().startswith("{") and call.arguments.rstrip().endswith("}")):
        return False
    try:
        json.loads(call.arguments)
    except (ValueError, RecursionError):
        return False
    return True
