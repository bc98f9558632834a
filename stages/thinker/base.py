"""What the thinker does on either engine before it can begin: wait for upstream stages, and read the prompt."""

from abc import ABC, abstractmethod
from typing import Any

from ..contract import Job
from .prompts import InputProcessor, RawPrompt
from .stage import Thinker


class BaseThinker(Thinker, ABC):
    def __init__(self, processor: InputProcessor) -> None:
        self._processor = processor
        self._waiting: dict[Job, tuple[set[str], dict[str, list[Any]]]] = {}  # open ports, and what came on each

    @abstractmethod
    def begin(self, job: Job, raw: RawPrompt) -> None: ...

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

    def remove(self, job: Job) -> None:
        self._waiting.pop(job, None)

    def _begin_if_whole(self, job: Job) -> None:
        if not self._waiting[job][0]:
            self.begin(job, self._processor.read(job, self._waiting.pop(job)[1]))
