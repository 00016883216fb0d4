"""Raises if a load with ``strict=False`` has lost weights to the segment.

A library may match a file's keys to a model by itself, miss them for their spelling,
and pass them on as they are. To tell that from ordinary fine-tuning, there has to be a
rejected key, and a missing key that it was meant for.
"""

from __future__ import annotations

import re
from typing import Any, TYPE_CHECKING

import torch

from ..advice import MAKE_CLEAN, MAKE_OLD
from ..names.cleaning import clean_names
from ..names.keys import as_saved, mentions, SEGMENT, strip
from ..names.tree import follow, spell


if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping

    from torch.nn import Module


# A segment inside a word, with one of the characters that took the place of its dots.
_INNER_SEGMENT = re.compile(r"(?<![^\W_])_orig_mod[-_/]|[-_/]_orig_mod(?=\.|$)")


def _differ_by_inner_segment(
    rejected: list[str], missing: list[str]
) -> Iterator[tuple[str, str]]:
    """Yield pairs such as ``"lora_0__orig_mod_fc.w"`` and ``"lora_0_fc.w"``.

    Some adapters name their parts by path, with another character for the dots.
    """
    wanted = {_INNER_SEGMENT.sub("", strip(key)): key for key in missing}
    for key in rejected:
        partner = wanted.get(_INNER_SEGMENT.sub("", strip(key)))
        if partner is not None and strip(partner) != strip(key):
            yield key, partner


def _differ_by_level_of_a_dict(
    model: Module, rejected: list[str], missing: list[str]
) -> Iterator[tuple[str, str]]:
    """Yield pairs like ``"_orig_mod.lora_A.weight"`` and ``"lora_A.default.weight"``.

    The extra level is a key of a ``ModuleDict`` or ``ParameterDict``. A library puts it
    into the keys that it recognises.
    """
    dicts = (torch.nn.ModuleDict, torch.nn.ParameterDict)
    by_clean_name = {strip(key): key for key in rejected}
    for partner in missing:
        words = partner.split(".")
        for i, word in enumerate(words):
            key = by_clean_name.get(strip(".".join(words[:i] + words[i + 1 :])))
            if key is not None and word != SEGMENT:
                owner, _ = follow(model, ".".join(words[: i + 1]))
                if isinstance(owner, dicts):
                    yield key, partner


def check_nothing_was_lost(
    model: Module,
    reported_as: Mapping[Any, str],
    missing_keys: list[str],
    unexpected_keys: list[str],
) -> None:
    """Raise for the first rejected key that was meant for a missing one.

    Args:
        model: The model that has loaded.
        reported_as: For each key as it was given, the name that it would have among
            ``unexpected_keys``.
        missing_keys: What the load found missing.
        unexpected_keys: What the load rejected.
    """
    keys = [key for key in reported_as if isinstance(key, str)]
    if not mentions(SEGMENT, keys + missing_keys):
        return
    missing = [as_saved(str(key)) for key in missing_keys]
    unexpected = {as_saved(str(key)) for key in unexpected_keys}
    rejected = [key for key in keys if reported_as[key] in unexpected]
    pairs = list(_differ_by_inner_segment(rejected, missing))

    clean = clean_names(model, keys)
    respelled = [key for key, name in zip(keys, clean) if spell(model, name) != key]
    if set(rejected).issuperset(respelled):  # If one had loaded, the spelling is fine.
        pairs += _differ_by_level_of_a_dict(model, respelled, missing)

    for key, partner in pairs:
        advice = MAKE_OLD if SEGMENT in partner else MAKE_CLEAN
        raise RuntimeError(
            f'"{key}" did not load into "{partner}", and neither did the keys like it. '
            f'The checkpoint and the model have "{SEGMENT}" in different places, and '
            f"the code that passed the checkpoint on did not allow for that. {advice}"
        )
