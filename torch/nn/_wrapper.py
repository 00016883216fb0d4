# With clean keys, a wrapper's module does the saving and loading. This is how the
# wrapper's own hooks run around that. See Note [Clean keys].
from __future__ import annotations

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, TYPE_CHECKING

import torch
from torch.nn._clean_keys import clean_copy, Wrapper
from torch.nn._either_spelling import SEGMENT
from torch.nn._loading import rewrite_old_keys
from torch.nn._old_key_notices import check_old_keys_loaded


if TYPE_CHECKING:
    from collections.abc import Iterator

    from torch.nn import Module


def unwrap(module: Any) -> Any:
    while isinstance(module, Wrapper):
        module = module._orig_mod
    return module


def owner_of(module: Module, name: str) -> Any:
    """The module to ask for ``name``. A real child ``_orig_mod`` beats a wrapper's."""
    if name == SEGMENT and name not in module._modules:
        return module
    return unwrap(module)


def is_built_in(hook: Callable[..., Any]) -> bool:
    return getattr(hook, "hook", None) is rewrite_old_keys


def save_with_hooks(
    wrapper: Module, save: Callable[..., Any], /, *args: Any, **kwargs: Any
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


def save_without_override(
    wrapper: Any, destination: Any, prefix: str, keep_vars: bool
) -> Any:
    """What ``Module.state_dict(wrapper)`` does. The module's hooks have to run too."""
    save = functools.partial(torch.nn.Module.state_dict, wrapper._orig_mod)
    return save_with_hooks(
        wrapper, save, destination=destination, prefix=prefix, keep_vars=keep_vars
    )


class _WrapperLoad:
    """One call of ``wrapper.load_state_dict``, from its pre-hooks to its post-hooks."""

    def __init__(self, wrapper: Module) -> None:
        self.wrapper = wrapper
        self.missing_keys: list[str] = []
        self.unexpected_keys: list[str] = []
        self.is_finished = False

    def run_pre_hooks(self, state_dict: Any, assign: bool) -> Any:
        """Return what the wrapper's module is to load."""
        hooks = self.wrapper._load_state_dict_pre_hooks.values()
        metadata = getattr(state_dict, "_metadata", None)
        local_metadata = {} if metadata is None else metadata.get("", {})
        # Hooks edit the dict. Ours finds nothing to edit, unless another ran first.
        if not all(map(is_built_in, hooks)):
            state_dict = OrderedDict(state_dict)
            if metadata is not None:
                state_dict._metadata = metadata
            if assign:
                local_metadata["assign_to_params_buffers"] = assign

        errors: list[str] = []
        reports = (self.missing_keys, self.unexpected_keys, errors)
        for hook in hooks:
            hook(state_dict, "", local_metadata, True, *reports)
        if errors:
            title = f"Error(s) in loading state_dict for {self.wrapper._get_name()}:"
            raise RuntimeError("\n\t".join([title, *errors]))
        return state_dict

    def add_reports(self, module: Module, keys: Any) -> None:
        """Put what the pre-hooks reported before what the module did."""
        keys.missing_keys[:0] = self.missing_keys
        keys.unexpected_keys[:0] = self.unexpected_keys
        self.missing_keys, self.unexpected_keys = keys

    def take_post_hooks(self) -> Iterator[Callable[..., Any]]:
        """An override may load several times, or not at all. These run once."""
        if not self.is_finished:
            self.is_finished = True
            yield self.add_reports
            yield from _own_post_hooks(self.wrapper)


# The module's load_state_dict may be any override, so it cannot be handed these.
_open_loads: ContextVar[tuple[_WrapperLoad, ...]] = ContextVar("loads", default=())


def _own_post_hooks(module: Any) -> Iterator[Callable[..., Any]]:
    for hook in module._load_state_dict_post_hooks.values():
        yield lambda _, keys, hook=hook: hook(module, keys)


def all_post_hooks(module: Module, is_root: bool) -> Iterator[Callable[..., Any]]:
    """A module's load post-hooks, then those of its wrappers, from the inside out.

    A wrapper's hooks may excuse keys, so they have to run before a strict load raises.
    """
    if isinstance(module, Wrapper):
        yield from all_post_hooks(module._orig_mod, is_root=False)
    yield from _own_post_hooks(module)
    for load in reversed(_open_loads.get() if is_root else ()):
        if unwrap(load.wrapper) is module:
            yield from load.take_post_hooks()


def load_with_hooks(
    wrapper: Module, load: Callable[..., Any], /, *args: Any, **kwargs: Any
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
        state_dict, _ = clean_copy(wrapper, given, stacklevel=4)
        state_dict = current.run_pre_hooks(state_dict, named.get("assign", False))
        args = tuple(state_dict if arg is given else arg for arg in args)
        kwargs = {k: state_dict if v is given else v for k, v in kwargs.items()}

    token = _open_loads.set((*_open_loads.get(), current))
    try:
        result = load(*args, **kwargs)
    finally:
        _open_loads.reset(token)

    # An override may never have called Module.load_state_dict on itself.
    keys_type = torch.nn.modules.module._IncompatibleKeys
    keys = result if isinstance(result, keys_type) else keys_type([], [])
    for hook in current.take_post_hooks():
        if hook(wrapper, keys) is not None:
            raise AssertionError("A load post-hook is not expected to return a value.")
    check_old_keys_loaded(wrapper, given, current.missing_keys, current.unexpected_keys)
    return result
