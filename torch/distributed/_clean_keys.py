"""Either spelling in optimizer state and in directories. See Note [Clean keys]."""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import replace
from typing import Any, TYPE_CHECKING

from torch.nn._ambiguous_keys import warn_if_spellings_differ
from torch.nn._clean_keys import (
    add_segments,
    as_saved,
    clean_names,
    ENABLED,
    mentions_segment,
    MODE,
    OLD,
    renamed,
    segment_parents,
    segment_prefixes,
    strip,
)
from torch.nn._loading import respell_state_dict


if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable

    from torch.distributed.checkpoint.metadata import Metadata
    from torch.distributed.checkpoint.planner import LoadPlan
    from torch.nn import Module


def _new_names(
    model: Module, names: Collection[Any], fqns: Collection[Any] | None
) -> dict[str, str]:
    """Map ``names`` to the spelling of ``fqns``, or else to that of the model."""
    names = [name for name in names if isinstance(name, str)]
    if fqns is None:
        own = [as_saved(prefix) + OLD for prefix in segment_parents(model)]
    else:
        own = [fqn for fqn in fqns if isinstance(fqn, str)]
    clean, clean_own = clean_names(model, names), clean_names(model, own)
    # Flattened optimizer keys are longer than any of `own`, so they go by its prefixes.
    by_prefix = add_segments(clean, segment_prefixes(own) - segment_prefixes(clean_own))
    exact = dict(zip(clean_own, own))
    new_names = zip(names, map(exact.get, clean, by_prefix))
    return {name: new for name, new in new_names if new != name}


def respell_model_state(
    model: Module, state_dict: dict[str, Any], fqns: Iterable[str]
) -> Any:
    """Spell the keys that name one of ``fqns`` as set_state_dict expects them."""
    if ENABLED:
        return respell_state_dict(model, state_dict)
    if MODE == "0":
        return state_dict
    own, keys = list(fqns), [key for key in state_dict if isinstance(key, str)]
    exact = dict(zip(clean_names(model, own), own))
    new_names = zip(keys, map(exact.get, clean_names(model, keys), keys))
    new_keys = {key: new for key, new in new_names if new not in state_dict}
    metadata = getattr(state_dict, "_metadata", None)
    return renamed(state_dict, new_keys, metadata) if new_keys else state_dict


def respell_optim_state(
    model: Module, osd: dict[str, Any], fqns: Collection[Any] | None = None
) -> dict[str, Any]:
    """Return optimizer state, nested or flattened, under the expected names."""
    if MODE == "0":
        return osd
    if "state" not in osd:
        for prefix in ("state.", "param_groups."):
            names = [key.removeprefix(prefix) for key in osd if key.startswith(prefix)]
            new = _new_names(model, names, fqns)
            osd = renamed(osd, {prefix + k: prefix + v for k, v in new.items()}, None)
        return osd

    groups = osd.get("param_groups") or []
    names = [*osd["state"], *(name for group in groups for name in group["params"])]
    new = _new_names(model, names, fqns)
    if not new:
        return osd
    warn_if_spellings_differ(osd["state"], {k: new.get(k, k) for k in osd["state"]}, 2)
    result = {**osd, "state": renamed(osd["state"], new, None)}
    if groups:
        result["param_groups"] = [
            {**group, "params": [new.get(name, name) for name in group["params"]]}
            for group in groups
        ]
    return result


def fits_as_2_3(flat_2_3: set[str], flat: set[str], saved: set[str]) -> bool:
    """Whether a key is only found, in any spelling, as torch 2.3 flattened it."""
    if MODE == "0":
        return False
    return not set(map(strip, flat_2_3 - flat)).isdisjoint(map(strip, map(str, saved)))


def _by_clean_key(keys: Collection[Any]) -> dict[str, list[str]]:
    # Only a real child named `_orig_mod` gives a model several keys in one group.
    # Wrappers do not change how those sort, so two models' groups pair up.
    groups = defaultdict(list)
    texts = [key for key in keys if isinstance(key, str)]
    for key in sorted(texts, key=lambda k: [w == "_orig_mod" for w in k.split(".")]):
        groups[strip(key)].append(key)
    return groups


def _saved_spellings(wanted: Collection[Any], saved: Collection[Any]) -> dict[str, str]:
    """Map each wanted key that was saved in another spelling to that spelling."""
    wanted_groups, saved_groups = _by_clean_key(wanted), _by_clean_key(saved)
    for clean, keys in list(saved_groups.items()):
        if clean not in wanted_groups:  # torch.compile(DDP(model)) may have saved it.
            name = f".{keys[0]}".replace(f".{OLD}module.", ".", 1)
            saved_groups.setdefault(strip(name[1:]), keys)

    pairs: dict[str, str] = {}
    for clean, keys in wanted_groups.items():
        found = saved_groups.get(clean, [])
        if len(found) == len(keys):
            pairs.update(zip(keys, found))
        elif set(keys) - set(found) and set(found) - set(keys):
            raise ValueError(
                f"Cannot tell which of the keys {found} is which of {keys}."
            )
    if ENABLED:  # A segment in a wanted key is a real child's, so it has to be there.
        pairs = {key: old for key, old in pairs.items() if len(old) > len(key)}
    return {key: old for key, old in pairs.items() if old != key}


def reads_either_spelling(
    create_plan: Callable[..., LoadPlan],
) -> Callable[..., LoadPlan]:
    """Make a load plan read each key in the spelling that it was saved in."""

    @functools.wraps(create_plan)
    def wrapped(
        state_dict: dict[str, Any], metadata: Metadata, *args: Any, **kwargs: Any
    ) -> LoadPlan:
        saved = metadata.state_dict_metadata
        if not mentions_segment(saved) and not mentions_segment(state_dict):
            return create_plan(state_dict, metadata, *args, **kwargs)

        # Plan as if the checkpoint had the wanted keys, then read from its own.
        spelling = _saved_spellings(state_dict, saved)
        aliases = {key: saved[saved_key] for key, saved_key in spelling.items()}
        metadata = replace(metadata, state_dict_metadata={**saved, **aliases})
        plan = create_plan(state_dict, metadata, *args, **kwargs)
        for i, item in enumerate(plan.items):
            if saved_key := spelling.get(item.storage_index.fqn):
                index = replace(item.storage_index, fqn=saved_key)
                plan.items[i] = replace(item, storage_index=index)
        return plan

    return create_plan if MODE == "0" else wrapped
