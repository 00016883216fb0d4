# How a wrapper's own hooks run around its module's saving and loading.
# See Note [Clean keys].
from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, TYPE_CHECKING

import torch
from torch.nn._clean_keys import clean_state_dict, SEGMENT
from torch.nn._old_key_notices import check_old_keys_loaded


if TYPE_CHECKING:
    from torch.nn import Module


class Wrapper:
    """Lets nn.Module recognize an OptimizedModule without importing Dynamo."""

    _orig_mod: Any


def unwrap(module: Any) -> Any:
    while isinstance(module, Wrapper):
        module = module._orig_mod
    return module


def holder(module: Module, name: str) -> Any:
    """The module to ask for ``name``. A real child ``_orig_mod`` beats a wrapper's."""
    if name == SEGMENT and name not in module._modules:
        return module
    return unwrap(module)


def save_with_hooks(
    wrapper: Module,
    save: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Call ``save`` between the wrapper's state_dict pre-hooks and post-hooks."""
    if not wrapper._state_dict_pre_hooks and not wrapper._state_dict_hooks:
        return save(*args, **kwargs)
    named = dict(zip(("destination", "prefix", "keep_vars"), args), **kwargs)
    prefix = named.get("prefix", "")
    for hook in wrapper._state_dict_pre_hooks.values():
        hook(wrapper, prefix, named.get("keep_vars", False))

    state_dict = save(*args, **kwargs)
    if isinstance(named.get("destination"), Mapping):
        state_dict = named["destination"]  # A parent ignores what its child returns.

    metadata = getattr(state_dict, "_metadata", {})
    local_metadata = metadata.get(prefix[:-1], {"version": wrapper._version})
    for hook in wrapper._state_dict_hooks.values():
        result = hook(wrapper, state_dict, prefix, local_metadata)
        if result is not None:
            if getattr(hook, "_from_public_api", False):
                raise RuntimeError("state_dict post-hook must return None")
            state_dict = result
    return state_dict


def rewrite_old_keys(
    wrapper: Module,
    state_dict: dict[str, Any],
    prefix: str,
    local_metadata: dict[str, Any],
    *args: object,
) -> None:
    """The load pre-hook that every wrapper has.

    ``load_state_dict`` has cleaned the keys already. This is for keys that another
    hook made old again, and for loaders that call ``_load_from_state_dict``.
    """
    clean = clean_state_dict(wrapper, state_dict, prefix)
    if clean is state_dict:
        return
    state_dict.clear()
    state_dict.update(clean)
    if hasattr(clean, "_metadata"):  # Such a loader looks up versions by clean paths.
        state_dict._metadata.update(clean._metadata)  # type: ignore[attr-defined]
        local_metadata.update(clean._metadata.get(prefix[:-1], {}))


def is_built_in(hook: Callable[..., Any]) -> bool:
    return getattr(hook, "hook", None) is rewrite_old_keys


def run_load_pre_hooks(wrapper: Module, *args: object) -> None:
    # Users' hooks may add the segment, so the built-in one comes last.
    for hook in sorted(wrapper._load_state_dict_pre_hooks.values(), key=is_built_in):
        hook(*args)


def _run_load_post_hooks(
    module: Module, missing_keys: list[str], unexpected_keys: list[str]
) -> None:
    for hook in module._load_state_dict_post_hooks.values():
        keys = torch.nn.modules.module._IncompatibleKeys(missing_keys, unexpected_keys)
        if hook(module, keys) is not None:
            raise AssertionError("load_state_dict post-hook must return None")


def run_inner_hooks(
    wrapper: Wrapper, missing_keys: list[str], unexpected_keys: list[str]
) -> None:
    """A parent's load meets only the wrapper, and would skip its module's hooks."""
    inner = wrapper._orig_mod
    if isinstance(inner, Wrapper):
        run_inner_hooks(inner, missing_keys, unexpected_keys)
    _run_load_post_hooks(inner, missing_keys, unexpected_keys)


class _WrapperLoad:
    """One call of ``wrapper.load_state_dict``, from its pre-hooks to its post-hooks."""

    def __init__(self, wrapper: Module) -> None:
        self.wrapper = wrapper
        self.missing_keys: list[str] = []
        self.unexpected_keys: list[str] = []
        self.finished = False

    def start(self, state_dict: Mapping[str, Any], assign: bool) -> Mapping[str, Any]:
        """Run the pre-hooks, and return what the wrapper's module is to load."""
        if all(map(is_built_in, self.wrapper._load_state_dict_pre_hooks.values())):
            return state_dict
        metadata = getattr(state_dict, "_metadata", None)
        state_dict = OrderedDict(state_dict)  # Hooks edit it in place.
        local_metadata = {}
        if metadata is not None:
            state_dict._metadata = metadata  # type: ignore[attr-defined]
            local_metadata = metadata.get("", {})
        if assign:
            local_metadata["assign_to_params_buffers"] = assign

        errors: list[str] = []
        reports = (self.missing_keys, self.unexpected_keys, errors)
        run_load_pre_hooks(self.wrapper, state_dict, "", local_metadata, True, *reports)
        if errors:
            title = f"Error(s) in loading state_dict for {self.wrapper._get_name()}:"
            raise RuntimeError("\n\t".join([title, *errors]))
        return state_dict

    def finish(self, missing_keys: list[str], unexpected_keys: list[str]) -> None:
        """Add the pre-hooks' reports to the module's, and run the post-hooks once."""
        if self.finished:
            return
        self.finished = True
        missing_keys[:0] = self.missing_keys
        unexpected_keys[:0] = self.unexpected_keys
        self.missing_keys, self.unexpected_keys = missing_keys, unexpected_keys
        _run_load_post_hooks(self.wrapper, missing_keys, unexpected_keys)


_open_loads: ContextVar[tuple[_WrapperLoad, ...]] = ContextVar("loads", default=())


def finish_wrapper_loads(
    module: Module, missing_keys: list[str], unexpected_keys: list[str]
) -> None:
    """Run the post-hooks of the wrappers that handed this load to ``module``.

    They may excuse keys, so they have to run before a strict load raises.
    """
    for load in reversed(_open_loads.get()):
        if unwrap(load.wrapper) is module:
            load.finish(missing_keys, unexpected_keys)


def load_with_hooks(
    wrapper: Module,
    load: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Call ``load`` with clean keys, between the wrapper's pre-hooks and post-hooks."""
    # An override can have any signature. The state dict is the argument of that
    # name, or else the first mapping.
    order = list(inspect.signature(load).parameters)
    named = dict(zip(order, args), **kwargs)
    values = [named.get("state_dict"), *args, *map(named.get, order), *named.values()]
    given = next((value for value in values if isinstance(value, Mapping)), None)

    current = _WrapperLoad(wrapper)
    if given is not None:
        state_dict = clean_state_dict(wrapper, given, stacklevel=4)
        state_dict = current.start(state_dict, named.get("assign", False))
        args = tuple(state_dict if arg is given else arg for arg in args)
        kwargs = {k: state_dict if v is given else v for k, v in kwargs.items()}

    token = _open_loads.set((*_open_loads.get(), current))
    try:
        result = load(*args, **kwargs)
    finally:
        _open_loads.reset(token)

    # An override may never have called Module.load_state_dict on itself.
    if isinstance(result, torch.nn.modules.module._IncompatibleKeys):
        current.finish(result.missing_keys, result.unexpected_keys)
    else:
        current.finish([], [])
    check_old_keys_loaded(wrapper, given, current.missing_keys, current.unexpected_keys)
    return result
