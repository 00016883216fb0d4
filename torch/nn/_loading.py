# How Module.load_state_dict reads either spelling. See Note [Clean keys].
#   1. respell_state_dict spells a copy of the dict as the model does.
#   2. load_respelled runs the usual recursion on it. There, each wrapper's
#      pre-hook, rewrite_old_keys, repairs what other hooks did to its keys.
from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch
from torch.nn._ambiguous_keys import finds_more_tensors, warn_if_spellings_differ
from torch.nn._clean_keys import (
    adds_segment,
    as_saved,
    ENABLED,
    mentions_segment,
    MODE,
    OLD,
    renamed,
    respell,
    SEGMENT,
    segment_parents,
    segment_prefixes,
    strip,
    without_ddp,
)


if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from torch.nn import Module
    from torch.nn._clean_keys import Parents


def _is_clean(state_dict: Mapping[str, Any]) -> bool:
    paths = getattr(state_dict, "_metadata", None) or ()
    return not mentions_segment(state_dict.keys()) and not mentions_segment(paths)


def _fits(model: Module, parents: Parents, state_dict: Mapping[str, Any]) -> bool:
    """Whether the dict was saved with wrappers just where the model has them."""
    if not parents:
        return _is_clean(state_dict)
    keys = [key for key in state_dict if isinstance(key, str)]
    paths = getattr(state_dict, "_metadata", None)
    return (
        segment_prefixes(keys) == set(map(as_saved, parents))
        and all(adds_segment(module) for module in parents.values())
        and (not paths or all(prefix + SEGMENT in paths for prefix in parents))
        and without_ddp(model, keys[:1]) == keys[:1]
    )


def _safe_renames(
    model: Module, parents: Parents, new_keys: dict[str, str], prefix: str = ""
) -> dict[str, str] | None:
    """Leave out renames that could change a working load. None means all of them."""
    if not all(map(adds_segment, parents.values())):
        if not finds_more_tensors(model, new_keys, prefix):
            return None
    if len(set(new_keys.values())) < len(new_keys):
        # Of two spellings of one key, the model's own wins. The other is unexpected.
        winner = {new: key for key, new in new_keys.items()}
        winner.update((key, key) for key, new in new_keys.items() if key == new)
        new_keys = {key: new for new, key in winner.items()}
    # Old keys under a name that is no module's, such as "ema.", are for a hook.
    words = {key[len(prefix) :].partition(".")[0] for key in new_keys if OLD in key}
    if for_hooks := tuple(
        f"{prefix}{word}."
        for word in words - {SEGMENT}
        if not isinstance(getattr(model, word, None), torch.nn.Module)
    ):
        return {k: new for k, new in new_keys.items() if not k.startswith(for_hooks)}
    return new_keys


def respell_state_dict(
    model: Module, state_dict: Mapping[str, Any], stacklevel: int = 3
) -> Any:
    """Return the dict if it is spelled as the model is, or else a copy that is."""
    if MODE == "0":
        return state_dict
    if ENABLED:
        if _is_clean(state_dict):
            return state_dict
        new_keys, metadata = respell(model, segment_parents(model), state_dict)
        warn_if_spellings_differ(state_dict, new_keys, stacklevel)
        return renamed(state_dict, new_keys, metadata)
    parents = segment_parents(model)
    if _fits(model, parents, state_dict):
        return state_dict
    new_keys, metadata = respell(model, parents, state_dict)
    safe = _safe_renames(model, parents, new_keys)
    return state_dict if safe is None else renamed(state_dict, safe, metadata)


def load_respelled(
    load: Callable[[Module, Any], None],
    model: Module,
    given: Mapping[str, Any],
    respelled: Mapping[str, Any],
    reports: tuple[list[str], list[str], list[str]],
) -> None:
    """Call ``load``, which fills ``reports``: missing keys, unexpected keys, errors."""
    missing_keys, unexpected_keys, _ = reports
    # Hooks may edit either dict.
    given_keys = list(given)
    new_keys = given_keys if respelled is given else list(respelled)

    def moved() -> set[str]:
        return set(new_keys).difference(given_keys)

    def lost_all_moved() -> bool:
        missing = moved().intersection(map(as_saved, missing_keys))
        names = (as_saved(name) for name, _ in model.named_parameters())
        return bool(missing) and moved().intersection(names) <= missing

    def load_as_given() -> None:
        for report in reports:
            report.clear()
        load(model, given)

    # A user's hook that adds or cuts the segment itself may not look before it does.
    # Then it fails on the new keys or ruins them, and needs the given ones.
    try:
        load(model, respelled)
    except LookupError:
        if not moved():
            raise
        load_as_given()
        if lost_all_moved():
            raise
    else:
        if missing_keys and lost_all_moved():
            load_as_given()

    if unexpected_keys and MODE == "load":
        keys = [key for key in given_keys if isinstance(key, str)]
        spelled = dict(zip(map(strip, without_ddp(model, keys)), keys))
        known = set(keys)
        for i, key in enumerate(map(as_saved, unexpected_keys)):
            if key not in known:
                unexpected_keys[i] = spelled.get(strip(key), unexpected_keys[i])


def _stray_keys(wrapper: Module, state_dict: dict[str, Any], prefix: str) -> list[str]:
    """The keys for a wrapper's module that lack its segment, or have it twice."""
    own, twice = prefix + OLD, prefix + OLD + OLD
    keys = [key for key in state_dict if isinstance(key, str)]
    stray = [k for k in keys if not k.startswith(own) or k.startswith(twice)]
    stray = [k for k in stray if k.startswith(prefix)]
    if stray and any(k.startswith(own) for k in keys):  # The others may be for a hook.
        return [k for k in stray if hasattr(wrapper, k[len(prefix) :].split(".")[0])]
    return stray


def rewrite_old_keys(
    wrapper: Module,
    state_dict: dict[str, Any],
    prefix: str,
    local_metadata: dict[str, Any],
    *args: object,
) -> None:
    """Every wrapper's last load pre-hook. It also serves hand-written recursions."""
    if ENABLED:
        if not _is_clean(state_dict):
            parents = segment_parents(wrapper)
            new_keys, metadata = respell(wrapper, parents, state_dict, prefix)
            warn_if_spellings_differ(state_dict, new_keys, stacklevel=2)
            _rename_in_place(state_dict, new_keys, metadata)
            local_metadata.update((metadata or {}).get(prefix[:-1], {}))
        return
    if stray := _stray_keys(wrapper, state_dict, prefix):
        parents = segment_parents(wrapper)
        new_keys, metadata = respell(wrapper, parents, state_dict, prefix)
        if safe := _safe_renames(wrapper, parents, new_keys, prefix):
            _rename_in_place(state_dict, {k: safe.get(k, k) for k in stray}, metadata)


def _rename_in_place(state_dict: Any, new_keys: dict[str, str], metadata: Any) -> None:
    result = renamed(state_dict, new_keys, None)
    state_dict.clear()
    state_dict.update(result)
    if metadata is not None:  # The load looks up versions by the model's paths.
        state_dict._metadata.update(metadata)


def keep_rewrite_last(pre_hooks: Any) -> None:
    for key, hook in list(pre_hooks.items()):
        if getattr(hook, "hook", None) is rewrite_old_keys:
            pre_hooks.move_to_end(key)
