"""The requests that a conversation makes of its graph: to transcribe, to answer, and to warm the prefix cache."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

import numpy as np

from ..audio.encoding import Retimer
from ..driver.request_plan import plan_request
from ..errors import PipelineError
from ..pipeline import GraphHandle
from ..results import Event, Result
from ..stages import ErrorCode, Request, RequestError
from ..stages.inputs.tools import read_tools
from ..stages.payloads import Transcription
from .answer import Answer, Output
from .events import Item
from .history import Entry, Forgetting, Transcript
from .prompt import GO_ON, messages, sound_part
from .settings import ConversationSettings

NO_TOOLS = "the graph's thinker takes no tools, so it answers without them"

_NEXT_TURN = 96  # tokens. Warming makes room for them, so that old turns are dropped before the caller waits.
_SETTLE_SECONDS = 0.05  # before the thinker reads a changed history, since changes come in bursts

_affinities = itertools.count()


class Running(Protocol):
    def __aiter__(self) -> AsyncIterator[Event]: ...

    @property
    def result(self) -> Result | None: ...


RunRequest = Callable[[dict[str, Any], float], AbstractAsyncContextManager[Running]]  # a request, and a playback speed


def hearing_id(item_id: str) -> str:
    """Returns the id of the requests that transcribe an item."""
    return f"heard_{item_id}"


class Requests:
    def __init__(self, pipeline: GraphHandle, run: RunRequest | None, call_id: str) -> None:
        self._pipeline, self._graph = pipeline, pipeline.capabilities
        self._run: RunRequest = run or (lambda request, speed: pipeline.astream(request, playback_speed=speed))
        self._affinity, self._call_id = next(_affinities), call_id

    def check(self, settings: ConversationSettings) -> None:
        """Raises the `RequestError` that the first answer with these settings would."""
        if len(settings.instructions or "") > (most := self._graph.graph.conversation.history_characters):
            raise RequestError(f"`instructions` has more than {most:,} characters, `conversation.history_characters`")
        if read_tools(Request(**self._tools(settings))).forced and not self._graph.takes_tools:
            raise RequestError("`tool_choice` demands a call, but the graph's thinker takes no tools")
        if self._graph.answers:
            plan_request(self._graph.graph, self._request([], settings), local_files=False)

    async def transcribe(self, item_id: str, sound: bytes, settings: ConversationSettings) -> str:
        async with self._run(self._hearing(item_id, sound, settings), 1) as events:
            pieces = [event.data if isinstance(event.data, str) else event.data.text async for event in events]
        return "".join(pieces).strip()

    @property
    def takes_prefix(self) -> bool:
        """True if `hear` works, as it does with the built-in listener."""
        return self._graph.listener_has("prefix") and self._graph.segments is not None

    async def hear(
        self, item_id: str, sound: bytes, settings: ConversationSettings, prefix: str, *, is_caption: bool = False
    ) -> Transcription:
        """Transcribes the end of a turn, which starts with those words. A caption is no request in the metrics."""
        request = self._hearing(item_id, sound, settings)
        request["params"][self._graph.listener]["prefix"] = prefix
        async with self._pipeline.astream(request | {"priority": 0}) if is_caption else self._run(request, 1) as events:
            pieces: list[Transcription] = [event.data async for event in events]
        return pieces[0]

    def _hearing(self, item_id: str, sound: bytes, settings: ConversationSettings) -> dict[str, Any]:
        return {
            "id": hearing_id(item_id),
            "messages": [{"role": "user", "content": [sound_part(sound)]}],
            "outputs": [self._graph.transcript],
            "params": self._params(settings),
            "priority": -1,  # before files and captions
        }

    async def generate(self, answer: Answer, take: Callable[[Output], Awaitable[None]]) -> Result:
        """Runs an answer's request, and passes each output to `take`. It forgets old turns until the prompt fits."""
        if answer.script is not None:
            await take(answer.script)
            if not answer.response.speaks:
                return Result(id=answer.response.id, text=answer.script)
        forgetting = Forgetting(answer.input or [])
        while True:
            try:
                return await self._generate_once(answer, take)
            except RequestError as error:
                if not (answer.is_too_long(error) and forgetting.forget_more()):
                    raise

    async def warm(self, entries: Sequence[Entry], settings: ConversationSettings) -> None:
        """Has the thinker read the history before the next question comes. A failure here costs only that time."""
        await asyncio.sleep(_SETTLE_SECONDS)
        if not self._graph.has_local_thinker or any(e.sound and e.transcript is not Transcript.DONE for e in entries):
            return
        forgetting = Forgetting(entries)
        thinker, entries = str(self._graph.thinker), [*entries, Entry(Item("user", "?"))]
        while True:
            request: dict[str, Any] = self._request(entries, settings) | {"outputs": [self._graph.text], "priority": 1}
            own = {**(self._graph.graph.nodes[thinker].config.params or {}), **request["params"][thinker]}
            request["params"][thinker]["max_tokens"] = (own.get("max_tokens") or 0) + _NEXT_TURN
            request["tool_choice"] = "none" if settings.tool_choice == "none" else None
            try:
                async with self._pipeline.astream(request) as events:
                    await anext(events, None)
                return
            except (RequestError, PipelineError) as error:
                if not (error.code is ErrorCode.CONTEXT_LENGTH_EXCEEDED and forgetting.forget_more()):
                    return

    async def _generate_once(self, answer: Answer, take: Callable[[Output], Awaitable[None]]) -> Result:
        settings, retimer = answer.settings, None
        if answer.script is None:
            request = self._request(answer.input or [], settings, is_aside=not answer.response.in_history)
        else:
            request = {"text": answer.script, "voice": settings.voice, "params": self._params(settings)}
            request |= self._graph.read_aloud(words=True, in_conversation=True)
        request["id"] = answer.response.id
        async with self._run(request, settings.speed) as events:
            async for event in events:
                output = event.data
                if event.sample_rate:
                    if not retimer and (settings.sample_rate, settings.speed) != (event.sample_rate, 1):
                        retimer = Retimer(event.sample_rate, settings.sample_rate, settings.speed)
                    output = np.nan_to_num(output).clip(-1, 1)
                await take(retimer.push(output) if retimer and event.sample_rate else output)
        if retimer:
            await take(retimer.end())
        assert events.result
        has_tools = answer.script is None and (settings.tools or answer.has_server_tools)
        if has_tools and settings.tool_choice != "none" and not self._graph.takes_tools:
            events.result.warnings.append(NO_TOOLS)
        return events.result

    def _request(
        self, entries: Sequence[Entry], settings: ConversationSettings, *, is_aside: bool = False
    ) -> dict[str, Any]:
        graph = self._graph
        instructions = "\n\n".join(filter(None, [graph.graph.agent.instructions, settings.instructions]))
        said = messages(entries, instructions, with_tools=graph.takes_tools)
        questions = [message["content"] for message in said if message["role"] == "user"]
        text = next((question for question in reversed(questions) if question is not GO_ON), GO_ON)
        spoken = [graph.audio, graph.words] if settings.speaks and graph.audio else []
        return {
            **({"messages": said} if graph.takes_messages else {"text": text}),
            **(self._tools(settings, is_aside=is_aside) if graph.takes_tools else {}),
            "voice": settings.voice if spoken else None,
            "outputs": list(filter(None, [graph.text, *spoken])),
            "params": self._params(settings),
        }

    def _params(self, settings: ConversationSettings) -> dict[str, dict[str, Any]]:
        language = self._graph.listener_params(settings.language, prompt=settings.prompt)
        params = {stage: dict(values) for stage, values in settings.params.items()}
        for stage in self._graph.graph.nodes:
            routing = {} if self._graph.has_param(stage, "affinity") else {"affinity": self._affinity}
            params[stage] = routing | language.get(stage, {}) | params.get(stage, {})
        if (thinker := self._graph.thinker) and self._graph.has_param(thinker, "call_id"):
            params[thinker].setdefault("call_id", self._call_id)
        return params

    def _tools(self, settings: ConversationSettings, *, is_aside: bool = False) -> dict[str, Any]:
        own = [] if is_aside else [tool.schema for tool in self._graph.graph.tools.values()]
        choices = {"tool_choice": settings.tool_choice, "parallel_tool_calls": settings.parallel_tool_calls}
        return {"tools": own + settings.tools, **choices}
