"""What the pooler does on either engine: wait for the whole text, read it, and send the answer."""

from abc import ABC, abstractmethod

from torch import Tensor

from ..contract import Job, Setup
from ..errors import ErrorCode, RequestError, SetupError
from .model import PoolingModel
from .stage import Pooler


class BasePooler(Pooler, ABC):
    def __init__(self, setup: Setup) -> None:
        self.model = PoolingModel(setup)
        if refusal := self.model.refusal(setup.outputs):
            raise SetupError(refusal)
        self._pieces: dict[Job, list[str]] = {}

    @abstractmethod
    def begin(self, job: Job, ids: list[int]) -> None: ...

    def add(self, job: Job) -> None:
        if refusal := self.model.refusal(job.wanted):
            raise RequestError(refusal)
        request = job.request
        if job.inputs:
            self._pieces[job] = []
        elif request.token_ids is not None:
            self.begin(job, self.model.checked(request.token_ids))
        elif not isinstance(request.text, str):
            raise RequestError("the pooler reads `text` or `token_ids`, not `messages` or `prompt_embeds`")
        elif not request.text.strip():
            raise RequestError("`text` is empty")
        else:
            self._read(job, request.text)

    def receive(self, job: Job, port: str, data: str) -> None:
        self._pieces[job].append(data)

    def end(self, job: Job, port: str) -> None:
        self._read(job, "".join(self._pieces.pop(job)))

    def remove(self, job: Job) -> None:
        self._pieces.pop(job, None)

    def answer(self, job: Job, pooled: Tensor, tokens: int) -> None:
        job.prompt_tokens = tokens
        job.emit(self.model.port, self.model.payload(pooled, tokens))
        job.finish()

    def _read(self, job: Job, text: str) -> None:
        ids, is_whole = self.model.encode(text)
        if not is_whole:
            too_long = f"`text` is longer than the model's {self.model.limit} tokens"
            if not job.params.truncate:
                advice = "Split it, or set `truncate` to true to leave the rest out."
                raise RequestError(f"{too_long}. {advice}", code=ErrorCode.CONTEXT_LENGTH_EXCEEDED)
            job.warnings.append(f"{too_long}, so the rest was left out")
        self.begin(job, ids)
