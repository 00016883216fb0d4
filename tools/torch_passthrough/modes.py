"""Which mode this process is in, or will be in once it imports torch."""

import sys

from torch_passthrough.errors import PassthroughError


def mode() -> str:
    """Return ``"0"``, ``"load"`` or ``"1"``. Unpatched torch is in mode ``"0"``.

    It does not import torch, so :func:`activate` can still follow it.

    Raises:
        PassthroughError: TORCH_COMPILE_CLEAN_KEYS has a value that torch will refuse.
    """
    if "torch" in sys.modules:
        rules = sys.modules.get("torch.nn._clean_keys")
        if rules is None:
            return "load" if "torch.nn._either_spelling" in sys.modules else "0"
        # Before 0.3, the patch was only on or off.
        return str(rules.MODE if hasattr(rules, "MODE") else int(rules.ENABLED))
    from torch_passthrough.patching.switch import Switch
    from torch_passthrough.patching.tree import imported_root

    try:
        switch = Switch.of(imported_root())
    except PassthroughError:
        return "0"
    if switch is None:
        return "0"
    if not switch.is_valid():
        raise PassthroughError(f"the mode is {switch.describe()}")
    return switch.mode()


def is_active() -> bool:
    """Whether this process's torch is patched, and saves clean keys."""
    try:
        return mode() == "1"
    except PassthroughError:
        return False
