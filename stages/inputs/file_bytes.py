"""Reads the bytes of a file as they are needed, since it may be too large to hold."""

import bisect
import io
import os
import weakref
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Literal

_BLOCK = 1 << 16


class BadFile(Exception):
    """The bytes are invalid. The message continues a sentence that starts with the field's name."""


class FileBytes:
    """Has the length, the slices and the `startswith` of bytes. It keeps no position, so readers may share it."""

    def __init__(
        self, read: Callable[[int, int], bytes], length: int, close: Callable[[], object] = lambda: None
    ) -> None:
        """`read(start, count)` returns so many bytes."""
        self._read, self._length, self.close = read, length, close
        self._block = 0, b""  # the last that was read, since a container's headers are small and close together

    @classmethod
    def of(cls, data: "bytes | FileBytes") -> "FileBytes":
        return data if isinstance(data, FileBytes) else cls(lambda start, count: data[start : start + count], len(data))

    @classmethod
    def open(cls, descriptor: int) -> "FileBytes":
        """Holds the file open until `close`, or until nothing uses it. The descriptor may be closed meanwhile."""
        own = io.FileIO(os.dup(descriptor))

        def read(start: int, count: int) -> bytes:
            if len(data := os.pread(own.fileno(), count, start)) < count:
                raise OSError("the file has shrunk since it was opened")
            return data

        return cls(read, os.fstat(descriptor).st_size, weakref.finalize(read, own.close))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(self._length)
        first, block = self._block
        if not first <= start <= stop <= first + len(block):
            if stop - start > _BLOCK:
                return self._read(start, stop - start)
            first, block = self._block = start, self._read(start, min(_BLOCK, self._length - start))
        return block[start - first : stop - first]

    def startswith(self, prefix: bytes | tuple[bytes, ...], start: int = 0) -> bool:
        return self[start : start + 16].startswith(prefix)

    def need(self, length: int) -> None:
        if length > self._length:
            raise BadFile(f"is cut off: it needs at least {length:,} bytes, and has {self._length:,}")

    def number(self, start: int, length: int, order: Literal["big", "little"] = "big") -> int:
        self.need(start + length)
        return int.from_bytes(self[start : start + length], order)

    def after_id3(self, at: int = 0) -> int:
        """Skips any ID3 tags, with their cover art and their padding."""
        while self.startswith(b"ID3", at):
            size = sum(self.number(at + 6 + index, 1) << 7 * (3 - index) for index in range(4))
            self.need(at := at + 10 + size + (10 if self.number(at + 5, 1) & 0x10 else 0))
            at = self.after_zeros(at)
        return at

    def after_zeros(self, start: int) -> int:
        """Returns the first place from `start` on whose byte is not zero, or the length."""
        while (block := self[start : start + 512]) and not block.strip(b"\0"):
            start += len(block)
        return start + len(block) - len(block.lstrip(b"\0"))

    def only(self, parts: Iterable[tuple[int, int]]) -> "FileBytes":
        """Returns those parts, each a start and a stop, as one file."""
        kept = list(parts)
        starts = [0, *accumulate(stop - start for start, stop in kept)]

        def read(start: int, count: int) -> bytes:
            pieces = []
            while count > 0:
                first, stop = kept[index := bisect.bisect(starts, start) - 1]
                at = first + start - starts[index]
                pieces.append(self._read(at, length := min(count, stop - at)))
                start, count = start + length, count - length
            return b"".join(pieces)

        return FileBytes(read, starts[-1])


class FileReader:
    """Has what PyAV needs of a file."""

    def __init__(self, data: FileBytes) -> None:
        self._data, self._at = data, 0

    def read(self, count: int) -> bytes:
        piece = self._data[self._at : self._at + count]
        self._at += len(piece)
        return piece

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, len(self._data))[whence])
        return self._at
