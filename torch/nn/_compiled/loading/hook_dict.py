"""The dict that a load pre-hook or an override gets, if the spellings differ."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, TYPE_CHECKING

from ..lookups.alias_dict import AliasDict


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from ..names.keys import StateDict


class HookAliases:
    """The aliases of a :class:`HookDict`, and what the running hook has done to it.

    Args:
        find: Returns the given key for which a name is an alias, or None.
    """

    def __init__(self, find: Callable[[str], str | None]) -> None:
        self.find = find
        self.deleted: set[str] = set()
        self.begin_hook()

    def begin_hook(self) -> None:
        self.is_listed = False
        # The keys that the hook has written over, with the values that they had.
        self.overwritten: StateDict = {}


class HookDict(AliasDict):
    """Lets a hook find a key that it was given by the other spelling.

    A hook that has listed the keys gets exact answers from then on. It has seen their
    spelling, and may check that ``new not in state`` before it renames one.

    What a hook writes under one name, it neither reads nor deletes under the other. So
    ``state[new] = state[old]`` and then ``del state[old]`` keeps the value, whichever
    of the two is the alias.
    """

    __slots__ = ()
    _aliases: HookAliases

    def _key_for(self, name: str) -> str | None:
        aliases = self._aliases
        if aliases.is_listed or name in aliases.deleted:
            return None
        return aliases.find(name)

    def __missing__(self, name: Any) -> Any:
        key = self._aliased(name)
        if key is not None and key in self._aliases.overwritten:
            return self._aliases.overwritten[key]
        return super().__missing__(name)

    def __setitem__(self, name: Any, value: Any) -> None:
        if self._aliases is not None:
            earlier = self[name] if self._has(name) else value
            self._aliases.overwritten.setdefault(name, earlier)
        super().__setitem__(name, value)

    def __delitem__(self, name: Any) -> None:
        """Delete the name, and with it the given key that it stands for."""
        key = self._aliased(name)
        if key is None or self._has(name):
            OrderedDict.__delitem__(self, name)
        if key is not None:
            self._aliases.deleted.add(name)
            if key not in self._aliases.overwritten:
                OrderedDict.__delitem__(self, key)

    def copy(self) -> HookDict:
        """A copy starts with these aliases, and what is done to it stays with it."""
        clone = super().copy()
        if self._aliases is not None:
            clone._aliases = HookAliases(self._aliases.find)
            clone._aliases.is_listed = self._aliases.is_listed
        return clone

    def _note_listing(self) -> None:
        if self._aliases is not None:
            self._aliases.is_listed = True

    def __iter__(self) -> Iterator[Any]:
        self._note_listing()
        return super().__iter__()

    def __reversed__(self) -> Iterator[Any]:
        self._note_listing()
        return super().__reversed__()

    def items(self) -> Any:
        self._note_listing()
        return super().items()


def begin_hook(state_dict: StateDict) -> None:
    """Let the next hook find aliases, even if the one before it listed the keys."""
    if isinstance(state_dict, HookDict) and state_dict._aliases is not None:
        state_dict._aliases.begin_hook()


def plain(state_dict: StateDict) -> StateDict:
    """Return the real entries, for torch's own use. That does not count as listing."""
    if isinstance(state_dict, HookDict):
        return dict(OrderedDict.items(state_dict))
    return state_dict
