# Note [Clean keys]
# A *wrapper* is what torch.compile(module) or torch.compiler.disable(module)
# returns. It keeps the module in `_orig_mod`. *Old* keys, like
# "blocks.0._orig_mod.fc.weight", have a *segment* that a wrapper put there, and
# *clean* keys have none. Either spelling loads, wherever the wrappers are now.
# With TORCH_COMPILE_CLEAN_KEYS=1, wrappers also stop adding their segment.
#
# nn.Module uses this file, so it must not import torch._dynamo, which is slow.
from __future__ import annotations

import os
from collections import OrderedDict
from typing import Any, TYPE_CHECKING

from ._ambiguous_keys import drop_all_but_real_children


if TYPE_CHECKING:
    from collections.abc import Collection, Iterable, Mapping

    from torch.nn import Module

    Parents = dict[str, Module]


# Read once: FSDP caches names, and all threads have to agree on them.
MODE = os.environ.get("TORCH_COMPILE_CLEAN_KEYS") or "1"
if MODE not in ("0", "load", "1"):
    raise ValueError(f"TORCH_COMPILE_CLEAN_KEYS must be 0, load or 1, got {MODE!r}")
ENABLED = MODE == "1"

SEGMENT = "_orig_mod"
OLD = f"{SEGMENT}."


def mentions_segment(names: Collection[Any]) -> bool:
    """A quick test that lets clean names skip all the work below."""
    try:
        return SEGMENT in "".join(names)
    except TypeError:  # Optimizers use ints, and a load hook may take any key.
        return any(isinstance(name, str) and SEGMENT in name for name in names)


def strip(name: str) -> str:
    """Drop every whole ``_orig_mod.`` segment. ``my_orig_mod.`` is not one."""
    name = "." + name
    while "._orig_mod." in name:
        name = name.replace("._orig_mod.", ".")
    return name[1:]


def as_saved(name: str) -> str:
    """FSDP and activation checkpointing add a level to names, but not to keys."""
    name = name.replace("_fsdp_wrapped_module.", "")
    return name.replace("_checkpoint_wrapped_module.", "")


def adds_segment(module: Module) -> bool:
    """Tell a wrapper from a module whose author named a child ``_orig_mod``."""
    return SEGMENT in module._modules and "dynamo_ctx" in vars(module)


def segment_parents(model: Module) -> Parents:
    """The modules that have a child ``_orig_mod``, by their prefix."""
    found = {}
    # Every load calls this, and named_modules() is several times slower.
    pending: list[tuple[str, Module, tuple[int, ...]]] = [("", model, ())]
    for prefix, module, above in pending:
        if SEGMENT in module._modules:
            found[prefix] = module
        for name, child in module._modules.items():
            if child is not None and child._modules and id(child) not in above:
                pending.append((f"{prefix}{name}.", child, (*above, id(child))))
    return found


def segment_prefixes(names: Iterable[str]) -> set[str]:
    """What :func:`segment_parents` finds in the model that has these ``names``."""
    found: set[str] = set()
    while names := {name.rpartition(OLD)[0] for name in names if OLD in name}:
        found |= names
    return found


def add_segments(names: list[str], wrappers: set[str]) -> list[str]:
    """Spell clean ``names`` as a model does that has ``wrappers`` at these prefixes."""
    # Outer wrappers come first, since their segments are in the inner ones' prefixes.
    for end in sorted(set(map(len, wrappers))):
        names = [
            f"{name[:end]}{OLD}{name[end:]}" if name[:end] in wrappers else name
            for name in names
        ]
    return names


def _has_child_named_module(model: Module) -> bool:
    return any(
        name == "module"
        or (not as_saved(strip(f"{name}.")) and _has_child_named_module(child))
        for name, child in model._modules.items()
        if child is not None
    )


def without_ddp(model: Module, names: list[str]) -> list[str]:
    """Let what torch.compile(DDP(model)) saved load into the model itself."""
    ddp = f"{OLD}module."
    if ddp not in "".join(names) or _has_child_named_module(model):
        return names
    # DDP is above all of the weights. A child that was removed since need not be.
    old = [name for name in names if name.startswith(OLD) and name != OLD]
    if not all(name.startswith(ddp) for name in old):
        return names
    return [OLD + n.removeprefix(ddp) if n.startswith(ddp) else n for n in names]


def clean_names(model: Module, names: list[str]) -> list[str]:
    """Drop the segments that wrappers put into ``names``."""
    return _clean_names(model, segment_parents(model), names)


def _clean_names(model: Module, parents: Parents, names: list[str]) -> list[str]:
    names = without_ddp(model, names)
    if not all(map(adds_segment, parents.values())):
        return drop_all_but_real_children(model, names, adds_segment)
    return [strip(name) if OLD in name else name for name in names]


def respell(
    model: Module, parents: Parents, state_dict: Mapping[str, Any], prefix: str = ""
) -> tuple[dict[str, str], dict[str, Any] | None]:
    """Map each key under ``prefix`` to the model's spelling. Respell ``_metadata``."""
    metadata = getattr(state_dict, "_metadata", None)
    keys = [k for k in state_dict.keys() if isinstance(k, str) and k.startswith(prefix)]
    # A wrapper's entry and its module's get one path. The longer, inner one wins.
    paths = sorted((p for p in metadata or () if f"{p}.".startswith(prefix)), key=len)
    names = keys + [f"{path}." if path else "" for path in paths]
    clean = _clean_names(model, parents, [name.removeprefix(prefix) for name in names])

    wrappers = {p for p, module in parents.items() if adds_segment(module)}
    own_keys = add_segments(clean[: len(keys)], set(map(as_saved, wrappers)))
    new_keys = {key: prefix + own for key, own in zip(keys, own_keys)}
    if metadata is None:
        return new_keys, None
    new_metadata = {p[:-1]: metadata[p[:-1]] for p in wrappers if p[:-1] in metadata}
    for path, own in zip(paths, add_segments(clean[len(keys) :], wrappers)):
        new_metadata[(prefix + own)[:-1]] = metadata[path]
    return new_keys, new_metadata


def clean_param_names(saved_group: dict[str, Any], group: dict[str, Any]) -> None:
    """Keep an old run's ``param_names`` out of the optimizer's next checkpoint."""
    saved, own = saved_group.get("param_names") or [], group.get("param_names") or []
    if ENABLED and mentions_segment(saved):
        clean = [strip(name) for name in saved]
        # A segment in the optimizer's own names is that of a real child.
        is_same_model = clean == [strip(name) for name in own]
        saved_group["param_names"] = list(own) if is_same_model else clean


def renamed(
    state_dict: Mapping[str, Any],
    new_keys: dict[str, str],
    metadata: dict[str, Any] | None,
) -> OrderedDict[str, Any]:
    result = OrderedDict([(new_keys.get(k, k), v) for k, v in state_dict.items()])
    if metadata is not None:
        result._metadata = metadata  # type: ignore[attr-defined]
    return result
