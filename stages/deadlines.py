"""A stream's playback, as the driver tells it to every stage, and the slacks at which stages act on it."""

import time

from msgspec import Struct

# Seconds of slack.
NEW = 1.0  # what a stream counts as until its first sound: it passes all but those that are about to run dry
PRESSED = 2.0  # with less, others make way for it
AHEAD = 5.0  # with more, it makes way, and ranks with the jobs that nobody is playing


class Playback(Struct, frozen=True, array_like=True):
    """A listener who starts at the first sound, and plays on whenever there is any."""

    speed: float = 1
    delivered: float = 0  # seconds of audio
    dry_at: float = 0  # seconds since the epoch

    def after(self, seconds: float) -> "Playback":
        """When so much more audio has just been delivered."""
        return Playback(self.speed, self.delivered + seconds, max(self.dry_at, time.time()) + seconds / self.speed)

    def slack(self, made: float = 0) -> float:
        """Seconds until it runs dry, if `made` seconds of audio in all will reach it."""
        return max(0.0, self.dry_at - time.time()) + max(0.0, made - self.delivered) / self.speed
