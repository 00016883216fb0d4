"""Respell a state dict. This works on any torch, patched or not."""

import functools
import importlib
import sys
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from .errors import PassthroughError


@functools.cache
def from_patch(name: str) -> ModuleType:
    """One of the patch's own files with key rules, from our copy of it."""
    from .patching.patch import data_root

    folder = data_root() / "torch/nn/_compiled"
    if not (path := folder / f"{name.replace('.', '/')}.py").is_file():
        raise PassthroughError(f"{path} is missing. Reinstall torch-passthrough.")
    package = ModuleType(f"{__name__}_rules")
    package.__path__ = [str(folder)]
    sys.modules.setdefault(package.__name__, package)
    return importlib.import_module(f"{package.__name__}.{name}")


def _check(state_dict: object) -> None:
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"Expected a state dict, got {type(state_dict).__name__}.")


def _respelled(state_dict: Mapping[str, Any], model: Any) -> OrderedDict[str, Any]:
    cleaning = from_patch("names.cleaning")
    tree = from_patch("names.tree")
    clean, _ = cleaning.clean_keys_and_metadata(model, state_dict)
    new_keys = {key: tree.spell(model, name) for key, name in clean.items()}
    renamed = from_patch("loading.two_spellings").renamed
    result: Any = OrderedDict(renamed(model, state_dict, new_keys))
    if getattr(state_dict, "_metadata", None) is not None:
        # A wrapper has an entry of its own.
        modules = model.named_modules(remove_duplicate=False)
        wrappers = {p: {"version": 1} for p, m in modules if tree.adds_segment(m)}
        result._metadata = wrappers | cleaning.respelled_metadata(model, state_dict)
    return result  # type: ignore[no-any-return]


def _warn_if_nested(state_dict: Mapping[str, Any]) -> None:
    strip = from_patch("names.keys").strip
    pending = [("", state_dict)]
    seen = {id(state_dict)}
    for place, mapping in pending:
        for key, value in mapping.items():
            if place and isinstance(key, str) and strip(key) != key:
                warnings.warn(
                    f"clean_keys changes only the top level, and left {key!r} in "
                    f"{place}. Pass that part: clean_keys(checkpoint{place}).",
                    stacklevel=3,
                )
                return
            # A module's extra state is its own, and need not hold weights.
            is_extra = isinstance(key, str) and key.endswith("_extra_state")
            if isinstance(value, dict) and not is_extra and id(value) not in seen:
                seen.add(id(value))
                pending.append((f"{place}[{key!r}]", value))


def clean_keys(state_dict: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """Return a copy without ``_orig_mod.`` in its keys and ``_metadata``.

    The values are shared, not copied. With no model to ask, this also drops the
    name of a child of your own called ``_orig_mod``. :func:`match_keys` keeps it.
    """
    import torch

    _check(state_dict)
    _warn_if_nested(state_dict)
    # Having this child, the model also keeps the "module." of DDP.
    return _respelled(state_dict, torch.nn.ModuleDict({"module": torch.nn.Module()}))


def match_keys(state_dict: Mapping[str, Any], model: Any) -> OrderedDict[str, Any]:
    """Return a copy whose keys and ``_metadata`` are spelled as ``model``'s are.

    ``state_dict`` may have either spelling. Unless clean keys are on, a compiled
    model gets ``_orig_mod.`` where its wrappers are. The values are shared, not copied.
    """
    import torch

    _check(state_dict)
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"Expected an nn.Module, got {type(model).__name__}.")
    return _respelled(state_dict, model)
