"""Tells a wrapper from its module, for code that ``nn.Module`` itself imports."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..names.keys import SEGMENT


if TYPE_CHECKING:
    from torch.nn import Module


class StandIn:
    """Marks a wrapper that stands in for ``_orig_mod``. See ``ModuleProxy``."""

    _orig_mod: Module


def unwrap(module: Module) -> Module:
    """Return the module that ``module`` stands in for, or else ``module`` itself."""
    while isinstance(module, StandIn):
        module = module._orig_mod
    return module


def owner_of(module: Module, name: str) -> Module:
    """Return the object to ask for the attribute ``name``, when following a path.

    An old path goes on from a wrapper by ``_orig_mod``. But if the module has an own
    child of that name, the path means that child.
    """
    if name == SEGMENT and name not in module._modules:
        return module
    return unwrap(module)
