"""Follows a name through a model's tree of modules.

Here, a name that ends with a dot is a module's, as in ``"a.b."``, and the empty name is
the model's. Any other is that of a tensor or of extra state.
"""

from __future__ import annotations

from typing import cast, TYPE_CHECKING

import torch

from .keys import OLD, SEGMENT


if TYPE_CHECKING:
    from torch.nn import Module


def adds_segment(module: Module) -> bool:
    """Whether this is a wrapper that has its module as a child."""
    return SEGMENT in module._modules and "dynamo_ctx" in vars(module)


def inner_of(wrapper: Module) -> Module:
    """Return the child of a wrapper that adds the segment."""
    return cast("Module", wrapper._modules[SEGMENT])


def _owner(module: Module, word: str) -> Module:
    """Go into DDP, FSDP or activation checkpointing, if a key leaves out that level."""
    if not word or word in module._modules:
        return module
    is_ddp = isinstance(module, torch.nn.parallel.DistributedDataParallel)
    for name, child in module._modules.items():
        if child is not None and (is_ddp or name.endswith("_wrapped_module")):
            return _owner(child, word)
    return module


def _child(module: Module, word: str) -> Module | None:
    # A scripted module's table has no get().
    return module._modules[word] if word in module._modules else None  # noqa: SIM401


def follow(module: Module, name: str) -> tuple[Module, str]:
    """Return the last module that ``name`` leads to as it is spelled, and the rest.

    For ``"fc.weight"``, that is the layer and ``"weight"``. If the layer is not
    compiled, ``"fc._orig_mod.weight"`` gives the layer and ``"_orig_mod.weight"``.
    """
    word, dot, rest = name.partition(".")
    owner = _owner(module, word)
    child = _child(owner, word) if dot else None
    if child is None:
        return owner, name
    return follow(child, rest)


def is_member(model: Module, name: str) -> bool:
    """Whether the model has something of this name, as it is spelled."""
    owner, rest = follow(model, name)
    if rest == "_extra_state":
        return owner.__class__.get_extra_state is not torch.nn.Module.get_extra_state
    return not rest or rest in owner._parameters or rest in owner._buffers


def spell(model: Module, clean_name: str) -> str:
    """Add the segments of the model's wrappers.

    If ``fc`` is compiled, ``"fc.weight"`` becomes ``"fc._orig_mod.weight"``.
    """
    word, dot, rest = clean_name.partition(".")
    owner = _owner(model, word)
    if adds_segment(owner):
        return OLD + spell(inner_of(owner), clean_name)
    child = _child(owner, word) if dot else None
    if child is None:
        return clean_name
    return word + dot + spell(child, rest)


def clean_path(model: Module, path: str) -> str:
    """Undo :func:`spell` for a module: ``"a._orig_mod.b."`` becomes ``"a.b."``."""
    word, dot, rest = path.partition(".")
    child = _child(model, word) if SEGMENT in path else None
    if child is None:
        return path
    is_segment = word == SEGMENT and adds_segment(model)
    return ("" if is_segment else word + dot) + clean_path(child, rest)


def has_own_child(model: Module) -> bool:
    """Whether the model's author called any module ``_orig_mod``."""
    # This passes over leaves, and so is several times faster than modules().
    parents = [model]
    seen = {id(model)}
    for parent in parents:
        if SEGMENT in parent._modules and not adds_segment(parent):
            return True
        for child in parent._modules.values():
            if child is not None and child._modules and id(child) not in seen:
                seen.add(id(child))
                parents.append(child)
    return False
