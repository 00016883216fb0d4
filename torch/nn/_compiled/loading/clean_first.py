"""The loader of mode ``1``, which cleans the keys once, up front.

They then load as they would into the eager twin. A hook that looks for an old key still
finds it, if that key was given.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Mapping
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any, TYPE_CHECKING

import torch

from ..names.cleaning import clean_keys_and_metadata
from ..names.keys import as_saved, mentions, OLD, OLD_DDP, SEGMENT, strip, strip_all
from ..names.tree import has_own_child
from ..proxy.stand_in import StandIn, unwrap
from .hook_dict import HookAliases, HookDict, plain
from .insisting_hooks import check_hooks_kept_the_weights
from .lenient_check import check_nothing_was_lost
from .loader import LoadArguments, Loader, refill, Turn
from .two_spellings import renamed


if TYPE_CHECKING:
    from torch.nn import Module

    from ..names.keys import Metadata, StateDict
    from .loader import LoadMethod


def _has_old_names(state_dict: Mapping[str, Any]) -> bool:
    metadata = getattr(state_dict, "_metadata", None) or ()
    return mentions(OLD, state_dict.keys()) or mentions(SEGMENT, metadata)


def clean_copy(
    model: Module, state_dict: Mapping[str, Any], prefix: str = ""
) -> Mapping[str, Any]:
    """Return ``state_dict`` with clean keys and ``_metadata``, below ``prefix``.

    If nothing in it is old, that is the dict itself. A copy has the attribute
    ``_clean_keys``, which maps the keys as they were given to their new names.
    """
    if not _has_old_names(state_dict):
        return state_dict
    new_keys, entries = clean_keys_and_metadata(model, state_dict, prefix)
    result = OrderedDict(renamed(model, state_dict, new_keys, prefix))
    vars(result)["_clean_keys"] = getattr(state_dict, "_clean_keys", new_keys)
    if getattr(state_dict, "_metadata", None) is not None:
        vars(result)["_metadata"] = entries
    return result


def _clean_keys(model: Module, state_dict: Mapping[str, Any]) -> dict[str, str]:
    """Return the clean name of each key. In most cases, its text alone tells that."""
    if has_own_child(model) or mentions(OLD_DDP, state_dict.keys()):
        return clean_keys_and_metadata(model, state_dict)[0]
    keys = [key for key in state_dict.keys() if isinstance(key, str)]
    return dict(zip(keys, strip_all(keys)))


# A wrapper hands its load on to its module, which cannot see that it is wrapped.
_is_inside_wrapper: ContextVar[bool] = ContextVar("is_inside_wrapper", default=False)


def load_module(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the ``load_state_dict`` of a wrapper's module, and return its result.

    An override can have any signature, and was written for the eager model's keys. So
    it gets a clean copy of each argument that is a mapping with old keys.
    """

    def clean(value: Any) -> Any:
        return clean_copy(module, value) if isinstance(value, Mapping) else value

    load = type(module).load_state_dict
    if load is not torch.nn.Module.load_state_dict:
        args = tuple(clean(value) for value in args)
        kwargs = {name: clean(value) for name, value in kwargs.items()}
    token = _is_inside_wrapper.set(True)
    try:
        return load(module, *args, **kwargs)
    finally:
        _is_inside_wrapper.reset(token)


def rewrite_old_keys(
    module: Module, state_dict: StateDict, prefix: str, local_metadata: dict[str, Any]
) -> None:
    """Clean the keys below a wrapper in place, for a library with its own recursion.

    This is the wrapper's pre-hook. It is in no table of hooks, since those are the
    module's, and are pickled with it.
    """
    if not mentions(OLD, state_dict):
        return
    clean = clean_copy(module, state_dict, prefix)
    refill(state_dict, clean)
    if entries := getattr(clean, "_metadata", None):
        vars(state_dict)["_metadata"].update(entries)
        local_metadata.update(entries.get(prefix[:-1], {}))


class CleanLoader(Loader):
    """Loads ``state_dict``, in either spelling, into a model that saves clean keys.

    ``load_state_dict`` goes on with this object's ``state_dict``, which is clean. If it
    is a copy, it has no ``_metadata``. Only hooks and overrides read that, so it is
    cleaned when the first of them is met.
    """

    def __init__(self, model: Module, state_dict: Mapping[str, Any]) -> None:
        super().__init__()
        self.model = model
        self.given = state_dict
        self.state_dict = state_dict
        new_keys = {}
        if _has_old_names(state_dict):
            new_keys = _clean_keys(model, state_dict)
            self.state_dict = renamed(model, state_dict, new_keys)
        # The keys as the user gave them, which an override may have had cleaned before.
        self.clean_keys: dict[str, str] = getattr(state_dict, "_clean_keys", new_keys)

    @cached_property
    def metadata(self) -> Metadata | None:
        """The clean ``_metadata``, if the copy lacks one that was given."""
        is_copy = self.state_dict is not self.given
        if is_copy and getattr(self.given, "_metadata", None) is not None:
            return clean_keys_and_metadata(self.model, self.given)[1]
        return None

    @cached_property
    def old_keys(self) -> dict[str, str]:
        """For each clean key that was given in an old spelling, that spelling."""
        return {new: key for key, new in self.clean_keys.items() if new != key}

    @cached_property
    def _involves_a_wrapper(self) -> bool:
        """Any other load is an eager model's own, and is left exactly as it is."""
        if _is_inside_wrapper.get() or self.old_keys or self.metadata is not None:
            return True
        modules = [self.model]  # Unlike modules(), this runs none of the model's code.
        seen = {id(self.model)}
        for module in modules:
            if issubclass(type(module), StandIn):
                return True
            for child in module._modules.values():
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    modules.append(child)
        return False

    def method_for(
        self, module: Module, state_dict: StateDict, prefix: str
    ) -> LoadMethod:
        if issubclass(type(module), StandIn):  # For a module, isinstance is slow.
            module = unwrap(module)
        load = module._load_from_state_dict
        is_overridden = getattr(load, "__func__", None) is not self._default_load
        if is_overridden or module._load_state_dict_pre_hooks:
            if self._involves_a_wrapper:
                return partial(self._load_with_hooks, module)
        return load

    def _load_with_hooks(self, module: Module, *args: Any) -> None:
        _CleanTurn(self, module, LoadArguments(*args)).load()

    def finish(self, missing_keys: list[str], unexpected_keys: list[str]) -> None:
        if missing_keys and unexpected_keys:
            reported_as = self.clean_keys or {k: k for k in self.state_dict.keys()}
            check_nothing_was_lost(
                self.model, reported_as, missing_keys, unexpected_keys
            )


class _OldNames:
    """Finds one of a module's clean ``keys`` by the old name that it was given as."""

    def __init__(
        self, keys: Collection[str], old_keys: Mapping[str, str], prefix: str
    ) -> None:
        self.keys = keys
        self.old_keys = old_keys
        self.prefix = prefix

    @cached_property
    def _by_stripped_name(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for key in self.keys:
            groups.setdefault(strip(str(key)), []).append(key)
        return groups

    def find(self, name: str) -> str | None:
        """A hook may have the whole old key, or put its clean prefix before the rest.

        If ``"_orig_mod.a._orig_mod.w"`` was given, the hook of ``a`` finds ``"a.w"`` by
        that name, and by ``"a._orig_mod.w"``.
        """
        rest = name.removeprefix(self.prefix)
        for key in self._by_stripped_name.get(strip(name), []):
            old_key = self.old_keys.get(as_saved(key), "")
            if key != name and old_key.endswith(rest):
                return key
        return None


class _CleanTurn(Turn):
    """The load of a module that has pre-hooks or its own ``_load_from_state_dict``."""

    def __init__(
        self, loader: CleanLoader, module: Module, arguments: LoadArguments
    ) -> None:
        super().__init__(module, arguments)
        self.loader = loader
        if loader.metadata is not None:
            # So far, the entry can have only the flag for assign=True.
            entry = loader.metadata.get(self.prefix[:-1], {})
            entry.update(arguments.local_metadata)
            self.arguments = arguments._replace(local_metadata=entry)
            if not self.prefix:  # Only the root's dict has all of it.
                vars(arguments.state_dict)["_metadata"] = loader.metadata
        self.given = dict.fromkeys(arguments.state_dict)
        self.offered = arguments.state_dict
        if loader.old_keys:
            old_names = _OldNames(self.given, loader.old_keys, self.prefix)
            aliases = HookAliases(old_names.find)
            self.offered = HookDict.make(arguments.state_dict, aliases)

    def load(self) -> None:
        self._call_module(self.arguments._replace(state_dict=self.offered))
        refill(self.arguments.state_dict, self._cleaned_again(plain(self.offered)))

    def after_pre_hooks(self, state_dict: StateDict) -> StateDict:
        result = self._cleaned_again(plain(state_dict))
        left = dict.fromkeys(result)
        if state_dict is not self.offered:
            # An override passed on a dict of its own. The children do not get that one.
            for key in plain(self.offered):
                if "." in str(key).removeprefix(self.prefix):
                    left[key] = None
        check_hooks_kept_the_weights(
            self.loader.model,
            self.loader.state_dict.keys(),
            self.module,
            self.prefix,
            self.given,
            left,
        )
        return result

    def _cleaned_again(self, state_dict: StateDict) -> StateDict:
        """A hook may have written old keys. They come last, and so they win."""
        if not mentions(OLD, state_dict):
            return state_dict
        new_keys, _ = clean_keys_and_metadata(self.module, state_dict, self.prefix)
        return {new_keys.get(key, key): value for key, value in state_dict.items()}
