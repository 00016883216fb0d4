# Either spelling in distributed checkpoints: directories, and optimizer state by name.
import functools
import re
from collections import defaultdict, OrderedDict
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any

from .lookup_dict import with_lookups
from .mode import MODE
from .spelling import OLD, SEGMENT, strip, without_ddp


def in_either_spelling(entries: dict[str, Any]) -> dict[str, Any]:
    return entries if MODE == "0" else with_lookups(entries, lambda *_: True)


def _by_clean_name(names: Iterable[str]) -> dict[str, list[str]]:
    # Only an own child gives a model several names in one group. Wrappers do not
    # change how those sort, so two models' groups pair up.
    groups = defaultdict(list)
    for name in sorted(names, key=lambda n: [w == SEGMENT for w in n.split(".")]):
        groups[strip(name)].append(name)
    return groups


def saved_spellings(wanted: Iterable[Any], saved: Iterable[Any]) -> dict[str, str]:
    """Map each wanted name that was saved in another spelling to that spelling."""
    if MODE == "0":
        return {}
    wanted = {name for name in wanted if isinstance(name, str)}
    saved = [name for name in saved if isinstance(name, str)]
    if wanted.issubset(saved) or OLD not in "".join([*wanted, *saved]):
        return {}

    wanted_groups = _by_clean_name(wanted)
    have_module = {
        name[: word.start()]
        for name in wanted_groups
        for word in re.finditer(r"(?<![^.])module\.", name)
    }
    saved_as = dict(zip(without_ddp(saved, lambda p: p not in have_module), saved))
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
    if MODE != "load":  # A segment in a wanted name is an own child's, so it is there.
        pairs = {name: old for name, old in pairs.items() if len(old) > len(name)}
    return {name: old for name, old in pairs.items() if old != name}


def _new_names(wanted: Iterable[Any], saved: Iterable[Any]) -> dict[str, str]:
    return {old: name for name, old in saved_spellings(wanted, saved).items()}


def respell_model_state(state_dict: dict[str, Any], fqns: Iterable[str]) -> Any:
    """Spell the keys that name one of ``fqns`` as set_state_dict expects them."""
    if not (new := _new_names(fqns, state_dict)):
        return state_dict
    result: Any = OrderedDict((new.get(k, k), v) for k, v in state_dict.items())
    if hasattr(state_dict, "_metadata"):
        result._metadata = state_dict._metadata
    return result


def _respell_flattened(osd: dict[str, Any], fqns: Collection[Any]) -> dict[str, Any]:
    """A key is a kind, a parameter's name and a state's, and the last two have dots."""
    readings = {}
    for key in osd:
        _, *words = key.split(".")
        readings[key] = [".".join(words[:end]) for end in range(1, len(words))]
    new = _new_names(fqns, {name for names in readings.values() for name in names})

    def respell(key: str) -> str:
        for name in readings[key]:
            if name in new:
                return key.replace(f".{name}.", f".{new[name]}.", 1)
        return key

    return {respell(key): value for key, value in osd.items()} if new else osd


def respell_optim_state(
    model: Any, osd: dict[str, Any], fqns: Collection[Any] | None = None
) -> dict[str, Any]:
    """Spell the names of parameters as ``fqns`` does, or else as FSDP does."""
    if fqns is None:
        from torch.distributed.fsdp._common_utils import _get_param_to_fqns

        by_param = _get_param_to_fqns(model, dedup_shared_params=False)
        fqns = {fqn for names in by_param.values() for fqn in names}
    if "state" not in osd:
        return _respell_flattened(osd, fqns)

    state, groups = osd["state"], osd.get("param_groups") or []
    params = [name for group in groups for name in group.get("params", ())]
    # After dcp.load, the groups are spelled as they were saved, and the state is not.
    new_params = _new_names(fqns, set(params))
    new = new_params if state.keys() <= set(params) else _new_names(fqns, state)
    for name in state if MODE == "1" else ():
        if name not in fqns and strip(str(name)) in fqns and name not in new:
            raise RuntimeError(
                f'The optimizer\'s state has "{name}" and another spelling of it. '
                "Remove the one that you do not want."
            )
    if not new and not new_params:
        return osd
    result = {**osd, "state": {new.get(n, n): value for n, value in state.items()}}
    if new_params:
        result["param_groups"] = [
            {**group, "params": [new_params.get(n, n) for n in group.get("params", ())]}
            for group in groups
        ]
    return result


def fits_as_2_3(flat_2_3: set[str], flat: set[str], saved: set[str]) -> bool:
    """Whether a key is only found, in any spelling, as torch 2.3 flattened it."""
    if MODE == "0":
        return False
    return not set(map(strip, flat_2_3 - flat)).isdisjoint(map(strip, map(str, saved)))


def reads_either_spelling(create_plan: Callable[..., Any]) -> Callable[..., Any]:
    """Make a load plan read each key in the spelling that it was saved in."""

    @functools.wraps(create_plan)
    def wrapped(
        state_dict: dict[str, Any], metadata: Any, *args: Any, **kwargs: Any
    ) -> Any:
        saved = metadata.state_dict_metadata
        if not (spelling := saved_spellings(state_dict, saved)):
            return create_plan(state_dict, metadata, *args, **kwargs)

        # Plan as if the checkpoint had the wanted keys, then read from its own.
        aliases = {key: saved[saved_key] for key, saved_key in spelling.items()}
        metadata = replace(metadata, state_dict_metadata={**saved, **aliases})
        plan = create_plan(state_dict, metadata, *args, **kwargs)
        for i, item in enumerate(plan.items):
            if saved_key := spelling.get(item.storage_index.fqn):
                index = replace(item.storage_index, fqn=saved_key)
                plan.items[i] = replace(item, storage_index=index)
        return plan

    return wrapped
