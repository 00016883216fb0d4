"""Gives the proxy the methods of ``nn.Module``, each of which goes to the module.

The module may override a method such as ``to`` or ``train``, or have another one
assigned to it. The wrapper has to run that, and still must not get lost in
``model = model.to(device)``.
"""

from __future__ import annotations

import functools
import inspect
from operator import attrgetter
from typing import Any, TYPE_CHECKING, TypeVar

from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from .hooks import mark_as_wrappers
from .stand_in import unwrap


if TYPE_CHECKING:
    from collections.abc import Callable

    from .module_proxy import ModuleProxy


T = TypeVar("T")

_RETURNS_THE_MODULE = {
    "_apply",
    "apply",
    "bfloat16",
    "cpu",
    "cuda",
    "double",
    "eval",
    "float",
    "half",
    "ipu",
    "mtia",
    "requires_grad_",
    "share_memory",
    "to",
    "to_empty",
    "train",
    "type",
    "xpu",
}
_YIELDS_THE_MODULE = {"modules", "named_modules"}
_REGISTERS_A_CALL_HOOK = {
    "register_backward_hook",
    "register_forward_hook",
    "register_forward_pre_hook",
    "register_full_backward_hook",
    "register_full_backward_pre_hook",
}
_PRIVATE_METHODS = {
    "_apply",
    "_register_load_state_dict_pre_hook",
    "_save_to_state_dict",
}


def _for_wrapper(wrapper: ModuleProxy, name: str, result: Any) -> Any:
    """Turn the result of the module's method ``name`` into that of the wrapper's."""
    module = unwrap(wrapper)
    if name == "modules":
        return (wrapper if m is module else m for m in result)
    if name == "named_modules":
        return ((path, wrapper if m is module else m) for path, m in result)
    if name in _RETURNS_THE_MODULE:
        if result is None or unwrap(result) is module:
            return wrapper
        if isinstance(result, Module):  # An override made a copy.
            return wrapper._around(result)
    if name in _REGISTERS_A_CALL_HOOK and isinstance(result, RemovableHandle):
        mark_as_wrappers(module, result)
    return result


class Method:
    """A method of the wrapper, which gives way to one that is assigned to the module.

    The choice is made when the attribute is read, and not when it is called. So a
    replacement can call what it replaced, as in ``m.to = wrap(m.to)``.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = function.__name__
        self.function = function

    def __get__(self, wrapper: ModuleProxy | None, owner: type | None = None) -> Any:
        if wrapper is None:
            return self.function
        attributes = wrapper._orig_mod.__dict__
        if self.name not in attributes:
            return self.function.__get__(wrapper)
        value = attributes[self.name]
        is_method = inspect.isroutine(value) or isinstance(value, functools.partial)
        if not is_method or self.name not in _RETURNS_THE_MODULE | _YIELDS_THE_MODULE:
            return value

        @functools.wraps(value)
        def method(*args: Any, **kwargs: Any) -> Any:
            return _for_wrapper(wrapper, self.name, value(*args, **kwargs))

        return method


class _ClassAttribute:
    """Unlike a property, it has a value on the class too, where torch.load reads it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, wrapper: ModuleProxy | None, owner: type | None = None) -> Any:
        return getattr(Module if wrapper is None else wrapper._orig_mod, self.name)


def _forwarding(name: str, default: Callable[..., Any]) -> Method:
    """Make the wrapper's method ``name``, for which ``nn.Module`` has ``default``."""
    # These hand `self` on to the user's code. The others can run on the wrapper, and
    # so find old names through it, or yield it.
    needs_module = name == "apply" or "_hook" in name or "state_dict" in name

    @functools.wraps(default)
    def method(self: ModuleProxy, *args: Any, **kwargs: Any) -> Any:
        module = unwrap(self)
        function = getattr(type(module), name)
        if function is default and not needs_module:
            return default(self, *args, **kwargs)
        result = function.__get__(module)(*args, **kwargs)
        return _for_wrapper(self, name, result)

    return Method(method)


def add_methods(proxy_class: type[T]) -> type[T]:
    """Add the members of ``nn.Module`` to the class, in place, and return it."""
    for name, value in vars(Module).items():
        is_shared = name in _PRIVATE_METHODS or not name.startswith("_")
        if inspect.isfunction(value) and is_shared and name != "forward":
            setattr(proxy_class, name, _forwarding(name, value))
    # Each call and each load reads these, and __getattr__ is slow.
    for name in (*vars(Module()), "_wrapper_hooks"):
        setattr(proxy_class, name, property(attrgetter(f"_orig_mod.{name}")))
    for name in ("_version", "dump_patches", "call_super_init"):
        setattr(proxy_class, name, _ClassAttribute(name))
    return proxy_class
