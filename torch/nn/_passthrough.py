# How OptimizedModule saves, loads and names its members. See Note [Clean keys].
# Dynamo has to trace named_modules, and would skip a file in torch/_dynamo.
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from torch.nn import Module
from torch.nn._clean_keys import clean_state_dict, ENABLED, SEGMENT, Wrapper
from torch.nn.modules.module import _IncompatibleKeys
from torch.utils.hooks import RemovableHandle


def _pre_load(wrapper: Module, state: dict[str, Any], prefix: str, *args: Any) -> None:
    for hook in wrapper._load_state_dict_pre_hooks.values():
        hook(state, prefix, *args)
    # The built-in pre-hook comes last, because users' hooks may write old keys.
    if (clean := clean_state_dict(wrapper, state, prefix)) is not state:
        state.clear()
        state.update(clean)
    if wrapper._parameters:  # FSDP puts its flat parameter on the wrapper itself.
        own = Module()
        own._parameters = wrapper._parameters
        keys = state.keys() & {prefix + name for name in own._parameters}
        own._load_from_state_dict({key: state.pop(key) for key in keys}, prefix, *args)


def _post_load(wrapper: Module, missing: list[str], unexpected: list[str]) -> None:
    for hook in wrapper._load_state_dict_post_hooks.values():
        if hook(wrapper, _IncompatibleKeys(missing, unexpected)) is not None:
            raise AssertionError("load_state_dict post-hook must return None")


class _PassThrough(Wrapper, Module):
    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        inner = self._modules[SEGMENT]
        hooks = self._state_dict_pre_hooks or self._state_dict_hooks
        if not (hooks or self._parameters):
            return inner.state_dict(*args, **kwargs)
        call = dict(zip(("destination", "prefix", "keep_vars"), args), **kwargs)
        prefix, keep_vars = call.get("prefix", ""), call.get("keep_vars", False)
        for hook in self._state_dict_pre_hooks.values():
            hook(self, prefix, keep_vars)
        if isinstance(state := call.get("destination"), Mapping):
            self._save_to_state_dict(state, prefix, keep_vars)
            inner.state_dict(*args, **kwargs)  # As a parent does, ignore the result.
        else:
            state = inner.state_dict(*args, **kwargs)
            self._save_to_state_dict(state, prefix, keep_vars)
        metadata = getattr(state, "_metadata", {})
        local_metadata = metadata.get(prefix[:-1], {"version": inner._version})
        for hook in self._state_dict_hooks.values():
            if (result := hook(self, state, prefix, local_metadata)) is not None:
                if getattr(hook, "_from_public_api", False):
                    raise RuntimeError("state_dict post-hook must return None")
                state = result
        return state

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        inner = self._modules[SEGMENT]
        # An override can have any signature. Its first mapping is the state dict.
        call: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        found: list[list[str]] = [[], [], []]  # missing keys, unexpected keys, errors
        for slot in [k for k, v in call.items() if isinstance(v, Mapping)][:1]:
            call[slot] = given = clean_state_dict(self, call[slot])
            if self._load_state_dict_pre_hooks or self._parameters:
                call[slot] = OrderedDict(given)
                if metadata := getattr(given, "_metadata", None) or {}:
                    call[slot]._metadata = metadata
                local_metadata = metadata.get("", {})
                if call.get("assign", call.get(2)):
                    local_metadata["assign_to_params_buffers"] = True
                _pre_load(self, call[slot], "", local_metadata, True, *found)
        if errors := found.pop():
            title = f"Error(s) in loading state_dict for {type(inner).__name__}:"
            raise RuntimeError("\n\t".join([title, *errors]))

        def finish(_: Module, keys: Any) -> None:
            if found:  # Only once, however often an override calls super().
                keys[1][:0], keys[0][:0] = found.pop(), found.pop()
                _post_load(self, *keys)

        args = tuple(call.pop(i) for i in range(len(args)))
        # Post-hooks may excuse keys, so they must run before a strict load raises.
        with RemovableHandle(inner._load_state_dict_post_hooks) as handle:
            inner._load_state_dict_post_hooks[handle.id] = finish
            result = inner.load_state_dict(*args, **call)
        finish(inner, result if isinstance(result, _IncompatibleKeys) else ([], []))
        return result

    def _load_through(self, load: Any, state: Any, prefix: str, *args: Any) -> None:
        """This wrapper's step in the recursion of a parent's ``load_state_dict``."""
        _pre_load(self, state, prefix, *args)
        load(self._modules[SEGMENT], state, prefix)
        _post_load(self, *args[2:4])

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        # Only loaders with a recursion of their own get here. They go on to add the
        # segment to the prefix, so that is where keys and versions have to be.
        _pre_load(self, state, prefix, *args)
        old, start = f"{prefix}{SEGMENT}.", len(prefix)
        keys = [key for key in state if key.startswith(prefix)]
        state.update({old + key[start:]: state.pop(key) for key in keys})
        versions = getattr(clean_state_dict(self, state, prefix), "_metadata", None)
        for name, entry in dict(versions or {}).items():
            if (path := f"{name}.".lstrip(".")).startswith(prefix):
                state._metadata[(old + path[start:])[:-1]] = entry

    def named_modules(
        self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        memo = set() if memo is None else memo
        if self not in memo:
            if remove_duplicate:
                memo.add(self)
            yield prefix, self
            inner = self._modules[SEGMENT]  # Dynamo cannot trace our __getattr__.
            yield from inner.named_modules(memo, prefix, remove_duplicate)

    # As with setattr, new members go to the inner module, which saves them.
    register_buffer = property(lambda self: self._orig_mod.register_buffer)
    register_parameter = property(lambda self: self._orig_mod.register_parameter)

    def add_module(self, name: str, module: Module | None) -> None:
        owner: Any = super() if name == SEGMENT else self._orig_mod
        owner.add_module(name, module)


WrapperBase: Any = _PassThrough if ENABLED else Module
