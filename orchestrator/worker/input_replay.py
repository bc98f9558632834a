"""After a restart, gives a stage its input in the pieces, and in the order, that its input log holds."""

from collections import Counter, defaultdict, deque
from typing import Any

from ..stages.payloads import DIVISIBLE, join, size, split
from ..transport.input_log import END, entries

ENDED = object()  # in place of a piece
_CHANGED = "its input is not the one that it had before the restart, so it cannot resume"


class InputReplay:
    def __init__(self, log: bytes) -> None:
        self._entries = entries(log)
        self._next = next(self._entries, None)
        self._pending: defaultdict[int, deque[Any]] = defaultdict(deque)  # by edge
        self._units: Counter[int] = Counter()  # in those
        self._example: dict[int, Any] = {}  # each edge's last piece, to cut an empty one from

    @property
    def in_log(self) -> bool:
        """True if the next piece is one that an earlier attempt was given."""
        return self._next is not None

    @property
    def over(self) -> bool:
        return self._next is None and not any(self._pending.values())

    def add(self, edge: int, piece: Any) -> None:
        self._pending[edge].append(piece)
        if piece is not ENDED:
            self._units[edge] += size(piece)
            self._example[edge] = piece

    def take(self) -> tuple[int, Any] | None:
        """Returns the next edge and piece, or None until more is added. Raises if the input has changed."""
        if self._next is None:
            return next(((edge, pieces.popleft()) for edge, pieces in self._pending.items() if pieces), None)
        edge, wanted = self._next
        pieces = self._pending[edge]
        ended = bool(pieces) and pieces[-1] is ENDED
        if not ended and (not pieces or wanted == END or self._units[edge] < wanted):
            return None
        if self._units[edge] < wanted or (wanted == END and self._units[edge]):
            raise ValueError(_CHANGED)
        self._next = next(self._entries, None)
        if wanted == END:
            pieces.clear()
            return edge, ENDED
        self._units[edge] -= wanted
        return edge, self._cut(pieces, wanted) if pieces[0] is not ENDED else split(self._example.get(edge, ""), 0)[0]

    @staticmethod
    def _cut(pieces: deque[Any], wanted: int) -> Any:
        parts = [pieces.popleft()]
        have = size(parts[0])
        while have < wanted:
            parts.append(pieces.popleft())
            have += size(parts[-1])
        if have > wanted:
            if not isinstance(last := parts[-1], DIVISIBLE):
                raise ValueError(_CHANGED)
            parts[-1], rest = split(last, size(last) - (have - wanted))
            pieces.appendleft(rest)
        return parts[0] if len(parts) == 1 else join(parts)
