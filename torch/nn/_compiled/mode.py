"""Reads ``TORCH_COMPILE_CLEAN_KEYS``, which selects what wrappers do.

``0``
    They save old keys, and only the model's own spelling loads.
``load``
    They save old keys, and either spelling loads.
``1``
    They save, load and name their parts as the eager twin does.
"""

import os


# Read once: FSDP caches names, and all threads have to agree on them.
MODE = os.environ.get("TORCH_COMPILE_CLEAN_KEYS") or "1"
if MODE not in ("0", "load", "1"):
    raise ValueError(f"TORCH_COMPILE_CLEAN_KEYS must be 0, load or 1, got {MODE!r}")
CLEAN_KEYS = MODE == "1"
