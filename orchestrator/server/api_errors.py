"""Turns failures into OpenAI's error format. Clients retry 429 and 5xx, so bad input never gets those."""

import json
import logging
import re
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from ..errors import PipelineError
from ..stages.errors import CodedError, ErrorCode
from .caller import given_id

log = logging.getLogger("omni_orchestrate.server")

NOT_AN_OBJECT = "the body must be a JSON object, sent with `Content-Type: application/json`"

_STATUSES = {
    ErrorCode.INVALID_REQUEST: 400,
    ErrorCode.CONTEXT_LENGTH_EXCEEDED: 400,
    ErrorCode.OVERLOADED: 429,
    ErrorCode.SPEECH_CUT: 500,
    ErrorCode.SPEECH_STUCK: 500,
    ErrorCode.STAGE_FAILED: 500,
    ErrorCode.OUTPUT_FAILED: 500,
    ErrorCode.STAGE_CRASHED: 503,
    ErrorCode.STAGE_UNAVAILABLE: 503,
    ErrorCode.UPSTREAM_FAILED: 503,
    ErrorCode.UNAVAILABLE: 503,
    ErrorCode.TIMEOUT: 504,
}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_USUAL_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class ApiError(HTTPException):
    """An `HTTPException`, since FastAPI replaces any other that is raised while it reads a body."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        stage: str | None = None,
    ) -> None:
        super().__init__(status, message)
        self.param, self.status, self.stage = param, status, stage
        self.code = code or (ErrorCode.INVALID_REQUEST if status < 500 else None)

    def __str__(self) -> str:
        return self.detail

    def renamed(self, field: str, name: str) -> "ApiError":
        """Renames a field in the error, for a route that has another name for it."""
        self.detail = self.detail.replace(f"`{field}`", f"`{name}`")
        self.param = name if self.param == field else self.param
        return self

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        fields = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": fields | ({"stage": self.stage} if self.stage else {})}

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        # Escaped to ASCII, because a message may quote half of a surrogate pair.
        echo = {"x-request-id": given} if (given := given_id()) else {}
        headers = {**_USUAL_HEADERS.get(self.status, {}), **echo, **(headers or {})}
        return Response(json.dumps(self.body()), self.status, headers, "application/json")


def shutting_down() -> ApiError:
    return ApiError("the server is shutting down", status=503, code="unavailable")


def explain(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if not isinstance(error, CodedError):
        message = f"the server raised {type(error).__name__}. Its log has the traceback."
        return ApiError(message, status=500, code="internal_error")
    message = error.summary if isinstance(error, PipelineError) else str(error)
    if error.code is ErrorCode.STAGE_FAILED and message != str(error):
        message += ". The server's log has the traceback."
    return ApiError(message, error.param, status=_STATUSES[error.code], code=error.code, stage=error.stage)


def log_failure(id: str | None, error: BaseException, *, with_prompts: bool) -> None:
    about = {"request_id": id, "stage": error.stage if isinstance(error, CodedError) else None}
    log.error("failed: %s", _for_the_log(error, with_prompts=with_prompts), extra=about)


def _for_the_log(error: BaseException, *, with_prompts: bool) -> str:
    if isinstance(error, PipelineError):
        summary, whole = error.summary, str(error)
    else:
        summary, whole = type(error).__name__, "".join(traceback.format_exception(error))
    if with_prompts:
        return whole
    frames = re.findall(r'^  File ".*", line \d+, in .*$', whole, re.MULTILINE)
    advice = ["  (--log-prompts adds the exception's message, which may quote a prompt)"] if frames else []
    return "\n".join([summary, *frames, *advice])


def invalid_body(errors: Sequence[Mapping[str, Any]]) -> ApiError:
    """Reports the deepest of pydantic's errors. It gives one for each member of a union, and that is the meant one."""
    error = max(errors, key=lambda error: (len(error["loc"]), not error["type"].endswith("_type")))
    # Besides fields and indices, a location names members of unions, such as "str" and "list[Part]".
    steps = [
        f"[{step}]" if isinstance(step, int) else f".{step[:64]}"
        for step in error["loc"]
        if isinstance(step, int) or re.fullmatch(r"(?!(str|int|float|bool)$)[a-z_0-9]+", step)
    ]
    if not (param := "".join(steps).removeprefix(".")):
        return ApiError(NOT_AN_OBJECT)
    return ApiError(f"`{param}`: {error['msg']}", param)
