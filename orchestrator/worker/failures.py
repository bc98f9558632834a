"""How a job's failure is told to the driver."""

from ..stages.contract import Failed
from ..transport.messages import Failure


def failure_report(key: int, replica: str, failed: Failed) -> Failure:
    # An error may quote a lone surrogate, which cannot be sent.
    texts = (text and text.encode(errors="backslashreplace").decode() for text in failed[1:])
    return Failure(key, replica, failed.code, next(texts) or "", *texts)
