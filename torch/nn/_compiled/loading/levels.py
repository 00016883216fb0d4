"""In mode ``load``, the rules that respell the names directly below one module.

The names here have the module's prefix taken off. A rule returns a new name for each.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..names.cleaning import clean_names
from ..names.keys import mentions, OLD, SEGMENT
from ..names.tree import adds_segment, inner_of, is_member, spell


if TYPE_CHECKING:
    from torch.nn import Module

    from ..names.keys import StateDict

Rule = Callable[["Module", list[str]], list[str]]


def fits_wrapper(module: Module, state_dict: StateDict, prefix: str) -> bool:
    """Whether this does nothing but wrap a module, and each key has its one segment.

    Then there is nothing to respell, to load or to report at this level.
    """
    if not adds_segment(module) or module._parameters or module._buffers:
        return False
    if SEGMENT in inner_of(module)._modules:
        return False
    lines = "\n" + "\n".join(state_dict)  # One search is much faster than many.
    start = "\n" + prefix
    has_segments = lines.count(start) == lines.count(start + OLD)
    return has_segments and start + OLD + OLD not in lines


def is_for(module: Module, name: str) -> bool:
    """Whether the first word of ``name`` is a member of the module, or of its inner."""
    word, dot, _ = name.partition(".")
    return is_member(module, spell(module, word + dot))


def _without_leading_segments(name: str) -> str:
    return re.sub(r"^(_orig_mod\.)+", "", name)


def one_level(module: Module, names: list[str]) -> list[str]:
    """Add the segment at a wrapper, and drop it where there is none.

    At a wrapper, ``"fc.weight"`` becomes ``"_orig_mod.fc.weight"``. At any other
    module, it is the other way round. Segments further down wait for their own level.
    """
    inner = module
    segments = ""
    while adds_segment(inner):
        inner = inner_of(inner)
        segments += OLD
    if SEGMENT in inner._modules:
        return _around_own_child(module, segments, names)
    if segments:
        return _add_segment(module, inner, names)
    return _drop_segment(module, names)


def _add_segment(wrapper: Module, inner: Module, names: list[str]) -> list[str]:
    members = {*wrapper._modules, *wrapper._parameters, *wrapper._buffers}
    if members == {SEGMENT} and not mentions(OLD, names):
        return [OLD + name for name in names]
    strays = {name for name in names if name.partition(".")[0] not in members}
    if any(name.startswith(OLD) for name in names):  # Then the rest may be extras.
        strays = {name for name in strays if is_for(inner, name)}
    return [OLD + name if name in strays else name for name in names]


def _drop_segment(module: Module, names: list[str]) -> list[str]:
    if mentions(OLD, [*module._parameters.keys(), *module._buffers.keys()]):
        return names  # It keeps another module's tensors under their names.
    names = [name.removeprefix(OLD) for name in names]
    if mentions(OLD, names):
        return [_without_leading_segments(name) for name in names]
    return names


def _around_own_child(module: Module, segments: str, names: list[str]) -> list[str]:
    """Only the whole tree can tell whether a segment is that child's name."""
    if all_levels(module, names) == names:
        return names
    result = []
    for name, clean in zip(names, clean_names(module, names)):
        needed = segments + OLD if clean.startswith(OLD) else segments
        fits = name.startswith(needed) if needed else not name.startswith(OLD)
        result.append(name if fits else needed + _without_leading_segments(name))
    return result


def one_level_without_ddp(module: Module, names: list[str]) -> list[str]:
    """At the top of a model, also drop the ``module.`` of a compiled DDP."""
    return [name.removeprefix("module.") for name in one_level(module, names)]


def all_levels(module: Module, names: list[str]) -> list[str]:
    """Respell at every depth, if more names then lead to a member."""
    new_names = [spell(module, name) for name in clean_names(module, names)]
    found_before = sum(is_member(module, name) for name in names)
    found_after = sum(is_member(module, name) for name in new_names)
    is_distinct = len(set(new_names)) == len(new_names)
    return new_names if found_after > found_before and is_distinct else names


def respell(
    module: Module, state_dict: StateDict, prefix: str, rule: Rule
) -> tuple[list[str], list[str]]:
    """Rename the keys below ``prefix`` by ``rule``, in place. None replaces another.

    Returns:
        Those keys, and their new names in the same order.
    """
    keys = [k for k in state_dict if isinstance(k, str) and k.startswith(prefix)]
    names = rule(module, [key.removeprefix(prefix) for key in keys])
    new_keys = [prefix + name for name in names]
    if len(set(new_keys)) < len(new_keys):
        # Of the keys that want one name, the one that has it already comes first.
        winners = dict(zip(new_keys, keys))
        winners.update((key, key) for key, new in zip(keys, new_keys) if key == new)
        new_keys = [
            new if winners[new] == key else key for key, new in zip(keys, new_keys)
        ]
    values = list(map(state_dict.pop, keys))
    state_dict.update(zip(new_keys, values))
    return keys, new_keys
