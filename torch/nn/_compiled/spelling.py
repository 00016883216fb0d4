# Keys as text, with no model to ask. See Note [Keys of compiled modules].
from collections.abc import Callable, Collection
from typing import Any


SEGMENT = "_orig_mod"
OLD = f"{SEGMENT}."
OLD_DDP = f"{OLD}module."


def strip(name: str) -> str:
    name = "." + name  # "my_orig_mod." is no segment.
    while "._orig_mod." in name:
        name = name.replace("._orig_mod.", ".")
    return name[1:]


def mentions(text: str, keys: Collection[Any]) -> bool:
    """A quick test that lets most dicts skip all further work."""
    try:
        return text in "".join(keys)
    except TypeError:  # Optimizers use ints, and a load hook may take any key.
        return any(isinstance(key, str) and text in key for key in keys)


def as_saved(name: str) -> str:
    """FSDP and activation checkpointing add a level to names, but not to keys."""
    name = name.replace("_fsdp_wrapped_module.", "")
    return name.replace("_checkpoint_wrapped_module.", "")


def without_ddp(names: list[str], is_bare: Callable[[str], bool]) -> list[str]:
    """Let what torch.compile(DDP(model)) saved load into the model itself.

    DDP is above all of a wrapper's weights, which a child named ``module`` need not be.
    ``is_bare`` says whether the model that loads at a prefix has no such child.
    """
    for prefix in {name.partition(OLD)[0] for name in names if OLD_DDP in name}:
        if prefix[-1:] in ("", ".") and is_bare(prefix):
            old, ddp = prefix + OLD, prefix + OLD_DDP
            if all(n.startswith(ddp) or n == old for n in names if n.startswith(old)):
                names = [old + n[len(ddp) :] if n.startswith(ddp) else n for n in names]
    return names
