"""
Dynamo traces a wrapper as its module, which would skip what was put on the wrapper.
See Note [A wrapper stands in for its module].
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch.nn._module_proxy import call_with_hooks, has_replaced_forward, ModuleProxy

from ..exc import unimplemented
from ..source import AttrSource
from .base import VariableTracker
from .functions import UserFunctionVariable


# Shim, before 2.10
if "gb_type" not in inspect.signature(unimplemented).parameters:

    def unimplemented(*, run: Any = unimplemented, **why: Any) -> Any:  # type: ignore[misc]
        run(why["explanation"])


def has_own_call(value: object) -> bool:
    if not isinstance(value, ModuleProxy):
        return False
    return bool(
        value._forward_pre_hooks or value._forward_hooks or _why_untraceable(value)
    )


def _why_untraceable(wrapper: ModuleProxy) -> str | None:
    if has_replaced_forward(wrapper):
        return "its `forward` was replaced"
    if wrapper._backward_pre_hooks or wrapper._backward_hooks:
        return "it has backward hooks"
    return None


class _HookedWrapper:
    """Leaves all but the call to the variable of the wrapper's module.

    Its source is the wrapper's, so that a graph break resumes at the wrapper.
    """

    wrapper: Any = None
    module: Any = None
    source: Any = None

    def __getattribute__(self, name: str) -> Any:
        if name in vars(_HookedWrapper) or name == "__class__":
            return object.__getattribute__(self, name)
        value = getattr(self.module, name)
        if not inspect.ismethod(value):
            return value

        def method(*args: Any, **kwargs: Any) -> Any:
            # Methods such as realize() and clone() must not lose the wrapper.
            result = value(*args, **kwargs)
            is_module = type(result) is type(self.module)
            return self if is_module and result.source == self.module.source else result

        return method

    def _own(self, tx: Any, name: str) -> Any:
        source = AttrSource(self.source, name)
        return VariableTracker.build(tx, getattr(self.wrapper, name), source)

    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        if reason := _why_untraceable(self.wrapper):
            name = self.wrapper._get_name()
            unimplemented(
                gb_type="Call of a compiled module that was changed afterwards",
                context=name,
                explanation=f"Dynamo cannot trace a call of a compiled {name} inside "
                f"other compiled code, because {reason}.",
                hints=["Make that change on its `_orig_mod`."],
            )
        names = (
            "_forward_pre_hooks",
            "_forward_pre_hooks_with_kwargs",
            "_forward_hooks",
            "_forward_hooks_with_kwargs",
        )
        parts = [self.module, *(self._own(tx, name) for name in names)]
        call: Any = UserFunctionVariable(call_with_hooks)  # type: ignore[arg-type]
        return call.call_function(tx, [*parts, *args], kwargs)

    def call_method(self, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name == "__call__":
            return self.call_function(tx, args, kwargs)
        return self.module.call_method(tx, name, args, kwargs)

    def tp_getattro_impl(self, tx: Any, name: str) -> Any:
        if name == "__call__":
            return self
        if name == "_orig_mod":
            return self.module
        if name == "forward" and has_replaced_forward(self.wrapper):
            return self._own(tx, name)
        read: Any = VariableTracker.build(tx, getattr)
        return read.call_function(
            tx, [self.module, VariableTracker.build(tx, name)], {}
        )

    # Shim, before 2.14
    var_getattr = tp_getattro_impl


@functools.cache
def _hooked(kind: Any) -> Any:
    """Dynamo dispatches on a variable's type."""
    if issubclass(kind, _HookedWrapper):
        return kind
    return type(f"Hooked{kind.__name__}", (_HookedWrapper, kind), {})


def hooked_wrapper(tx: Any, wrapper: Any, source: Any) -> Any:
    inner = AttrSource(source, "_orig_mod")
    module = VariableTracker.build(tx, wrapper._orig_mod, inner).realize()
    kind: Any = type(module)
    result = object.__new__(_hooked(kind))
    result.wrapper, result.module, result.source = wrapper, module, source
    return result
