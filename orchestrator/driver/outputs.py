"""What the caller has been given of each output, over all attempts, so that nothing is given twice or left out."""

import zlib
from collections import Counter
from typing import Any

from ..errors import StageError
from ..graph.graph import Edge
from ..stages import Probe
from ..stages.payloads import size, split

REPEAT = object()


class Outputs:
    def __init__(self) -> None:
        self.delivered: Counter[str] = Counter()  # by output, in its units
        self._checksums: Counter[str] = Counter()  # of the text delivered
        self.start_attempt({})

    def start_attempt(self, starts: dict[int, int]) -> None:
        """Count each edge from its entry in `starts`, the units that the new attempt leaves out."""
        self._starts = starts
        self._offsets = Counter(starts)  # by edge. The talker's first audio shares an output with the codec's.
        self._repeated_checksums: Counter[int] = Counter()

    def trim(self, edge: Edge, piece: Any) -> Any:
        """Returns the part of the piece that the caller has not had, or `REPEAT`."""
        if isinstance(piece, Probe):  # it describes a step, and a later attempt takes other steps
            return piece
        output, length = edge.target_port, size(piece)
        repeated = self.delivered[output] - self._offsets[edge.id]
        self._offsets[edge.id] += length
        if repeated > 0:
            if isinstance(piece, str) and not self._starts.get(edge.id):  # the checksum is of the whole text
                so_far = self._repeated_checksums[edge.id] = _add(self._repeated_checksums[edge.id], piece[:repeated])
                if repeated <= length and so_far != self._checksums[output]:
                    raise _changed(edge)
            if repeated >= length:
                return REPEAT
            _, piece = split(piece, repeated)
        self.delivered[output] += length - repeated
        if isinstance(piece, str):
            self._checksums[output] = _add(self._checksums[output], piece)
        return piece

    def check_whole(self, edges: list[Edge]) -> None:
        """Raises `StageError` if the attempt, which has ended, made less of an output than the caller has had."""
        for edge in edges:
            made = max(self._offsets[other.id] for other in edges if other.target_port == edge.target_port)
            if made < self.delivered[edge.target_port]:
                raise _changed(edge)


def _add(checksum: int, text: str) -> int:
    return zlib.crc32(text.encode(), checksum)


def _changed(edge: Edge) -> StageError:
    return StageError(
        edge.source,
        f"made another '{edge.target_port}' after a restart than the caller had been given. "
        "A stage that is marked as resumable, this one or one before it, does not repeat itself.",
    )
