# Note [A wrapper stands in for its module]
# Code joins state_dict keys with the names from named_parameters(), named_modules(),
# named_children() and _modules. Clean keys (see Note [Clean keys]) are safe only if
# all of these agree. So a wrapper is a proxy, like weakref.proxy: it takes its
# module's place in the tree and adds no level. It shares the module's members,
# reports its class and is equal to it. Only `forward` and the hooks are its own.
from __future__ import annotations

import copy
import logging
from typing import Any, TYPE_CHECKING

from torch.nn import Module, Parameter
from torch.nn._clean_keys import ENABLED, SEGMENT
from torch.nn._wrapper import is_built_in, run_load_pre_hooks, unwrap, Wrapper
from torch.nn.modules.module import _addindent


if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing_extensions import Self

    from torch import Tensor


log = logging.getLogger(__name__)

_MEMBERS = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
_HOOKS = [name for name in vars(Module()) if "_hooks" in name]


def _shared(name: str) -> Any:
    """A property for the module's attribute, which `del sequential[0]` may rebind."""

    def read(self: ModuleProxy) -> Any:
        return getattr(self._orig_mod, name)

    def write(self: ModuleProxy, value: Any) -> None:
        setattr(self._orig_mod, name, value)
        vars(self)[name] = value

    return property(read, write)


def _hooks(wrapper: Module) -> dict[str, Any]:
    return {name: getattr(wrapper, name) for name in _HOOKS}


class ModuleProxy(Wrapper, Module):
    """The base of OptimizedModule. See Note [A wrapper stands in for its module]."""

    _modules = _shared("_modules")
    _parameters = _shared("_parameters")
    _buffers = _shared("_buffers")
    _non_persistent_buffers_set = _shared("_non_persistent_buffers_set")
    _version = _shared("_version")
    _is_full_backward_hook = _shared("_is_full_backward_hook")

    def __init__(self) -> None:
        """Take a blank module's hooks: Module.__init__ would empty shared members."""
        vars(self).update(vars(Module()))

    def __setattr__(self, name: str, value: Any) -> None:
        """Set an attribute of the wrapper. ``_orig_mod`` must not become a child."""
        if name == "training":  # Before 2.8, its setter needs `_orig_mod` as a child.
            self._orig_mod.training = value
            return
        object.__setattr__(self, name, value)
        if name == SEGMENT:  # Some code looks for the members in __dict__.
            vars(self).update({member: getattr(value, member) for member in _MEMBERS})

    def __delattr__(self, name: str) -> None:
        """Delete the attribute where ``getattr`` finds it."""
        if name in vars(self):
            object.__delattr__(self, name)
        else:
            delattr(self._orig_mod, name)

    @property
    def __class__(self) -> Any:
        """Let ``isinstance`` find the module, and FSDP2 or parametrize subclass it."""
        return self._orig_mod.__class__ if SEGMENT in vars(self) else type(self)

    @__class__.setter
    def __class__(self, cls: Any) -> None:
        if issubclass(cls, ModuleProxy):  # The caller subclassed type(wrapper).
            vars(object)["__class__"].__set__(self, cls)
        else:
            self._orig_mod.__class__ = cls

    def __eq__(self, other: object) -> Any:
        """FSDP2 and global hooks look modules up in dicts, by either object."""
        return unwrap(self) == unwrap(other)

    def __hash__(self) -> int:
        return hash(self._orig_mod)

    def __repr__(self) -> str:
        """Show the wrapper, which ``__class__`` would hide."""
        inner = _addindent(repr(self._orig_mod), 2)
        return f"{type(self).__name__}(\n  ({SEGMENT}): {inner}\n)"

    # There is no __iter__, which would make every wrapper an Iterable. Python
    # iterates with __getitem__.
    def __getitem__(self, key: Any) -> Any:
        return self._orig_mod[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._orig_mod[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._orig_mod[key]

    def __len__(self) -> int:
        return len(self._orig_mod)

    def __bool__(self) -> bool:
        return bool(self._orig_mod)

    # The module may override any of these. Chained calls have to keep the wrapper.
    def apply(self, *args: Any, **kwargs: Any) -> Self:
        self._orig_mod.apply(*args, **kwargs)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._orig_mod._apply(*args, **kwargs)
        return self

    def train(self, *args: Any, **kwargs: Any) -> Self:
        self._orig_mod.train(*args, **kwargs)
        return self

    def named_parameters(
        self, *args: Any, **kwargs: Any
    ) -> Iterator[tuple[str, Parameter]]:
        yield from self._orig_mod.named_parameters(*args, **kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
        yield from self._orig_mod.named_buffers(*args, **kwargs)

    def extra_repr(self) -> str:
        return str(self._orig_mod.extra_repr())

    def get_extra_state(self) -> Any:
        return self._orig_mod.get_extra_state()

    def set_extra_state(self, state: Any) -> None:
        self._orig_mod.set_extra_state(state)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._orig_mod._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """This is all that a parent's load calls, and the module may override it."""
        reports = (missing_keys, unexpected_keys, error_msgs)
        args = (state_dict, prefix, local_metadata, strict, *reports)
        run_load_pre_hooks(self, *args)
        self._orig_mod._load_from_state_dict(*args)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Keep the wrapper and its hooks, also if the module has a ``__deepcopy__``."""
        rebuild: Any = type(self)
        clone: Self = rebuild(*copy.deepcopy((self._orig_mod, self.dynamo_ctx), memo))
        memo[id(self)] = clone
        vars(clone).update(copy.deepcopy(_hooks(self), memo))
        return clone

    def __reduce_ex__(self, protocol: object) -> Any:
        """A pickle holds the module alone, so say so if that leaves hooks behind."""
        tables = _hooks(self).values()
        if not all(is_built_in(hook) for table in tables for hook in table.values()):
            log.warning(
                "A pickle or shallow copy of a compiled %s leaves out the hooks on its "
                "wrapper. To keep them, register them on its `_orig_mod`.",
                self._get_name(),
            )
        return self.__reduce__()

    def _replicate_for_data_parallel(self) -> Self:
        """Wrap a replica. A shallow copy would empty the original's shared members."""
        rebuild: Any = type(self)
        inner = self._orig_mod._replicate_for_data_parallel()
        replica: Self = rebuild(inner, self.dynamo_ctx)
        vars(replica).update(_hooks(self))
        return replica


def has_own_call(module: Module) -> bool:
    """Whether this is a wrapper that was given call hooks or another ``forward``."""
    if not isinstance(module, ModuleProxy):
        return False
    defined_in = getattr(module.forward, "__globals__", {}).get("__name__", "")
    return not defined_in.startswith("torch._dynamo.") or bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    )


WrapperBase: Any = ModuleProxy if ENABLED else Module
