"""What the formats share: the limits, the errors and the shape of a checkpoint."""

import abc
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from ..errors import PassthroughError
from .output import Content


MAX_HEADER_BYTES = 100_000_000  # The cap that the safetensors format sets.
MAX_PICKLE_BYTES = 1 << 30
MAX_NESTING = 1_000

T = TypeVar("T")
Trail = tuple[object, ...]  # The keys and indexes that lead to a value in a file.


def show(trail: Trail) -> str:
    """Write a trail as the user would index: ``['model'][0]``."""
    return "".join(f"[{step!r}]" for step in trail) or "the top level"


class BadFile(Exception):
    """What is wrong with a file. ``reading`` adds the file's name."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a :class:`BadFile` into an error that names ``path``."""
    try:
        yield
    except BadFile as error:
        raise PassthroughError(f"{path}: {error}") from None
    except RecursionError:
        raise PassthroughError(f"{path}: its nesting is over the limit") from None


def check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise BadFile(f"its {what} takes {size:,} bytes, over the limit of {limit:,}")


def truncated(size: int, needed: int) -> BadFile:
    return BadFile(f"it is truncated: it has {size:,} bytes and needs {needed:,}")


def merging(
    items: Iterable[tuple[str, T]], rename: Callable[[str], str]
) -> Iterator[list[tuple[str, T]]]:
    """Yield each group of differently spelled names that would become one name."""
    groups = defaultdict(list)
    for item in items:
        groups[rename(item[0])].append(item)
    return (group for group in groups.values() if len({n for n, _ in group}) > 1)


def conflict(first: str, second: str) -> BadFile:
    return BadFile(
        f"{first} and {second} would become one key, but their contents differ. "
        "Remove the one that you do not want."
    )


def check_merges(
    items: Iterable[tuple[str, T]],
    contents: Callable[[T], object],
    rename: Callable[[str], str],
) -> None:
    """Refuse two names that would become one, unless their ``contents`` are equal."""
    for (name, value), *others in merging(items, rename):
        for other_name, other in others:
            if contents(other) != contents(value):
                raise conflict(repr(name), repr(other_name))


class Checkpoint(abc.ABC):
    """A file that can hold old keys. Making one reads names and no tensor data."""

    path: Path
    old_keys: list[str]
    """The names that a conversion changes."""
    places: Sequence[str] = ()
    """Where in the file they are."""
    left: Sequence[tuple[Trail, str | bytes]] = ()
    """Strings that have the segment and will keep it, since they may not be names."""
    note = ""
    notices: Sequence[str] = ()
    """What the rule for names has to say about the file."""
    is_partial = False
    """Whether it has names that cannot be read or placed, which a line explains."""

    def old_keys_by_place(self) -> list[list[str]]:
        """Return the old keys of each dict in the file."""
        return [self.old_keys]

    @abc.abstractmethod
    def convert(self) -> dict[Path, Content]:
        """Check that nothing would be lost. Return the files to write, in order.

        A new file differs in size from the old one. It gets the old one's time, and
        tools such as rsync skip a file if both are the same.
        """


class Shard(Checkpoint):
    """A checkpoint that an index can point to."""

    @abc.abstractmethod
    def keys(self) -> list[str]: ...

    @abc.abstractmethod
    def contents(self, key: str) -> object:
        """A value that is equal for two keys only if their contents are."""
