# Names as a given model spells them, where its author may have called a child
# `_orig_mod`: a *real child*. See Note [Either spelling].
from __future__ import annotations

from collections import defaultdict, OrderedDict
from typing import Any, TYPE_CHECKING

import torch

from ._ddp_keys import DDP, without_ddp
from ._either_spelling import is_wrapper, OLD, SEGMENT, strip


if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping

    from torch.nn import Module


def as_saved(name: str) -> str:
    """FSDP and activation checkpointing add a level to names, but not to keys."""
    name = name.replace("_fsdp_wrapped_module.", "")
    return name.replace("_checkpoint_wrapped_module.", "")


def _levels(module: Any, word: str) -> Iterator[Any]:
    """The module, and those inside it that a clean key goes through to ``word``."""
    yield module
    if is_wrapper(module):
        yield from _levels(module._orig_mod, word)
    elif word and word not in module._modules:
        is_ddp = isinstance(module, torch.nn.parallel.DistributedDataParallel)
        for name, child in module._modules.items():
            if child is not None and (is_ddp or name.endswith("_wrapped_module")):
                yield from _levels(child, word)


def _child(module: Any, name: str) -> Any:
    # The table of a scripted module has no `get`.
    return module._modules[name] if name in module._modules else None  # noqa: SIM401


def find_member(model: Module, name: str) -> Any:
    """Return the module ``"a.b."`` or the tensor ``"a.b"`` by clean name, or None."""
    *path, member = name.split(".")
    module: Any = model
    for word in path:
        *_, owner = _levels(module, word)
        module = _child(owner, word)
        if module is None:
            return None
    *_, owner = _levels(module, member)
    for tensors in (owner._parameters, owner._buffers):
        if member in tensors:
            return tensors[member]
    has_extra = owner.__class__.get_extra_state is not torch.nn.Module.get_extra_state
    return module if not member or (member == "_extra_state" and has_extra) else None


def spell(model: Module, clean_name: str) -> str:
    """Add the segments of the model's wrappers."""
    words: list[str] = []
    module: Any = model
    for word in clean_name.split("."):
        if module is not None:
            *outer, owner = _levels(module, word)
            words += [SEGMENT for level in outer if is_wrapper(level)]
            module = _child(owner, word)
        words.append(word)
    return ".".join(words)


def path_steps(name: str) -> Iterator[tuple[str, str]]:
    """For ``"a.b.c"``, yield ``("", "a.")``, ``("a.", "b.")``, ``("a.b.", "c")``."""
    *modules, member = name.split(".")
    path = ""
    for module in modules:
        yield path, f"{module}."
        path += f"{module}."
    yield path, member


def _has_real_child(model: Module) -> bool:
    pending, seen = [model], set()  # Several times faster than modules().
    for module in pending:
        if SEGMENT in module._modules and not is_wrapper(module):
            return True
        if id(module) not in seen:
            seen.add(id(module))
            pending += [
                m for m in module._modules.values() if m is not None and m._modules
            ]
    return False


def _strip_all_but_real_children(model: Module, names: list[str]) -> list[str]:
    words_after = defaultdict(set)
    for name in names:
        for path, word in path_steps(name):
            words_after[path].add(word)

    def exists(clean_name: str) -> bool:
        return find_member(model, clean_name) is not None

    def is_real_child(path: str, clean_path: str, next_word: str) -> bool:
        parent, child = clean_path, clean_path + OLD
        if not exists(child):
            return False
        # A wrapper puts its segment on all names here, so they share one answer.
        on_all_names = words_after[path] <= {OLD, ""}
        words = words_after[path + OLD] if on_all_names else {next_word} - {OLD}
        # After a child's name comes a member of that child, not of its parent.
        return not any(exists(parent + w) and not exists(child + w) for w in words)

    def clean(name: str) -> str:
        result = ""
        steps = list(path_steps(name))
        for i, (path, word) in enumerate(steps):
            if word != OLD or is_real_child(path, result, steps[i + 1][1]):
                result += word
        return result

    return [clean(name) for name in names]


def _has_child_named_module(model: Module) -> bool:
    if find_member(model, "module.") is not None:
        return True
    real_child = find_member(model, OLD)
    return real_child is not None and _has_child_named_module(real_child)


def without_root_ddp(model: Module, names: list[str]) -> list[str]:
    if DDP not in "".join(names) or _has_child_named_module(model):
        return names
    return without_ddp(names, is_bare=lambda prefix: not prefix)


def clean_names(model: Module, names: list[str]) -> list[str]:
    """Drop the segments that wrappers put into ``names``."""
    names = without_root_ddp(model, names)
    if _has_real_child(model):
        return _strip_all_but_real_children(model, names)
    # One pass does for all but doubled segments, and is quicker than strip().
    names = [f".{name}".replace("._orig_mod.", ".")[1:] for name in names]
    return list(map(strip, names)) if OLD in "".join(names) else names


def cleaned(
    model: Module, state_dict: Mapping[str, Any], prefix: str = ""
) -> tuple[dict[str, str], dict[str, Any]]:
    """Map each key under ``prefix`` to its clean name, and clean paths to versions."""
    versions = getattr(state_dict, "_metadata", None) or {}
    keys = [key for key in state_dict.keys() if isinstance(key, str)]
    # A wrapper's entry and its module's get one path. The longer, inner one wins.
    paths = sorted(versions, key=len)
    if prefix:
        keys = [key for key in keys if key.startswith(prefix)]
        paths = [path for path in paths if f"{path}.".startswith(prefix)]
    names = keys + [f"{path}." if path else "" for path in paths]
    if prefix:
        names = [name.removeprefix(prefix) for name in names]
        clean = [prefix + name for name in clean_names(model, names)]
    else:
        clean = clean_names(model, names)
    # A load writes `assign` into an entry, so these are copies.
    entries = zip(clean[len(keys) :], map(versions.__getitem__, paths))
    return dict(zip(keys, clean)), {name[:-1]: {**entry} for name, entry in entries}


def respelled(
    model: Module, state_dict: Mapping[str, Any], prefix: str = ""
) -> tuple[dict[str, str], dict[str, Any]]:
    """The same as :func:`cleaned`, in the spelling of the model."""

    def own(name: str) -> str:
        return prefix + spell(model, name.removeprefix(prefix))

    new_keys, versions = cleaned(model, state_dict, prefix)
    return (
        {key: own(name) for key, name in new_keys.items()},
        {own(f"{p}." if p else "")[:-1]: entry for p, entry in versions.items()},
    )


def renamed(
    state_dict: Mapping[str, Any], new_keys: dict[str, str]
) -> OrderedDict[str, Any]:
    """A copy in which the later of two keys with one new name wins."""
    return OrderedDict([(new_keys.get(k, k), v) for k, v in state_dict.items()])
