# What becomes of two keys that have one clean name.
from collections import OrderedDict
from typing import Any

import torch

from .model_names import follow


def _local(value: Any) -> Any:
    return getattr(value, "_local_tensor", value)  # A whole DTensor needs a collective.


def _is_same(a: Any, b: Any) -> bool:
    try:
        torch.testing.assert_close(_local(a), _local(b), rtol=0, atol=0, equal_nan=True)
    except (AssertionError, RuntimeError, TypeError):
        return a is b or (isinstance(a, (str, bytes)) and a == b)
    return True


def _is_models_own(model: Any, name: str, value: Any) -> bool:
    owner, rest = follow(model, name)
    if rest == "_extra_state":
        return _is_same(value, owner.get_extra_state())
    pair = _local(value), _local({**owner._parameters, **owner._buffers}.get(rest))
    return all(map(torch.is_tensor, pair)) and torch._C._is_alias_of(*pair)  # type: ignore[attr-defined]


def renamed(model: Any, state_dict: Any, new_keys: Any, prefix: str = "") -> Any:
    """As after ``model.state_dict().update(old)``, the model's own tensor gives way."""
    result = OrderedDict([(new_keys.get(k, k), v) for k, v in state_dict.items()])
    if len(result) == len(state_dict.keys()):
        return result
    chosen: dict[str, str] = {}
    for key, new in new_keys.items():
        other, name = chosen.setdefault(new, key), new.removeprefix(prefix)
        if other == key or _is_models_own(model, name, state_dict[other]):
            chosen[new] = key
        elif not _is_models_own(model, name, state_dict[key]):
            if not _is_same(state_dict[key], state_dict[other]):
                raise RuntimeError(
                    f'"{other}" and "{key}" are two spellings of one key, and have '
                    "different values. Remove the one that you do not want."
                )
    return result | {new: state_dict[key] for new, key in chosen.items()}
