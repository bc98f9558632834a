"""Memory for what kernels read from end to end. It is from NumPy, which asks for huge pages for a large array."""

import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...payloads import Array
from .vectors import LINE

_SLAB_BYTES = 64 << 20


def aligned_bytes(size: int) -> Tensor:
    array = np.empty(size + LINE, np.uint8)
    return torch.from_numpy(array)[-array.ctypes.data % LINE :][:size]


class _Slabs:
    """Lays matrices side by side, since most are smaller than a huge page. A slab is freed with the last of them."""

    def __init__(self) -> None:
        self._slab: Callable[[], Array | None] = lambda: None
        self._used = 0

    def take(self, size: int) -> Tensor:
        if (slab := self._slab()) is None or self._used + size > len(slab):
            slab = aligned_bytes(max(size, _SLAB_BYTES)).numpy()
            self._slab, self._used = weakref.ref(slab), 0
        start, self._used = self._used, self._used + size + -size % LINE
        return torch.from_numpy(slab)[start : start + size]


slabs = _Slabs()
