# A wrapper's `forward` is its module's, compiled. See proxy.py.
import functools
import operator
import types
from typing import Any

import torch

from .stand_in import unwrap


class _Compiled(functools.partial[Any]):
    """Stays with the method that it was made from, so a replacement can call it."""

    __slots__ = ("dynamo_ctx",)
    dynamo_ctx: Any
    __wrapped__: Any

    def __getattr__(self, name: str) -> Any:
        if name in ("__code__", "__func__", "__self__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __reduce__(self) -> Any:
        """A copy or a pickle of the module has the method, bound to that copy."""
        return operator.getitem, ((self.__wrapped__,), 0)


def _compiles(dynamo_ctx: Any) -> bool:
    return getattr(dynamo_ctx, "callback", None) is not None


def covers_hooks(dynamo_ctx: Any) -> bool:
    """To disable or export a module is to do that to its hooks too."""
    return not _compiles(dynamo_ctx) or dynamo_ctx.export


def _compile(dynamo_ctx: Any, module: Any, method: Any) -> Any:
    # Dynamo skips a function of this name, and so starts at the method's own frame.
    def _call_impl(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    dynamo, forward = torch._dynamo, module.forward
    is_method = isinstance(forward, types.MethodType)
    if not (_compiles(dynamo_ctx) and is_method and dynamo.trace_rules.check(forward)):
        result = _Compiled(dynamo_ctx(_call_impl))
    elif method != forward:
        result = _Compiled(dynamo_ctx(dynamo.external_utils.wrap_inline(module)))
    else:  # It skips the frames of torch's own modules, and guards no bound method.
        function = dynamo.external_utils.wrap_inline(method.__func__)
        result = _Compiled(dynamo_ctx(function), method.__self__)
    functools.update_wrapper(result, method, updated=())
    result.dynamo_ctx = dynamo_ctx
    # With Dynamo's other marks, it would trace past a function that wraps this one.
    marks = getattr(result.func, "__dict__", {}).items()
    vars(result).update(
        (k, v) for k, v in marks if k.startswith("_torchdynamo_disable")
    )
    return result


def compile_call(wrapper: Any, name: str) -> Any:
    """The module's method of that name, compiled once for as long as it stays."""
    method = getattr(wrapper._orig_mod, name)
    earlier, compiled = wrapper._compiled.get(name, (None, None))
    if compiled is None or method != earlier:
        compiled = _compile(wrapper.dynamo_ctx, wrapper._orig_mod, method)
        wrapper._compiled[name] = method, compiled
    return compiled


def _forward_of_class(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """Tools that find no ``forward`` in ``vars(wrapper)`` fall back on its type's."""
    module = unwrap(wrapper)
    return type(module).forward(module, *args, **kwargs)


class Forward:
    def __get__(self, wrapper: Any, owner: object = None) -> Any:
        if wrapper is None:
            return _forward_of_class
        if wrapper._first is not None:
            return wrapper._first.forward
        return compile_call(wrapper, "forward")

    def __set__(self, wrapper: Any, value: Any) -> None:
        if wrapper._first is not None:
            wrapper._first.forward = value
        elif type(value).__name__ == "AOTCompiledModel":
            wrapper._compiled["forward"] = wrapper._orig_mod.forward, value
        elif type(value) is _Compiled and value.dynamo_ctx is wrapper.dynamo_ctx:
            wrapper._orig_mod.forward = value.__wrapped__  # It is being put back.
        else:
            wrapper._orig_mod.forward = value
