"""Checkpoints that compiled and eager PyTorch models can share."""

from torch_passthrough.errors import PassthroughError
from torch_passthrough.keys import clean_keys, is_active, match_keys


__all__ = ["PassthroughError", "activate", "clean_keys", "is_active", "match_keys"]
__version__ = "0.3.0"


def activate() -> None:
    """Give this process and its children the patched torch, through an overlay.

    Call it before anything imports torch. It does nothing if torch is patched.

    Raises:
        PassthroughError: an unpatched torch is already imported, torch is not
            installed, or the patch does not fit it.
    """
    from torch_passthrough.patching import overlay

    overlay.activate()
