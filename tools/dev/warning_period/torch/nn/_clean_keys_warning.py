# This file goes when clean keys become the default. See Note [Clean keys].
import os
import warnings


HAS_CHOSEN = bool(os.environ.get("TORCH_COMPILE_CLEAN_KEYS"))
_has_warned = False


def warn_that_keys_will_change(*args: object) -> None:
    global _has_warned
    if not _has_warned:
        _has_warned = True
        warnings.warn(
            "In a future release, the state_dict keys and parameter names of a "
            'compiled model will no longer contain "_orig_mod.", and isinstance, == '
            "and hash will treat it as the module that it wraps. Existing checkpoints "
            "will still load. Set TORCH_COMPILE_CLEAN_KEYS=1 to get that behavior "
            "now, or TORCH_COMPILE_CLEAN_KEYS=load to keep the current one.",
            FutureWarning,
            stacklevel=3,
        )
