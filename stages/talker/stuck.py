"""Notices a talker that is stuck, in a long silence or a loop. It reads only each frame's first code."""

from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

Stuck = Literal["silence", "loop"]

_SPAN_SECONDS, _SILENT_CODES = 0.64, 4  # Within a span, silence keeps to so many codes, and speech has more.
_LOOP_SHARE = 0.8  # of the changes of code, that must repeat. A sampled loop is not exact.
_FEWEST_CHANGES = 8


class StuckWatch:
    """It keeps no state, so a talker that resumes from its journal is stuck at the same frame."""

    def __init__(self, seconds: float, frame_seconds: float) -> None:
        """`seconds` is how long a silence or a loop may last."""
        self._span = max(round(_SPAN_SECONDS / frame_seconds), 2 * _SILENT_CODES)
        self._window = max(round(seconds / frame_seconds), 2 * self._span)

    def check(self, codes: list[int]) -> Stuck | None:
        """Takes the first codes so far, after each frame. It looks at them only once in a span."""
        if len(codes) % self._span or len(codes) < self._window:
            return None
        latest, before = codes[-self._span :], codes[-self._span - self._window : -self._span]
        if len(set(latest).difference(before)) > self._span // 4:  # as in nearly all speech
            return None
        if self._is_silent(codes):
            return "silence"
        windows = (window for window in (self._window, 2 * self._window) if window < len(codes))
        return "loop" if any(self._is_loop(codes, window) for window in windows) else None

    def _is_silent(self, codes: list[int]) -> bool:
        starts = range(len(codes) - self._window, len(codes) - self._span + 1)
        return all(len(set(codes[start : start + self._span])) <= _SILENT_CODES for start in starts)

    def _is_loop(self, codes: list[int], window: int) -> bool:
        """Returns True if the last `window` codes repeat with a period of at most half of that."""
        recent = np.array(codes[-window - window // 2 :])
        earlier, latest = sliding_window_view(recent[:-1], window), recent[-window:]
        # Only changes count, or else any two pauses would be copies of each other.
        changes, periods = np.flatnonzero(np.diff(latest)) + 1, np.arange(len(earlier), 0, -1)
        repeated = (earlier[:, changes] == latest[changes]).sum(1)
        # An inexact loop has enough once its repeats would fill the time allowed, and more than a second copy.
        enough = _LOOP_SHARE * np.minimum(len(changes), np.maximum(self._window, 1.5 * periods))
        return len(changes) >= _FEWEST_CHANGES and bool((repeated >= enough).any())
