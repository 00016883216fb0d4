# With clean keys, a wrapper stands in for its module. Code joins state_dict keys with
# the names from named_parameters(), named_modules() and _modules, so clean keys are
# safe only if all of these agree. The wrapper therefore takes its module's place in
# the tree and adds no level. It has the module's __dict__, hooks and methods, reports
# its class, and is equal to it. Its only state is how it calls the module.
import copy
import sys
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

from torch.nn import Module
from torch.nn.modules import module as module_file

from .proxy_forward import compile_call, covers_hooks, Forward
from .proxy_methods import add_methods, rewrap
from .spelling import SEGMENT
from .stand_in import StandIn, unwrap


# The wrapper's own attributes are in its real __dict__, which vars() does not show.
own_vars: Callable[[Any], dict[str, Any]] = vars(Module)["__dict__"].__get__


class _Attributes(dict[str, Any]):
    """Tools note the module in its wrapper's __dict__, which is also the module's."""

    def __setitem__(self, name: str, value: Any) -> None:
        if name != SEGMENT or getattr(value, "__dict__", None) is not self:
            super().__setitem__(name, value)

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())


def _holders(module: Module) -> int:
    return sys.getrefcount(vars(module))


def _has_call_hooks(module: Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or module_file._global_forward_pre_hooks
        or module_file._global_forward_hooks
        or module_file._global_backward_pre_hooks
        or module_file._global_backward_hooks
    )


@add_methods
class ModuleProxy(StandIn, Module):
    """The base of OptimizedModule. A subclass sets ``_orig_mod`` and ``dynamo_ctx``."""

    _opt_mod_attributes: set[str]
    _first: Any = None
    __dict__ = property(attrgetter("_orig_mod.__dict__"))
    forward: Any = Forward()
    torchdynamo_force_dynamic = True  # Or else export would trace the wrapper itself.

    def __init__(self) -> None:
        """Module.__init__ would empty the module."""
        own_vars(self)["_compiled"] = {}

    def _initialize(self) -> None:
        module = unwrap(self)
        # Whoever else holds the dict has to go on sharing it.
        if type(vars(module)) is dict and _holders(module) == _holders(Module()):
            object.__setattr__(module, "__dict__", _Attributes(vars(module)))
        # Dynamo reads its settings now, and not at the first call.
        compile_call(self, "forward")
        is_overridden = type(module).__call__ is not Module.__call__
        if is_overridden or covers_hooks(self.dynamo_ctx):
            compile_call(self, "__call__")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module's hooks around its compiled ``forward``."""
        if self._first is not None:
            return self._first(*args, **kwargs)
        if covers_hooks(self.dynamo_ctx) and not self._compiled_call_impl:
            if not hasattr(self, "_initialize_hook"):  # Lazy modules start outside.
                return compile_call(self, "__call__")(*args, **kwargs)
        cls = type(self._orig_mod)
        if not (self._compiled_call_impl or _has_call_hooks(self._orig_mod)):
            if (
                cls.__call__ is not Module.__call__
                or cls._call_impl is not Module._call_impl
            ):
                return compile_call(self, "__call__")(*args, **kwargs)
            if cls.__call__ is Module._wrapped_call_impl:  # FX has not replaced it.
                return compile_call(self, "forward")(*args, **kwargs)
        return self.__class__.__call__(self, *args, **kwargs)

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        return self.__class__._call_impl(self, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        own = own_vars(self)
        if (
            name == SEGMENT
            and own.get(name, value) is not value
            and self._first is None
        ):
            # Tools assign the model inside DDP, to save it. Calls still go to DDP.
            own["_first"] = rewrap(self, self._orig_mod)
        if name in ("forward", "__class__"):
            object.__setattr__(self, name, value)
        elif name != "__dict__" and name in (
            *self._opt_mod_attributes,
            "_compiled_call_impl",
        ):
            own[name] = value
        else:
            setattr(self._orig_mod, name, value)

    def __delattr__(self, name: str) -> None:
        if name in own_vars(self):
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
        inner = module_file._addindent(repr(self._orig_mod), 2)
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

    def __copy__(self) -> Any:
        """Copy the module too, since a change to the copy's __dict__ reaches it."""
        return rewrap(self, copy.copy(self._orig_mod))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """The module may have a ``__deepcopy__`` of its own, or hold its wrapper."""
        module = copy.deepcopy(self._orig_mod, memo)
        return memo[id(self)] if id(self) in memo else rewrap(self, module)

    def _replicate_for_data_parallel(self) -> Any:
        """Wrap a replica. A shallow copy would empty the original's shared members."""
        return rewrap(self, self._orig_mod._replicate_for_data_parallel())
