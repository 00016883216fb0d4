# A wrapper's methods are its module's, which may override or replace them.
import functools
import inspect
from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeVar

from torch.nn import Module

from .stand_in import unwrap


T = TypeVar("T")
# Each of these returns the module.
_CHAINED = {"_apply", "apply", "eval", "requires_grad_", "share_memory", "train"}
_CHAINED |= {"bfloat16", "double", "float", "half", "to", "to_empty", "type"}
_CHAINED |= {"cpu", "cuda", "ipu", "mtia", "xpu"}


def rewrap(wrapper: Any, module: Module) -> Any:
    return type(wrapper)(module, wrapper.dynamo_ctx)


def _in_place_of_module(wrapper: Any, name: str, result: Any) -> Any:
    module = unwrap(wrapper)
    if name == "modules":
        return (wrapper if m is module else m for m in result)
    if name == "named_modules":
        return ((path, wrapper if m is module else m) for path, m in result)
    if name in _CHAINED and (result is None or unwrap(result) is module):
        return wrapper
    if name in _CHAINED and isinstance(result, Module):  # An override made a copy.
        return rewrap(wrapper, result)
    return result


class Method:
    """It is chosen when it is read, so that a replacement can call what it replaced."""

    def __init__(self, of_class: Callable[..., Any]) -> None:
        self.name, self.of_class = of_class.__name__, of_class

    def __get__(self, wrapper: Any, owner: object = None) -> Any:
        if wrapper is None:
            return self.of_class
        attributes = vars(wrapper)
        if self.name not in attributes:
            return self.of_class.__get__(wrapper)
        value = attributes[self.name]
        is_method = inspect.isroutine(value) or isinstance(value, functools.partial)
        if not is_method or self.name not in (*_CHAINED, "modules", "named_modules"):
            return value

        @functools.wraps(value)
        def method(*args: Any, **kwargs: Any) -> Any:
            return _in_place_of_module(wrapper, self.name, value(*args, **kwargs))

        return method


class _ClassAttribute:
    """Unlike a property, it has a value on the class too, where torch.load reads."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, wrapper: Any, owner: object = None) -> Any:
        return getattr(Module if wrapper is None else wrapper._orig_mod, self.name)


def _forwarding(name: str, default: Any) -> Method:
    # Hooks and `apply` hand on their module. The others may look names up through the
    # wrapper, or yield it.
    needs_module = name == "apply" or "_hook" in name or "state_dict" in name

    @functools.wraps(default)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        module = unwrap(self)
        function = getattr(type(module), name)
        if function is default and not needs_module:
            return default(self, *args, **kwargs)
        result = function.__get__(module)(*args, **kwargs)
        return _in_place_of_module(self, name, result)

    return Method(method)


def add_methods(proxy: T) -> T:
    private = ("_apply", "_register_load_state_dict_pre_hook", "_save_to_state_dict")
    for name, value in vars(Module).items():
        is_shared = name in private or not name.startswith("_")
        if inspect.isfunction(value) and is_shared and name != "forward":
            setattr(proxy, name, _forwarding(name, value))
    # Each call and each load reads these, and __getattr__ is slow.
    for name in vars(Module()):
        setattr(proxy, name, property(attrgetter(f"_orig_mod.{name}")))
    for name in ("_version", "dump_patches", "call_super_init"):
        setattr(proxy, name, _ClassAttribute(name))
    return proxy
