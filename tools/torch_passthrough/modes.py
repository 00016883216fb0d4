"""Which mode this process is in, or will be in once it imports torch."""

import sys
from pathlib import Path

from .errors import PassthroughError
from .patching.record import Record
from .patching.switch import MODULE, Switch


def mode() -> str:
    """Return ``"0"``, ``"load"`` or ``"1"``. Unpatched torch is in mode ``"0"``.

    It does not import torch, so :func:`activate` can still follow it.

    Raises:
        PassthroughError: TORCH_COMPILE_CLEAN_KEYS has a value that torch will refuse,
            or torch has the patch of another release.
    """
    from .patching.tree import imported_root

    if MODULE in sys.modules:
        return str(sys.modules[MODULE].MODE)
    try:
        file = getattr(sys.modules.get("torch"), "__file__", None)
        root = Path(file).parents[1] if file else imported_root()
    except PassthroughError:
        return "0"
    switch = Switch.of(root)
    if switch is None and (record := Record.read(root)):
        raise PassthroughError(
            f"the torch in {root} does not have this release's patch, but release "
            f"{record.release} patched it. Run: torch-passthrough apply"
        )
    if switch is None or file:
        return "0"
    if switch.mode() not in switch.values:
        raise PassthroughError(f"the mode is {switch.describe()}")
    return switch.mode()


def is_active() -> bool:
    """Whether this process's torch is patched, and saves clean keys."""
    return mode() == "1"
