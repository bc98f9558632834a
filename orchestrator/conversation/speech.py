"""A spoken answer: its text, when its words are said, and how much of it the listener has heard."""

import math
import re
import time

from ..stages import Word
from ..stages.playback import Playback

_CHARACTERS_A_SECOND = 14  # a little slower than voices speak, so that an estimate errs towards less
_PAUSE_SECONDS = 0.5  # that may follow the last word with a time
_JITTER_SECONDS = 0.5  # by which a microphone's sound may come early or late
_UNFINISHED_WORD = re.compile(r"[^\s\u2e80-\u9fff\uff00-\uffef]*\Z")  # Chinese and Japanese may be cut anywhere


class InputClock:
    """Whether a caller's sound comes at the pace of a microphone."""

    def __init__(self) -> None:
        self._due = self._steady_since = time.monotonic()  # when the last piece would have come, at that pace
        self._least_lag = math.inf
        self.has_caught_up = False  # it is live, and no piece is waiting behind the last

    def advance(self, seconds: float) -> None:
        self._due += seconds
        if abs((now := time.monotonic()) - self._due) > _JITTER_SECONDS or seconds > _JITTER_SECONDS:
            self._due = self._steady_since = now
            self._least_lag = math.inf
        # It creeps up, so that one lucky piece, or a slow microphone, does not set it for good.
        self._least_lag = min(self._least_lag + seconds / 100, now - self._due)
        self.has_caught_up = now - self._due < self._least_lag + seconds and self.is_live_since(now)

    def is_live_since(self, moment: float) -> bool:
        return self._steady_since <= min(moment, time.monotonic() - 2 * _JITTER_SECONDS)


class Speech:
    """All times are seconds of the audio as the caller gets it."""

    def __init__(self, speed: float) -> None:
        self._speed = speed
        self.text = ""
        self._words: list[Word] = []
        self.seconds = 0.0  # made so far
        self.is_whole = False
        self.cut_at: float | None = None
        self._playback = Playback()
        self._began: float | None = None

    def add_words(self, words: list[Word]) -> None:
        self._words += (Word(word.text, word.start / self._speed, word.end / self._speed) for word in words)

    def deliver(self, seconds: float) -> None:
        """The caller has taken so much more. It is assumed to play it at once."""
        self._began = self._began or time.monotonic()
        self._playback = self._playback.after(seconds, time.monotonic())

    @property
    def played(self) -> float:
        return self._playback.delivered - max(0.0, self._playback.dry_at - time.monotonic())

    def is_playing(self, input: InputClock) -> bool:
        """Only for a live caller. One that sends a file at a time is taken to play nothing."""
        if self._began is None or self.cut_at is not None:
            return False
        return self.played < self.seconds - 0.01 and input.is_live_since(self._began)

    def heard(self) -> str:
        """The text up to the last word that had ended at `cut_at`."""
        at = self.cut_at
        if at is None or (self.is_whole and at >= self.seconds - 0.01):
            return self.text
        known, since = 0, 0.0  # characters, and seconds
        for word in self._words:
            if word.end > at:
                return self.text[:known]
            # A stage between the thinker and the talker may have changed the word.
            found = self.text.find(word.text, known, known + len(word.text) + 200)
            known, since = found + len(word.text) if found >= 0 else known, word.end + _PAUSE_SECONDS / self._speed
        pace = _CHARACTERS_A_SECOND * self._speed
        if self.is_whole and self.seconds > since:
            pace = (len(self.text) - known) / (self.seconds - since)
        rest = self.text[known : known + int(max(0.0, at - since) * pace) + 1]
        return (self.text[:known] + rest[: len(rest) - len(_last_word(rest))]).rstrip()


def _last_word(text: str) -> str:
    found = _UNFINISHED_WORD.search(text[-200:])
    return found[0] if found else ""
