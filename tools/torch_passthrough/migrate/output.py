"""Streaming bytes into a new file, in constant memory."""

import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from torch_passthrough.errors import PassthroughError


_BUFFER = 1 << 20
_STRIDE = 16 << 20


@dataclass(frozen=True)
class Span:
    """A run of bytes in a file."""

    path: Path
    start: int
    size: int

    @classmethod
    def whole(cls, path: Path) -> "Span":
        return cls(path, 0, path.stat().st_size)

    def chunks(self) -> Iterator[bytes]:
        with open(self.path, "rb", buffering=0) as file:
            file.seek(self.start)
            left = self.size
            while left > 0:
                if not (chunk := file.read(min(left, _BUFFER))):
                    raise PassthroughError(f"{self.path}: it shrank while being read")
                left -= len(chunk)
                yield chunk

    def read(self) -> bytes:
        return b"".join(self.chunks())

    def digest(self) -> bytes:
        state = hashlib.sha256()
        for chunk in self.chunks():
            state.update(chunk)
        return state.digest()


class Output:
    def __init__(self, file: BinaryIO, progress: Callable[[int], object]) -> None:
        self._file, self._progress = file, progress
        self.position = self._flushed = 0

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self._advance(len(data))

    def copy(self, span: Span) -> None:
        done = 0
        if sys.platform == "linux" and span.size > _BUFFER // 16:
            self._file.flush()
            # If the file system refuses, the plain writes below go on, or say why.
            with (
                open(span.path, "rb", buffering=0) as src,
                contextlib.suppress(OSError),
            ):
                while count := os.sendfile(
                    self._file.fileno(),
                    src.fileno(),
                    span.start + done,
                    min(span.size - done, _STRIDE),
                ):
                    done += count
                    self._advance(count)
        if done < span.size:
            for chunk in Span(span.path, span.start + done, span.size - done).chunks():
                self.write(chunk)

    def _advance(self, count: int) -> None:
        self.position += count
        self._progress(count)
        if sys.platform == "linux" and self.position - self._flushed >= _STRIDE:
            # This starts the write to disk, which then overlaps with the copying.
            size = self.position - self._flushed
            with contextlib.suppress(OSError):
                descriptor = self._file.fileno()
                os.posix_fadvise(
                    descriptor, self._flushed, size, os.POSIX_FADV_DONTNEED
                )
            self._flushed = self.position


Writer = Callable[[Output], None]


def literal(data: bytes) -> Writer:
    return lambda output: output.write(data)


def copier(path: Path) -> Writer:
    return lambda output: output.copy(Span.whole(path))


def write_file(path: Path, writer: Writer, progress: Callable[[int], object]) -> None:
    """Create ``path`` for its owner alone, and flush it to disk."""
    with open(path, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
        writer(Output(file, progress))
        file.flush()
        os.fsync(file.fileno())
