"""
Dynamo traces a wrapper as its module, which would skip what was put on the wrapper.
See Note [A wrapper stands in for its module].
"""

from __future__ import annotations

from typing import Any

from torch.nn._module_proxy import call_with_hooks, has_replaced_forward, ModuleProxy

from ..exc import Unsupported
from ..source import AttrSource
from .base import VariableTracker
from .functions import UserFunctionVariable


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


class HookedWrapperVariable(VariableTracker):
    """Acts as the module until it is called. A graph break resumes at the wrapper."""

    _nonvar_fields = {"wrapper", *VariableTracker._nonvar_fields}

    def __init__(self, wrapper: ModuleProxy, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.wrapper = wrapper

    def _own(self, tx: Any, name: str) -> Any:
        source = AttrSource(self.source, name)  # type: ignore[arg-type]
        return VariableTracker.build(tx, getattr(self.wrapper, name), source)

    def call_function(self, tx: Any, args: Any, kwargs: Any) -> VariableTracker:
        if reason := _why_untraceable(self.wrapper):
            raise Unsupported(
                f"Dynamo cannot trace a call of a compiled {self.wrapper._get_name()} "
                f"inside other compiled code, because {reason}. To avoid the graph "
                "break, make that change on its `_orig_mod`."
            )
        names = (
            "_orig_mod",
            "_forward_pre_hooks",
            "_forward_pre_hooks_with_kwargs",
            "_forward_hooks",
            "_forward_hooks_with_kwargs",
        )
        parts = [self._own(tx, name) for name in names]
        call: Any = UserFunctionVariable(call_with_hooks)  # type: ignore[arg-type]
        return call.call_function(tx, [*parts, *args], kwargs)  # type: ignore[no-any-return]

    def call_method(self, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name == "__call__":
            return self.call_function(tx, args, kwargs)
        return self._own(tx, "_orig_mod").call_method(tx, name, args, kwargs)

    def var_getattr(self, tx: Any, name: str) -> Any:
        if name == "__call__":
            return self
        if name == "_orig_mod":
            return self._own(tx, name)
        if name == "forward" and has_replaced_forward(self.wrapper):
            return self._own(tx, name)
        read: Any = VariableTracker.build(tx, getattr)
        args = [self._own(tx, "_orig_mod"), VariableTracker.build(tx, name)]
        return read.call_function(tx, args, {})

    tp_getattro_impl = var_getattr  # Its name from 2.14 on.

    def call_obj_hasattr(self, tx: Any, name: str) -> Any:
        test: Any = VariableTracker.build(tx, hasattr)
        args = [self._own(tx, "_orig_mod"), VariableTracker.build(tx, name)]
        return test.call_function(tx, args, {})

    call_hasattr = call_obj_hasattr  # Its name in 2.6.

    def python_type(self) -> type:
        return self.wrapper.__class__  # type: ignore[no-any-return]
