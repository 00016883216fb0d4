"""What the formats share: clean names, the limits and the shape of a checkpoint."""

import abc
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from ..errors import PassthroughError
from .output import Content


MAX_HEADER_BYTES = 100_000_000  # The cap that the safetensors format sets.
MAX_PICKLE_BYTES = 1 << 30
MAX_NESTING = 1_000

# Adapters replace the dots of a name, as in lora_unet__orig_mod_fc.
_OLD_SEGMENT = re.compile(
    r"(?<![^.])_orig_mod[._]|(?<=([-_/]))_orig_mod\1|(?:[-_/]_orig_mod)+(?=\.)"
)
# Other tools remove them, as in blocks0_orig_modfcweight, which is only reported.
# Words such as _orig_model and my_orig_mod have no segment.
_ANY_SEGMENT = re.compile(
    r"(?<![^\W_])_orig_mod(?![^\W_])|_orig_mod(?!(e|el|ule)s?(?![^\W_]))[^\W_]"
)
T = TypeVar("T")
Trail = tuple[object, ...]  # The keys and indexes that lead to a value in a file.


def has_segment(value: object) -> bool:
    if isinstance(value, (bytes, bytearray)):  # It may be a checkpoint itself.
        return b"_orig_mod" in value
    if not isinstance(value, str) or "_orig_mod" not in value:
        return False
    # Before protocol 3, bytes are pickled as a string.
    return "\0" in value or "\x80" in value or bool(_ANY_SEGMENT.search(value))


def show(trail: Trail) -> str:
    return "".join(f"[{step!r}]" for step in trail) or "the top level"


def clean(key: str, own: Container[str] = ()) -> str:
    """``own`` has the prefixes that end in the name of a model's own child."""
    if "_orig_mod" not in key:
        return key
    return _OLD_SEGMENT.sub(lambda m: m[0] * (key[: m.end()] in own), key)


class BadFile(Exception):
    """What is wrong with a file. ``reading`` adds the file's name."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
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
    for (name, value), *others in merging(items, rename):
        for other_name, other in others:
            if contents(other) != contents(value):
                raise conflict(repr(name), repr(other_name))


class Checkpoint(abc.ABC):
    """A file that can hold old keys. Making one reads names and no tensor data."""

    path: Path
    old_keys: list[str]  # The names that a conversion changes.
    places: Sequence[str] = ()  # Where in the file they are.
    left: Sequence[tuple[Trail, str | bytes]] = ()
    """Strings that have the segment and will keep it, since they may not be names."""
    note = ""
    notices: Sequence[str] = ()  # What the rule for names has to say about it.
    is_partial = False
    """Whether it has names that cannot be read or placed, which a line explains."""

    def old_keys_by_place(self) -> list[list[str]]:
        return [self.old_keys]

    @abc.abstractmethod
    def convert(self) -> dict[Path, Content]:
        """Check that nothing would be lost. Return the files to write, in order."""


class Shard(Checkpoint):
    """A checkpoint that an index can point to."""

    @abc.abstractmethod
    def keys(self) -> list[str]: ...

    @abc.abstractmethod
    def contents(self, key: str) -> object:
        """A value that is equal for two keys only if their contents are."""
