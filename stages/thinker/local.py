"""What the native and the vLLM thinker share: reading the prompt, and compiling the grammar of a forced tool call."""

from abc import ABC, abstractmethod
from concurrent.futures import Future
from typing import Any

from llguidance import LLMatcher

from ..contract import Job
from .grammars import GrammarCompiler
from .prompts import InputProcessor, RawPrompt
from .stage import Thinker


class LocalThinker(Thinker, ABC):
    def __init__(self, processor: InputProcessor, grammars: GrammarCompiler) -> None:
        super().__init__()
        self._processor, self._grammars = processor, grammars
        self._compiling: dict[Job, tuple[RawPrompt, Future[LLMatcher]]] = {}

    @abstractmethod
    def begin(self, job: Job, raw: RawPrompt) -> None: ...

    @abstractmethod
    def step_engine(self) -> bool: ...

    def takes_sound(self) -> bool:
        return self._processor.takes_media

    def takes_tools(self) -> bool:
        return not self._processor.tokenizer.why_no_tools

    def step(self) -> bool:
        return self._begin_compiled() | self.step_engine()

    def remove(self, job: Job) -> None:
        super().remove(job)
        if compiling := self._compiling.pop(job, None):
            compiling[1].cancel()

    def close(self) -> None:
        self._grammars.close()

    def on_inputs(self, job: Job, inputs: dict[str, list[Any]]) -> None:
        raw = self._processor.read(job, inputs)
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
