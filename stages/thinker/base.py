"""What the thinker does on either engine before it can begin: wait for upstream stages, and read the prompt."""

from abc import ABC, abstractmethod
from concurrent.futures import Future
from typing import Any

from llguidance import LLMatcher

from ..contract import Job
from .grammars import GrammarCompiler
from .prompts import InputProcessor, RawPrompt
from .stage import Thinker


class BaseThinker(Thinker, ABC):
    def __init__(self, processor: InputProcessor, grammars: GrammarCompiler) -> None:
        self._processor, self._grammars = processor, grammars
        self._waiting: dict[Job, tuple[set[str], dict[str, list[Any]]]] = {}  # open ports, and what came on each
        self._compiling: dict[Job, tuple[RawPrompt, Future[LLMatcher]]] = {}

    @abstractmethod
    def begin(self, job: Job, raw: RawPrompt) -> None: ...

    @abstractmethod
    def step_engine(self) -> bool: ...

    def takes_sound(self) -> bool:
        return self._processor.takes_media

    def takes_tools(self) -> bool:
        return self._processor.takes_tools

    def add(self, job: Job) -> None:
        self._waiting[job] = set(job.inputs), {port: [] for port in job.inputs}
        self._begin_if_whole(job)

    def receive(self, job: Job, port: str, data: Any) -> None:
        self._waiting[job][1][port].append(data)

    def end(self, job: Job, port: str) -> None:
        self._waiting[job][0].remove(port)
        self._begin_if_whole(job)

    def step(self) -> bool:
        return self._begin_compiled() | self.step_engine()

    def remove(self, job: Job) -> None:
        self._waiting.pop(job, None)
        if compiling := self._compiling.pop(job, None):
            compiling[1].cancel()

    def close(self) -> None:
        self._grammars.close()

    def _begin_if_whole(self, job: Job) -> None:
        if self._waiting[job][0]:
            return
        raw = self._processor.read(job, self._waiting.pop(job)[1])
        if raw.calls and raw.calls.grammar:
            self._compiling[job] = raw, self._grammars.compile(raw.calls.grammar)
        else:
            self.begin(job, raw)

    def _begin_compiled(self) -> bool:
        """Begins one job whose grammar is ready. Only one in a step, because vLLM checks the grammar again."""
        if (job := next((job for job, (_, matcher) in self._compiling.items() if matcher.done()), None)) is None:
            return False
        raw, matcher = self._compiling.pop(job)
        assert raw.calls
        try:
            raw.calls.matcher = matcher.result()
            self.begin(job, raw)
        except Exception as error:
            job.fail(error)
        return True
