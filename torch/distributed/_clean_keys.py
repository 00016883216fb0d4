"""Old keys in optimizer state and in checkpoint directories. See Note [Clean keys]."""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import replace
from typing import Any, TYPE_CHECKING

from torch.nn._clean_keys import (
    clean_names,
    clean_state_dict,
    ENABLED,
    match_to,
    mentions_segment,
    strip,
)


if TYPE_CHECKING:
    from collections.abc import Callable, Collection

    from torch.distributed.checkpoint.metadata import Metadata
    from torch.distributed.checkpoint.planner import LoadPlan
    from torch.nn import Module


def clean_optim_state_dict(model: Module, osd: dict[str, Any]) -> dict[str, Any]:
    """Return optimizer state, nested or flattened, under clean parameter names."""
    if not ENABLED:
        return osd
    if "state" not in osd:
        for prefix in ("state.", "param_groups."):
            osd = clean_state_dict(model, osd, prefix)
        return osd

    clean = {**osd, "state": clean_state_dict(model, osd["state"])}
    if osd.get("param_groups"):
        names = [name for group in osd["param_groups"] for name in group["params"]]
        clean_name = dict(zip(names, clean_names(model, names)))
        clean["param_groups"] = [
            {**group, "params": [clean_name[name] for name in group["params"]]}
            for group in osd["param_groups"]
        ]
    return clean


def both_spellings(keys: set[str]) -> set[str]:
    if not ENABLED or not mentions_segment(keys):
        return keys
    return keys | {strip(key) for key in keys if isinstance(key, str)}


def _old_spellings(wanted: Collection[str], saved: Collection[str]) -> dict[str, str]:
    """Map each wanted key that was saved under an old key to that key."""
    # Without flattening, keys need not be strings.
    names = [key for key in saved if isinstance(key, str)]
    spellings = defaultdict(list)
    for name, clean in zip(names, match_to(names, map(str, wanted))):
        spellings[clean].append(name)

    old = {}
    for key in wanted:
        found = spellings[key]
        if not found or key in found:
            continue
        if len(found) > 1:
            raise ValueError(f"Cannot tell which of the keys {found} is {key!r}.")
        old[key] = found[0]
    return old


def reads_old_keys(create_plan: Callable[..., LoadPlan]) -> Callable[..., LoadPlan]:
    """Make a load plan read each key from its old spelling, if it was saved so."""

    @functools.wraps(create_plan)
    def wrapped(
        state_dict: dict[str, Any], metadata: Metadata, *args: Any, **kwargs: Any
    ) -> LoadPlan:
        saved = metadata.state_dict_metadata
        if not mentions_segment(saved):
            return create_plan(state_dict, metadata, *args, **kwargs)

        # Plan as if the checkpoint had the clean keys, then read from the old ones.
        old = _old_spellings(state_dict, saved)
        aliases = {key: saved[old_key] for key, old_key in old.items()}
        metadata = replace(metadata, state_dict_metadata={**saved, **aliases})
        plan = create_plan(state_dict, metadata, *args, **kwargs)
        for i, item in enumerate(plan.items):
            if item.storage_index.fqn in old:
                index = replace(item.storage_index, fqn=old[item.storage_index.fqn])
                plan.items[i] = replace(item, storage_index=index)
        return plan

    return wrapped if ENABLED else create_plan
