"""All the graphs of one server: it runs their stages as one pipeline, and chooses the graph for a request."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Annotated, cast

from fastapi import Depends, Request

from ..errors import PipelineError, StageError
from ..graph.capabilities import REALTIME, TTS_SOCKET
from ..graph.combined import CombinedGraph
from ..pipeline import Pipeline
from ..results import Replica
from .api_errors import explain
from .metrics import Metrics
from .model import OPENAI_VOICES, ServedModel
from .service import FirstLoad, Service
from .telemetry import Telemetry
from .trace import TraceFile

Suits = Callable[[ServedModel], bool | tuple[bool, ...]]  # of several wishes, the first counts most


class Host:
    def __init__(
        self,
        models: Sequence[ServedModel],
        trace: TraceFile | None = None,
        telemetry: Telemetry | None = None,
        *,
        log_prompts: bool = False,
    ) -> None:
        self.graph = CombinedGraph({model.name: model.graph for model in models})
        self.metrics, self.log_prompts = Metrics(), log_prompts
        self.services = [
            Service(
                model,
                self.graph.names[model.name],
                self.metrics.of(model.name),
                trace,
                telemetry,
                log_prompts=log_prompts,
            )
            for model in models
        ]
        self.starting, self._began = True, time.monotonic()
        self._pipeline: Pipeline | None = None

    def attach(self, pipeline: Pipeline) -> None:
        """Takes the pipeline that runs `graph`. Where there are several graphs, their stages are still loading."""
        for service in self.services:
            service.attach(pipeline.handle(service.model.graph, service.names))
        self._pipeline, self.starting = pipeline, False

    @property
    def pipeline(self) -> Pipeline:
        if self._pipeline is None:
            raise PipelineError("the pipeline did not start")
        return self._pipeline

    @property
    def awaits_loads(self) -> bool:
        """True while a graph's first load keeps the server from being ready. One that hangs must not do so for ever."""
        return time.monotonic() - self._began < self.graph.limits.load_seconds

    async def replicas(self) -> list[Replica] | None:
        """Returns the status of each replica, or None while the pipeline starts and after it has failed."""
        with contextlib.suppress(PipelineError):
            return await self.pipeline.astatus()
        return None

    def named(self, name: object) -> Service | None:
        key = name.casefold() if isinstance(name, str) else None
        return next((service for service in self.services if service.model.name.casefold() == key), None)

    def find(self, route: str, name: object = None, suits: Suits = bool) -> Service:
        """Returns the graph of that name. For any other name, it is the first that serves the route.

        One that `suits` the request comes before one that does not. If none serves the route, it is the first of all.
        """
        serving = self._serving(route)
        return self.named(name) or max(serving, key=lambda service: suits(service.model), default=self.services[0])

    async def choose(self, route: str, name: object = None, suits: Suits = bool) -> Service:
        """Returns what `find` does, once it has loaded. Raises if it failed to, or does not serve the route."""
        service = self.find(route, name, suits)
        service.model.require(route)
        try:
            with service.counted_wait():
                await service.loaded(route)
        except PipelineError as error:
            if route not in (REALTIME, TTS_SOCKET):  # a socket is counted as a whole
                service.metrics.count(route, explain(error).status)
            raise
        return service

    async def choose_speaker(self, route: str, name: object, voice: str | None, *, clones: bool = False) -> Service:
        """Chooses by the voice or the clip. Talkers that have not yet told theirs are loaded, until one suits."""
        serving = self._serving(route)
        suits_all = not clones and (voice is None or voice.casefold() in OPENAI_VOICES)
        if suits_all or len(serving) < 2 or self.named(name):
            return await self.choose(route, name)
        for service in serving:
            with contextlib.suppress(StageError):  # a later graph may have the voice
                await self.learn_voices(service)
            if service.model.takes_reference if clones else service.model.has_voice(str(voice)):
                return await self.choose(route, service.model.name)
        return await self.choose(route, name, lambda model: not clones and model.knows_no_voice)

    async def learn_voices(self, service: Service) -> None:
        """Waits until the graph's talkers have told their voices, unless its first load seems to hang."""
        if self.awaits_loads or service.first_load is not FirstLoad.PENDING:
            await service.describe(service.model.speakers)

    async def settle(self) -> None:
        await asyncio.gather(*(service.settle() for service in self.services))

    def _serving(self, route: str) -> list[Service]:
        return [service for service in self.services if route in service.model.routes]


async def _host_of(request: Request) -> Host:
    return cast(Host, request.app.state.host)


HostParam = Annotated[Host, Depends(_host_of)]
