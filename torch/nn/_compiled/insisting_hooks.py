# With clean keys, a load hook that insists on the segment would lose the weights.
import gc
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from .model_names import is_member
from .spelling import OLD, SEGMENT


def names_segment(module: Any) -> bool:
    """Whether the segment is in the code of a module's hooks, or in what that uses.

    Nothing else tells a filter for old keys from a hook that means to drop all keys.
    """
    hooks = [*module._load_state_dict_pre_hooks.values(), module._load_from_state_dict]
    pending: list[tuple[Any, dict[str, Any]]] = [(hook, {}) for hook in hooks]
    seen = {id(torch.nn.Module._load_from_state_dict)}
    for value, scope in pending:
        if isinstance(value, str) and SEGMENT in value:
            return True
        if id(value) in seen or isinstance(value, (type, ModuleType, torch.nn.Module)):
            continue
        seen.add(id(value))
        if isinstance(value, FunctionType):
            scope = value.__globals__
            parts = [value.__code__, value.__closure__, value.__defaults__]
        elif isinstance(value, CodeType):
            parts = [*value.co_consts, *map(scope.get, value.co_names)]
        else:
            parts = [*gc.get_referents(value), vars(type(value)).get("__call__")]
        pending += [(part, scope) for part in parts]
    return False


def has_lost_weights(module: Any, given: list[Any], left: Any, prefix: str) -> bool:
    names = {str(key).removeprefix(prefix) for key in left}
    lost = [key for key in map(str, given) if key.removeprefix(prefix) not in names]
    lost = [key for key in lost if is_member(module, key.removeprefix(prefix))]
    cuts = [{key[len(OLD) :], key.removeprefix(prefix)[len(OLD) :]} for key in lost]
    if not lost or all(cut & names for cut in cuts):
        return bool(lost)
    return not any(is_member(module, name) for name in names) and names_segment(module)


def error_for(module: Any) -> RuntimeError:
    return RuntimeError(
        f'A load hook of {module._get_name()} needs "{OLD}" in its keys, but they are '
        "clean when it sees them. Remove the hook: either spelling loads without it."
    )
