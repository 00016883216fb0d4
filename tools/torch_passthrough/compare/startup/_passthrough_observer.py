"""Watch a script's models until its first optimizer step, and record their state."""

from __future__ import annotations

import atexit
import functools
import gc
import itertools
import json
import os
import sys
import threading
import time
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from _passthrough_digests import describe, digest

import torch
from torch.nn import Module
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook


_NAMED_CALLS = 100
# These take a step with no gradients, only to make the optimizer create its state.
_NOT_TRAINING = {"_init_optim_state", "initialize_optimizer_states"}

Facts = dict[str, dict[str, Any]]
"""For each kind of fact, such as "gradients", a value for each name."""


def _unwrap(module: Any) -> Any:
    while "dynamo_ctx" in vars(module):
        module = module._orig_mod
    return module


def _children(module: Any) -> Iterator[tuple[str, Any]]:
    for name, child in getattr(module, "_modules", {}).items():
        if child is not None:
            yield name, _unwrap(child)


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


class _Observer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.rank = int(os.environ.get("RANK", "0"))
        self.numbers = itertools.count()
        self.modules: dict[int, _Known] = {}
        self.optimizers: list[weakref.ref[Optimizer]] = []
        self.models: dict[int, tuple[str, Facts]] = {}
        self.outputs: dict[str, str] = {}
        self.thread = threading.local()
        self.error = ""

    def know(self, module: Module) -> _Known:
        key = id(module)
        if key not in self.modules:
            reference = weakref.ref(module, lambda _: self.modules.pop(key, None))
            self.modules[key] = _Known(reference, next(self.numbers))
        return self.modules[key]

    def guarded(self, action: Callable[..., object], *args: object) -> None:
        """A fault of the observer must not be taken for one of the script."""
        try:
            with torch.no_grad():
                action(*args)
        except Exception:
            self.error = self.error or traceback.format_exc()
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self.rank = torch.distributed.get_rank()

    def outermost(self) -> Iterator[tuple[Any, list[tuple[str, Any]]]]:
        """Yield each model that is in no other, with its modules by prefix."""
        found = (known.reference() for known in list(self.modules.values()))
        alive = [m for m in found if m is not None and "dynamo_ctx" not in vars(m)]
        inside = {id(child) for module in alive for _, child in _children(module)}
        seen: set[int] = set()
        # A model whose child refers back to it is inside itself, and so comes last.
        for root in sorted(alive, key=lambda module: id(module) in inside):
            if modules := list(_walk(root, "", seen)):
                yield root, modules

    def describe_models(self, around: Any = None) -> None:
        """Describe every model, or the one ``around`` a module."""
        options, states = defaultdict(list), defaultdict(list)
        for optimizer in filter(None, (ref() for ref in self.optimizers)):
            for group in getattr(optimizer, "param_groups", ()):
                settings = {k: describe(v) for k, v in group.items()}
                settings.update(params="", param_names="")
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
                self.models.pop(known.number, None)  # It may have been outermost once.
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
                self.models[self.know(root).number] = (type(root).__name__, facts)
        if options and around is None:  # ZeRO gives its optimizer tensors of its own.
            names = [f"the optimizer's own tensor {i}" for i in range(len(options))]
            self.models[sys.maxsize] = (
                "optimizer",
                {
                    "options": dict(zip(names, options.values())),
                    "state": dict(zip(names, map(digest, states.values()))),
                },
            )

    def after_call(self, module: Any, result: Any) -> None:
        if len(self.outputs) < _NAMED_CALLS:
            name = f"{type(module).__name__} (call {len(self.outputs) + 1})"
        else:
            name = "later calls"
        self.outputs[name] = digest([self.outputs.get(name), result])
        # The model may be gone by the time that the script ends.
        if not self.know(module).described:
            if any(
                True for _ in itertools.chain(module.parameters(), module.buffers())
            ):
                self.describe_models(around=module)

    def call(
        self, run: Callable[..., Any], module: Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if module._forward_hooks or module._forward_pre_hooks:
            self.know(_unwrap(module)).hooks_ran = True
        # A backward pass runs checkpointed modules again. Tracing has no values.
        if (
            getattr(self.thread, "is_inside", False)
            or torch._C._current_graph_task_id() != -1
            or torch._C._functorch.peek_interpreter_stack() is not None
            or torch.compiler.is_compiling()
        ):
            return run(module, *args, **kwargs)
        self.thread.is_inside = True
        try:
            result = run(module, *args, **kwargs)
        finally:
            self.thread.is_inside = False
        self.guarded(self.after_call, _unwrap(module), result)
        return result

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if any(caller.name in _NOT_TRAINING for caller in traceback.extract_stack()):
            return
        # Lightning computes the gradients inside the step.
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if callable(closure):
            with torch.enable_grad():
                closure()
        ranks = 1
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            ranks = torch.distributed.get_world_size()
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        (self.folder / f"{os.getpid()}.stopping").touch()
        self.write(waits_for=ranks)
        # `compare` kills the whole command, so that no handler or launcher goes on
        # to save anything. Other ranks may need this one until then.
        time.sleep(3600)
        os._exit(0)

    def write(self, waits_for: int = 0) -> None:
        gc.collect()
        self.guarded(self.describe_models)
        if self.models or self.outputs or self.error or waits_for:
            rules = getattr(torch.nn, "_clean_keys", None)
            record = {
                "pid": os.getpid(),
                "time": time.time(),
                "rank": self.rank,
                "waits_for": waits_for,
                "active": bool(rules and rules.ENABLED),
                "error": self.error,
                "models": [model for _, model in sorted(self.models.items())],
                "outputs": self.outputs,
            }
            partial = self.folder / f"{os.getpid()}.partial"
            partial.write_text(json.dumps(record))
            partial.replace(partial.with_suffix(".json"))


def _after(owner: type, name: str, action: Callable[[Any], object]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> None:
        method(self, *args, **kwargs)
        action(self)

    setattr(owner, name, wrapped)


def install() -> None:
    observer = _Observer(Path(os.environ["TORCH_PASSTHROUGH_OBSERVE"]))
    _after(Module, "__init__", observer.know)
    _after(Module, "__setstate__", observer.know)  # A copy, such as an average.
    _after(Optimizer, "__init__", lambda o: observer.optimizers.append(weakref.ref(o)))
    # Global forward hooks would make torch.compile warn, and change fast paths.
    run = Module._call_impl

    @functools.wraps(run)
    def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        return observer.call(run, module, *args, **kwargs)

    Module._call_impl = call  # type: ignore[method-assign, assignment]
    register_optimizer_step_pre_hook(observer.before_step)
    atexit.register(observer.write)
