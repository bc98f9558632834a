"""What a pipeline raises, besides `RequestError` for a bad request."""

from .stages.errors import CodedError, ErrorCode


class UsageError(Exception):
    """The command line, or a file that it names, is wrong."""


class PipelineError(CodedError):
    """The pipeline could not do its work, or has been closed."""

    code = ErrorCode.UNAVAILABLE

    @property
    def summary(self) -> str:
        """One line, without an exception's own message, which may quote the prompt of any request in the batch."""
        return str(self).partition("\n")[0]


class GraphError(PipelineError):
    """The graph is wrong, or does not fit the machines. The message starts with the file and line."""


class OverloadedError(PipelineError):
    """The request was refused, because as many are running as the graph's `limits.requests` allows."""

    code = ErrorCode.OVERLOADED


class RequestTimeout(PipelineError):
    """The request was stopped at the graph's `limits.request_seconds`."""

    code = ErrorCode.TIMEOUT


class StageError(PipelineError):
    """A stage raised, died or could not start. The message holds its traceback, where there is one."""

    stage: str

    def __init__(
        self, stage: str, message: str, *, code: ErrorCode = ErrorCode.STAGE_FAILED, summary: str | None = None
    ) -> None:
        super().__init__(stage, message, code=code)
        self.stage, self._summary = stage, summary

    def __str__(self) -> str:
        return f"stage '{self.stage}' {self.args[1]}"

    @property
    def summary(self) -> str:
        return f"stage '{self.stage}' {self._summary}" if self._summary else super().summary


class ScalingConflict(StageError):
    """A stage was not scaled as asked, because it is in use or a later call asked for another count."""
