"""Finds the clean spelling of a checkpoint's names, for the model that loads them.

Text alone cannot tell a wrapper's segment from the name of an own child, or DDP's level
from a child named ``module``. The model can.
"""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any, TYPE_CHECKING

from .keys import mentions, OLD, OLD_DDP, strip_all, without_ddp
from .tree import has_own_child, is_member, spell


if TYPE_CHECKING:
    from collections.abc import Collection, Mapping

    from torch.nn import Module

    from .keys import Metadata


def _has(model: Module, clean_name: str) -> bool:
    return is_member(model, spell(model, clean_name))


def _is_own_child(model: Module, parent: str, next_words: set[str]) -> bool:
    """Whether a segment after the clean path ``parent`` is the name of its child.

    After a child's name comes a member of that child. After a wrapper's segment comes
    a member of the parent. ``next_words`` are what comes after this one.
    """
    child = parent + OLD
    if not _has(model, child):
        return False
    return not any(
        _has(model, parent + word) and not _has(model, child + word)
        for word in next_words
    )


def _strip_all_but_own_children(model: Module, names: list[str]) -> list[str]:
    paths = [re.split(r"(?<=\.)", name) for name in names]  # Words keep their dots.
    words_after = defaultdict(set)
    for words in paths:
        for i, word in enumerate(words):
            words_after["".join(words[:i])].add(word)

    result = []
    for words in paths:
        clean = ""
        for i, word in enumerate(words):
            if word == OLD:
                place = "".join(words[:i])
                # A wrapper puts its segment on all names here, so they get one answer.
                if words_after[place] <= {OLD, ""}:
                    next_words = words_after[place + OLD]
                else:
                    next_words = {words[i + 1]} - {OLD}
                if not _is_own_child(model, clean, next_words):
                    continue
            clean += word
        result.append(clean)
    return result


def _is_root(prefix: str) -> bool:
    return not prefix


def has_level_of_ddp(model: Module, keys: Collection[Any]) -> bool:
    """Whether ``torch.compile(DDP(net))`` saved these, and the model has no DDP."""
    if not mentions(OLD_DDP, keys) or _has(model, "module.") or _has(model, OLD_DDP):
        return False
    names = [key for key in keys if isinstance(key, str)]
    return without_ddp(names, _is_root) != names


def clean_names(model: Module, names: list[str]) -> list[str]:
    """Drop the segments that wrappers put into ``names``, and the level of DDP.

    ``["_orig_mod.fc.weight"]`` becomes ``["fc.weight"]``, unless ``fc`` is inside an
    own child. Pass all of a checkpoint's names at once, since they explain each other.
    """
    if has_level_of_ddp(model, names):
        names = without_ddp(names, _is_root)
    if has_own_child(model):
        return _strip_all_but_own_children(model, names)
    return strip_all(names)


def clean_keys_and_metadata(
    model: Module, state_dict: Mapping[str, Any], prefix: str = ""
) -> tuple[dict[str, str], Metadata]:
    """Clean the part of ``state_dict`` below ``prefix``, where ``model`` loads.

    Returns:
        The clean name of each key, and copies of the entries of ``_metadata`` by clean
        path. They are copies because a load writes ``assign=True`` into them.
    """
    metadata = getattr(state_dict, "_metadata", None) or {}
    keys = [key for key in state_dict.keys() if isinstance(key, str)]
    # A wrapper's entry and its module's get one path. The longer, inner one wins.
    paths = sorted(metadata, key=len)
    if prefix:
        keys = [key for key in keys if key.startswith(prefix)]
        paths = [path for path in paths if f"{path}.".startswith(prefix)]
    names = keys + [path + "." if path else "" for path in paths]
    if prefix:
        below = [name.removeprefix(prefix) for name in names]
        clean = [prefix + name for name in clean_names(model, below)]
    else:
        clean = clean_names(model, names)
    clean_paths = clean[len(keys) :]
    entries = {name[:-1]: {**metadata[path]} for name, path in zip(clean_paths, paths)}
    return dict(zip(keys, clean)), entries


def respelled_metadata(
    model: Module, state_dict: Mapping[str, Any], prefix: str = ""
) -> Metadata:
    """Return the ``_metadata`` below ``prefix``, by paths as ``model`` spells them."""
    _, entries = clean_keys_and_metadata(model, state_dict, prefix)
    result = {}
    for path, entry in entries.items():
        name = f"{path}.".removeprefix(prefix) if path else ""
        result[(prefix + spell(model, name))[:-1]] = entry
    return result
