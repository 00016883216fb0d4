# Lets code that must not import Dynamo tell a proxy from its module. See proxy.py.
from typing import Any

from .spelling import SEGMENT


class StandIn:
    _orig_mod: Any


def unwrap(module: Any) -> Any:
    while isinstance(module, StandIn):
        module = module._orig_mod
    return module


def owner_of(module: Any, name: str) -> Any:
    """The module to ask for ``name``. An own child ``_orig_mod`` beats a wrapper's."""
    if name == SEGMENT and name not in module._modules:
        return module
    return unwrap(module)
