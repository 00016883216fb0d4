# Old keys load, but code that compares keys before torch sees them can skip weights.
# These checks keep that from happening in silence. See Note [Clean keys].
# They log and do not warn, so that programs run with `-W error` keep working.
from __future__ import annotations

import gc
import logging
import types
from collections import deque
from itertools import islice
from typing import Any, TYPE_CHECKING

import torch
from torch.nn._clean_keys import ENABLED, mentions_segment
from torch.nn._either_spelling import OLD, strip
from torch.nn._key_names import as_saved, clean_names, find_member, path_steps


if TYPE_CHECKING:
    from collections.abc import Mapping

    from torch.nn import Module


log = logging.getLogger(__name__)

_CONVERT = f'Convert the file by removing "{OLD}" from its keys'
_CONVERT += " (`torch-passthrough migrate` does that)"
_REMEDIES = f"{_CONVERT}, or set TORCH_COMPILE_CLEAN_KEYS=load."
# A long container is plain data, such as losses, so only its ends are searched.
_ITEMS_AT_EACH_END = 100
_has_noticed_file = False


def _contents(value: Any) -> list[Any]:
    """What ``value`` holds. Subclasses are read as their base, to run none of them."""
    kind, count = type(value), _ITEMS_AT_EACH_END
    if issubclass(kind, dict):
        values = dict.values(value)
        return [*islice(values, count), *islice(reversed(values), count)]
    if issubclass(kind, deque):
        ends = deque.__iter__(value), deque.__reversed__(value)
        return [*islice(ends[0], count), *islice(ends[1], count)]
    if issubclass(kind, (list, tuple)):
        read: Any = list.__getitem__ if issubclass(kind, list) else tuple.__getitem__
        return [*read(value, slice(count)), *read(value, slice(-count, None))]
    # In a pickled module, `_orig_mod` is a real attribute. Code leads everywhere.
    code = (type, types.FunctionType, types.ModuleType)
    if issubclass(kind, (torch.Tensor, torch.nn.Module, set, frozenset, *code)):
        return []
    return gc.get_referents(value)


def _first_old_key(loaded: object) -> str | None:
    pending, seen = [loaded], set()
    for value in pending:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if issubclass(type(value), dict):
            keys: Any = dict.keys(value)  # type: ignore[arg-type]
            if type(next(iter(keys), None)) is not str:
                keys = islice(keys, _ITEMS_AT_EACH_END)
            for key in keys:
                if type(key) is str and OLD in key and strip(key) != key:
                    return key
        # A dict of only numbers and strings is not tracked.
        pending += [x for x in _contents(value) if gc.is_tracked(x) or type(x) is dict]
    return None


def notice_old_keys(loaded: object, pickled: bytes | None = None) -> None:
    """Say, once a process, that what ``torch.load`` read has old keys.

    Searching the ``pickled`` bytes is much faster than searching the objects.
    """
    global _has_noticed_file
    if not ENABLED or _has_noticed_file:
        return
    if pickled is not None and OLD.encode() not in pickled:
        return
    key = _first_old_key(loaded)
    if key is not None:
        _has_noticed_file = True
        log.warning(
            'torch.load read keys such as "%s", which compiled models no longer have. '
            "They load through load_state_dict, but code that compares keys itself "
            "will skip them. If yours does: %s",
            key,
            _REMEDIES,
        )


def _names_unloaded_wrapper(root: Module, key: str, missing_paths: set[str]) -> bool:
    for path, word in path_steps(key):
        if word == OLD and strip(path) in missing_paths:
            # FSDP and activation checkpointing pass this on to what they wrap.
            if hasattr(find_member(root, strip(path)), "dynamo_ctx"):
                return True
    return False


def check_old_keys_loaded(
    root: Module,
    given: Mapping[str, Any] | None,
    missing_keys: list[str],
    unexpected_keys: list[str],
) -> None:
    """Stop a non-strict load that lost all its old keys, if they were meant for it."""
    if not ENABLED or given is None or not unexpected_keys:
        return
    if not mentions_segment(given.keys()):
        return
    keys = [key for key in given.keys() if isinstance(key, str)]
    old = {k: name for k, name in zip(keys, clean_names(root, keys)) if name != k}
    unexpected = {as_saved(key) for key in unexpected_keys}
    if not old or not unexpected.issuperset(old.values()):
        return

    missing = map(as_saved, missing_keys)
    missing_paths = {path for key in missing for path, _ in path_steps(key)}
    for key in old:
        if _names_unloaded_wrapper(root, key, missing_paths):
            raise RuntimeError(
                f'None of the {len(old)} keys with "{OLD}" loaded, such as "{key}", '
                "and the compiled module that they name is missing its weights. "
                "Compiled models no longer have that segment in their names, so code "
                "that matched this checkpoint to them passed on keys that "
                f"fit nothing. {_REMEDIES}"
            )
    log.warning(
        'None of the %d keys with "%s" loaded, such as "%s". If they were meant for '
        "this model: %s",
        len(old),
        OLD,
        next(iter(old)),
        _REMEDIES,
    )
