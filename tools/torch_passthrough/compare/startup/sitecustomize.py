"""Python runs this first, in every process of a command that ``compare`` started.

It guards and seeds each library as that is imported, and so imports none itself.
"""

from __future__ import annotations

import importlib
import os
import random
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

import _passthrough_guard as guard
import _passthrough_savers as savers
from _passthrough_audit import audit
from _passthrough_locks import guard_fcntl
from _passthrough_stop import report, report_start_and_end


def _observe(torch: Any) -> None:
    report("torch", None)
    torch.manual_seed(0)
    savers.guard_torch(torch)
    importlib.import_module("_passthrough_observer").install()


_AFTER_IMPORT: dict[str, Callable[[Any], object]] = {
    "numpy.random": lambda module: module.seed(0),
    "safetensors": savers.guard_safetensors,
    "safetensors.torch": savers.guard_safetensors_torch,
    "tokenizers": savers.guard_tokenizers,
    "torch": _observe,
    "torch.distributed.checkpoint.state_dict_saver": savers.guard_dcp,
    # Wrappers decide the names. Really compiling would only take time.
    "torch._dynamo": lambda module: module.set_stance("force_eager"),
}


class _AfterImport:
    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, *args: object) -> ModuleSpec | None:
        if name not in _AFTER_IMPORT or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._searching.remove(name)
        if spec is not None and spec.origin:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                _AFTER_IMPORT[name](module)

            loader.exec_module = execute_and_act
        return spec


def _run_the_hidden_sitecustomize() -> None:
    others = [path for path in sys.path if path != os.path.dirname(__file__)]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    report_start_and_end()
    guard.install()
    sys.addaudithook(audit)
    if sys.platform != "win32":
        guard_fcntl(importlib.import_module("fcntl"))
    random.seed(0)
    sys.meta_path.insert(0, _AfterImport())
    _run_the_hidden_sitecustomize()
