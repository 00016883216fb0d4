"""The dict that ``torch.load`` returns for weights with old keys.

It has the keys that were saved, and finds them by their clean names. So this still
copies the weights of an old file::

    for name, parameter in model.named_parameters():
        if name in old:
            parameter.data.copy_(old[name])
"""

from __future__ import annotations

from argparse import Namespace
from collections import OrderedDict
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import torch

from ..mode import CLEAN_KEYS
from ..names.keys import OLD, strip
from .pytree_node import PytreeDict, register


# A file is often read before its model is built, so it cannot ask that model. But a
# program that compiles nothing has to get exact answers: it may be checking whether it
# still has to strip the keys.
_has_made_a_wrapper = False


def note_wrapper() -> None:
    """From now on, let the dicts from files find clean names."""
    global _has_made_a_wrapper
    _has_made_a_wrapper = True


class FileDict(PytreeDict):
    """Each old key that it was read with has its clean name as an alias.

    Writing by the clean name adds that key and updates the old one, and deleting by it
    deletes both. The old name stands only for itself. So ``state[new] = state[old]``
    and then ``del state[old]`` keeps the value.
    """

    __slots__ = ()
    # For a clean name, its old keys. Only an own child gives a model more than one.
    _aliases: dict[str, list[str]]

    def _key_for(self, name: str) -> str | None:
        keys = self._aliases.get(name, ())
        return keys[0] if _has_made_a_wrapper and len(keys) == 1 else None

    def _resolve(self, name: Any) -> Any:
        if _has_made_a_wrapper and self._aliases and not self._has(name):
            keys = [key for key in self._aliases.get(name, ()) if self._has(key)]
            if len(keys) > 1:
                raise RuntimeError(f'"{name}" could be "{keys[0]}" or "{keys[1]}".')
        return super()._resolve(name)

    def __setitem__(self, name: Any, value: Any) -> None:
        super().__setitem__(name, value)
        if (old := self._aliased(name)) is not None:
            super().__setitem__(old, value)

    def __delitem__(self, name: Any) -> None:
        if self._has(name) and (old := self._aliased(name)) is not None:
            super().__delitem__(old)
        super().__delitem__(name)


# All tests below are of exact types, since a subclass may act when it is looked at.
_DICTS = (dict, OrderedDict)
_SEQUENCES = (list, tuple)
_PLAIN_VALUES = {bool, float, int, str, type(None), torch.Tensor}


def _holds_tensor(value: Any) -> bool:
    """Whether this is a tensor, or has one, as an optimizer's state for a name does."""
    if type(value) in _DICTS:
        parts = value.values()
    else:
        parts = value if type(value) in _SEQUENCES else [value]
    return any(issubclass(type(part), torch.Tensor) for part in parts)


def _with_aliases(entries: dict[Any, Any]) -> dict[Any, Any]:
    """Return a :class:`FileDict` if a tensor has an old key, or else ``entries``."""
    old_keys = [key for key in entries if type(key) is str and strip(key) != key]
    if not any(_holds_tensor(entries[key]) for key in old_keys):
        return entries
    aliases: dict[str, list[str]] = {}
    for key in old_keys:
        if (clean := strip(key)) not in entries:
            aliases.setdefault(clean, []).append(key)
    register(FileDict)
    return FileDict.make(entries, aliases)


class _Converter:
    """Replaces the dicts with old keys in what was loaded, at any depth, in place."""

    def __init__(self) -> None:
        # By id, each container and its replacement. Holding it keeps its id unique.
        self.seen: dict[int, tuple[Any, Any]] = {}

    def convert(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self.seen:
            return self.seen[id(value)][1]
        result = _with_aliases(value) if kind in _DICTS else value
        self.seen[id(value)] = value, result
        if kind in _DICTS:
            self._convert_values(result)
        elif kind is list:
            self._convert_items(value)
        elif kind is tuple:
            items = list(value)
            if self._convert_items(items):
                result = tuple(items)
                self.seen[id(value)] = value, result
        elif kind in (Namespace, SimpleNamespace) or is_dataclass(kind):
            if kind.__dictoffset__:  # It is zero for a dataclass with slots.
                self._convert_values(object.__getattribute__(value, "__dict__"))
        return result

    def _convert_values(self, entries: dict[Any, Any]) -> None:
        for key, value in dict.items(entries):
            if type(value) not in _PLAIN_VALUES:
                if (converted := self.convert(value)) is not value:
                    entries[key] = converted

    def _convert_items(self, items: list[Any]) -> bool:
        """Return whether any item was replaced."""
        is_changed = False
        for i, item in enumerate(items):
            if type(item) not in _PLAIN_VALUES:
                items[i] = self.convert(item)
                is_changed |= items[i] is not item
        return is_changed


def with_clean_names(loaded: Any, pickled: bytes | None = None) -> Any:
    """Return what ``torch.load`` read, with a :class:`FileDict` for old weights.

    Args:
        loaded: The object that was read. Containers in it are changed in place.
        pickled: Its pickle, if that is at hand. Searching it is much faster than the
            walk, so a file without old keys costs next to nothing.
    """
    if CLEAN_KEYS and (pickled is None or OLD.encode() in pickled):
        return _Converter().convert(loaded)
    return loaded
