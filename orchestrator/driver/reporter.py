"""Passes on the pipeline's progress, and its stages' logs, in the caller's process."""

import contextlib
import logging
import sys
from collections.abc import Callable

from ..transport.messages import PRINTED, Log

log = logging.getLogger("omni_orchestrate.pipeline")
log.addHandler(logging.NullHandler())


class Reporter:
    """A fault in it, such as a closed pipe, is no reason to fail every request."""

    def __init__(self, show: Callable[[str], None] | None) -> None:
        """Without `show`, progress goes to the log."""
        self._show = show

    def say(self, line: str, stage: str | None = None, level: int = logging.INFO) -> None:
        with contextlib.suppress(Exception):
            self._show(line) if self._show else log.log(level, "%s", line, extra={"stage": stage})

    def warn(self, line: str, stage: str | None = None) -> None:
        self.say(line, stage, logging.WARNING)

    def on_log(self, line: Log) -> None:
        logger = logging.getLogger(line.logger)
        with contextlib.suppress(Exception):
            if not logger.hasHandlers():
                if line.logger == PRINTED or line.level >= logging.WARNING:
                    print(f"[{line.stage}] {line.text}", file=sys.stderr, flush=True)
            elif line.logger == PRINTED or logger.isEnabledFor(line.level):
                record = logging.LogRecord(line.logger, line.level, "", 0, line.text, None, None)
                vars(record).update(stage=line.stage, request_id=line.request)
                record.created, record.msecs = line.time, line.time % 1 * 1000
                logger.handle(record)
