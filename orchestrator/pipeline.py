"""The Python API."""

import asyncio
import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Mapping
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, Self

from .cluster.launcher import ray_address, ray_is_running
from .cluster.placement import place_locally
from .driver.driver import Driver
from .driver.feeding import Feeder
from .driver.hold import Hold
from .driver.request_plan import RequestLike, RequestPlan, fields_of, plan_request
from .driver.request_state import Reader, RequestState
from .errors import OverloadedError
from .fleet.fleet import check_change
from .graph.capabilities import Capabilities
from .graph.combined import RenamedView
from .graph.graph import REQUEST, Graph
from .results import Replica, Result
from .stages import Request, RequestError
from .stages.errors import CodedError
from .streams import AsyncStream, Collector, Mailbox, Stream

Outcome = Future[tuple[Result, CodedError | None]]
Progress = bool | Callable[[str], None]

CONCURRENCY = 64


class GraphHandle:
    """Sends one graph's requests to stages that are running, and that other graphs may share. It owns none of them."""

    def __init__(
        self, graph: Graph, driver: Driver, names: Mapping[str, str], *, local_files: bool, spill: Path | None = None
    ) -> None:
        """`names` says what the driver calls each of the graph's stages."""
        self._graph, self._driver, self._names = graph, driver, names
        self._local_files, self._spill = local_files, spill
        self.capabilities = Capabilities(graph, RenamedView(driver.replicas.described, names))  # internal

    @property
    def voices(self) -> list[str]:
        return self.capabilities.voices

    @property
    def takes_sound(self) -> bool:
        return self.capabilities.takes_sound

    @property
    def takes_tools(self) -> bool:
        return self.capabilities.takes_tools

    @property
    def takes_reference(self) -> bool:
        return self.capabilities.takes_reference

    def generate(self, request: RequestLike) -> Result:
        """Returns the whole answer. Raises `RequestError` or `PipelineError` on failure."""
        outcome = self._collect(request)
        try:
            return _or_raise(*outcome.result())
        finally:
            outcome.cancel()

    async def agenerate(self, request: RequestLike) -> Result:
        return _or_raise(*await asyncio.wrap_future(self._collect(request, on_this_loop=True)))

    def generate_many(self, requests: Iterable[RequestLike], *, concurrency: int = CONCURRENCY) -> list[Result]:
        """Run them concurrently, and return their results in order. A failure is in that request's result."""
        room = threading.Semaphore(self._room_for(requests, concurrency))
        outcomes: list[Outcome] = []
        try:
            for request in requests:
                room.acquire()
                outcomes.append(self._collect(request))
                outcomes[-1].add_done_callback(lambda _: room.release())
            return [outcome.result()[0] for outcome in outcomes]
        finally:
            for outcome in outcomes:
                outcome.cancel()

    async def agenerate_many(self, requests: Iterable[RequestLike], *, concurrency: int = CONCURRENCY) -> list[Result]:
        room = asyncio.Semaphore(self._room_for(requests, concurrency))

        async def one(request: RequestLike) -> Result:
            async with room:
                return (await asyncio.wrap_future(self._collect(request, on_this_loop=True)))[0]

        return await asyncio.gather(*map(one, requests))

    def stream(self, request: RequestLike, *, playback_speed: float | None = 1) -> Stream:
        """Start the request, and return its events. Closing the stream aborts it.

        The stages schedule it for a player that plays its audio at `playback_speed`. None runs it for throughput.
        """
        return Stream(*self._open(request, playback_speed, on_this_loop=False))

    def astream(self, request: RequestLike, *, playback_speed: float | None = 1) -> AsyncStream:
        return AsyncStream(*self._open(request, playback_speed, on_this_loop=True))

    def hold(self, stages: Container[str]) -> Hold:
        """Load those of the stages that are on demand, and keep them loaded until the hold is released. Internal."""
        on_demand = [name for name, node in self._graph.nodes.items() if name in stages and node.on_demand]
        return Hold(self._driver, [self._names[stage] for stage in on_demand])

    async def load(self, stages: Iterable[str]) -> None:
        """Waits until the stages are ready. Raises `StageError` if one of them has been given up. Internal."""
        hold = Hold(self._driver, [self._names[stage] for stage in stages])
        try:
            await hold.loaded()
        finally:
            hold.release()

    def _submit(self, plan: RequestPlan, reader: Reader, on_this_loop: bool) -> RequestState:
        # It was planned as if its graph ran alone, so its params and seeds go by the graph's own names.
        state = self._driver.submit(plan.renamed(self._names), reader)
        if plan.feed is not None:
            Feeder(self._driver, state).start(plan.feed, on_this_loop=on_this_loop)
        return state

    def _abort(self, state: RequestState) -> None:
        self._driver.call(partial(self._driver.dispatcher.abort, state))

    def _room_for(self, requests: object, concurrency: int) -> int:
        if isinstance(requests, str | Mapping | Request):
            raise TypeError("generate_many takes a list of requests. For one, use generate.")
        if concurrency < 1:
            raise ValueError("concurrency must be at least 1")
        return min(concurrency, self._graph.limits.requests)

    def _collect(self, request: RequestLike, *, on_this_loop: bool = False) -> Outcome:
        """Start a request, and return a future of its result. Cancelling the future aborts the request."""
        try:
            plan = plan_request(self._graph, request, local_files=self._local_files)
            collector = Collector([edge for edge in plan.edges if edge.target == REQUEST], self._spill)
            state = weakref.ref(self._submit(plan, collector, on_this_loop))  # no cycle, so audio is freed promptly
        except (RequestError, OverloadedError) as error:
            id, refused = fields_of(request).get("id"), Outcome()
            refused.set_result((Result(id="" if id is None else str(id)).fail(error), error))
            return refused

        def abort_if_cancelled(outcome: Outcome) -> None:
            if outcome.cancelled() and (running := state()):
                self._abort(running)

        collector.future.add_done_callback(abort_if_cancelled)
        return collector.future

    def _open(
        self, request: RequestLike, speed: float | None, *, on_this_loop: bool
    ) -> tuple[str, int, Mailbox, Callable[[], None]]:
        if speed is not None and not 0.01 <= speed <= 100:
            raise ValueError(f"playback_speed must be from 0.01 to 100, or None, not {speed}")
        plan = plan_request(self._graph, request, local_files=self._local_files, playback_speed=speed)
        mailbox = Mailbox(self._driver.call)
        return plan.id, plan.seed, mailbox, partial(self._abort, self._submit(plan, mailbox, on_this_loop))


class Pipeline(GraphHandle, AbstractContextManager["Pipeline"], AbstractAsyncContextManager["Pipeline"]):
    """A running graph. Build it with `from_yaml`. Every method is safe from any thread."""

    def __init__(
        self, graph: Graph, progress: Progress = True, *, local_files: bool = True, spill: Path | None = None
    ) -> None:
        if not ray_is_running() and not ray_address():
            place_locally(graph)  # what cannot fit is refused before Ray starts
        self._driver = Driver(graph, progress if callable(progress) else _to_stderr if progress else None)
        atexit.register(self.close)
        try:
            self._driver.started.result()
        except BaseException:
            self.close()
            raise
        names = {stage: stage for stage in graph.nodes}
        super().__init__(graph, self._driver, names, local_files=local_files, spill=spill)

    @classmethod
    def from_yaml(
        cls, graph: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None, *, progress: Progress = True
    ) -> Self:
        """Start a graph file, or a shipped graph by name, and return when every stage has loaded.

        `overrides` maps dotted paths to values, as `--set` does. `progress` may be a function that takes each line;
        the pipeline's own thread calls it, so it must not wait for the pipeline. With False, lines go to `logging`.
        """
        return cls(Graph.load(os.fspath(graph), overrides), progress)

    @classmethod
    async def afrom_yaml(
        cls, graph: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None, *, progress: Progress = True
    ) -> Self:
        starting = asyncio.create_task(asyncio.to_thread(cls.from_yaml, graph, overrides, progress=progress))

        def discard(task: asyncio.Task[Self]) -> None:
            if not task.cancelled() and not task.exception():
                threading.Thread(target=task.result().close).start()

        try:
            return await asyncio.shield(starting)
        except asyncio.CancelledError:
            starting.add_done_callback(discard)
            raise

    def handle(self, graph: Graph, names: Mapping[str, str]) -> GraphHandle:
        """Returns the handle for one of the graphs that a `CombinedGraph` was made of. Internal."""
        return GraphHandle(graph, self._driver, names, local_files=self._local_files)

    def status(self) -> list[Replica]:
        return self._status().result()

    async def astatus(self) -> list[Replica]:
        return await asyncio.shield(asyncio.wrap_future(self._status()))

    def scale(self, stage: str, replicas: int) -> None:
        """Return when the stage has that many replicas, all ready. The stages of its worker change with it.

        Raises `StageError` if a new one finds no room or cannot load. The others go on serving.
        """
        self._change(stage, replicas).result()

    async def ascale(self, stage: str, replicas: int) -> None:
        await asyncio.shield(asyncio.wrap_future(self._change(stage, replicas)))

    def restart(self, stage: str) -> None:
        """Replace the stage's replicas one at a time, and return when all are new. No request is lost."""
        self._change(stage, None).result()

    async def arestart(self, stage: str) -> None:
        await asyncio.shield(asyncio.wrap_future(self._change(stage, None)))

    def close(self) -> None:
        """Fail what is still running, and return when every process that the pipeline started has gone."""
        self._driver.close()
        atexit.unregister(self.close)

    async def aclose(self) -> None:
        await asyncio.to_thread(self.close)

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _change(self, stage: str, replicas: int | None) -> Future[None]:
        check_change(self._graph, stage, replicas)
        done: Future[None] = Future()
        self._driver.call_or_raise(lambda: self._driver.fleet.change(stage, replicas, done))
        return done

    def _status(self) -> Future[list[Replica]]:
        status: Future[list[Replica]] = Future()
        replicas = self._driver.replicas
        self._driver.call_or_raise(lambda: status.set_result([replica.status() for replica in replicas.all()]))
        return status


def _or_raise(result: Result, error: Exception | None) -> Result:
    if error:
        raise error
    return result


def _to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
