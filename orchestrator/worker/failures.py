"""How a job's failure is told to the driver."""

from ..stages.contract import Failed
from ..transport.messages import Failure


def failure_report(key: int, replica: str, failed: Failed) -> Failure:
    # An error may quote a lone surrogate, which cannot be sent.
    message, traceback = (text and text.encode(errors="backslashreplace").decode() for text in failed[:2])
    return Failure(key, replica, message or "", traceback, failed.outage)
