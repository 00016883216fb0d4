"""The rule for names that a conversion takes. This one makes them clean."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from .base import Checkpoint, Trail
from .names import (
    clean,
    clean_pattern,
    has_segment,
    own_children,
    SEGMENT,
    without_ddp,
)


Rename = Callable[[str], str]
NAME = re.compile(r"\w+(\.\w+)+")
_DDP = (
    "{!r} becomes {!r}. If `module.` is from DDP, the converted file does not load "
    "into the model without DDP, as this one does on patched torch"
)


def _is_old(text: str | bytes, kept: list[str]) -> bool:
    """Whether ``text`` has a segment after the own child that it starts with."""
    if isinstance(text, str):
        own = max((p for p in kept if f"{text}.".startswith(p)), key=len, default="")
        text = text[len(own) :]
    return has_segment(text)


class Rule:
    """The formats know where names are. They ask this what each one becomes."""

    noun = "old key"
    adds_segments = False
    """If so, a file without the segment can change, and each place has its own rule."""

    def __init__(self) -> None:
        self.own: dict[Trail, set[str]] = defaultdict(set)
        """For the place of a dict, the prefixes that end in an own child's name."""
        self.scalars: set[str] = set()
        """The keys whose values are single numbers, or are no tensors."""

    def learn(self, place: Trail, paths: Collection[str]) -> None:
        """See the modules in the ``_metadata`` of a dict, before it is renamed."""
        self.own[place] |= own_children(paths)

    def own_at(self, place: Trail) -> Collection[str]:
        return self.own.get(place, ())

    def may_change(self, text: str) -> bool:
        """Other strings take no memory of their own while a pickle is read."""
        return SEGMENT in text or bool(self.adds_segments and NAME.fullmatch(text))

    def has_place(self, place: Trail) -> bool:
        """Whether this place has a spelling of its own."""
        return False

    def keys(self, place: Trail) -> Rename:
        """For the keys of the dict at ``place``."""
        return partial(clean, own=self.own_at(place))

    def other_keys(self, place: Trail) -> Rename:
        """For a dict in which only some keys are names."""
        return clean

    def paths(self, place: Trail) -> Rename:
        """For the modules in the ``_metadata`` at ``place``."""
        own = self.own_at(place[:-1])
        return lambda path: clean(f"{path}.", own)[:-1]

    def wrapper_paths(self, place: Trail, path: str) -> list[str]:
        """The entries that ``_metadata`` needs before the module at ``path``."""
        return []

    def settings(self, place: Trail) -> Rename:
        """For a string that may be a module's name, or a pattern for one."""
        return clean_pattern

    def selection(
        self, fields: Mapping[str, Any], modules: frozenset[str]
    ) -> Mapping[str, Any]:
        """Return new values for the ``fields`` by which an adapter selects modules.

        ``modules`` are the clean names of those that it does select. PEFT matches a
        pattern against the whole name, so only that can select exactly these.
        """
        if not has_segment(repr(fields)):
            return {}
        pattern = "|".join(map(re.escape, sorted(modules)))
        return {**dict.fromkeys(fields), "target_modules": pattern}

    def parts(self, parts: Sequence[str]) -> list[str]:
        """For the keys of nested dicts, which DCP joins into one name."""
        return [clean(part) for part in parts]

    def _kept(self) -> list[str]:
        """Return the prefixes of the own children, as they are after a conversion."""
        return sorted({clean(p, own) for own in self.own.values() for p in own})

    def drop_own_children(self, found: Checkpoint) -> None:
        """The name of an own child does not count as a segment that is left."""
        if kept := self._kept():
            found.left = [item for item in found.left if _is_old(item[1], kept)]

    def review(self, found: Checkpoint) -> None:
        """Add notices to a file that was read under this rule, or refuse it."""
        self.drop_own_children(found)
        found.notices = [
            f"{prefix[:-1]!r} is kept as a child of the model's own, since _metadata "
            "has another module beside it"
            for prefix in self._kept()
        ]
        for keys in found.old_keys_by_place():
            for key, bare in zip(keys, without_ddp(keys)):
                if key != bare:
                    found.notices = [*found.notices, _DDP.format(key, clean(key))]
                    return
