"""Decides which call hooks a wrapper runs, and which its module does."""

# Note [Hooks of a wrapper]
# A wrapper compiles its module's whole call. So the module's hooks are inside the
# compiled region, and a hook that was registered through the wrapper is outside.
#
# Both kinds are in the module's tables, where walks, copies and pickles find them. The
# module's `_wrapper_hooks` has the ids of the second kind. A wrapper's call runs
# exactly those, and while that call lasts, the module's call skips exactly those. Any
# other call of the module runs all hooks.

from __future__ import annotations

import functools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TYPE_CHECKING


if TYPE_CHECKING:
    from collections.abc import Iterable

    from torch.nn import Module
    from torch.utils.hooks import RemovableHandle

    from .module_proxy import ModuleProxy


Hook = Callable[..., Any]

# Each table of call hooks, with the tables that hold its hooks' options.
_TABLES = {
    "_forward_pre_hooks": ["_forward_pre_hooks_with_kwargs"],
    "_forward_hooks": ["_forward_hooks_with_kwargs", "_forward_hooks_always_called"],
    "_backward_pre_hooks": [],
    "_backward_hooks": [],
}
HOOK_TABLES = set(_TABLES).union(*_TABLES.values())
_NO_HOOKS: dict[str, tuple[Any, ...]] = dict.fromkeys(HOOK_TABLES, ())


class _Calls(threading.local):
    """The wrappers with hooks whose call is in progress on this thread."""

    wrappers: tuple[ModuleProxy, ...] = ()


calls = _Calls()


def wrapper_hooks_of(module: Module) -> dict[int, bool]:
    """Return the ids of the hooks that run outside. Only now does it get that table."""
    table: dict[int, bool] = vars(module).setdefault("_wrapper_hooks", OrderedDict())
    return table


def mark_as_wrappers(module: Module, handle: RemovableHandle) -> None:
    """Let a hook of ``module`` run outside, until ``handle`` removes it."""
    table = wrapper_hooks_of(module)
    table[handle.id] = True
    handle.extra_dict_ref += (weakref.ref(table),)


def _wrapper_in_call(module: Module) -> ModuleProxy | None:
    """Return ``module`` or its wrapper, if that is being called."""
    for wrapper in calls.wrappers:
        if wrapper is module or wrapper._orig_mod is module:
            return wrapper
    return None


def select_hooks(
    module: Module, hooks: Iterable[tuple[int, Hook]]
) -> Iterable[tuple[int, Hook]]:
    """Of these hooks and their ids, return those that this call of ``module`` runs."""
    wrapper = _wrapper_in_call(module)
    if wrapper is None:
        return hooks
    is_outside = wrapper is module
    if wrapper._replaces_module:  # The module may never be called.
        return hooks if is_outside else []
    outside = module._wrapper_hooks or ()
    return [item for item in hooks if (item[0] in outside) == is_outside]


def hooks_in(module: Module, table: dict[int, Hook]) -> Iterable[Hook]:
    """Return the hooks of one table that this call of ``module`` runs."""
    if module._wrapper_hooks is None:
        return table.values()
    return [hook for _, hook in select_hooks(module, table.items())]


class HooksToRun:
    """``Module._hooks_to_run``, which Dynamo traces and guards in place of the tables.

    During a wrapper's call, it has each table as a tuple of pairs, with only the hooks
    that the module runs. So a graph does not depend on the hooks that run outside of
    it. The hooks are numbered by position, so that equal modules share a graph, and
    below zero, so that no number is a global hook's id. At other times, it is None.
    """

    def __get__(
        self, module: Module | None, owner: type | None = None
    ) -> SimpleNamespace | None:
        if module is None or _wrapper_in_call(module) is None:
            return None
        view = SimpleNamespace(**_NO_HOOKS)
        tables = vars(view)
        for name, options in _TABLES.items():
            if not (table := getattr(module, name)):
                continue
            selected = select_hooks(module, table.items())
            for position, (hook_id, hook) in enumerate(selected, 1):
                tables[name] += ((-position, hook),)
                for option in options:
                    if hook_id in getattr(module, option):
                        tables[option] += ((-position, True),)
        return view


def call_inside(
    wrappers: tuple[ModuleProxy, ...], function: Hook, /, *args: Any, **kwargs: Any
) -> Any:
    """Call ``function`` as a part of the calls of ``wrappers``, the innermost first."""
    earlier = calls.wrappers
    calls.wrappers = wrappers
    try:
        return function(*args, **kwargs)
    finally:
        calls.wrappers = earlier


def inside_current_calls(function: Hook) -> Hook:
    """Make ``function`` skip the hooks that it would skip now, whenever it is called.

    Activation checkpointing runs it again after the wrapper's call has ended.
    """
    if not calls.wrappers:
        return function
    return functools.partial(call_inside, calls.wrappers, function)
