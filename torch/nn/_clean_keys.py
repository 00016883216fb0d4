# Note [Clean keys]
# A *wrapper* is what torch.compile(module) or torch.compiler.disable(module)
# returns. It keeps the module in `_orig_mod`, yet adds nothing to keys and names:
# a model saves and loads as it would with no wrappers, under *clean* keys. *Old*
# keys, like "blocks.0._orig_mod.fc.weight", have a segment that a wrapper put
# there. They must load for good, wherever the wrappers are now.
#
# nn.Module uses this file, so it must not import torch._dynamo, which is slow.
from __future__ import annotations

import os
import warnings
from collections import defaultdict, OrderedDict
from typing import Any, TYPE_CHECKING

import torch


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Mapping

    from torch.nn import Module


# Read once: FSDP caches names, and all threads have to agree on them.
_SWITCH = os.environ.get("TORCH_COMPILE_CLEAN_KEYS") or "1"
if _SWITCH not in ("0", "1"):
    raise ValueError(f"TORCH_COMPILE_CLEAN_KEYS must be 0 or 1, got {_SWITCH!r}")
ENABLED = _SWITCH == "1"

SEGMENT = "_orig_mod"
OLD = f"{SEGMENT}."


def mentions_segment(names: Iterable[object]) -> bool:
    """A quick test that lets clean names skip all the work below."""
    return SEGMENT in " ".join(map(str, names))


def strip(name: str) -> str:
    """Drop every whole ``_orig_mod.`` segment. ``my_orig_mod.`` is not one."""
    name = "." + name
    while "._orig_mod." in name:
        name = name.replace("._orig_mod.", ".")
    return name[1:]


def steps(name: str) -> Iterator[tuple[str, str]]:
    """For ``"a.b.c"``, yield ``("", "a.")``, ``("a.", "b.")``, ``("a.b.", "c")``."""
    *modules, member = name.split(".")
    path = ""
    for module in modules:
        yield path, f"{module}."
        path += f"{module}."
    yield path, member


def match_names(names: list[str], exists: Callable[[str], bool]) -> list[str]:
    """Like :func:`strip`, but keep the segment of a real child named ``_orig_mod``.

    ``exists`` says whether the model has a module ``"a.b."`` or a tensor ``"a.b"``.
    """
    words_after = defaultdict(set)
    for name in names:
        for path, word in steps(name):
            words_after[path].add(word)

    def is_real_child(path: str, clean_path: str, next_word: str) -> bool:
        parent, child = clean_path, clean_path + OLD
        if not exists(child):
            return False
        # A wrapper puts its segment on all names here, so they share one answer.
        on_all_names = words_after[path] <= {OLD, ""}
        words = words_after[path + OLD] if on_all_names else {next_word} - {OLD}
        # After a child's name comes a member of that child, not of its parent.
        return not any(exists(parent + w) and not exists(child + w) for w in words)

    def match(name: str) -> str:
        clean = ""
        walk = list(steps(name))
        for i, (path, word) in enumerate(walk):
            if word != OLD or is_real_child(path, clean, walk[i + 1][1]):
                clean += word
        return clean

    return [match(name) for name in names]


def match_to(names: list[str], wanted: Iterable[str]) -> list[str]:
    """:func:`match_names` for a model that is known only by its ``wanted`` names."""
    known = {path + word for name in wanted for path, word in steps(name)}
    return match_names(names, known.__contains__)


def _member_holder(module: Module, name: str) -> Module:
    """Look inside DDP, FSDP and activation checkpointing, which keys may omit."""
    if name not in module._modules:
        is_ddp = isinstance(module, torch.nn.parallel.DistributedDataParallel)
        for child_name, child in module._modules.items():
            if child is not None and (is_ddp or child_name.endswith("_wrapped_module")):
                return _member_holder(child, name)
    return module


def find(root: Module, name: str) -> Any:
    """Return the module ``"a.b."`` or the tensor ``"a.b"``, or None."""
    *path, member = name.split(".")
    module: Any = root
    for part in path:
        children = _member_holder(module, part)._modules
        if part not in children or children[part] is None:
            return None
        module = children[part]
    if not member:
        return module
    module = _member_holder(module, member)
    for tensors in (module._parameters, module._buffers):
        if member in tensors:
            return tensors[member]
    return None


def _has_real_child(root: Module) -> bool:
    # Several times faster than root.modules(), which builds every name.
    pending: list[Module | None] = [root]
    seen = set()
    for module in pending:
        if module is not None and module._modules and id(module) not in seen:
            if SEGMENT in module._modules:
                return True
            seen.add(id(module))
            pending.extend(module._modules.values())
    return False


def clean_names(root: Module, names: list[Any], prefix: str = "") -> list[Any]:
    """Drop wrappers' segments from those ``names`` that are under ``root``'s prefix."""
    if not ENABLED or not mentions_segment(names):
        return names
    # Optimizers use ints, and a load hook may take any key.
    if not prefix and not _has_real_child(root):
        return [strip(name) if isinstance(name, str) else name for name in names]
    ours = [name for name in names if isinstance(name, str) and name.startswith(prefix)]
    tails = [name.removeprefix(prefix) for name in ours]
    tails = match_names(tails, lambda name: find(root, name) is not None)
    clean = {name: prefix + tail for name, tail in zip(ours, tails)}
    return [clean.get(name, name) for name in names]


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


def _warn_if_different(
    given: Mapping[str, Any], names: list[str], stacklevel: int
) -> None:
    last_spelling = dict(zip(names, given))
    for name, key in zip(names, given):
        later = last_spelling[name]
        if later != key and not _same(given[key], given[later]):
            warnings.warn(
                f'state_dict has different values for "{key}" and "{later}", two '
                "spellings of one key. Of each such pair, the later entry is loaded.",
                stacklevel=stacklevel + 1,
            )
            return


def renamed(
    given: Mapping[str, Any],
    rename: Callable[[list[str]], list[str]],
    stacklevel: int = 2,
) -> OrderedDict[str, Any]:
    """Return a copy of a state dict, with new keys and new paths in ``_metadata``."""
    metadata = getattr(given, "_metadata", None)
    # A wrapper's entry and its module's get one name. The longer, inner one wins.
    paths = sorted(metadata or (), key=len)
    names = rename([*given, *[f"{path}." if path else "" for path in paths]])
    keys, new_paths = names[: len(given)], names[len(given) :]
    result = OrderedDict(zip(keys, given.values()))
    if metadata is not None:
        entries = {new[:-1]: metadata[old] for new, old in zip(new_paths, paths)}
        result._metadata = entries  # type: ignore[attr-defined]
    if len(result) < len(given):
        _warn_if_different(given, keys, stacklevel + 1)
    return result


def clean_state_dict(
    root: Module, given: Mapping[str, Any], prefix: str = "", stacklevel: int = 3
) -> Any:
    """Return ``given`` if it has no old keys or ``_metadata``, else a clean copy."""
    metadata = getattr(given, "_metadata", None) or ()
    if not ENABLED or not (mentions_segment(given) or mentions_segment(metadata)):
        return given
    return renamed(given, lambda names: clean_names(root, names, prefix), stacklevel)


def clean_param_names(saved_group: dict[str, Any], group: dict[str, Any]) -> None:
    """Keep an old run's ``param_names`` out of the optimizer's next checkpoint."""
    names = saved_group.get("param_names") or ()
    if ENABLED and mentions_segment(names):
        saved_group["param_names"] = match_to(list(names), group.get("param_names", ()))
