"""Watch a script's models until its first optimizer step or save, and record them."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import multiprocessing
import os
import sys
import threading
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import _passthrough_savers as savers
from _passthrough_digests import clean_name, digest, has_weights, saved_tensors
from _passthrough_models import is_wrapper, Models, unwrap
from _passthrough_stop import (
    before_exit,
    before_stopping,
    report,
    RUN,
    stop,
    write_json,
)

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
_UNTIL_SAVE = os.path.exists(os.path.join(RUN, "until-save"))
_HAS_SAVED = os.path.join(RUN, "has-saved")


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
        self.has_stepped = self.has_saved = False
        self.has_unseen = False
        """Whether there are parameters that have not been described."""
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
        self.is_forked, self.has_unseen, self.started = True, False, time.time()

    def after_init(self, module: Module) -> None:
        self.models.know(module)
        self.has_wrapper = self.has_wrapper or is_wrapper(module)
        if vars(module).get("_parameters"):
            self.after_new_parameter(module)

    def after_new_parameter(self, module: Module) -> None:
        if not self.has_unseen and not self.has_stepped:
            self.has_unseen = True
            self.write()

    def describe_now(self, module: Module) -> None:
        """The model may be gone by the end, and a worker ends without notice."""
        if not self.has_stepped:
            self.models.describe(around=module)
            self.has_unseen = False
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
        if self.has_stepped or _has_no_real_values():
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
            # A save before the first step is not the one that `--until save` asks for.
            is_early = self.has_optimizer() and not self.has_stepped
            self.has_saved = self.has_saved or (has_weights(value) and not is_early)
            self.write()

    def has_optimizer(self) -> bool:
        return bool(self.models.optimizers)

    @contextlib.contextmanager
    def around_save(self, value: Any, is_file: bool) -> Iterator[None]:
        saves = self.saves
        if is_file or isinstance(value, Mapping):
            self.guarded(self.note_saved, value)
        yield
        if self.has_stepped:
            if self.saves > saves and self.has_saved:
                write_json(_HAS_SAVED, None)
                # Ranks that save nothing would wait for this one. All stop at a step.
                if _local_ranks() == 1:
                    stop("the end of its first save")
        # With an optimizer of its own kind, the script would train to its end.
        elif is_file and self.has_gradients and not self.has_optimizer():
            stop("its first save after a backward pass", _local_ranks())

    def at_first_step(self) -> None:
        if not _UNTIL_SAVE:
            stop("its first optimizer step", _local_ranks())
        self.finish(has_stopped=False)
        self.has_stepped, self.has_saved = True, False

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if self.has_stepped and os.path.exists(_HAS_SAVED):
            stop("the end of its first save", _local_ranks())
        if self.has_stepped:
            return None
        if any(caller.name in _NOT_TRAINING for caller in traceback.extract_stack()):
            return None
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if callable(closure):  # Lightning computes the gradients inside the step.

            def observed_closure() -> Any:
                loss = closure()
                if not self.has_stepped:
                    self.at_first_step()
                return loss

            if "closure" in kwargs:
                return args, {**kwargs, "closure": observed_closure}
            return (args[0], observed_closure, *args[2:]), kwargs
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        if all(p.grad is None for p in parameters):
            # Scripts take such steps for a scheduler, and may resume afterwards.
            self.calls_at_empty_steps.add(self.calls)
            if len(self.calls_at_empty_steps) <= _STEPS_WITHOUT_GRADIENTS:
                return None
        self.at_first_step()
        return None

    def finish(self, has_stopped: bool) -> None:
        """Models are compared at the first step, before noise has reached them."""
        if not self.has_stepped:
            gc.collect()
            self.guarded(self.models.describe)
            self.has_unseen = False
        if self.models.facts or self.outputs or self.error or has_stopped:
            self.write(has_stopped)

    def at_exit(self) -> None:
        if self.has_unseen or not self.is_forked:  # A fork's other models are copies.
            self.finish(has_stopped=False)

    def write(self, has_stopped: bool = False) -> None:
        # How far such a worker gets is chance. What it makes shows in the outputs.
        if torch.utils.data.get_worker_info() is not None:
            return
        rules = getattr(torch.nn, "_clean_keys", None)
        record = {
            "time": self.started,
            "rank": self.rank,
            "has_stopped": has_stopped,
            "mode": getattr(rules, "MODE", str(int(getattr(rules, "ENABLED", 0)))),
            "is_worker": multiprocessing.parent_process() is not None,
            "has_unseen": self.has_unseen,
            "has_saved": self.has_saved,
            "loads": self.loads,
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
    _after(Module, "register_parameter", observer.after_new_parameter)
    _after(Optimizer, "__init__", lambda o: optimizers.append(weakref.ref(o)))
    # Global forward hooks would make torch.compile warn, and change fast paths.
    _around(Module, "_call_impl", observer.call)
    _around(Module, "load_state_dict", observer.load)
    for name in ("backward", "grad"):
        _around(torch.autograd, name, observer.backward)
    register_optimizer_step_pre_hook(observer.before_step)
    savers.around_save = observer.around_save
    before_stopping.append(lambda: observer.finish(has_stopped=True))
    before_exit.append(observer.at_exit)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=observer.after_fork)
