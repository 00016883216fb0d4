"""Old keys in optimizer state and in checkpoint directories. See Note [Clean keys]."""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.nn import Module
from torch.nn._clean_keys import clean_names, clean_state_dict, ENABLED, OLD_SEGMENT


def clean_optim_state_dict(model: Module, osd: Any) -> Any:
    """Return optimizer state, nested or flattened, under clean parameter names."""
    if "state" not in osd:
        osd = clean_state_dict(model, osd, "state.")
        return clean_state_dict(model, osd, "param_groups.")
    clean = {**osd, "state": clean_state_dict(model, osd["state"])}
    if groups := osd.get("param_groups"):
        names = iter(clean_names(model, [n for g in groups for n in g["params"]]))
        groups = [{**g, "params": [next(names) for _ in g["params"]]} for g in groups]
        clean["param_groups"] = groups
    return clean if ENABLED else osd


def both_spellings(keys: set[str]) -> set[str]:
    return keys | {OLD_SEGMENT.sub("", key) for key in keys if ENABLED}


def reads_old_keys(create_plan: Callable[..., Any]) -> Callable[..., Any]:
    """Make a load plan read each key from its old spelling, if it was saved so."""

    @functools.wraps(create_plan)
    def wrapped(state_dict: Any, metadata: Any, *args: Any, **kwargs: Any) -> Any:
        saved, old = metadata.state_dict_metadata, {}
        groups: dict[str, tuple[list[str], ...]] = defaultdict(lambda: ([], []))
        if any(key not in saved for key in state_dict):
            # A model's own child named _orig_mod has the longer key on both sides.
            for side, keys in enumerate((state_dict, saved)):
                for key in sorted(map(str, keys), key=len):
                    groups[OLD_SEGMENT.sub("", key)][side].append(key)
        for want, have in groups.values():
            if len(want) == len(have):
                old.update({w: h for w, h in zip(want, have) if len(h) > len(w)})
            elif len(want) < len(have) and not set(want) <= set(have):
                raise ValueError(f"Cannot tell which of the keys {have} is {want}.")
        aliases = {key: saved[name] for key, name in old.items()}
        metadata = replace(metadata, state_dict_metadata={**saved, **aliases})
        plan = create_plan(state_dict, metadata, *args, **kwargs)
        for i, item in enumerate(plan.items):
            if name := old.get(item.storage_index.fqn):
                index = replace(item.storage_index, fqn=name)
                plan.items[i] = replace(item, storage_index=index)
        return plan

    return wrapped if ENABLED else create_plan
