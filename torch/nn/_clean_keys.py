# Note [Clean keys]
# *Old* keys, like "blocks.0._orig_mod.fc.weight", have a segment that a wrapper put
# there, and *clean* keys have none. See Note [Either spelling].
# TORCH_COMPILE_CLEAN_KEYS selects what wrappers do:
#   0     They save old keys, and only the model's own spelling loads.
#   load  They save old keys, and either spelling loads.
#   1     They save clean keys. A load cleans old ones before any hook sees them.
#
# nn.Module uses this file, so it must not import torch._dynamo, which is slow.
from __future__ import annotations

import os
import warnings
from typing import Any, TYPE_CHECKING

import torch

from ._either_spelling import SEGMENT, strip
from ._key_names import clean_names, cleaned, renamed


if TYPE_CHECKING:
    from collections.abc import Collection, Mapping

    from torch.nn import Module


# Read once: FSDP caches names, and all threads have to agree on them.
MODE = os.environ.get("TORCH_COMPILE_CLEAN_KEYS") or "1"
if MODE not in ("0", "load", "1"):
    raise ValueError(f"TORCH_COMPILE_CLEAN_KEYS must be 0, load or 1, got {MODE!r}")
ENABLED = MODE == "1"


class Wrapper:
    """With clean keys, lets nn.Module recognize an OptimizedModule without Dynamo."""

    _orig_mod: Any


def mentions_segment(names: Collection[Any]) -> bool:
    """A quick test that lets clean names skip all further work."""
    try:
        return SEGMENT in "".join(names)
    except TypeError:  # Optimizers use ints, and a load hook may take any key.
        return any(isinstance(name, str) and SEGMENT in name for name in names)


def _same(a: object, b: object) -> bool:
    if isinstance(a, (str, bytes)):
        return a == b
    # Comparing whole DTensors would start a collective.
    a, b = getattr(a, "_local_tensor", a), getattr(b, "_local_tensor", b)
    try:
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
    except (AssertionError, RuntimeError, TypeError):
        return a is b
    return True


def warn_if_spellings_differ(
    state_dict: Mapping[str, Any], new_keys: dict[str, str], stacklevel: int
) -> None:
    if len(set(new_keys.values())) == len(new_keys):
        return
    last_spelling = dict(zip(new_keys.values(), new_keys))
    for key, new in new_keys.items():
        later = last_spelling[new]
        if later != key and not _same(state_dict[key], state_dict[later]):
            warnings.warn(
                f'state_dict has different values for "{key}" and "{later}", two '
                "spellings of one key. Of each such pair, the later entry is loaded.",
                stacklevel=stacklevel + 1,
            )
            return


def clean_copy(
    model: Module, state_dict: Mapping[str, Any], prefix: str = "", stacklevel: int = 2
) -> tuple[Any, dict[str, str]]:
    """Return the dict with clean keys, which may be itself, and each key's new name."""
    versions = getattr(state_dict, "_metadata", None)
    if not mentions_segment(state_dict.keys()) and not mentions_segment(versions or ()):
        return state_dict, {}
    new_keys, clean_versions = cleaned(model, state_dict, prefix)
    warn_if_spellings_differ(state_dict, new_keys, stacklevel)
    result: Any = renamed(state_dict, new_keys)
    if versions is not None:
        result._metadata = clean_versions
    return result, new_keys


def current_names(model: Module, names: list[str]) -> list[str]:
    """Let old names of parameters and buffers still find them."""
    return clean_names(model, names) if ENABLED and mentions_segment(names) else names


def clean_param_names(saved_group: dict[str, Any], group: dict[str, Any]) -> None:
    """Keep an old run's ``param_names`` out of the optimizer's next checkpoint."""
    saved, own = saved_group.get("param_names") or [], group.get("param_names") or []
    if ENABLED and mentions_segment(saved):
        clean = [strip(name) for name in saved]
        # A segment in the optimizer's own names is that of a real child.
        is_same_model = clean == [strip(name) for name in own]
        saved_group["param_names"] = list(own) if is_same_model else clean
