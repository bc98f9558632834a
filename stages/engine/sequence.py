"""A request in the engine, and its share of one step."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, TypeVar

from ..contract import Job
from ..payloads import Array

POSITION_STEP = 2**-24  # a video's positions are not whole numbers, but they travel with a step's other integers


@dataclass(eq=False, kw_only=True)
class Sequence:
    """A model subclasses this with what it needs to embed each position."""

    job: Job
    input_length: int  # positions before the first sampled token
    tokens: list[int] = field(default_factory=list)
    positions: Array | None = None  # [input_length, 3], where they are not 0, 1, 2, ...
    finished: bool = False  # it samples no more, and runs only for its hidden states
    pending: int = 0  # tokens that a step in flight is sampling, which are not in `tokens` yet

    # The scheduler's:
    rank: tuple[int, int] = (0, 0)  # priority, then arrival
    slot: int = -1
    block_table: list[int] = field(default_factory=list)  # its blocks of the KV cache, in order
    digests: list[bytes] = field(default_factory=list)  # of its full blocks, each covering all before it
    private: list[bytes] = field(default_factory=list)  # those of them that only it can find, after a preemption
    removed: bool = False
    computed: int = 0  # with the step in flight
    prompt_length: int = 0  # all that was known when it was admitted: after a preemption or a restart, its tokens too

    @property
    def length(self) -> int:
        """The positions whose input is known. The last token of a finished sequence is never fed back."""
        return self.input_length + len(self.tokens) + (-1 if self.finished else self.pending)

    @property
    def drawn(self) -> int:
        return len(self.tokens) + self.pending

    @property
    def awaits_first(self) -> bool:
        """It has sent nothing yet."""
        return not self.tokens

    @property
    def runs_ahead(self) -> bool:
        """Whether its next step may be launched before the host has seen its last token."""
        return True

    @property
    def starved(self) -> bool:
        """Its next position needs input from another stage."""
        return False

    @property
    def runnable(self) -> bool:
        if self.job.paused or self.job.done or self.computed >= self.length:
            return False
        return not self.starved and (not self.pending or self.runs_ahead)

    @property
    def reusable(self) -> int:
        """How many of its first positions may come from the prefix cache."""
        return self.length - 1

    def position(self, index: int) -> tuple[int, int, int]:
        """On the three rotary axes, in `POSITION_STEP`s. Generated tokens go on from the prompt's highest position."""
        if self.positions is not None and index < self.input_length:
            time, row, column = (round(float(each) / POSITION_STEP) for each in self.positions[index])
            return time, row, column
        position = round((index + self._shift) / POSITION_STEP)
        return position, position, position

    @cached_property
    def _shift(self) -> float:
        return 0 if self.positions is None else float(self.positions.max()) + 1 - self.input_length

    def fingerprint(self, start: int, end: int) -> bytes | None:
        """Equal for sequences whose inputs at these positions are equal. None keeps them from other sequences."""
        return None

    def preempted(self) -> None:
        """It has lost its slot, and whatever was kept there. No step in flight holds a token of it."""


S = TypeVar("S", bound=Sequence)


@dataclass(frozen=True)
class Row(Generic[S]):
    sequence: S
    prompt_length: int
    computed: int
    span: int

    @property
    def is_prefill(self) -> bool:
        # Not `span > 1`: the last chunk of a prompt can be a single token.
        return self.computed < self.prompt_length

    @property
    def end(self) -> int:
        return self.computed + self.span
