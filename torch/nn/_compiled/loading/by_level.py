"""The loader of mode ``load``, which respells keys one level at a time.

Each module's hooks get the keys as they were given. After them, the keys that the tree
does not spell that way are respelled, for that one level. So a load in which no key
would be rejected does not change.
"""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property, partial
from typing import Any, TYPE_CHECKING

from ..mode import MODE
from ..names.cleaning import (
    clean_keys_and_metadata,
    has_level_of_ddp,
    respelled_metadata,
)
from ..names.keys import as_saved, mentions, OLD, SEGMENT, strip
from ..names.tree import adds_segment, clean_path, follow
from . import levels
from .hook_dict import HookAliases, HookDict, plain
from .lenient_check import check_nothing_was_lost
from .loader import current_turn, LoadArguments, Loader, refill, Turn


if TYPE_CHECKING:
    from collections.abc import Mapping

    from torch.nn import Module

    from ..names.keys import Metadata, StateDict
    from .loader import LoadMethod


def _load_nothing(*args: Any) -> None:
    """Serve a wrapper whose keys fit, and which has no weights of its own."""


def _load_as_it_is(module: Module, *args: Any) -> None:
    """Serve a wrapper whose level is respelled, so that its pre-hook does no more."""
    Turn(module, LoadArguments(*args)).load()


class LevelLoader(Loader):
    """Loads ``state_dict``, in either spelling, into a model that saves old keys."""

    def __init__(
        self, model: Module, state_dict: Mapping[str, Any], assign: bool
    ) -> None:
        super().__init__()
        self.model = model
        self.given = state_dict
        self.assign = assign
        self.drops_ddp = has_level_of_ddp(model, state_dict.keys())
        # Until a hook has run, no key has a segment to drop unless a given one has.
        self._may_have_segments = mentions(OLD, state_dict.keys())
        # Each respelling in turn. Most loads report no key, and so never read them.
        self._moves: list[tuple[list[str], list[str]]] = []
        self._given_names: dict[str, str] = {}

    def method_for(
        self, module: Module, state_dict: StateDict, prefix: str
    ) -> LoadMethod:
        load = module._load_from_state_dict
        is_overridden = getattr(load, "__func__", None) is not self._default_load
        if is_overridden or module._load_state_dict_pre_hooks:
            return partial(self._load_with_hooks, module)
        if SEGMENT in module._modules:
            if levels.fits_wrapper(module, state_dict, prefix):
                return _load_nothing
            self.respell(module, state_dict, prefix)
            return partial(_load_as_it_is, module)
        if self._may_have_segments:
            if self.drops_ddp or f"\n{prefix}{OLD}" in "\n" + "\n".join(state_dict):
                self.respell(module, state_dict, prefix)
        return load

    def _load_with_hooks(self, module: Module, *args: Any) -> None:
        if module._modules:  # Its children get what its hooks leave.
            self._may_have_segments = True
        _LevelTurn(self, module, LoadArguments(*args)).load()

    def respell(
        self, module: Module, state_dict: StateDict, prefix: str
    ) -> tuple[list[str], list[str]]:
        """Respell one level in place, and return its keys with their new names."""
        is_top = self.drops_ddp and not strip(as_saved(prefix))
        rule = levels.one_level_without_ddp if is_top else levels.one_level
        moves = levels.respell(module, state_dict, prefix, rule)
        self._moves.append(moves)
        return moves

    def clean(self, key: object) -> str:
        """Return what all spellings of ``key`` have in common."""
        clean = strip(str(key))
        return clean.removeprefix("module.") if self.drops_ddp else clean

    @cached_property
    def _clean_metadata(self) -> Metadata:
        return clean_keys_and_metadata(self.model, self.given)[1]

    def own_metadata(
        self, module: Module, prefix: str, found: dict[str, Any]
    ) -> dict[str, Any]:
        """Return the module's entry. What was ``found`` by path may be a wrapper's."""
        is_own = found.get("version") == module._version and not self.drops_ddp
        if is_own or adds_segment(module):
            return found
        path = clean_path(self.model, prefix)[:-1]
        entry = dict(self._clean_metadata.get(path, found))
        if self.assign:
            entry["assign_to_params_buffers"] = self.assign
        return entry

    def report_as_given(self, unexpected_keys: list[str]) -> None:
        if not unexpected_keys:
            return
        names = self._given_names
        for keys, new_keys in self._moves:
            moved = {
                as_saved(new): names.get(as_saved(key), key)
                for key, new in zip(keys, new_keys)
                if key != new
            }
            names.update(moved)
        self._moves.clear()
        unexpected_keys[:] = [names.get(as_saved(str(k)), k) for k in unexpected_keys]

    def finish(self, missing_keys: list[str], unexpected_keys: list[str]) -> None:
        if missing_keys and unexpected_keys:
            reported_as = {key: key for key in self.given.keys()}
            check_nothing_was_lost(
                self.model, reported_as, missing_keys, unexpected_keys
            )


class _LevelTurn(Turn):
    """The load of a module that has pre-hooks, or overrides ``_load_from_state_dict``.

    A *stray* is a key that the tree does not spell that way. Only a stray can be found
    by its other spelling, so a hook cannot touch another key by accident.
    """

    def __init__(
        self, loader: LevelLoader, module: Module, arguments: LoadArguments
    ) -> None:
        super().__init__(module, arguments)
        self.loader = loader
        self.given = dict(arguments.state_dict)
        self.strays: dict[str, list[str]] = defaultdict(list)  # By their clean name.
        if not self._is_leaf_that_fits(arguments.state_dict):
            for key in filter(self._is_stray, arguments.state_dict):
                self.strays[loader.clean(key)].append(key)
        self.new_keys: dict[str, str] = {}

    def _is_leaf_that_fits(self, state_dict: StateDict) -> bool:
        """Most overrides are those of layers such as BatchNorm, which need no work."""
        if self.module._modules or self.loader.drops_ddp:
            return False
        return not mentions(self.prefix + OLD, state_dict)

    def _is_stray(self, key: object) -> bool:
        owner, rest = follow(self.module, str(key).removeprefix(self.prefix))
        return self.loader.drops_ddp or adds_segment(owner) or rest.startswith(OLD)

    def _stray_for(self, name: str) -> str | None:
        """Return the stray that is another spelling of ``name``, if just one is."""
        keys = self.strays.get(self.loader.clean(name), [])
        return keys[0] if len(keys) == 1 and keys[0] != name else None

    def load(self) -> None:
        state_dict = self.arguments.state_dict
        offered = state_dict
        if self.strays:
            offered = HookDict.make(state_dict, HookAliases(self._stray_for))
        found = self.arguments.local_metadata
        metadata = self.loader.own_metadata(self.module, self.prefix, found)
        unexpected = self.arguments.unexpected_keys
        start = len(unexpected)

        self._call_module(
            self.arguments._replace(state_dict=offered, local_metadata=metadata)
        )

        refill(state_dict, self.after_pre_hooks(offered))
        if self.new_keys:  # An override may have reported the strays by itself.
            reported = unexpected[start:]
            unexpected[start:] = [key for key in reported if not self._is_placed(key)]

    def after_pre_hooks(self, state_dict: StateDict) -> StateDict:
        """Respell a copy, so that an override finds its dict as it left it."""
        if not self.strays and self._is_leaf_that_fits(state_dict):
            return state_dict
        result = dict(plain(state_dict).items())
        # A key that a hook wrote supersedes its other spelling.
        for written in result.keys() - self.given.keys():
            for key in self.strays.get(self.loader.clean(written), []):
                if key in result and result[key] is self.given[key]:
                    del result[key]
        keys, new_keys = self.loader.respell(self.module, result, self.prefix)
        self.new_keys.update(zip(keys, new_keys))
        return result

    def _is_placed(self, key: str) -> bool:
        """Whether ``key`` was respelled, and now names a member of the module."""
        new = self.new_keys.get(key, key)
        return new != key and levels.is_for(self.module, new.removeprefix(self.prefix))


def after_pre_hooks(module: Module, state_dict: StateDict, prefix: str) -> StateDict:
    """Return the dict from which ``_load_from_state_dict`` takes the module's weights.

    A library with its own recursion meets no loader, but it does meet the wrappers.
    For it, this is a wrapper's last pre-hook, and respells all levels below in place.
    """
    turn = current_turn.get()
    if turn is not None and turn.module is module:
        return turn.after_pre_hooks(state_dict)
    if MODE != "load" or not adds_segment(module):
        return state_dict
    if not levels.fits_wrapper(module, state_dict, prefix):
        levels.respell(module, state_dict, prefix, levels.all_levels)
        levels.respell(module, state_dict, prefix, levels.one_level)
        if metadata := getattr(state_dict, "_metadata", None):
            metadata.update(respelled_metadata(module, state_dict, prefix))
    return state_dict
