# Rule 2 of Note [Keys of compiled modules].
from collections import defaultdict, OrderedDict
from collections.abc import Callable, Iterator, KeysView
from contextvars import ContextVar
from copy import deepcopy
from typing import Any

import torch

from .spelling import strip


Rule = Callable[["LookupDict", str, str], bool]
_last_listing: ContextVar[object] = ContextVar("last_listing", default=None)


def forget_listing() -> None:
    """Names now come from a model, and no longer from a dict that was listed."""
    if not torch.compiler.is_compiling():
        _last_listing.set(None)


def _never(*args: Any) -> bool:
    return False


class _Keys(KeysView[Any]):
    _mapping: "LookupDict"

    def __iter__(self) -> Iterator[Any]:
        return iter(self._mapping)

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self._mapping)

    def __repr__(self) -> str:
        return repr(OrderedDict.keys(self._mapping))


class LookupDict(OrderedDict[Any, Any]):
    """Finds an absent name in another spelling, if ``rule(self, name, key)`` agrees."""

    __slots__ = ("rule", "clean", "_by_clean_name", "_pairs", "_heirs")
    is_ordered_dict_node = True

    def __init__(self, items: Any = (), rule: Rule = _never, /, **named: Any) -> None:
        self.rule, self.clean = rule, strip
        self._by_clean_name: dict[str, set[str]] = defaultdict(set)
        # A name and the key that it found share a value. If one is deleted, the other
        # may inherit it, as after `if new not in d: d[new] = d[old]`.
        self._pairs: dict[str, str] = {}
        self._heirs: dict[str, str] = {}
        super().__init__(items, **named)

    def was_just_listed(self) -> bool:
        """Whoever lists the keys sees their spelling, and may be renaming them."""
        return _last_listing.get() is self._pairs

    def _find(self, name: Any) -> Any:
        """Return the key that answers for ``name``, or else ``name``."""
        if super().__contains__(name) or not isinstance(name, str):
            return name
        for key in () if self._by_clean_name else dict.keys(self):
            self._by_clean_name[self.clean(str(key))].add(key)
        keys = self._by_clean_name.get(self.clean(name), set()) & dict.keys(self)
        key, *others = [key for key in keys if self.rule(self, name, key)] or [name]
        if others:
            raise RuntimeError(f'"{name}" could be "{key}" or "{others[0]}".')
        if key != name:
            self._pairs.update({name: key, key: name})
            self._heirs[key] = name
        return key

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(self._find(name))

    def __missing__(self, name: Any) -> Any:
        if name not in self:
            raise KeyError(name)
        return self[self._find(name)]

    def get(self, name: Any, default: Any = None) -> Any:
        return super().get(self._find(name), default)

    def __setitem__(self, name: Any, value: Any) -> None:
        super().__setitem__(name, value)
        if self._by_clean_name:
            self._by_clean_name[self.clean(str(name))].add(name)
        if other := self._pairs.get(name):
            self._heirs[other] = name
            if super().__contains__(other):
                super().__setitem__(other, value)

    def pop(self, key: Any, *args: Any, **kwargs: Any) -> Any:
        if key not in self:
            return OrderedDict().pop(key, *args, **kwargs)
        value, heir = self[key], self._heirs.get(key)
        for name in {self._find(key), self._pairs.get(key, key)}:
            self._pairs.pop(name, None)
            self._heirs.pop(name, None)
            if super().__contains__(name):
                super().__delitem__(name)
        if heir:
            self[heir] = value
        return value

    __delitem__ = pop

    def _note_listing(self) -> None:
        if not torch.compiler.is_compiling():
            self._pairs, self._heirs = {}, {}
            _last_listing.set(self._pairs)

    def __iter__(self) -> Iterator[Any]:
        self._note_listing()
        return iter(super().keys())

    def keys(self) -> Any:
        return super().keys() if torch.compiler.is_compiling() else _Keys(self)

    def items(self) -> Any:
        self._note_listing()
        return super().items()

    def copy(self) -> Any:
        return LookupDict(super().items(), self.rule)

    def __copy__(self) -> Any:
        vars(clone := self.copy()).update(vars(self))
        return clone

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        clone = memo[id(self)] = LookupDict((), self.rule)
        clone.update(deepcopy(list(super().items()), memo))
        vars(clone).update(deepcopy(vars(self), memo))
        return clone

    def __reduce__(self) -> Any:
        """Be stored as a plain OrderedDict, which every version of torch can open."""
        return OrderedDict, (), vars(self) or None, None, iter(super().items())


def with_lookups(state_dict: Any, rule: Rule, clean: Any = strip) -> LookupDict:
    result = LookupDict(state_dict.items(), rule)
    result.clean = clean
    vars(result).update(getattr(state_dict, "__dict__", {}))
    return result
