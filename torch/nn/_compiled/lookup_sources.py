# With clean keys, state_dict() and torch.load() return a LookupDict, so that code
# which compares a file's keys with a model's works whichever spelling the file has.
from argparse import Namespace
from collections import OrderedDict
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import torch

from .lookup_dict import LookupDict, with_lookups
from .mode import CLEAN_KEYS
from .spelling import OLD, strip


# "wrapper" and "old keys". A program that has met neither gets plain dicts.
seen: set[str] = set()


def note(kind: str) -> None:
    from torch.utils import _pytree as pytree  # It is imported after torch.nn.

    if LookupDict not in pytree.SUPPORTED_NODES:
        node = pytree.SUPPORTED_NODES[OrderedDict]
        pytree.register_pytree_node(LookupDict, node.flatten_fn, node.unflatten_fn)
    seen.add(kind)


def new_state_dict() -> Any:
    if torch.compiler.is_compiling() or not seen:
        return OrderedDict()
    return LookupDict((), lambda _, name, key: len(name) > len(key))


def _finds_in_file(file: LookupDict, name: str, key: str) -> bool:
    # Without a wrapper, a script that asks for a clean name is checking its own
    # renaming. One that asks for an old name wants to learn the file's spelling.
    return "wrapper" in seen and name == strip(key) and not file.was_just_listed()


def _convert(value: Any, memo: dict[int, Any]) -> Any:
    result, kind = value, type(value)
    if id(value) in memo:
        return memo[id(value)][0]
    if kind is tuple:
        return tuple(_convert(item, memo) for item in value)
    if kind in (dict, OrderedDict):
        if any(isinstance(key, str) and strip(key) != key for key in value):
            note("old keys")
            result = with_lookups(value, _finds_in_file)
    memo[id(value)] = result, value  # While it lives, no other value gets its id.
    has_fields = kind in (Namespace, SimpleNamespace) or is_dataclass(kind)
    held = getattr(value, "__dict__", None) if has_fields else result
    if isinstance(held, (dict, list)):
        for key, item in (
            dict.items(held) if isinstance(held, dict) else enumerate(held)
        ):
            if not isinstance(item, (float, int, str, torch.Tensor)):
                if (converted := _convert(item, memo)) is not item:
                    held[key] = converted
    return result


def from_file(loaded: Any, pickled: bytes | None = None) -> Any:
    """Replace each dict that has old keys. Searching the bytes first is much faster."""
    if CLEAN_KEYS and (pickled is None or OLD.encode() in pickled):
        return _convert(loaded, {})
    return loaded
