"""One graph as the routes use it: every request is measured, traced, and aborted if its reader leaves."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from dataclasses import asdict
from enum import Enum, auto
from typing import Any

from cachetools import FIFOCache, TTLCache

from ..conversation.events import ConversationEvent
from ..conversation.requests import hearing_id
from ..driver.load_wait import LoadWait, load_wait, waiting_for
from ..driver.request_plan import plan_request
from ..errors import GraphError, OverloadedError, PipelineError
from ..pipeline import GraphHandle
from ..results import Event, Result
from ..streams import AsyncStream
from . import caller
from .api_errors import log
from .metrics import GraphMetrics, RequestMeter
from .model import ServedModel
from .telemetry import Telemetry
from .trace import TraceFile
from .turn_timeline import TurnDelay

REMEMBERED = 1024
TRANSCRIPT_SECONDS = 3600


class FirstLoad(Enum):
    PENDING = auto()
    DONE = auto()
    FAILED = auto()  # a stage was given up. A restart of it may still mend that.
    INVALID = auto()  # the graph's settings do not fit its loaded models


class Events(AsyncIterator[Event]):
    """One request's events."""

    def __init__(self, stream: AsyncStream, meter: RequestMeter) -> None:
        self._stream, self._meter = stream, meter
        self._began = time.perf_counter()

    async def __anext__(self) -> Event:
        try:
            event = await anext(self._stream)
        except StopAsyncIteration:
            self._meter.finish(time.perf_counter() - self._began)
            raise
        if event.sample_rate:
            self._meter.deliver(time.perf_counter() - self._began, len(event.data) / event.sample_rate)
        return event

    @property
    def result(self) -> Result:
        """The request's result. It is available after the last event."""
        assert self._stream.result
        return self._stream.result


class Service:
    def __init__(
        self,
        model: ServedModel,
        names: Mapping[str, str],
        metrics: GraphMetrics,
        trace: TraceFile | None = None,
        telemetry: Telemetry | None = None,
        *,
        log_prompts: bool = False,
    ) -> None:
        self.model, self._trace, self.log_prompts = model, trace, log_prompts
        self.names = names  # what the server's pipeline calls each of the graph's stages
        self._telemetry, self.metrics = telemetry, metrics
        self.first_load = FirstLoad.PENDING
        self.sessions = 0  # open sockets
        self.records: set[asyncio.Task[None]] = set()  # one for each call that is being recorded
        self.is_handing_over = False  # the drain has run out
        self.metrics.sessions.set_function(lambda: self.sessions)
        self.timelines = FIFOCache[str, dict[str, Any]](REMEMBERED)
        self.delays = FIFOCache[str, TurnDelay](REMEMBERED)  # by the id of the response that ended each
        self.transcripts = TTLCache[str, str](REMEMBERED, TRANSCRIPT_SECONDS)  # of spoken replies, by the audio's id
        self._pipeline: GraphHandle | None = None
        self._waiting = 0  # requests, which the pipeline does not count yet
        self._recording: set[asyncio.Task[None]] = set()

    def attach(self, pipeline: GraphHandle) -> None:
        self._pipeline, self.model.loaded = pipeline, pipeline.capabilities.loaded

    async def loaded(self, route: str | None = None) -> None:
        """Waits for the first load of the stages that the route needs, or else of all.

        Raises `PipelineError` if that failed, until a restart mends it.
        """
        if self.first_load is FirstLoad.DONE:
            return
        stages = [name for name, node in self.model.graph.nodes.items() if not node.on_demand]
        needed = self.model.stages_for(route)
        if not needed.issuperset(stages) and self.first_load is not FirstLoad.INVALID:
            return await self.pipeline.load(needed.intersection(stages))
        try:
            await self.pipeline.load(stages)
            self.model.check_aliases()
        except PipelineError as error:
            self.first_load = FirstLoad.INVALID if isinstance(error, GraphError) else FirstLoad.FAILED
            raise
        self.first_load = FirstLoad.DONE

    @property
    def pipeline(self) -> GraphHandle:
        if self._pipeline is None:
            raise PipelineError("the pipeline did not start")
        return self._pipeline

    async def describe(self, stages: Iterable[str]) -> None:
        """Load those of the stages that never have been, so that `model` knows their voices and what they take."""
        if not (unknown := self.model.never_loaded(stages)):
            return
        with self.counted_wait(), waiting_for([self.names[stage] for stage in unknown]):
            await self.pipeline.load(unknown)

    @contextlib.contextmanager
    def counted_wait(self) -> Iterator[None]:
        """Counts a request while it waits for a load. Raises `OverloadedError` if too many do."""
        if self._waiting >= (most := self.model.graph.limits.requests):
            raise OverloadedError(f"{most} requests wait for a stage to load, the graph's `limits.requests`")
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1

    async def _with_own_voice(self, request: dict[str, Any]) -> dict[str, Any]:
        """Checks a voice that was named before the talker's first load."""
        model, voice = self.model, request.get("voice")
        if voice is None or not any(model.graph.nodes[stage].on_demand for stage in model.speakers):
            return request
        if model.never_loaded(model.speakers):
            needed = plan_request(model.graph, request, local_files=False).stages
            await self.describe(dict.fromkeys([*needed, *model.speakers]))
        is_own = voice in model.voices or voice in model.graph.serve.voices.values()
        return request if is_own else request | {"voice": model.voice(voice, "voice")}

    @contextlib.asynccontextmanager
    async def run(self, request: dict[str, Any], speed: float = 1, *, played: bool = True) -> AsyncIterator[Events]:
        """Runs a request. `speed` is the client's tempo, and `played` is False if it waits for all of the audio."""
        if self.log_prompts:
            log.info(
                "asks %.2000r", request.get("text") or request.get("messages"), extra={"request_id": request["id"]}
            )
        stream = self.pipeline.astream(await self._with_own_voice(request), playback_speed=speed if played else None)
        meter, wait = RequestMeter(self.metrics, speed), load_wait.get()
        load_wait.set(None)
        try:
            yield Events(stream, meter)
        finally:
            stream.close()
            task = asyncio.create_task(self._record(stream, meter, wait))
            self._recording.add(task)
            task.add_done_callback(self._recording.discard)

    def observe(self, event: ConversationEvent) -> None:
        """Takes each event of a conversation, and measures the delay of its turns."""
        if event.type == "delay" and event.response and event.item:
            self.metrics.turn_delay.observe(event.data["total"])
            heard = hearing_id(event.item.id)
            self.delays[event.response.id] = TurnDelay(time.time() - event.data["total"], event.data, heard)

    async def _record(self, stream: AsyncStream, meter: RequestMeter, wait: LoadWait | None) -> None:
        while (result := stream.result) is None:  # the driver's thread has yet to handle the abort
            await asyncio.sleep(0.01)
        result = wait.before(result) if wait else result
        timeline = {
            "id": result.id,
            "started": result.started,
            "finish_reason": result.finish_reason,
            "error_code": result.error_code,
            "ended_by": result.ended_by,
            "seed": result.seed,
            "timings": result.timings,
            "warnings": result.warnings,
            "audio_seconds": meter.seconds,
            "spans": [asdict(span) for span in result.timeline],
            "earlier_spans": [asdict(span) for span in result.earlier_timeline],
        }
        self.timelines[result.id] = timeline
        if self._telemetry:
            self._telemetry.add(result, meter.seconds, caller.headers.get() or {})
        if self._trace:
            try:
                await asyncio.to_thread(self._trace.add, result)
            except OSError as error:
                log.error("is not in the trace: %s", error, extra={"request_id": result.id})

    async def settle(self) -> None:
        """Wait until every request that has ended is in the trace, and every call in its record."""
        await asyncio.sleep(0.1)  # for those that the server has just cancelled
        if writing := self._recording | self.records:
            await asyncio.wait(writing, timeout=5)
