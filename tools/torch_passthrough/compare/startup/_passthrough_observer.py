"""Watch a script's models until its first optimizer step, and record their state."""

from __future__ import annotations

import atexit
import functools
import gc
import itertools
import os
import sys
import threading
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import _passthrough_guard as guard
import _passthrough_savers as savers
from _passthrough_digests import clean_name, digest, saved_tensors
from _passthrough_models import is_wrapper, Models, unwrap
from _passthrough_stop import before_stopping, report, stop

import torch
from torch.nn import Module
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils._python_dispatch import _disable_current_modes


_NAMED_CALLS = 100
# Each of these digests a whole model, and some scripts load layer by layer.
_DESCRIBED_LOADS = 10
# An optimizer that needs no gradients has this many steps, each after a module call.
_STEPS_WITHOUT_GRADIENTS = 10
# These take a step with gradients of zero, to make the optimizer create its state.
_NOT_TRAINING = {"_init_optim_state", "initialize_optimizer_states"}


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _local_ranks() -> int:
    ranks = torch.distributed.get_world_size() if _is_distributed() else 1
    return int(os.environ.get("LOCAL_WORLD_SIZE", ranks))


def _has_no_real_values() -> bool:
    """A backward pass runs checkpointed modules again. Tracing has no values."""
    return (
        torch._C._current_graph_task_id() != -1
        or torch._C._functorch.peek_interpreter_stack() is not None
        or torch.compiler.is_compiling()
        or torch._C._get_tracing_state() is not None
        or torch._guards.active_fake_mode() is not None  # type: ignore[no-untyped-call, unused-ignore]
    )


def _is_called_by_dynamo() -> bool:
    """A script may call a wrapper's forward, and not the wrapper."""
    callers = itertools.islice(traceback.walk_stack(sys._getframe(2)), 5)
    return any(f.f_code.co_filename.endswith("eval_frame.py") for f, _ in callers)


class _Observer:
    def __init__(self) -> None:
        self.rank, self.started = int(os.environ.get("RANK", "0")), time.time()
        self.models = Models()
        self.outputs: dict[str, str] = {}
        self.saved: dict[str, str] = {}
        self.compiled = Counter[str]()
        self.missing: list[str] = []
        self.calls = self.loads = self.saves = 0
        self.calls_at_empty_steps: set[int] = set()
        self.has_wrapper = self.has_gradients = self.is_forked = False
        self.thread = threading.local()
        self.error = ""

    def guarded(self, action: Callable[..., object], *args: object) -> None:
        """A fault of the observer must not be taken for one of the script."""
        try:
            with torch.no_grad(), _disable_current_modes():  # type: ignore[no-untyped-call, unused-ignore]
                action(*args)
        except Exception:
            self.error = self.error or traceback.format_exc()
        if _is_distributed():
            self.rank = torch.distributed.get_rank()

    def after_fork(self) -> None:
        self.is_forked, self.started = True, time.time()

    def after_init(self, module: Module) -> None:
        self.models.know(module)
        self.has_wrapper = self.has_wrapper or is_wrapper(module)
        guard.has_model = True

    def describe_now(self, module: Module) -> None:
        """The model may be gone by the end, and a forked worker ends without notice."""
        self.models.describe(around=module)
        if self.is_forked:
            self.write()

    def after_call(self, module: Any, result: Any) -> None:
        self.calls += 1
        if len(self.outputs) < _NAMED_CALLS:
            name = f"{type(module).__name__} (call {len(self.outputs) + 1})"
        else:
            name = "later calls"
        self.outputs[name] = digest([self.outputs.get(name), result])
        if not self.models.know(module).described:
            if any(
                True for _ in itertools.chain(module.parameters(), module.buffers())
            ):
                self.describe_now(module)

    def call(
        self, run: Callable[..., Any], module: Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if module._forward_hooks or module._forward_pre_hooks:
            self.models.know(unwrap(module)).hooks_ran = True
        if _has_no_real_values():
            return run(module, *args, **kwargs)
        if not is_wrapper(module) and _is_called_by_dynamo():
            self.compiled[type(module).__name__] += 1
        if getattr(self.thread, "is_inside", False):
            return run(module, *args, **kwargs)
        self.thread.is_inside = True
        try:
            result = run(module, *args, **kwargs)
        finally:
            self.thread.is_inside = False
        self.guarded(self.after_call, unwrap(module), result)
        return result

    def load(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = run(*args, **kwargs)
        module = args[0] if args else kwargs["self"]
        self.loads += 1
        self.missing += map(clean_name, result.missing_keys)
        if self.loads <= _DESCRIBED_LOADS:
            self.guarded(self.describe_now, unwrap(module))
            self.models.know(unwrap(module)).described = False  # It may change again.
        return result

    def backward(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.has_gradients = True
        return run(*args, **kwargs)

    def note_saved(self, value: Any) -> None:
        if tensors := dict(saved_tensors(value, f"save {self.saves + 1} ")):
            self.saves += 1
            self.saved.update(tensors)
            if self.is_forked:
                self.write()

    def before_save(self, value: Any, is_file: bool) -> None:
        if is_file or isinstance(value, Mapping):
            self.guarded(self.note_saved, value)
        # With an optimizer of its own kind, the script would train to its end.
        if is_file and self.has_gradients and not self.models.optimizers:
            stop("its first save after a backward pass", _local_ranks())

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if any(caller.name in _NOT_TRAINING for caller in traceback.extract_stack()):
            return
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        if callable(closure):  # Lightning computes the gradients inside the step.
            with torch.enable_grad():
                closure()
        elif all(p.grad is None for p in parameters):
            # Scripts take such steps for a scheduler, and may resume afterwards.
            self.calls_at_empty_steps.add(self.calls)
            if len(self.calls_at_empty_steps) <= _STEPS_WITHOUT_GRADIENTS:
                return
        stop("its first optimizer step", _local_ranks())

    def finish(self, has_stopped: bool) -> None:
        gc.collect()
        self.guarded(self.models.describe)
        if self.models.facts or self.outputs or self.error or has_stopped:
            self.write(has_stopped)

    def write(self, has_stopped: bool = False) -> None:
        rules = getattr(torch.nn, "_clean_keys", None)
        record = {
            "time": self.started,
            "rank": self.rank,
            "has_stopped": has_stopped,
            "active": getattr(rules, "ENABLED", False),
            "error": self.error,
            "models": [model for _, model in sorted(self.models.facts.items())],
            "outputs": self.outputs,
            "calls": self.calls,
            "saved": self.saved,
            "compiled": self.compiled,
            "has_wrapper": self.has_wrapper,
            "missing": self.missing,
        }
        report("json", record)


def _around(owner: Any, name: str, action: Callable[..., Any]) -> None:
    function = getattr(owner, name)

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return action(function, *args, **kwargs)

    setattr(owner, name, wrapped)


def _after(owner: type, name: str, action: Callable[[Any], object]) -> None:
    def run_and_act(run: Any, self: Any, /, *args: Any, **kwargs: Any) -> None:
        run(self, *args, **kwargs)
        action(self)

    _around(owner, name, run_and_act)


def install() -> None:
    observer = _Observer()
    optimizers = observer.models.optimizers
    _after(Module, "__init__", observer.after_init)
    _after(Module, "__setstate__", observer.after_init)  # A copy, such as an average.
    _after(Optimizer, "__init__", lambda o: optimizers.append(weakref.ref(o)))
    # Global forward hooks would make torch.compile warn, and change fast paths.
    _around(Module, "_call_impl", observer.call)
    _around(Module, "load_state_dict", observer.load)
    for name in ("backward", "grad"):
        _around(torch.autograd, name, observer.backward)
    register_optimizer_step_pre_hook(observer.before_step)
    savers.on_save = observer.before_save
    before_stopping.append(lambda: observer.finish(has_stopped=True))
    atexit.register(observer.finish, has_stopped=False)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=observer.after_fork)
