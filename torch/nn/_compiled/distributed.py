"""Either spelling in distributed checkpoints.

A directory from ``dcp.save``, and optimizer state that is kept by name, have the names
of the model that saved them. No ``load_state_dict`` stands between those and the model
that loads, so the names are paired here: the *wanted* ones with the *saved* ones.
"""

from __future__ import annotations

import functools
import re
from collections import defaultdict, OrderedDict
from dataclasses import replace
from typing import Any, TYPE_CHECKING

from .lookups.alias_dict import AliasDict
from .mode import MODE
from .names.keys import OLD, SEGMENT, strip, without_ddp


if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable

    from torch.distributed.checkpoint.metadata import Metadata
    from torch.distributed.checkpoint.planner import LoadPlan
    from torch.nn import Module

    from .names.keys import StateDict


def _by_clean_name(names: Iterable[str]) -> dict[str, list[str]]:
    """Group the names that differ only by segments.

    Only an own child gives one model several names in a group. Wrappers do not change
    how those are sorted here, so the groups of two models pair up.
    """
    groups = defaultdict(list)
    for name in sorted(names, key=lambda n: [w == SEGMENT for w in n.split(".")]):
        groups[strip(name)].append(name)
    return groups


class _EitherSpellingDict(AliasDict):
    __slots__ = ()
    _aliases: dict[str, list[str]]

    def _key_for(self, name: str) -> str | None:
        keys = self._aliases.get(strip(name), [])
        if len(keys) > 1 and not self._has(name):
            raise RuntimeError(f'"{name}" could be "{keys[0]}" or "{keys[1]}".')
        return keys[0] if keys else None


def in_either_spelling(entries: StateDict) -> StateDict:
    """Return a dict of ``entries`` in which any spelling of a key finds it."""
    if MODE == "0":
        return entries
    names = [key for key in entries if isinstance(key, str)]
    return _EitherSpellingDict.make(entries, _by_clean_name(names))


def _without_ddp(saved: list[str], wanted_clean: Iterable[str]) -> dict[str, str]:
    """Map the saved names, less a compiled DDP's level that is not wanted, to them."""
    have_module = {
        name[: word.start()]
        for name in wanted_clean
        for word in re.finditer(r"(?<![^.])module\.", name)
    }
    bare = without_ddp(saved, lambda prefix: prefix not in have_module)
    return dict(zip(bare, saved))


def saved_spellings(wanted: Iterable[Any], saved: Iterable[Any]) -> dict[str, str]:
    """Map each wanted name that was saved in another spelling to that spelling.

    For ``["fc.w", "step"]`` and ``["_orig_mod.fc.w", "step"]``, the result is
    ``{"fc.w": "_orig_mod.fc.w"}``. Keys that are not strings are passed over.

    Raises:
        ValueError: If own children leave more than one way to pair the names.
    """
    if MODE == "0":
        return {}
    wanted = {name for name in wanted if isinstance(name, str)}
    saved = [name for name in saved if isinstance(name, str)]
    if wanted.issubset(saved) or OLD not in "".join([*wanted, *saved]):
        return {}

    wanted_groups = _by_clean_name(wanted)
    saved_as = _without_ddp(saved, wanted_groups)
    saved_groups = _by_clean_name(saved_as)

    pairs: dict[str, str] = {}
    for clean, names in wanted_groups.items():
        found = [saved_as[name] for name in saved_groups.get(clean, [])]
        if MODE == "load":  # A name that is there is read as it is.
            exact = set(names) & set(found)
            if any(a != b and exact & {a, b} for a, b in zip(names, found)):
                continue
        if len(found) == len(names):
            pairs.update(zip(names, found))
        elif set(names) - set(found) and set(found) - set(names):
            raise ValueError(
                f"Cannot tell which of the keys {found} is which of {names}."
            )
    if MODE == "1":  # A segment in a wanted name is an own child's, so it was saved.
        pairs = {name: old for name, old in pairs.items() if len(old) > len(name)}
    return {name: old for name, old in pairs.items() if old != name}


def _new_names(wanted: Iterable[Any], saved: Iterable[Any]) -> dict[str, str]:
    """The inverse of :func:`saved_spellings`."""
    return {old: name for name, old in saved_spellings(wanted, saved).items()}


def respell_model_state(state_dict: StateDict, fqns: Iterable[str]) -> StateDict:
    """Return ``state_dict``, or a copy that spells its keys as ``fqns`` does."""
    new_names = _new_names(fqns, state_dict)
    if not new_names:
        return state_dict
    result = OrderedDict((new_names.get(k, k), v) for k, v in state_dict.items())
    if hasattr(state_dict, "_metadata"):
        vars(result)["_metadata"] = state_dict._metadata
    return result


def _respell_flattened(optim_state: StateDict, fqns: Collection[Any]) -> StateDict:
    """Respell keys such as ``"state._orig_mod.fc.weight.exp_avg"``.

    The name of the state may have dots too, so each start of the rest is tried as the
    name of a parameter.
    """
    readings = {}
    for key in optim_state:
        _, *words = key.split(".")
        readings[key] = [".".join(words[:end]) for end in range(1, len(words))]
    new_names = _new_names(fqns, set().union(*readings.values()))
    if not new_names:
        return optim_state

    result = {}
    for key, value in optim_state.items():
        name = next((name for name in readings[key] if name in new_names), None)
        if name is None:
            result[key] = value
        else:
            result[key.replace(f".{name}.", f".{new_names[name]}.", 1)] = value
    return result


def _fsdp_names(model: Module) -> set[str]:
    from torch.distributed.fsdp._common_utils import _get_param_to_fqns

    by_param = _get_param_to_fqns(model, dedup_shared_params=False)
    return {fqn for names in by_param.values() for fqn in names}


def respell_optim_state(
    model: Module, optim_state: StateDict, fqns: Collection[Any] | None = None
) -> StateDict:
    """Return an optimizer's state, or a copy that has the model's names of parameters.

    Args:
        model: The model whose parameters the optimizer has.
        optim_state: The state by name, in groups or flattened.
        fqns: The names that are wanted. By default, they are those that FSDP uses.
    """
    if fqns is None:
        fqns = _fsdp_names(model)
    if "state" not in optim_state:
        return _respell_flattened(optim_state, fqns)

    state = optim_state["state"]
    groups = optim_state.get("param_groups") or []
    params = {name for group in groups for name in group.get("params", ())}
    # After dcp.load, the groups are spelled as they were saved, and the state is not.
    new_params = _new_names(fqns, params)
    new_names = new_params if params.issuperset(state) else _new_names(fqns, state)
    if MODE == "1":
        for name in state:
            if name not in fqns and name not in new_names and strip(str(name)) in fqns:
                raise RuntimeError(
                    f'The optimizer\'s state has "{name}" and another spelling of it. '
                    "Remove the one that you do not want."
                )
    if not new_names and not new_params:
        return optim_state

    result = dict(optim_state)
    result["state"] = {new_names.get(n, n): value for n, value in state.items()}
    if new_params:
        result["param_groups"] = [
            {**group, "params": [new_params.get(n, n) for n in group.get("params", ())]}
            for group in groups
        ]
    return result


def fits_as_2_3(flat_2_3: set[str], flat: set[str], saved: set[str]) -> bool:
    """Whether a key is found, in any spelling, only as torch 2.3 flattened it.

    Args:
        flat_2_3: The wanted keys, as torch 2.3 flattened them.
        flat: The wanted keys, as they are flattened today.
        saved: The keys of the checkpoint.
    """
    if MODE == "0":
        return False
    only_in_2_3 = {strip(key) for key in flat_2_3 - flat}
    return any(strip(str(key)) in only_in_2_3 for key in saved)


def reads_either_spelling(
    create_plan: Callable[..., LoadPlan],
) -> Callable[..., LoadPlan]:
    """Make a function's load plan read each key as it was spelled when saved."""

    @functools.wraps(create_plan)
    def wrapped(
        state_dict: StateDict, metadata: Metadata, *args: Any, **kwargs: Any
    ) -> LoadPlan:
        saved = metadata.state_dict_metadata
        spellings = saved_spellings(state_dict, saved)
        if not spellings:
            return create_plan(state_dict, metadata, *args, **kwargs)

        # Plan as if the checkpoint had the wanted keys, and then read from its own.
        aliases = {key: saved[saved_key] for key, saved_key in spellings.items()}
        metadata = replace(metadata, state_dict_metadata={**saved, **aliases})
        plan = create_plan(state_dict, metadata, *args, **kwargs)
        for i, item in enumerate(plan.items):
            if saved_key := spellings.get(item.storage_index.fqn):
                index = replace(item.storage_index, fqn=saved_key)
                plan.items[i] = replace(item, storage_index=index)
        return plan

    return wrapped
