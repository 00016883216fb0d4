# In mode "load", how the names below one module are respelled.
import re
from collections.abc import Callable
from typing import Any

from .model_names import adds_segment, clean_names, is_member, spell
from .spelling import mentions, OLD, SEGMENT


Moves = tuple[list[str], list[str]]  # Keys, and their new names.


def fits_wrapper(module: Any, state_dict: Any, prefix: str) -> bool:
    """Whether this only wraps a module, and all keys here have its one segment."""
    if not adds_segment(module) or module._parameters or module._buffers:
        return False
    if SEGMENT in module._modules[SEGMENT]._modules:
        return False
    text, start = "\n" + "\n".join(state_dict), "\n" + prefix
    return text.count(start) == text.count(start + OLD) and start + OLD * 2 not in text


def is_for(module: Any, name: str) -> bool:
    word, dot, _ = name.partition(".")
    return is_member(module, spell(module, word + dot))


def _without_leading(name: str) -> str:
    return re.sub(r"^(_orig_mod\.)+", "", name)


def one_level(module: Any, names: list[str]) -> list[str]:
    """Add the segment at a wrapper, and drop it where there is none."""
    inner, wrappers = module, ""
    while adds_segment(inner):
        inner, wrappers = inner._orig_mod, wrappers + OLD
    if SEGMENT in inner._modules:
        return _around_own_child(module, wrappers, names)
    if not wrappers:
        if mentions(OLD, [*module._parameters.keys(), *module._buffers.keys()]):
            return names  # It keeps another module's tensors under their names.
        names = [name.removeprefix(OLD) for name in names]
        return list(map(_without_leading, names)) if mentions(OLD, names) else names
    own = {*module._modules, *module._parameters, *module._buffers}
    if own == {SEGMENT} and not mentions(OLD, names):
        return [OLD + name for name in names]
    stray = {name for name in names if name.partition(".")[0] not in own}
    if any(name.startswith(OLD) for name in names):  # Then the rest may be extras.
        stray = {name for name in stray if is_for(inner, name)}
    return [OLD + name if name in stray else name for name in names]


def _around_own_child(module: Any, wrappers: str, names: list[str]) -> list[str]:
    """Only the whole tree can tell whether a segment is that child's name."""
    if all_levels(module, names) == names:
        return names
    result = []
    for name, clean in zip(names, clean_names(module, names)):
        needed = wrappers + (OLD if clean.startswith(OLD) else "")
        fits = name.startswith(needed) if needed else not name.startswith(OLD)
        result.append(name if fits else needed + _without_leading(name))
    return result


def all_levels(module: Any, names: list[str]) -> list[str]:
    """Respell at every depth, if more names then lead to a member."""
    new = [spell(module, name) for name in clean_names(module, names)]
    before, after = (sum(is_member(module, n) for n in ns) for ns in (names, new))
    return new if after > before and len(set(new)) == len(new) else names


def respell(
    module: Any, state_dict: Any, prefix: str, rule: Callable[[Any, Any], list[str]]
) -> Moves:
    """No key replaces another."""
    keys = [k for k in state_dict if isinstance(k, str) and k.startswith(prefix)]
    names = rule(module, [key.removeprefix(prefix) for key in keys])
    new = [prefix + name for name in names]
    if len(set(new)) < len(new):
        first = dict(zip(new, keys)) | {a: a for a, b in zip(keys, new) if a == b}
        new = [name if first[name] == key else key for key, name in zip(keys, new)]
    state_dict.update(zip(new, list(map(state_dict.pop, keys))))
    return keys, new
