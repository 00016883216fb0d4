# Note [A wrapper stands in for its module]
# Code joins state_dict keys with the names from named_parameters(), named_modules(),
# named_children() and _modules. Clean keys (see Note [Clean keys]) are safe only if
# all of these agree. So a wrapper is a proxy: it takes its module's place in the
# tree and adds no level. It has the module's __dict__ and methods, reports its class,
# and is equal to it. Its own are `forward`, the hooks, and what Dynamo keeps on it.
from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import logging
from collections.abc import Iterable
from typing import Any, TYPE_CHECKING

from torch.nn import Module
from torch.nn._clean_keys import ENABLED, Wrapper
from torch.nn._either_spelling import SEGMENT
from torch.nn._wrapper import is_built_in, unwrap
from torch.nn.modules.module import _addindent


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing_extensions import Self


log = logging.getLogger(__name__)

_HOOKS = [name for name in vars(Module()) if "_hooks" in name]

# The wrapper's own attributes are in its real __dict__, which vars() does not show.
own_vars: Callable[[Any], dict[str, Any]] = vars(Module)["__dict__"].__get__


def _shared(name: str) -> Any:
    """A property for the module's attribute."""

    def read(self: ModuleProxy) -> Any:
        return getattr(own_vars(self)[SEGMENT], name)

    def write(self: ModuleProxy, value: Any) -> None:
        setattr(self._orig_mod, name, value)

    return property(read, write)


def _hooks(wrapper: Module) -> dict[str, Any]:
    return {name: getattr(wrapper, name) for name in _HOOKS}


class ModuleProxy(Wrapper, Module):
    """The base of OptimizedModule. See Note [A wrapper stands in for its module]."""

    __dict__ = _shared("__dict__")
    _modules = _shared("_modules")
    _version = _shared("_version")

    @property
    def _orig_mod(self) -> Any:
        module = own_vars(self).get(SEGMENT)
        if module is None:
            raise AttributeError(SEGMENT)
        # Some tools note the module in the wrapper's __dict__, which is the module's.
        # A loop that unwraps by this name would never end.
        if SEGMENT in (shared := own_vars(module)) and isinstance(
            shared[SEGMENT], Module
        ):
            if own_vars(shared[SEGMENT]).get(SEGMENT) is module:
                del shared[SEGMENT]
        return module

    @_orig_mod.setter
    def _orig_mod(self, module: Module) -> None:
        own_vars(self)[SEGMENT] = module

    def __init__(self) -> None:
        """Take a blank module's hooks: Module.__init__ would empty the module."""
        own_vars(self).update(_hooks(Module()))

    def __setattr__(self, name: str, value: Any) -> None:
        """Set an attribute of the wrapper. ``_orig_mod`` must not become a child."""
        # Shim, before 2.8
        if name == "training":  # Its setter needs `_orig_mod` as a child.
            return setattr(self._orig_mod, name, value)

        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        """Delete the attribute where ``getattr`` finds it."""
        if name == "forward":  # This is how mock.patch ends.
            own_vars(self)["forward"] = self._compiled_forward
        elif name in own_vars(self):
            del own_vars(self)[name]
        else:
            delattr(self._orig_mod, name)

    def __dir__(self) -> list[str]:
        """Libraries unwrap by ``_orig_mod``, and some look for it here."""
        return sorted({*super().__dir__(), *own_vars(self)})

    @property
    def __class__(self) -> Any:
        """Let ``isinstance`` find the module, and FSDP2 or parametrize subclass it."""
        return self._orig_mod.__class__ if SEGMENT in own_vars(self) else type(self)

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
        module = unwrap(self)
        return hash(module) if module.__hash__ else object.__hash__(module)

    def __repr__(self) -> str:
        """Show the wrapper, which ``__class__`` would hide."""
        inner = _addindent(repr(self._orig_mod), 2)
        return f"{type(self).__name__}(\n  ({SEGMENT}): {inner}\n)"

    # There is no __iter__, which would make every wrapper an Iterable. Python
    # iterates with __getitem__, from 0.
    def __getitem__(self, key: Any) -> Any:
        try:
            return self._orig_mod[key]
        except (KeyError, TypeError) as error:
            if isinstance(key, int) and key == 0 and isinstance(self, Iterable):
                raise TypeError(
                    f"A compiled {self._get_name()} has no item 0, so it cannot be "
                    "iterated. Iterate over its `_orig_mod` instead."
                ) from error
            raise

    def __setitem__(self, key: Any, value: Any) -> None:
        self._orig_mod[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._orig_mod[key]

    def __contains__(self, key: Any) -> bool:
        return key in self._orig_mod

    def __len__(self) -> int:
        return len(self._orig_mod)

    def __bool__(self) -> bool:
        return bool(self._orig_mod)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Each wrapper has its own. Tools that go by ``vars`` fall back on this."""
        module = unwrap(self)
        return type(module).forward(module, *args, **kwargs)

    @functools.wraps(Module.apply)
    def apply(self, *args: Any, **kwargs: Any) -> Self:
        self._orig_mod.apply(*args, **kwargs)
        return self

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
        for hook in self._load_state_dict_pre_hooks.values():
            hook(*args)
        self._orig_mod._load_from_state_dict(*args)

    def __copy__(self) -> Self:
        """Copy the module too, since a change to the copy's __dict__ reaches it."""
        clone = _rewrap(self, copy.copy(self._orig_mod), self.dynamo_ctx)
        own_vars(clone).update(_hooks(self), _earlier_wrapper=self)
        return clone  # type: ignore[no-any-return]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Keep the wrapper and its hooks, also if the module has a ``__deepcopy__``."""
        clone = _rewrap(self, *copy.deepcopy((self._orig_mod, self.dynamo_ctx), memo))
        memo[id(self)] = clone
        own_vars(clone).update(copy.deepcopy(_hooks(self), memo))
        return clone  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: object) -> Any:
        """A pickle holds the module alone, so say so if that leaves hooks behind."""
        tables = _hooks(self).values()
        if not all(is_built_in(hook) for table in tables for hook in table.values()):
            log.warning(
                "A pickle of a compiled %s leaves out the hooks on its wrapper. "
                "To keep them, register them on its `_orig_mod`.",
                self._get_name(),
            )
        return self.__reduce__()

    def _replicate_for_data_parallel(self) -> Any:
        """Wrap a replica. A shallow copy would empty the original's shared members."""
        inner = self._orig_mod._replicate_for_data_parallel()
        replica = _rewrap(self, inner, self.dynamo_ctx)
        own_vars(replica).update(_hooks(self))
        return replica


def _rewrap(wrapper: Any, module: Module, dynamo_ctx: Any) -> Any:
    return type(wrapper)(module, dynamo_ctx)


# The module may override these. If it does not, Module's run on the wrapper.
_CHAINED_METHODS = [
    "_apply",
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
]
_PLAIN_METHODS = [
    "add_module",
    "buffers",
    "children",
    "extra_repr",
    "get_buffer",
    "get_extra_state",
    "get_parameter",
    "get_submodule",
    "named_buffers",
    "named_children",
    "named_parameters",
    "parameters",
    "register_buffer",
    "register_module",
    "register_parameter",
    "set_extra_state",
    "set_submodule",
    "zero_grad",
]


def _stay_compiled(wrapper: Any, result: Any) -> Any:
    """A chained call returns the wrapper. Some overrides return None or a copy."""
    if isinstance(result, Module) and unwrap(result) is not unwrap(wrapper):
        return _rewrap(wrapper, result, wrapper.dynamo_ctx)
    return wrapper


def _in_modules(wrapper: Any, modules: Iterable[Module]) -> Iterator[Module]:
    for module in modules:
        yield wrapper if module is unwrap(wrapper) else module


def _in_named_modules(
    wrapper: Any, modules: Iterable[tuple[str, Module]]
) -> Iterator[tuple[str, Module]]:
    for name, module in modules:
        yield name, wrapper if module is unwrap(wrapper) else module


class _Forwarded:
    """A method that is the module's, also when it is set on the wrapper.

    It is chosen when it is read, so that a replacement can call what it replaced.
    """

    def __init__(self, name: str, finish: Callable[[Any, Any], Any]) -> None:
        self.name, self.finish = name, finish

    def __get__(self, wrapper: Any, owner: object = None) -> Any:
        default = getattr(Module, self.name)
        if wrapper is None:
            return functools.wraps(default)(lambda w, *a, **k: self.__get__(w)(*a, **k))
        override = getattr(unwrap(wrapper), self.name)
        if inspect.ismethod(override) and override.__func__ is default:
            return default.__get__(wrapper)

        @functools.wraps(override)
        def method(*args: Any, **kwargs: Any) -> Any:
            return self.finish(wrapper, override(*args, **kwargs))

        return method

    def __set__(self, wrapper: Any, value: Any) -> None:
        setattr(unwrap(wrapper), self.name, value)


def _forward_override(name: str, finish: Callable[[Any, Any], Any]) -> None:
    setattr(ModuleProxy, name, _Forwarded(name, finish))


for _name in _CHAINED_METHODS:
    _forward_override(_name, _stay_compiled)
for _name in _PLAIN_METHODS:
    _forward_override(_name, lambda wrapper, result: result)
_forward_override("modules", _in_modules)
_forward_override("named_modules", _in_named_modules)

# OptimizedModule assigns a name on the wrapper only if its class has that name.
for _name in _HOOKS:
    setattr(ModuleProxy, _name, None)


def finish_forward(wrapper: Any) -> None:
    """Give a new wrapper's ``forward`` the module's signature, and remember it."""
    if not ENABLED:
        return
    if inspect.ismethod(wrapper.forward):  # It cannot have attributes.
        wrapper.forward = functools.partial(wrapper.forward)
    with contextlib.suppress(TypeError, ValueError):  # Not all callables have one.
        wrapper.forward.__signature__ = inspect.signature(wrapper._orig_mod.forward)
    own_vars(wrapper)["_compiled_forward"] = wrapper.forward


def has_replaced_forward(wrapper: Any) -> bool:
    is_aot_compiled = type(wrapper.forward).__name__ == "AOTCompiledModel"
    return wrapper.forward is not wrapper._compiled_forward and not is_aot_compiled


def compile_again(wrapper: Any, dynamo_ctx: Callable[[Module], Any]) -> Any:
    """Return a wrapper with new settings, and with what was put on the earlier one."""
    new = dynamo_ctx(wrapper._orig_mod)
    # Load pre-hooks refer to their wrapper only weakly.
    own_vars(new).update(_hooks(wrapper), _earlier_wrapper=wrapper)
    if has_replaced_forward(wrapper):
        log.warning(
            "The `forward` of a compiled %s was replaced, so compiling it again keeps "
            "the earlier settings. Set `forward` on its `_orig_mod`.",
            wrapper._get_name(),
        )
        new.forward = wrapper.forward
    return new


def call_with_hooks(
    module: Module,
    pre_hooks: dict[int, Callable[..., Any]],
    pre_hooks_with_kwargs: dict[int, bool],
    hooks: dict[int, Callable[..., Any]],
    hooks_with_kwargs: dict[int, bool],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """What Dynamo traces for the call of a wrapper that has forward hooks."""
    for key, hook in pre_hooks.items():
        if key in pre_hooks_with_kwargs:
            changed = hook(module, args, kwargs)
            if changed is not None:
                args, kwargs = changed
        else:
            changed = hook(module, args)
            if changed is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
    result = module(*args, **kwargs)
    for key, hook in hooks.items():
        if key in hooks_with_kwargs:
            changed = hook(module, args, kwargs, result)
        else:
            changed = hook(module, args, result)
        if changed is not None:
            result = changed
    return result


WrapperBase: Any = ModuleProxy if ENABLED else Module
