from collections.abc import Callable

from ._either_spelling import OLD


DDP = f"{OLD}module."


def without_ddp(names: list[str], is_bare: Callable[[str], bool]) -> list[str]:
    """Let what torch.compile(DDP(model)) saved load into the model itself.

    DDP is above all of a wrapper's weights, which a child named ``module`` need not be.
    ``is_bare`` says whether the model that loads at a prefix has no such child.
    """
    for prefix in {name.partition(OLD)[0] for name in names if DDP in name}:
        if prefix[-1:] in ("", ".") and is_bare(prefix):
            old, ddp = prefix + OLD, prefix + DDP
            if all(n.startswith(ddp) or n == old for n in names if n.startswith(old)):
                names = [old + n[len(ddp) :] if n.startswith(ddp) else n for n in names]
    return names
