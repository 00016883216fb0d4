# A library may match a file's keys to a model by itself, miss them for their spelling,
# and pass them on as they are with strict=False. That must not go unnoticed.
from typing import Any

import torch

from .advice import MAKE_CLEAN, MAKE_OLD
from .model_names import clean_names, follow, spell
from .spelling import as_saved, SEGMENT, strip


def _flat(key: str) -> str:
    """Some adapters name their parts by path, with underscores for the dots."""
    return strip(as_saved(key)).replace(f"{SEGMENT}_", "")


def check_filled(
    model: Any, reported_as: dict[Any, str], missing: list[str], unexpected: list[str]
) -> None:
    keys = [key for key in reported_as if isinstance(key, str)]
    reported = {as_saved(str(key)) for key in unexpected}
    lost = [key for key in keys if reported_as[key] in reported]
    own = {k: spell(model, name) for k, name in zip(keys, clean_names(model, keys))}
    lost_respelled = {key for key in keys if own[key] != key}.issubset(lost)
    wanted = {_flat(key): as_saved(key) for key in missing}
    for key in lost:
        owner, rest = follow(model, own[key])
        has_reached = strip(follow(model, key)[1]) != rest
        has_inner = _flat(key) != strip(key)
        fills_nothing = len(lost) == len(keys) and (has_reached or has_inner)
        # Other weights may load beside those of an adapter, which are kept in dicts.
        is_adapter = has_reached and isinstance(owner, torch.nn.ModuleDict)
        name = wanted.get(_flat(key), own[key])
        if (
            fills_nothing
            or (is_adapter and lost_respelled)
            or strip(name) != strip(own[key])
        ):
            advice = MAKE_OLD if SEGMENT in name and not has_inner else MAKE_CLEAN
            raise RuntimeError(
                f'"{key}" and the keys like it did not load. The checkpoint and the '
                f'model have "{SEGMENT}" in different places, and the code that passed '
                f"it on did not allow for that. {advice}"
            )
