# Mode "1": the keys are cleaned once, up front, and then load as into the eager twin.
import inspect
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import torch

from .insisting_hooks import error_for, has_lost_weights, names_segment
from .lenient_check import check_filled
from .loader import load_once, Loader, refill
from .lookup_dict import LookupDict, with_lookups
from .lookup_sources import seen
from .model_names import cleaned
from .spelling import as_saved, mentions, OLD, SEGMENT
from .stand_in import StandIn, unwrap
from .two_spellings import renamed


def clean_copy(model: Any, state_dict: Any, prefix: str = "") -> Any:
    """Return the dict with clean keys below ``prefix``. It may be the dict itself."""
    metadata = getattr(state_dict, "_metadata", None)
    if not mentions(SEGMENT, state_dict.keys()) and not mentions(
        SEGMENT, metadata or ()
    ):
        return state_dict
    new_keys, entries = cleaned(model, state_dict, prefix)
    result: Any = renamed(model, state_dict, new_keys, prefix)
    result._clean_keys = getattr(state_dict, "_clean_keys", new_keys)
    if metadata is not None:
        result._metadata = entries
    return result


def clean_arguments(module: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """An override of load_state_dict can have any signature, and expects clean keys."""
    load = type(module).load_state_dict
    if load is torch.nn.Module.load_state_dict:
        return args, kwargs
    order = list(inspect.signature(load).parameters)[1:]
    named = dict(zip(order, args), **kwargs)
    values = [named.get("state_dict"), *args, *map(named.get, order), *named.values()]
    given = next((value for value in values if isinstance(value, Mapping)), {})
    clean = clean_copy(module, given)
    args = [clean if value is given else value for value in args]
    return args, {k: clean if value is given else value for k, value in kwargs.items()}


def rewrite_old_keys(module: Any, state_dict: Any, prefix: str, *args: Any) -> None:
    """A wrapper's pre-hook, for libraries that have their own recursion.

    It is in no table of hooks, since those are the module's and are pickled with it.
    """
    if mentions(OLD, state_dict):
        refill(state_dict, clean := clean_copy(module, state_dict, prefix))
        if hasattr(clean, "_metadata"):
            state_dict._metadata.update(clean._metadata)
            args[0].update(clean._metadata.get(prefix[:-1], {}))


class CleanLoader(Loader):
    def __init__(self, model: Any, state_dict: Any) -> None:
        super().__init__()
        self.model, self.state_dict = model, clean_copy(model, state_dict)
        self.clean_keys = getattr(self.state_dict, "_clean_keys", {})

    @cached_property
    def _given_names(self) -> dict[str, str]:
        return {clean: key for key, clean in self.clean_keys.items() if clean != key}

    def method_for(self, module: Any, state_dict: Any = None, prefix: str = "") -> Any:
        if issubclass(type(module), StandIn):
            module = unwrap(module)
        load = module._load_from_state_dict
        is_overridden = getattr(load, "__func__", None) is not self.plain
        if (is_overridden or module._load_state_dict_pre_hooks) and (
            seen or self.clean_keys
        ):
            return partial(self._load_with_own_code, module)
        return load

    def _load_with_own_code(
        self, module: Any, state_dict: Any, prefix: str, *args: Any
    ) -> None:
        def finds(keys: LookupDict, name: str, key: str) -> bool:
            given = self._given_names.get(as_saved(key), "")
            return (
                given.endswith(name.removeprefix(prefix)) and not keys.was_just_listed()
            )

        def cleaned_again(keys: Any) -> Any:
            if not mentions(OLD, keys):
                return keys
            # A hook added the segment. What it wrote comes last, and so wins.
            new_keys, _ = cleaned(module, keys, prefix)
            return {new_keys.get(key, key): value for key, value in keys.items()}

        def checked(keys: Any) -> Any:
            keys = cleaned_again(keys)
            if has_lost_weights(module, before, keys, prefix):
                raise error_for(module)
            return keys

        before = list(state_dict)
        offered = with_lookups(state_dict, finds) if self.clean_keys else state_dict
        try:
            load_once(module, checked, offered, prefix, *args)
        except (AssertionError, IndexError, ValueError) as error:
            if names_segment(module):
                raise error_for(module) from error
            raise
        refill(state_dict, cleaned_again(offered))

    def finish(self, missing: list[str], unexpected: list[str]) -> None:
        super().finish(missing, unexpected)
        if unexpected and self.clean_keys:
            check_filled(self.model, self.clean_keys, missing, unexpected)
