"""Keys as text, with no model to ask. This file does not import torch."""

from collections.abc import Callable, Collection
from typing import Any


StateDict = dict[str, Any]
# A state dict's ``_metadata``: for the path of each module, its version and the like.
Metadata = dict[str, dict[str, Any]]

SEGMENT = "_orig_mod"
OLD = f"{SEGMENT}."
OLD_DDP = f"{OLD}module."


def strip(name: str) -> str:
    """Drop each whole segment: ``"a._orig_mod.w"`` becomes ``"a.w"``.

    ``"my_orig_mod.w"`` has none. The path of a module needs its final dot.
    """
    dotted = "." + name
    while "._orig_mod." in dotted:
        dotted = dotted.replace("._orig_mod.", ".")
    return dotted[1:]


def strip_all(names: list[str]) -> list[str]:
    """Apply :func:`strip` to each name. Doing so to all at once is much faster."""
    clean = strip("\n.".join(names)).split("\n.")
    if len(clean) != len(names):  # There are none, or one has a line break.
        return [strip(name) for name in names]
    return clean


def mentions(text: str, keys: Collection[Any]) -> bool:
    """Whether a key may contain ``text``. This lets most dicts skip all other work."""
    try:
        return text in "".join(keys)
    except TypeError:  # Optimizers use ints, and a load hook may take any key.
        return any(isinstance(key, str) and text in key for key in keys)


def as_saved(name: str) -> str:
    """Drop the levels that FSDP and activation checkpointing leave out of keys.

    Their load hooks put them back, as in ``"a._fsdp_wrapped_module.w"``, so a key is
    reported under another name than it was given.
    """
    name = name.replace("_fsdp_wrapped_module.", "")
    return name.replace("_checkpoint_wrapped_module.", "")


def without_ddp(names: list[str], is_bare: Callable[[str], bool]) -> list[str]:
    """Let what ``torch.compile(DDP(model))`` saved load into the model itself.

    ``"_orig_mod.module.w"`` becomes ``"_orig_mod.w"``, but only if ``module`` follows
    that segment in every name. DDP is above all of a wrapper's weights, which a child
    named ``module`` need not be.

    Args:
        names: All the names that were saved together.
        is_bare: Given the prefix before a segment, says whether the model that is
            loading lacks a child ``module`` there.
    """
    prefixes = {name.partition(OLD)[0] for name in names if OLD_DDP in name}
    for prefix in prefixes:
        is_whole_segment = prefix == "" or prefix.endswith(".")
        if not is_whole_segment or not is_bare(prefix):
            continue
        wrapper = prefix + OLD
        ddp = prefix + OLD_DDP
        below = [name for name in names if name.startswith(wrapper)]
        if all(name.startswith(ddp) or name == wrapper for name in below):
            names = [
                wrapper + name.removeprefix(ddp) if name.startswith(ddp) else name
                for name in names
            ]
    return names
