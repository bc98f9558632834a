"""What a pipeline raises, besides `RequestError` for a bad request."""


class UsageError(Exception):
    """The command line, or a file that it names, is wrong."""


class PipelineError(Exception):
    """The pipeline could not do its work, or has been closed."""


class GraphError(PipelineError):
    """The graph is wrong, or does not fit the machines. The message starts with the file and line."""


class OverloadedError(PipelineError):
    """The request was refused, because as many are running as the graph's `limits.requests` allows."""


class RequestTimeout(PipelineError):
    """The request was stopped at the graph's `limits.request_seconds`."""


class StageError(PipelineError):
    """A stage raised, died or could not start. The message holds its traceback, where there is one."""

    def __init__(self, stage: str, message: str) -> None:
        super().__init__(stage, message)
        self.stage = stage

    def __str__(self) -> str:
        return f"stage '{self.stage}' {self.args[1]}"
