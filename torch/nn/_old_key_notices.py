# Old keys load, but code that compares keys before torch sees them can skip weights.
# These checks keep that from happening in silence. See Note [Clean keys].
# They log and do not warn, so that programs run with `-W error` keep working.
from __future__ import annotations

import logging
from collections import deque
from typing import TYPE_CHECKING

import torch
from torch.nn._clean_keys import (
    clean_names,
    ENABLED,
    find,
    mentions_segment,
    OLD,
    steps,
    strip,
)


if TYPE_CHECKING:
    from collections.abc import Iterable

    from torch.nn import Module


log = logging.getLogger(__name__)

_REMEDIES = (
    f'Convert the file by removing "{OLD}" from its keys (`torch-passthrough migrate` '
    "does that), or set TORCH_COMPILE_CLEAN_KEYS=0."
)
_has_noticed_file = False


def _first_old_key(loaded: object) -> str | None:
    pending = deque([loaded])
    seen = set()
    while pending:
        value = pending.popleft()
        # In a pickled module, `_orig_mod` is a real attribute.
        if isinstance(value, (torch.Tensor, torch.nn.Module)) or id(value) in seen:
            continue
        if isinstance(value, dict):
            for key in value:
                if isinstance(key, str) and OLD in key and strip(key) != key:
                    return key
            pending.extend(value.values())
        elif isinstance(value, (list, tuple, deque)):
            pending.extend(value)
        elif type(value).__dictoffset__:  # It has attributes, like a Namespace.
            pending.append(vars(value))
        else:
            continue
        seen.add(id(value))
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


def _as_saved(key: str) -> str:
    """FSDP and activation checkpointing report keys with a level that they add."""
    parts = key.split(".")
    return ".".join(part for part in parts if not part.endswith("_wrapped_module"))


def _unloaded_wrapper(root: Module, key: str, missing_paths: set[str]) -> bool:
    for path, word in steps(key):
        if word == OLD and strip(path) in missing_paths:
            # FSDP and activation checkpointing pass this on to what they wrap.
            if hasattr(find(root, strip(path)), "dynamo_ctx"):
                return True
    return False


def check_old_keys_loaded(
    root: Module,
    given: Iterable[str] | None,
    missing_keys: list[str],
    unexpected_keys: list[str],
) -> None:
    """Stop a non-strict load that lost all its old keys, if they were meant for it."""
    if given is None or not unexpected_keys or not mentions_segment(given):
        return
    keys = list(given)
    old = {k: name for k, name in zip(keys, clean_names(root, keys)) if name != k}
    unexpected = {_as_saved(key) for key in unexpected_keys}
    if not old or not unexpected.issuperset(old.values()):
        return

    missing_paths = {path for key in missing_keys for path, _ in steps(_as_saved(key))}
    for key in old:
        if _unloaded_wrapper(root, key, missing_paths):
            raise RuntimeError(
                f'None of the {len(old)} keys with "{OLD}" loaded, such as "{key}", '
                "and the compiled module that they name is missing its weights. "
                "Compiled models no longer have that segment in their names, so code "
                "that matched this checkpoint to them, such as PEFT's, passed on keys "
                f"that fit nothing. {_REMEDIES}"
            )
    log.warning(
        'None of the %d keys with "%s" loaded, such as "%s". If they were meant for '
        "this model: %s",
        len(old),
        OLD,
        next(iter(old)),
        _REMEDIES,
    )
