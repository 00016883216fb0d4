"""A dict in which a key can have other names. The subclasses say which."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import KeysView
from typing import Any, TYPE_CHECKING

import torch


if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping
    from typing_extensions import Self


class _Keys(KeysView[Any]):
    """Unlike the built-in view, this leaves ``name in state.keys()`` to the dict."""

    _mapping: AliasDict

    def __iter__(self) -> Iterator[Any]:
        return iter(self._mapping)

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self._mapping)

    def __repr__(self) -> str:
        return repr(OrderedDict.keys(self._mapping))


class Storage(OrderedDict[Any, Any]):
    """The layout of an ``AliasDict``, without its methods, so it fills at C's speed."""

    # In a slot, since whatever is in a state dict's __dict__ is saved with it.
    __slots__ = ("_aliases",)
    _aliases: Any


class AliasDict(Storage):
    """An ``OrderedDict`` in which a name that is absent may stand for a key.

    Such an *alias* works in ``in``, ``[]``, ``get``, ``pop``, ``del``, ``setdefault``
    and ``move_to_end``. Iteration and ``len`` show only the real keys. A copy has the
    aliases too, and a pickle is a plain ``OrderedDict``.

    Use :meth:`make`. Code that rebuilds a dict by ``type(state)(items)`` gets one with
    no aliases.
    """

    __slots__ = ()

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self._aliases = None
        super().__init__(*args, **kwargs)

    @classmethod
    def make(cls, entries: Mapping[Any, Any], aliases: object) -> Self:
        """Return a dict with the entries and attributes of ``entries``.

        A :class:`Storage` is turned into that dict, and anything else is copied.
        ``aliases`` is what the subclass needs for :meth:`_key_for`.
        """
        result: Any = entries if type(entries) is Storage else Storage(entries)
        result._aliases = aliases
        vars(result).update(getattr(entries, "__dict__", {}))
        result.__class__ = cls
        return result  # type: ignore[no-any-return]

    def _key_for(self, name: str) -> str | None:
        """Return the key for which ``name`` is an alias. It need not be present."""
        raise NotImplementedError

    def _has(self, key: object) -> bool:
        """Whether this is a real key."""
        return OrderedDict.__contains__(self, key)

    def _aliased(self, name: object) -> str | None:
        """Return the key for which ``name`` is an alias, if that key is present."""
        if self._aliases is None or not isinstance(name, str):
            return None
        key = self._key_for(name)
        return key if key is not None and self._has(key) else None

    def _resolve(self, name: Any) -> Any:
        """Return the key that answers for ``name``, or else ``name`` itself."""
        if self._has(name):
            return name
        key = self._aliased(name)
        return name if key is None else key

    def __contains__(self, name: object) -> bool:
        return self._has(name) or self._has(self._resolve(name))

    def __missing__(self, name: Any) -> Any:
        key = self._resolve(name)
        if not self._has(key):
            raise KeyError(name)
        return self[key]

    def __delitem__(self, name: Any) -> None:
        super().__delitem__(self._resolve(name))

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: Any, *args: Any, **kwargs: Any) -> Any:
        if key not in self:
            return OrderedDict().pop(key, *args, **kwargs)  # The default, or KeyError.
        value = self[key]
        del self[key]
        return value

    def move_to_end(self, key: Any, last: bool = True) -> None:
        super().move_to_end(self._resolve(key), last)

    def keys(self) -> Any:
        if torch.compiler.is_compiling():  # Dynamo cannot trace the view.
            return super().keys()
        return _Keys(self)

    def copy(self) -> Self:
        clone = type(self)(super().items())
        clone._aliases = self._aliases
        return clone

    def __copy__(self) -> Self:
        clone = self.copy()
        vars(clone).update(vars(self))
        return clone

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = memo[id(self)] = self.copy()
        for key, value in super().items():
            OrderedDict.__setitem__(clone, key, copy.deepcopy(value, memo))
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone

    def __reduce__(self) -> tuple[Any, ...]:
        """Be stored as a plain ``OrderedDict``, which any version of torch can open."""
        return OrderedDict, (), vars(self) or None, None, iter(OrderedDict.items(self))
