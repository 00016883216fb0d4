"""The dict that ``state_dict()`` returns for a model that holds a wrapper.

Its keys are clean, and it finds them by any old spelling. So this still keeps the
weights of an old file::

    own = model.state_dict()
    kept = {key: value for key, value in old.items() if key in own}
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import Any, TYPE_CHECKING

import torch

from ..names.keys import mentions, OLD, SEGMENT, strip
from .alias_dict import Storage
from .pytree_node import PytreeDict, register


if TYPE_CHECKING:
    from collections.abc import Callable

    from ..names.keys import StateDict


def _is_spelling_of(name: str, key: str) -> bool:
    """Whether dropping some of the segments of ``name`` leaves ``key``."""
    words = iter(name.split("."))
    return all(word in words for word in key.split("."))


class ModelDict(PytreeDict):
    """Reading, writing or deleting by an old spelling acts on the real key."""

    __slots__ = ()
    # The keys under an own child, by what is left of them without any segment.
    _aliases: dict[str, list[str]]

    def _key_for(self, name: str) -> str | None:
        clean = strip(name)
        for key in self._aliases.get(clean, ()):
            if _is_spelling_of(name, key):
                return key
        return clean

    def __setitem__(self, name: Any, value: Any) -> None:
        # With an own child, a new key with the segment may well be that child's.
        key = name if self._aliases else self._resolve(name)
        super().__setitem__(key, value)


class _Saves(threading.local):
    """Counts the calls of a wrapper's ``state_dict`` on this thread.

    Only the difference over one save is used. It tells whether a wrapper took part,
    which would otherwise take a second walk over every model.
    """

    begun = 0
    ended = 0


_saves = _Saves()


def saves_for_wrapper(state_dict: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate the wrapper's ``state_dict``, so that its calls are counted."""

    def counted(*args: Any, **kwargs: Any) -> Any:
        _saves.begun += 1
        try:
            return state_dict(*args, **kwargs)
        finally:
            _saves.ended += 1

    return counted


def begin_save() -> int | None:
    """Return the mark to give to :func:`with_old_spellings` when the dict is full."""
    return None if torch.compiler.is_compiling() else _saves.ended


def new_state_dict() -> StateDict:
    """Return the dict to fill. Inside a wrapper, that is one which needs no copy."""
    if not torch.compiler.is_compiling() and _saves.begun > _saves.ended:
        return Storage()
    return OrderedDict()


def with_old_spellings(state_dict: StateDict, mark: int) -> StateDict:
    """Return a :class:`ModelDict`, if a wrapper has been saving since ``mark``."""
    if _saves.begun == mark:
        return state_dict
    own_children: dict[str, list[str]] = {}
    if mentions(OLD, dict.keys(state_dict)):
        keys = [key for key in state_dict if SEGMENT in str(key)]
        for key in sorted(keys, key=len, reverse=True):
            own_children.setdefault(strip(key), []).append(key)
    register(ModelDict)
    return ModelDict.make(state_dict, own_children)
