"""Sends a job's hidden states to the readers of the `hidden` port. Each gets the layers and positions that it named."""

from collections.abc import Collection
from dataclasses import dataclass

import msgspec
from torch import Tensor

from ..contract import Job
from ..errors import RequestError, SetupError
from ..payloads import Hidden, HiddenAsk

_ENDLESS = 2**62


@dataclass(frozen=True)
class _Selection:
    layers: list[int]  # in rising order
    end: int  # of the positions

    def cut(self, piece: Hidden) -> Hidden | None:
        """Returns the selected part of a piece that has at least these layers, or None if there is no such part."""
        if piece.start >= self.end:
            return None
        states = piece.states[: self.end - piece.start]
        if piece.layers != self.layers:
            states = states[:, [piece.layers.index(layer) for layer in self.layers]]
        return Hidden(piece.start, self.layers, states)


class HiddenFeed:
    """Publishes each position that a reader asked for, once and in order, however often it is computed."""

    def __init__(self, job: Job, prompt: list[int], prompt_length: int, depth: int, default: list[int]) -> None:
        def select(given: object) -> _Selection:
            ask = HiddenAsk(default) if given is None else msgspec.convert(given, HiddenAsk)
            if ask.if_tokens is not None and set(ask.if_tokens).isdisjoint(prompt):
                return _Selection([], 0)
            return _Selection(resolve_layers(ask.layers, depth), prompt_length if ask.prompt_only else _ENDLESS)

        selections = [select(ask) for ask in job.asks.get("hidden", [None])] if "hidden" in job.wanted else []
        job.views["hidden"] = [selection.cut for selection in selections]
        self._job, self.prompt_length = job, prompt_length
        self.layers = sorted({layer for selection in selections for layer in selection.layers})
        self.end = max((selection.end for selection in selections), default=0)
        self.published = 0

    def wants(self, end: int) -> bool:
        """True if a position before `end` has yet to be sent."""
        return self.published < min(end, self.end)

    def publish(self, start: int, layers: list[int], states: Tensor) -> None:
        """`states` is owned, holds at least this feed's layers, and starts no later than the next position due."""
        due = Hidden(self.published, layers, states[self.published - start :])
        if piece := _Selection(self.layers, self.end).cut(due):
            self._job.emit("hidden", piece)
            self.published += len(piece.states)


def resolve_layers(layers: Collection[int], depth: int, option: str | None = None) -> list[int]:
    """Returns the layers counted from 0, in rising order. If they come from an `option`, an error is the graph's."""
    for layer in layers:
        if not -depth - 1 <= layer <= depth:
            cause = f"there is no hidden layer {layer}: they run from 0, the embedding, to {depth}"
            raise SetupError(f"`{option}`: {cause}") if option else RequestError(cause)
    return sorted({layer % (depth + 1) for layer in layers})
