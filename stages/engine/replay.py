"""Runs a step at a few fixed batch sizes on static buffers, which is the form that a CUDA graph can replay."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Step = Callable[..., Sequence[Tensor]]


def bucket(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24, ..."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power


@dataclass(frozen=True)
class Borrowed:
    """A view of a static buffer, which the next step overwrites."""

    view: Tensor


def own(tensor: Tensor | Borrowed) -> Tensor:
    """Something that may leave the stage. It copies only what is borrowed, or not in host memory."""
    return tensor.view.to("cpu", copy=True) if isinstance(tensor, Borrowed) else tensor.cpu()


class Replay:
    """`function(variant, *inputs)` must read no value back, and all its shapes must follow from variant and batch.

    `padding` has one row for each input: what the rows that fill a bucket hold.
    """

    def __init__(
        self, function: Step, padding: Sequence[Tensor], most: int, device: torch.device, *, pad: bool = True
    ) -> None:
        self._function, self._most, self._pad = function, most, pad
        self._padding = [row.to(device) for row in padding]
        self.inputs = [row.expand(most, *row.shape).clone() for row in self._padding]
        self._outputs: dict[Any, Tensor] = {}

    def __call__(self, variant: Hashable, *inputs: Tensor) -> list[Borrowed]:
        """An input may be shorter than its buffer on any axis. The variant must then say by how much."""
        rows = len(inputs[0])
        size = min(bucket(rows), self._most) if self._pad else rows
        for buffer, value, padding in zip(self.inputs, inputs, self._padding, strict=True):
            buffer[tuple(map(slice, value.shape))] = value
            if size > rows:
                buffer[rows:size] = padding
        results = []
        for index, output in enumerate(self._function(variant, *(buffer[:size] for buffer in self.inputs))):
            key = index, output.shape[1:]
            if key not in self._outputs:
                self._outputs[key] = torch.empty((self._most, *key[1]), dtype=output.dtype, device=output.device)
            self._outputs[key][:size] = output
            results.append(Borrowed(self._outputs[key][:rows]))
        return results
