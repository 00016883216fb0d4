"""Streaming bytes into a new file, in constant memory."""

import functools
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import PassthroughError


_BUFFER = 1 << 20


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

    def digest(self, algorithm: str = "sha256") -> bytes:
        state = hashlib.new(algorithm, usedforsecurity=False)
        for chunk in self.chunks():
            state.update(chunk)
        return state.digest()


Content = Iterable[bytes]
Progress = Callable[[int], object]


def write_file(path: Path, content: Content, progress: Progress) -> None:
    """Create ``path`` for its owner alone, and flush it to disk."""
    with open(path, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
        for chunk in content:
            progress(file.write(chunk))
        file.flush()
        os.fsync(file.fileno())
