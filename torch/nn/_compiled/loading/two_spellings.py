"""Renames the keys of a dict in which two of them may get one name."""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch

from ..names.tree import follow


if TYPE_CHECKING:
    from collections.abc import Mapping

    from torch.nn import Module


def _local(value: Any) -> Any:
    """Return this rank's part of a DTensor, since the whole would take a collective."""
    return getattr(value, "_local_tensor", value)


def _is_same(a: Any, b: Any) -> bool:
    try:
        torch.testing.assert_close(_local(a), _local(b), rtol=0, atol=0, equal_nan=True)
    except (AssertionError, RuntimeError, TypeError):
        return a is b or (isinstance(a, (str, bytes)) and a == b)
    return True


def _is_models_own(model: Module, name: str, value: Any) -> bool:
    """Whether ``value`` is what ``model.state_dict()`` has under ``name``."""
    owner, rest = follow(model, name)
    if rest == "_extra_state":
        return _is_same(value, owner.get_extra_state())
    tensors = {**owner._parameters, **owner._buffers}
    own = _local(tensors.get(rest))
    given = _local(value)
    if not torch.is_tensor(own) or not torch.is_tensor(given):
        return False
    return bool(torch._C._is_alias_of(own, given))  # type: ignore[attr-defined]


def renamed(
    model: Module,
    state_dict: Mapping[str, Any],
    new_keys: Mapping[str, str],
    prefix: str = "",
) -> dict[str, Any]:
    """Return a copy of ``state_dict`` in which ``new_keys`` gives the keys new names.

    ``state = model.state_dict()`` and then ``state.update(old)`` may leave both
    ``"fc.weight"`` and ``"_orig_mod.fc.weight"``. So the model's own tensor gives way
    to a later key. ``prefix`` is the place in the dict at which ``model`` loads.

    Raises:
        RuntimeError: If two spellings have different values in any other case.
    """
    result = {new_keys.get(key, key): value for key, value in state_dict.items()}
    if len(result) == len(state_dict.keys()):
        return result
    last_keys: dict[str, str] = {}
    for key, new in new_keys.items():
        earlier = last_keys.get(new)
        last_keys[new] = key
        if earlier is None:
            continue
        value = state_dict[earlier]
        gives_way = _is_models_own(model, new.removeprefix(prefix), value)
        if not gives_way and not _is_same(value, state_dict[key]):
            raise RuntimeError(
                f'"{earlier}" and "{key}" are two spellings of one key, and have '
                "different values. Remove the one that you do not want."
            )
    return result
