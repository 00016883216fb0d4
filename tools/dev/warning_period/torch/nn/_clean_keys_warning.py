# This file goes when clean keys become the default. See Note [Clean keys].
import functools
import os
import warnings


_HAS_CHOSEN = bool(os.environ.get("TORCH_COMPILE_CLEAN_KEYS"))


@functools.cache
def warn_that_keys_will_change() -> None:
    if not _HAS_CHOSEN:
        warnings.warn(
            "In a future release, the state_dict keys and parameter names of a "
            'compiled model will no longer contain "_orig_mod.". Existing checkpoints '
            "will still load. Set TORCH_COMPILE_CLEAN_KEYS=1 to get that behavior "
            "now, or TORCH_COMPILE_CLEAN_KEYS=0 to keep the current one.",
            FutureWarning,
            stacklevel=3,
        )
