"""The base of ``OptimizedModule`` when keys are clean."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Iterable
from types import MethodType
from typing import Any, SupportsIndex

from torch.nn import Module
from torch.nn.modules.module import _addindent

from ..names.keys import SEGMENT
from .hooks import call_inside, calls, wrapper_hooks_of
from .methods import add_methods
from .stand_in import StandIn, unwrap


# The wrapper's own attributes are in its real __dict__, which vars() does not show.
_own_vars: Callable[[Module], dict[str, Any]] = vars(Module)["__dict__"].__get__


class _ForwardAssignment:
    """Unpickling this assigns a wrapper's ``forward``, also on an older torch."""

    def __init__(self, wrapper: ModuleProxy) -> None:
        self.wrapper = wrapper

    def __reduce__(self) -> tuple[Any, ...]:
        return setattr, (self.wrapper, "forward", self.wrapper.forward)


@add_methods
class ModuleProxy(StandIn, Module):
    """A module that stands in for ``_orig_mod``, and differs only in how it is called.

    It has the module's ``__dict__``, children, hooks and methods. It reports the
    module's class, and is equal to it. Its own state is its ``forward``, and the few
    attributes that a subclass lists in ``_opt_mod_attributes``.

    A subclass is built from a module and a ``dynamo_ctx``. It sets those two and
    ``forward``, and then calls :meth:`_adopt_forward`.
    """

    _opt_mod_attributes: set[str]
    dynamo_ctx: Callable[..., Any]

    # What the subclass made of the module's call.
    _compiled_forward: Callable[..., Any] | None = None
    # Whether `forward` is now something else. A compiled parent cannot trace past that.
    _has_assigned_forward = False
    # Whether that is a method of the wrapper or its module. Code that walks a model by
    # class assigns such a method, and means it to take the place of the module's.
    _replaces_module = False

    __dict__ = property(operator.attrgetter("_orig_mod.__dict__"))
    torchdynamo_force_dynamic = True  # Or else export would trace the wrapper itself.

    def __init__(self) -> None:
        """Do nothing, since ``Module.__init__`` would empty the module."""

    # Calls

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the ``forward`` of the module's class. Each instance has its own.

        Tools that find no ``forward`` in ``vars(wrapper)`` fall back on this one, and
        put what they make of it there, which is on the module.
        """
        module = unwrap(self)
        return type(module).forward(module, *args, **kwargs)

    def _adopt_forward(self) -> None:
        """Take the present ``forward`` for the compiled one, which ``del`` restores."""
        forward = self.forward
        if isinstance(forward, MethodType):  # It cannot have a signature of its own.
            forward = functools.partial(forward)
        # Export and trainers read which arguments a model takes. A builtin may not say.
        with contextlib.suppress(ValueError):
            signature = inspect.signature(self._orig_mod.forward)
            forward.__signature__ = signature  # type: ignore[attr-defined]
        _own_vars(self)["_compiled_forward"] = forward
        self._set_forward(forward)

    def _set_forward(self, forward: Callable[..., Any] | None) -> None:
        own = _own_vars(self)
        own["forward"] = forward
        own["_has_assigned_forward"] = forward is not self._compiled_forward
        own["_replaces_module"] = (
            self._compiled_forward is not None  # Until then, the subclass is at work.
            and isinstance(forward, MethodType)
            and isinstance(forward.__self__, Module)
            and unwrap(forward.__self__) is unwrap(self)
        )
        if self._replaces_module:
            wrapper_hooks_of(self._orig_mod)

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        """Run the wrapper's hooks around ``forward``. See Note [Hooks of a wrapper]."""
        module = self._orig_mod
        # Of nested wrappers, the innermost runs the hooks.
        if module._wrapper_hooks is None or isinstance(module, StandIn):
            return self.forward(*args, **kwargs)
        wrappers = (self, *calls.wrappers)
        return call_inside(wrappers, Module._call_impl, self, *args, **kwargs)

    def _to_wrap_again(self) -> Module:
        """Return what ``torch.compile(wrapper)`` wraps, so that its settings count."""
        module = self._orig_mod
        if self._has_assigned_forward:
            # That has to be called too. Dynamo refuses a wrapper that has its marks.
            unmarked = self._like_this(module)
            unmarked._set_forward(self.forward)
            return unmarked
        return module._to_wrap_again() if isinstance(module, ModuleProxy) else module

    # Attributes

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name in self._opt_mod_attributes or name == "_compiled_call_impl"
        if name == "forward":
            # mock.patch and the like put back what they found in vars(wrapper).
            is_put_back = value is not None and value is vars(self).get("forward")
            self._set_forward(self._compiled_forward if is_put_back else value)
        elif name == "__class__":
            object.__setattr__(self, name, value)
        elif is_own and name != "__dict__":
            _own_vars(self)[name] = value
        else:
            setattr(self._orig_mod, name, value)

    def __delattr__(self, name: str) -> None:
        if name == "forward" and self._has_assigned_forward:
            self._set_forward(self._compiled_forward)
        elif name != "forward" and name in _own_vars(self):
            del _own_vars(self)[name]
        else:
            delattr(self._orig_mod, name)

    def __dir__(self) -> list[str]:
        """Libraries unwrap by ``_orig_mod``, and some look for it here."""
        return sorted({*super().__dir__(), *_own_vars(self)})

    # Identity

    @property
    def __class__(self) -> type:
        """Let ``isinstance`` find the module, and FSDP2 or parametrize subclass it."""
        return self._orig_mod.__class__ if SEGMENT in _own_vars(self) else type(self)

    @__class__.setter
    def __class__(self, cls: type[Module]) -> None:
        if issubclass(cls, ModuleProxy):  # The caller subclassed type(wrapper).
            vars(object)["__class__"].__set__(self, cls)
        else:
            self._orig_mod.__class__ = cls

    def __eq__(self, other: object) -> bool:
        """FSDP2 and global hooks look modules up in dicts, by either object."""
        return unwrap(self) == (unwrap(other) if isinstance(other, Module) else other)

    def __hash__(self) -> int:
        module = unwrap(self)
        return hash(module) if isinstance(module, Hashable) else id(module)

    def __repr__(self) -> str:
        """Show the wrapper, which ``__class__`` would hide."""
        inner = _addindent(repr(self._orig_mod), 2)
        return f"{type(self).__name__}(\n  ({SEGMENT}): {inner}\n)"

    # Containers

    @property
    def _container(self) -> Any:
        """The module, which may or may not have the methods below."""
        return self._orig_mod

    def __getitem__(self, key: Any) -> Any:
        """Python also iterates by this, from 0.

        There is no ``__iter__``, since that would make every wrapper an ``Iterable``.
        """
        try:
            return self._container[key]
        except (KeyError, TypeError) as error:
            if isinstance(key, int) and key == 0 and isinstance(self, Iterable):
                raise TypeError(
                    f"A compiled {self._get_name()} has no item 0, so it cannot be "
                    "iterated. Iterate over its `_orig_mod` instead."
                ) from error
            raise

    def __setitem__(self, key: Any, value: Any) -> None:
        self._container[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._container[key]

    def __contains__(self, key: Any) -> bool:
        return key in self._container

    def __len__(self) -> int:
        return len(self._container)

    def __bool__(self) -> bool:
        return bool(self._orig_mod)

    # Copies

    def _like_this(self, module: Module) -> ModuleProxy:
        make: Callable[..., ModuleProxy] = type(self)
        return make(module, self.dynamo_ctx)

    def _around(self, module: Module) -> ModuleProxy:
        """Return the wrapper for a copy of the module."""
        clone = self._like_this(module)
        self._pass_forward_to(clone)
        return clone

    def _pass_forward_to(self, clone: ModuleProxy) -> None:
        """Let ``clone`` run an assigned method, with its own weights.

        Any other assigned ``forward`` is left behind. It may hold this wrapper, and a
        function cannot be copied.
        """
        attributes = vars(clone)
        for name, value in attributes.items():
            if value is self._compiled_forward:  # As after `m.earlier = m.forward`.
                attributes[name] = clone._compiled_forward
        method = self.forward
        if self._replaces_module and isinstance(method, MethodType):
            owner = clone if method.__self__ is self else unwrap(clone)
            clone._set_forward(MethodType(method.__func__, owner))

    def __copy__(self) -> ModuleProxy:
        """Copy the module too, since a change to the copy's ``__dict__`` reaches it."""
        return self._around(copy.copy(self._orig_mod))

    def __deepcopy__(self, memo: dict[int, Any]) -> ModuleProxy:
        """Copy by way of the module, which may have a ``__deepcopy__`` of its own."""
        module = copy.deepcopy(self._orig_mod, memo)
        if id(self) not in memo:
            return self._around(module)
        # The module holds its wrapper, which was copied before the module was whole.
        clone: ModuleProxy = memo[id(self)]
        self._pass_forward_to(clone)
        return clone

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """Keep an assigned method, if pickle can find it again by its name."""
        recipe = self.__reduce__()
        if self._replaces_module and hasattr(self.__class__, self.forward.__name__):
            # Loading this state makes the assignment, so its setter has nothing to do.
            return *recipe, _ForwardAssignment(self), None, None, operator.is_
        return recipe

    def _replicate_for_data_parallel(self) -> ModuleProxy:
        """Wrap a replica. A shallow copy would empty the original's shared members."""
        return self._around(self._orig_mod._replicate_for_data_parallel())
