"""Checkpoints that compiled and eager PyTorch models can share."""

from .errors import PassthroughError
from .keys import clean_keys, match_keys
from .modes import is_active, mode


__all__ = [
    "PassthroughError",
    "activate",
    "clean_keys",
    "is_active",
    "match_keys",
    "mode",
]
__version__ = "0.6.0"


def activate(mode: str | None = None) -> None:
    """Give this process and its children the patched torch, through an overlay.

    Call it before anything imports torch. A ``mode`` of "0", "load" or "1" beats
    an inherited TORCH_COMPILE_CLEAN_KEYS.

    Raises:
        PassthroughError: torch is already imported, unpatched or in another mode;
            torch is not installed; or the patch does not fit it.
    """
    from .patching import overlay

    overlay.activate(mode)
