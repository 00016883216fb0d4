"""Raises if a load hook has lost weights because it insists on the segment.

With clean keys, a hook that was written to remove ``_orig_mod.`` finds none. If it cuts
regardless, or keeps only the keys that have it, a lenient load would load nothing. The
two checks go by the keys alone. They are narrow on purpose, since a hook may well mean
to drop a model's head.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..names.keys import OLD
from ..names.tree import is_member


if TYPE_CHECKING:
    from collections.abc import Collection

    from torch.nn import Module


def _is_weight(module: Module, prefix: str, key: object) -> bool:
    """Whether ``key`` names a tensor or extra state of the module at ``prefix``."""
    if not isinstance(key, str) or not key.startswith(prefix):
        return False
    name = key.removeprefix(prefix)
    return name[-1:] not in ("", ".") and is_member(module, name)


def _cut_key(
    module: Module, prefix: str, removed: list[str], added: list[str]
) -> str | None:
    """Return a weight's key that was replaced by a tail of it which names no weight."""
    tails = {
        str(key).removeprefix(prefix)
        for key in added
        if not _is_weight(module, prefix, key)
    }
    for key in removed if tails else ():
        if _is_weight(module, prefix, key):
            if any(key[start:] in tails for start in range(1, len(key) + 1)):
                return key
    return None


def _last_key(
    model: Module,
    all_keys: Collection[str],
    module: Module,
    prefix: str,
    removed: list[str],
    left: Collection[str],
) -> str | None:
    """Return a weight's key that was removed, if none is left for the whole model."""
    if any(_is_weight(module, prefix, key) for key in left):
        return None
    lost = [key for key in removed if _is_weight(module, prefix, key)]
    if not lost or len(lost) != sum(_is_weight(model, "", key) for key in all_keys):
        return None
    return lost[0]


def check_hooks_kept_the_weights(
    model: Module,
    all_keys: Collection[str],
    module: Module,
    prefix: str,
    before: Collection[str],
    after: Collection[str],
) -> None:
    """Raise if the hooks or the override of ``module`` have lost weights.

    Args:
        model: The whole model that is loading.
        all_keys: The clean keys that it was given.
        module: The part of it whose hooks have run.
        prefix: The prefix of that part's keys.
        before: The keys that its hooks were given.
        after: The keys that they left.
    """
    removed = [key for key in before if key not in after]
    if not removed:
        return
    added = [key for key in after if key not in before]
    if (key := _cut_key(module, prefix, removed, added)) is not None:
        finding = f'cut the start off "{key}", which then names no weight'
    elif key := _last_key(model, all_keys, module, prefix, removed, after):
        finding = f'removed "{key}" and every other key that names a weight'
    else:
        return
    place = f' at "{prefix[:-1]}"' if prefix else ""
    raise RuntimeError(
        f'A load hook of {module._get_name()}{place} {finding}. If it expects "{OLD}", '
        "the keys are clean when it sees them. Remove the hook: either spelling loads "
        "without it."
    )
