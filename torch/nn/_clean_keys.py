# Note [Clean keys]
# A *wrapper* is what torch.compile(module) or torch.compiler.disable(module)
# returns. It holds the module as its child `_orig_mod`, yet adds nothing to keys
# and names: a model saves and loads as it would with no wrappers, under *clean*
# keys. *Old* keys, like "blocks.0._orig_mod.fc.weight", have a segment that a
# wrapper put there. They must load for good, wherever the wrappers are now.
# nn.Module uses this file, so it must not import torch._dynamo, which is slow.
import os
import re
import warnings
from collections import defaultdict, OrderedDict
from collections.abc import Collection, Iterator
from typing import Any

import torch


# Read once: FSDP caches names, and all threads have to agree on them.
_SWITCH = os.environ.get("TORCH_COMPILE_CLEAN_KEYS", "1")
if _SWITCH not in ("0", "1"):
    raise ValueError(f"TORCH_COMPILE_CLEAN_KEYS must be 0 or 1, got {_SWITCH!r}")
ENABLED = _SWITCH == "1"

SEGMENT = "_orig_mod"
OLD_SEGMENT = re.compile(rf"{SEGMENT}\.(?<![^.\0]{SEGMENT}\.)")


class Wrapper:  # Marks OptimizedModule, unless the switch is off.
    _modules: dict[str, Any]


def holder(module: Any, name: str = "") -> Any:
    """Look through wrappers for the module that holds the member ``name``."""
    inner = module
    while isinstance(inner, Wrapper):
        inner = inner._modules[SEGMENT]
    return module if name == SEGMENT and not hasattr(inner, name) else inner


def _has_own_child(root: "torch.nn.Module") -> bool:
    modules: list[Any] = [root]
    for module in modules:  # Several times faster than root.modules().
        if children := getattr(module, "_modules", None):
            if SEGMENT in children and not isinstance(module, Wrapper):
                return True
            modules += children.values()
    return False


def _child(module: Any, name: str) -> Any:
    """Find a child, also inside DDP, FSDP or checkpointing, which keys may omit."""
    children = getattr(module := holder(module), "_modules", {})
    ddp = isinstance(module, torch.nn.parallel.DistributedDataParallel)
    inside = [c for n, c in children.items() if ddp or n.endswith("_wrapped_module")]
    if inside and name not in children:
        return _child(inside[0], name)
    return holder(children[name]) if name in children else None


def _clean_each(root: "torch.nn.Module", names: list[str]) -> Iterator[str]:
    """The slow way, which keeps the segment of a model's own child ``_orig_mod``."""
    paths, below = [tuple(name.split(".")) for name in names], defaultdict(set)
    for path in paths:
        for i, part in enumerate(path):
            below[path[:i]].add(part)
    for path in paths:
        module, kept = root, ""
        for i, part in enumerate(path[:-1]):
            child = _child(module, part)
            if part == SEGMENT:
                # It is a wrapper's if what follows is the module's and not the
                # child's. If all names here have it, one of them speaks for all.
                on_all = below[path[:i]] <= {SEGMENT, ""}
                rest = below[path[: i + 1]] if on_all else {path[i + 1]} - {SEGMENT}
                proof = (hasattr(module, x) and not hasattr(child, x) for x in rest)
                if child is None or any(proof):
                    continue
            module, kept = child, f"{kept}{part}."
        yield kept + path[-1]


def _joined(names: Collection[Any]) -> str:
    try:
        return "\0".join(names)
    except TypeError:  # Optimizers use ints, and a load hook may take any key.
        return "\0".join(name for name in names if isinstance(name, str))


def clean_names(
    root: "torch.nn.Module", names: list[Any], prefix: str = ""
) -> list[Any]:
    """Drop wrappers' segments from those ``names`` that are under ``root``'s prefix."""
    if not ENABLED or SEGMENT not in (text := _joined(names)):
        return names
    clean = OLD_SEGMENT.sub("", text).split("\0")
    if len(clean) == len(names) and not prefix and not _has_own_child(root):
        return clean
    mine = [name for name in names if isinstance(name, str) and name.startswith(prefix)]
    tails = dict(zip(mine, _clean_each(root, [name[len(prefix) :] for name in mine])))
    return [prefix + tails[name] if name in tails else name for name in names]


def _same(a: Any, b: Any) -> bool:
    try:  # Comparing a subclass, such as DTensor, could start a collective.
        return a is b or (type(a) is type(b) is torch.Tensor and torch.equal(a, b))
    except RuntimeError:  # They are on different devices, meta or sparse.
        return False


def clean_state_dict(root: "torch.nn.Module", given: Any, prefix: str = "") -> Any:
    """Return ``given`` if it has no old keys or ``_metadata``, else a clean copy."""
    metadata = getattr(given, "_metadata", None) or {}
    if not ENABLED or SEGMENT not in _joined(given) + _joined(metadata):
        return given
    # A wrapper's entry and its module's get one name. The longer, inner one wins.
    paths = sorted(metadata, key=len)
    names = clean_names(root, [*given, *[f"{path}." for path in paths]], prefix)
    result: Any = OrderedDict(zip(names, given.values()))
    entries = zip(names[len(given) :], paths)
    result._metadata = {name[:-1]: metadata[path] for name, path in entries}
    for name, key in zip(names, given) if len(result) < len(given) else ():
        if not _same(given[key], result[name]):
            later = dict(zip(names, given))[name]
            warnings.warn(
                f'state_dict has different values for "{key}" and "{later}", two '
                "spellings of one key. Of each such pair, the later entry is loaded.",
                stacklevel=3,
            )
            break
    return result
