"""What the engine needs of a model: a decoder, its inputs for prefill and decode, and sampling.

With overlap, a step is launched before the host has the last one's results. So a model keeps on the device whatever
one step hands to the next, and each of its methods belongs either to the host or to the device.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, Generic, NamedTuple

from torch import Tensor

from ..layers.decoder import Decoder
from .sequence import Row, S


class Extra(NamedTuple):
    """One more result of a step, which comes to the host in the step's one read."""

    result: Tensor
    accept: Callable[[Tensor], None]  # on the host, after `Model.accept`


class Model(ABC, Generic[S]):
    decoder: Decoder
    padding: Sequence[Tensor]  # one row of each of `prepare`'s tensors, which reaches no request's slot
    usual_plans: Sequence[Hashable]  # those that are captured as CUDA graphs
    usual_layers: Sequence[tuple[int, ...]] = ((),)  # and the sets of hidden layers

    @abstractmethod
    def example(self, length: int) -> S:
        """Returns a made-up sequence for warming up, which samples at least twice, in the costliest way."""

    @abstractmethod
    def prepare(self, rows: list[Row[S]]) -> tuple[Hashable, list[Tensor]]:
        """Returns a plan of the work for the rows that are about to sample, and host tensors with a row for each.

        It may use how many tokens a sequence has drawn, but not the last one's value.
        """

    @abstractmethod
    def embed_prefill(self, row: Row[S]) -> Tensor:
        """Returns a prefill row's input: [span, width]."""

    @abstractmethod
    def embed_decode(self, plan: Any, prepared: Sequence[Tensor]) -> Tensor:
        """On the device: returns the inputs of all the step's decode rows, [rows, width]."""

    @abstractmethod
    def sample(self, plan: Any, hidden: Tensor, prepared: Sequence[Tensor]) -> Sequence[Tensor]:
        """On the device: samples from the last hidden state of each row, [rows, width]."""

    @abstractmethod
    def accept(self, row: Row[S], sampled: Sequence[Any]) -> None:
        """On the host: takes this row's part of what `sample` returned."""

    def extra(self, rows: list[Row[S]], sampled: Sequence[Tensor]) -> Extra | None:
        """Launches more work on what `sample` returned, outside its graph. It may read no value back."""
        return None

    def additions(self, row: Row[S]) -> Tensor | None:
        """Returns what a prefill row adds after each of the first layers: [layers, span, width]."""
        return None

    def layers_wanted(self, row: Row[S]) -> Collection[int]:
        return ()

    def observe(self, row: Row[S], layers: list[int], states: Tensor) -> None:
        """Takes a row's owned hidden states, [span, layers, width], if it wanted any. It comes before `accept`."""

    def codes(self, sequence: S) -> list[int] | None:
        """Returns the frame that left in the step just ended, for the probe."""
        return None
