"""One job's frames on their way out of the talker: journalled, watched, and sent or held back.

A reply that nobody plays is held back until it ends, so that it can be made again if it gets stuck. The journal has
each frame, "retry" where the frames so far were dropped, and "sent" where held frames left. So a talker that resumes
takes the same seeds, and never joins the frames of two.
"""

from typing import Any

import numpy as np
from msgspec import structs

from ..contract import Job
from ..payloads import Array, Frames
from ..request import derive_seed
from .family import ContinuousFamily, TalkerFamily, TalkerInput
from .model import TalkerSequence
from .stage import STUCK_SECONDS
from .stuck import StuckWatch

# Of frames that have not been delivered, no more count as slack: a codec may be holding them for a chunk of fixed size.
_TRUSTED_SECONDS = 1
_MADE_AGAIN = "the talker got stuck, and made the speech again with another seed"


class Reply:
    def __init__(self, job: Job, given: TalkerInput[Any], family: TalkerFamily[Any], marks: int) -> None:
        """`marks` counts the values at the start of a frame that only the journal gets."""
        self.job, self.input, self._marks, self._frame_seconds = job, given, marks, family.frame_seconds
        self.sampling = family.sampling.overridden(structs.asdict(job.params))
        if (seconds := job.params.stuck_seconds) is None:
            seconds = 0 if job.params.max_frames else STUCK_SECONDS
        has_codes = not isinstance(family, ContinuousFamily)
        self.watch = StuckWatch(seconds, family.frame_seconds) if seconds and has_codes else None
        may_retry = self.watch and job.params.stuck_retries and not self.sampling.greedy
        # A caller who feeds the text may be waiting for its sound.
        self.is_held = bool(may_retry) and not job.playback and not job.text_in_pieces
        self.seed, self._retries = job.seed, 0
        self.frames: list[Array] = []  # of this seed. Its sequence appends to them.
        for entry in job.journal:
            match entry:
                case Frames():
                    self.frames += (frame[None] for frame in entry.codes)
                case "retry":
                    self._take_next_seed()
                case "sent":
                    self.is_held = False
        if not self.is_held:
            self._send_all()

    def take_frame(self, sequence: TalkerSequence) -> None:
        """Journals the sequence's last frame, sends it unless it is held, and ends the sequence if it is stuck."""
        job, count, piece = self.job, len(self.frames), Frames(self.frames[-1])
        if job.playback:
            made, trusted = count * self._frame_seconds, job.playback.delivered + _TRUSTED_SECONDS
            job.made = made if made < trusted else trusted
        job.record(piece)
        if count == 1 or self._marks:
            piece = Frames(piece.codes[:, self._marks :], self.input.context if count == 1 else None)
        if not self.is_held:
            job.emit("frames", piece)
        if self.watch and (stuck := self.watch.check(sequence.tokens)):
            sequence.reason, sequence.finished = stuck, True

    def retry(self) -> bool:
        """Drops the frames and takes the next seed. Returns False if some were sent, or if no retry is left."""
        if not self.is_held or self._retries >= self.job.params.stuck_retries:
            return False
        self.job.record("retry")
        self._take_next_seed()
        return True

    def release(self) -> None:
        """Sends the frames that were held back."""
        if self.is_held:
            self.is_held = False
            self.job.record("sent")
            self._send_all()

    def _take_next_seed(self) -> None:
        self.frames, self._retries = [], self._retries + 1
        self.seed = derive_seed(self.seed, "retry")
        if self._retries == 1:
            self.job.warnings.append(_MADE_AGAIN)

    def _send_all(self) -> None:
        if self.frames:
            self.job.emit("frames", Frames(np.concatenate(self.frames)[:, self._marks :].copy(), self.input.context))
