# Names as a given model spells them. See Note [Keys of compiled modules].
import re
from collections import defaultdict
from typing import Any

import torch

from .spelling import mentions, OLD, OLD_DDP, SEGMENT, strip, without_ddp


def adds_segment(module: Any) -> bool:
    """Whether this is a wrapper that has its module as a child."""
    return SEGMENT in module._modules and "dynamo_ctx" in vars(module)


def _owner(module: Any, word: str) -> Any:
    """Go into DDP, FSDP or activation checkpointing, if a key leaves out that level."""
    if word and word not in module._modules:
        is_ddp = isinstance(module, torch.nn.parallel.DistributedDataParallel)
        for name, child in module._modules.items():
            if child is not None and (is_ddp or name.endswith("_wrapped_module")):
                return _owner(child, word)
    return module


def follow(module: Any, name: str) -> tuple[Any, str]:
    """Return the last module that ``name`` leads to as it is spelled, and the rest."""
    word, dot, rest = name.partition(".")
    module = _owner(module, word)
    if dot and word in module._modules and module._modules[word] is not None:
        return follow(module._modules[word], rest)
    return module, name


def is_member(model: Any, name: str) -> bool:
    """Whether there is a module ``"a.b."``, or a tensor or extra state ``"a.b"``."""
    owner, rest = follow(model, name)
    if rest == "_extra_state":
        return owner.__class__.get_extra_state is not torch.nn.Module.get_extra_state
    return not rest or rest in owner._parameters or rest in owner._buffers


def spell(model: Any, clean_name: str) -> str:
    """Add the segments of the model's wrappers."""
    word, dot, rest = clean_name.partition(".")
    owner = _owner(model, word)
    if adds_segment(owner):
        return OLD + spell(owner._orig_mod, clean_name)
    if dot and word in owner._modules and owner._modules[word] is not None:
        return word + dot + spell(owner._modules[word], rest)
    return clean_name


def has_own_child(model: Any) -> bool:
    pending, seen = [model], {id(model)}  # Several times faster than modules().
    for module in pending:
        if SEGMENT in module._modules and not adds_segment(module):
            return True
        for child in module._modules.values():
            if child is not None and child._modules and id(child) not in seen:
                seen.add(id(child))
                pending.append(child)
    return False


def _strip_all_but_own_children(model: Any, names: list[str]) -> list[str]:
    def exists(clean_name: str) -> bool:
        return is_member(model, spell(model, clean_name))

    paths = [re.split(r"(?<=\.)", name) for name in names]  # Words keep their dots.
    words_after = defaultdict(set)
    for words in paths:
        for i, word in enumerate(words):
            words_after["".join(words[:i])].add(word)

    def is_own_child(words: list[str], i: int, parent: str) -> bool:
        # A wrapper puts its segment on all names here, so they share one answer.
        place, child = "".join(words[:i]), parent + OLD
        is_on_all = words_after[place] <= {OLD, ""}
        after = words_after[place + OLD] if is_on_all else {words[i + 1]} - {OLD}
        # After a child's name comes a member of that child, and not of its parent.
        is_for_parent = any(exists(parent + w) and not exists(child + w) for w in after)
        return exists(child) and not is_for_parent

    clean = [""] * len(names)
    for n, words in enumerate(paths):
        for i, word in enumerate(words):
            if word != OLD or is_own_child(words, i, clean[n]):
                clean[n] += word
    return clean


def has_level_of_ddp(model: Any, keys: Any) -> bool:
    """Whether torch.compile(DDP(model)) saved these, and the model has no DDP."""
    if not mentions(OLD_DDP, keys):
        return False
    names = [key for key in keys if isinstance(key, str)]
    has_child = any(is_member(model, spell(model, n)) for n in ("module.", OLD_DDP))
    return not has_child and without_ddp(names, lambda prefix: not prefix) != names


def clean_names(model: Any, names: list[str]) -> list[str]:
    """Drop the segments that wrappers put into ``names``, and the level of DDP."""
    if has_level_of_ddp(model, names):
        names = without_ddp(names, lambda prefix: not prefix)
    if has_own_child(model):
        return _strip_all_but_own_children(model, names)
    clean = strip("\n.".join(names)).split("\n.")  # All at once is much faster.
    return clean if len(clean) == len(names) else list(map(strip, names))


def cleaned(model: Any, state_dict: Any, prefix: str = "") -> tuple[Any, Any]:
    """Below ``prefix``, map keys to clean keys, and clean paths to their metadata."""
    metadata = getattr(state_dict, "_metadata", None) or {}
    keys = [key for key in state_dict.keys() if isinstance(key, str)]
    # A wrapper's entry and its module's get one path. The longer, inner one wins.
    paths = sorted(metadata, key=len)
    if prefix:
        keys = [key for key in keys if key.startswith(prefix)]
        paths = [path for path in paths if f"{path}.".startswith(prefix)]
    names = keys + [path and f"{path}." for path in paths]
    if prefix:
        below = clean_names(model, [name.removeprefix(prefix) for name in names])
    clean = [prefix + name for name in below] if prefix else clean_names(model, names)
    entries = {name[:-1]: {**metadata[p]} for name, p in zip(clean[len(keys) :], paths)}
    return dict(zip(keys, clean)), entries


def respelled_metadata(model: Any, state_dict: Any, prefix: str = "") -> Any:
    return {
        (prefix + spell(model, path and f"{path}."[len(prefix) :]))[:-1]: entry
        for path, entry in cleaned(model, state_dict, prefix)[1].items()
    }
