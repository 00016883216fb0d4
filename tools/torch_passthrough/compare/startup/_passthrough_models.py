"""The models and optimizers of a process, and the facts about them to compare."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from _passthrough_digests import describe as describe_setting
from _passthrough_digests import digest

from torch.nn import Module
from torch.optim import Optimizer


Facts = dict[str, dict[str, Any]]
"""For each kind of fact, such as "gradients", a value for each name."""


def is_wrapper(module: Any) -> bool:
    return any(cls.__name__ == "OptimizedModule" for cls in type(module).__mro__)


def unwrap(module: Any) -> Any:
    while is_wrapper(module):
        module = module._orig_mod
    return module


def _children(module: Any) -> Iterator[tuple[str, Any]]:
    for name, child in getattr(module, "_modules", {}).items():
        if child is not None:
            yield name, unwrap(child)


def _walk(module: Any, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Like named_modules(), but with the same names whether the patch is on or off."""
    if id(module) not in seen and hasattr(module, "_parameters"):
        seen.add(id(module))
        yield prefix, module
        for name, child in _children(module):
            step = "" if name.endswith("_wrapped_module") else f"{name}."
            yield from _walk(child, prefix + step, seen)


@dataclass
class _Known:
    reference: weakref.ref[Module]
    number: int
    described: bool = False
    hooks_ran: bool = False


class Models:
    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.modules: dict[int, _Known] = {}
        self.optimizers: list[weakref.ref[Optimizer]] = []
        self.facts: dict[int, tuple[str, Facts]] = {}

    def know(self, module: Module) -> _Known:
        key = id(module)
        if key not in self.modules:
            reference = weakref.ref(module, lambda _: self.modules.pop(key, None))
            self.modules[key] = _Known(reference, next(self.numbers))
        return self.modules[key]

    def outermost(self) -> Iterator[tuple[Any, list[tuple[str, Any]]]]:
        """Yield each model that is in no other, with its modules by prefix."""
        found = (known.reference() for known in list(self.modules.values()))
        alive = [m for m in found if m is not None and not is_wrapper(m)]
        inside = {id(child) for module in alive for _, child in _children(module)}
        seen: set[int] = set()
        # A model whose child refers back to it is inside itself, and so comes last.
        for root in sorted(alive, key=lambda module: id(module) in inside):
            if modules := list(_walk(root, "", seen)):
                yield root, modules

    def describe(self, around: Any = None) -> None:
        """Describe every model, or the one ``around`` a module."""
        options, states = defaultdict(list), defaultdict(list)
        for optimizer in filter(None, (ref() for ref in self.optimizers)):
            for group in getattr(optimizer, "param_groups", ()):
                keys = (k for k in group if k not in ("params", "param_names"))
                settings = {key: describe_setting(group[key]) for key in keys}
                for parameter in group["params"]:
                    options[id(parameter)].append(settings)
                    states[id(parameter)].append(optimizer.state.get(parameter))
        seen: set[int] = set()
        for root, modules in self.outermost():
            if around is not None and not any(m is around for _, m in modules):
                continue
            facts: Facts = defaultdict(dict)
            for prefix, module in modules:
                known = self.know(module)
                known.described = True
                self.facts.pop(known.number, None)  # It may have been outermost once.
                if known.hooks_ran:
                    facts["hooks"][prefix[:-1] or type(root).__name__] = True
                for name, tensor in module._buffers.items():
                    facts["buffers"][prefix + name] = digest(tensor)
                for name, tensor in module._parameters.items():
                    if tensor is None or id(tensor) in seen:
                        continue
                    seen.add(id(tensor))
                    name = prefix + name
                    facts["parameters"][name] = digest(tensor)
                    facts["requires_grad"][name] = tensor.requires_grad
                    facts["gradients"][name] = digest(
                        tensor.grad if tensor.is_leaf else None
                    )
                    facts["options"][name] = options.pop(id(tensor), [])
                    facts["state"][name] = digest(states.pop(id(tensor), []))
            if facts:
                self.facts[self.know(root).number] = (type(root).__name__, facts)
        if options and around is None:  # ZeRO gives its optimizer tensors of its own.
            names = [f"the optimizer's own tensor {i}" for i in range(len(options))]
            self.facts[sys.maxsize] = (
                "optimizer",
                {
                    "options": dict(zip(names, options.values())),
                    "state": dict(zip(names, map(digest, states.values()))),
                },
            )
