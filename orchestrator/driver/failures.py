"""A stage's report of a failure, as the exception that the caller gets."""

from ..errors import StageError
from ..stages.errors import CodedError, ErrorCode, RequestError
from ..transport.messages import Failure


def error_of(stage: str, failure: Failure) -> CodedError:
    match code := ErrorCode(failure.code):
        case ErrorCode.INVALID_REQUEST | ErrorCode.CONTEXT_LENGTH_EXCEEDED:
            error = RequestError(f"{stage}: {failure.message}", code=code, param=failure.param)
            error.stage = stage
            return error
        case _ if failure.traceback:
            whole = f"raised {failure.message}\n{failure.traceback}"
            return StageError(stage, whole, code=code, summary=f"raised {failure.exception}")
    return StageError(stage, f"failed: {failure.message}", code=code)
