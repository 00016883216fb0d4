"""Respell a state dict. This works on any torch, patched or not."""

import functools
import importlib.util
import os
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from torch_passthrough.errors import PassthroughError


@functools.cache
def _rules() -> ModuleType:
    """The patch's own key rules, from our copy of the file."""
    from torch_passthrough.patching.patch import data_root

    path = data_root() / "torch/nn/_clean_keys.py"
    spec = importlib.util.spec_from_file_location(f"{__name__}_rules", path)
    if spec is None or spec.loader is None or not path.is_file():
        raise PassthroughError(f"{path} is missing. Reinstall torch-passthrough.")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _check(state_dict: object) -> None:
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"Expected a state dict, got {type(state_dict).__name__}.")


def clean_keys(state_dict: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """Return a copy without ``_orig_mod.`` in its keys and ``_metadata``.

    The values are shared, not copied. With no model to ask, this also drops the
    name of a real child called ``_orig_mod``. :func:`match_keys` keeps it.
    """
    _check(state_dict)
    strip = _rules().strip

    def rename(names: list[Any]) -> list[Any]:
        return [strip(name) if isinstance(name, str) else name for name in names]

    result: OrderedDict[str, Any] = _rules().renamed(state_dict, rename)
    return result


def _modules(
    module: Any, clean: str = "", own: str = "", above: tuple[int, ...] = ()
) -> Iterator[tuple[str, str, Any]]:
    """Yield each module with its clean prefix and the one that the model uses."""
    if id(module) in above:
        return
    above = (*above, id(module))
    while "dynamo_ctx" in vars(module):  # It is a wrapper.
        module = module._orig_mod
        own += "" if is_active() else "_orig_mod."
    yield clean, own, module
    for name, child in module._modules.items():
        if child is None:
            continue
        yield from _modules(child, f"{clean}{name}.", f"{own}{name}.", above)
        # FSDP and activation checkpointing are in _metadata's paths, but not in keys.
        if name.endswith("_wrapped_module"):
            yield from _modules(child, clean, own, above)


def match_keys(state_dict: Mapping[str, Any], model: Any) -> OrderedDict[str, Any]:
    """Return a copy whose keys and ``_metadata`` are spelled as ``model``'s are.

    ``state_dict`` may have either spelling. On unpatched torch, a compiled model
    gets ``_orig_mod.`` where its wrappers are. The values are shared, not copied.
    """
    import torch

    _check(state_dict)
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"Expected an nn.Module, got {type(model).__name__}.")
    rules = _rules()
    prefixes, wanted = {}, []
    for clean, own, module in _modules(model):
        prefixes[clean] = own
        members = ["", *module._parameters.keys(), *module._buffers.keys()]
        wanted += [clean + member for member in members]

    def respell(name: str) -> str:
        path = max((p for p, _ in rules.steps(name) if p in prefixes), key=len)
        return prefixes[path] + name.removeprefix(path)

    def rename(names: list[Any]) -> list[Any]:
        texts = [name for name in names if isinstance(name, str)]
        new = dict(zip(texts, map(respell, rules.match_to(texts, wanted))))
        return [new.get(name, name) for name in names]

    result: OrderedDict[str, Any] = rules.renamed(state_dict, rename)
    metadata = getattr(result, "_metadata", {})
    for path in list(metadata):  # Unpatched wrappers have entries of their own.
        for start, word in rules.steps(f"{path}."):
            if word == rules.OLD:
                metadata.setdefault(start[:-1], {"version": 1})
    return result


def is_active() -> bool:
    """Whether this process's torch is patched and switched on.

    It does not import torch, so :func:`activate` can still follow it.
    """
    if "torch" in sys.modules:
        rules = sys.modules.get("torch.nn._clean_keys")
        return bool(rules and rules.ENABLED)
    from torch_passthrough.patching.tree import imported_root

    try:
        source = (imported_root() / "torch/nn/modules/module.py").read_bytes()
    except (PassthroughError, FileNotFoundError):
        return False
    switch = os.environ.get("TORCH_COMPILE_CLEAN_KEYS") or "1"
    return b"torch.nn._clean_keys" in source and switch == "1"
