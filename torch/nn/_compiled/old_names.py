# With clean keys, functions that take the name of a module or tensor take old ones too.
from typing import Any

from .mode import CLEAN_KEYS
from .model_names import clean_names
from .spelling import mentions, SEGMENT, strip


def current_module_name(model: Any, name: Any) -> Any:
    if not isinstance(name, str):
        return name
    return current_names(model, [f"{name}."])[0][:-1]


def names_for_ddp(model: Any, names: Any) -> set[str]:
    """DDP's reducer spells a parameter of the root with a dot in front."""
    new = set(current_names(model, list(names))).difference(names)
    return {*names, *new, *(f".{name}" for name in new)}


def current_names(model: Any, names: list[str]) -> list[str]:
    return (
        clean_names(model, names) if CLEAN_KEYS and mentions(SEGMENT, names) else names
    )


def clean_param_names(saved_group: dict[str, Any], group: dict[str, Any]) -> None:
    """Keep an old run's ``param_names`` out of the optimizer's next checkpoint."""
    saved, own = saved_group.get("param_names") or [], group.get("param_names") or []
    if CLEAN_KEYS and mentions(SEGMENT, saved):
        clean = [strip(name) for name in saved]
        # A segment in the optimizer's own names is that of an own child.
        is_same_model = clean == [strip(name) for name in own]
        saved_group["param_names"] = list(own) if is_same_model else clean
