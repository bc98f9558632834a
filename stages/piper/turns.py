"""Which job a stage serves next."""

from collections.abc import Iterable
from itertools import count

from ..contract import Job


class Turns:
    """By priority, then a job that has had nothing yet, then the one that has waited longest."""

    def __init__(self) -> None:
        self._clock = count(1)
        self._served: dict[Job, int] = {}

    def take(self, ready: Iterable[Job]) -> Job | None:
        job = min(ready, key=lambda job: (job.request.priority, self._served.get(job, 0)), default=None)
        if job is not None:
            self._served[job] = next(self._clock)
        return job

    def forget(self, job: Job) -> None:
        self._served.pop(job, None)
