"""With clean keys, lets functions that take the name of a member take an old one too.

A script may have ``"_orig_mod.fc"`` written into a plan or a list of names. It matched
while the wrapper was a parent, and would now be passed over in silence.
"""

from __future__ import annotations

from typing import Any, TYPE_CHECKING, TypeVar

from ..mode import CLEAN_KEYS
from .cleaning import clean_names
from .keys import mentions, SEGMENT, strip


if TYPE_CHECKING:
    from collections.abc import Collection

    from torch.nn import Module


T = TypeVar("T")


def current_names(model: Module, names: list[str]) -> list[str]:
    """Spell the names of tensors as ``model.named_parameters()`` does."""
    if CLEAN_KEYS and mentions(SEGMENT, names):
        return clean_names(model, names)
    return names


def current_module_name(model: Module, name: str | T) -> str | T:
    """Spell a module's name as ``model.named_modules()`` does. A class stays."""
    if not isinstance(name, str):
        return name
    (dotted,) = current_names(model, [f"{name}."])
    return dotted[:-1]


def names_for_ddp(model: Module, names: Collection[str]) -> set[str]:
    """Return the names that DDP is to ignore, with the clean spelling of old ones."""
    new = set(current_names(model, list(names))).difference(names)
    # DDP's reducer spells a parameter of the root with a dot in front.
    return {*names, *new, *(f".{name}" for name in new)}


def clean_param_names(saved_group: dict[str, Any], group: dict[str, Any]) -> None:
    """Keep an old run's ``param_names`` out of the optimizer's next checkpoint.

    This changes ``saved_group``, which is about to replace the optimizer's ``group``.
    """
    saved = saved_group.get("param_names") or []
    if not CLEAN_KEYS or not mentions(SEGMENT, saved):
        return
    clean = [strip(name) for name in saved]
    own = group.get("param_names") or []
    # A segment in the optimizer's own names is that of an own child, and stays.
    is_same_model = clean == [strip(name) for name in own]
    saved_group["param_names"] = list(own) if is_same_model else clean
