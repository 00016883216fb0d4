"""Reads ``TORCH_COMPILE_CLEAN_KEYS``, which selects what wrappers do.

``0``
    They save old keys, and only the model's own spelling loads.
``load``
    They save old keys, and either spelling loads.
"""

import os


# Read once: FSDP caches names, and all threads have to agree on them.
MODE = os.environ.get("TORCH_COMPILE_CLEAN_KEYS") or "load"
if MODE not in ("0", "load"):
    raise ValueError(f"TORCH_COMPILE_CLEAN_KEYS must be 0 or load, got {MODE!r}")
