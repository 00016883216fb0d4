"""Time the patch and `migrate`, as ratios from one run.

    python tools/benchmarks/benchmark.py [KEYS]

Run it with an unpatched torch installed. The two sides of a ratio take turns, and
the ratio is the median over those rounds.
"""

import ast
import contextlib
import functools
import gc
import importlib
import io
import itertools
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch_passthrough.migrate import commands
from torch_passthrough.patching import overlay
from torch_passthrough.patching.tree import installed_root


KEYS = int(sys.argv[1]) if sys.argv[1:] else 1_000
WRAPPER = "OptimizedModule"
Job = Callable[[], object]


def ratios(ours: Job, reference: Job, rounds: int) -> list[float]:
    """In each round, each side runs once after itself and once after the other."""
    result = []
    gc.collect()
    for _ in range(rounds + 1):
        order = (ours, reference, reference, ours)
        a, b, c, d = (timeit.timeit(job, number=1) for job in order)
        result.append((a + d) / (b + c))
    return result[1:]


def show(case: str, values: list[float]) -> None:
    print(f"{case:68}{statistics.median(values):6.2f}", flush=True)


def report(case: str, ours: Job, reference: Job, rounds: int = 30) -> None:
    show(case, ratios(ours, reference, rounds))


def layouts(has_norms: bool = False) -> dict[str, Any]:
    """Models that share their layers, since where those lie in memory moves a time.

    A load filters a parent's keys once for each child. In one long list of blocks,
    that quadratic cost would hide ours, so they are in stages of ten.
    """
    import torch
    from torch.nn import BatchNorm1d, Linear, Sequential

    def stack(parts: list[Any]) -> Any:
        stages = [Sequential(*parts[i : i + 10]) for i in range(0, len(parts), 10)]
        return stack(stages) if len(stages) > 1 else stages[0]

    wrap = partial(torch.compile, backend="eager")
    blocks = [Sequential(*(Linear(2, 2) for _ in range(5))) for _ in range(KEYS // 10)]
    if has_norms:  # It overrides _load_from_state_dict, and has a version.
        blocks = [block.append(BatchNorm1d(2)) for block in blocks]
    eager = stack(blocks)
    return {"eager": eager, "root": wrap(eager), "blocks": stack([*map(wrap, blocks)])}


@functools.cache
def stock_module_class() -> Any:
    """``nn.Module``, from the unpatched file."""
    file = installed_root() / "torch/nn/modules/module.py"
    stock: dict[str, Any] = {"__name__": "stock", "__package__": "torch.nn.modules"}
    exec(compile(file.read_bytes(), file, "exec"), stock)
    return stock["Module"]


@functools.cache
def with_methods(cls: type, base: type) -> type:
    """A subclass that saves and loads with the methods of ``base``."""
    from torch.nn import Module

    members = vars(base).items()
    methods = {n: m for n, m in members if n.endswith(("state_dict", "extra_state"))}
    # They come after ``cls``, so that its overrides stay, and call them by super().
    return type(cls.__name__, (cls, type("Methods", (Module,), methods)), {})


def rebuilt(module: Any, is_stock: bool) -> Any:
    """The same tensors in new modules. On stock, a wrapper is only a parent.

    Both sides of a ratio are built this way, since that alone moves a time.
    """
    import torch

    if hasattr(module, "_orig_mod") and not is_stock:
        return torch.compile(rebuilt(module._orig_mod, is_stock), backend="eager")
    if hasattr(module, "_orig_mod"):
        module = torch.nn.ModuleDict({"_orig_mod": module._orig_mod})
    base = stock_module_class() if is_stock else torch.nn.Module
    twin: Any = object.__new__(with_methods(module.__class__, base))
    children = {name: rebuilt(m, is_stock) for name, m in module._modules.items()}
    vars(twin).update(vars(module), _modules=children)
    return twin


def as_on_stock(module: Any) -> Any:
    return rebuilt(module, is_stock=True)


def loads(mode: str, has_norms: bool) -> None:
    """Where a model lies in memory moves a time, so each is built several times."""
    models, sources = layouts(has_norms), layouts(has_norms)
    own = {name: model.state_dict() for name, model in sources.items()}
    saved = {name: as_on_stock(model).state_dict() for name, model in sources.items()}
    results: dict[str, list[float]] = defaultdict(list)
    for name, repeat in itertools.product(models, range(8)):
        # In mode 1, the dict that fits is the eager one.
        like = name if mode == "load" else "eager"
        sides = [(name, False), (like, True)]
        built = {s: rebuilt(models[n], s) for n, s in sides[:: -1 if repeat % 2 else 1]}
        model, twin = built[False], built[True]
        states = {
            f"keys of {source}": state
            for source, state in saved.items()
            if mode == "1" or source == name or "eager" in (source, name)
        }
        if mode == "1":
            states["its own state_dict()"] = own[name]
            results[f"save {name}"] += ratios(model.state_dict, twin.state_dict, 15)
        fitting = partial(twin.load_state_dict, saved[like])
        for case, state in states.items():
            load = partial(model.load_state_dict, state)
            results[f"{case} into {name}"] += ratios(load, fitting, 5)
    for case, values in results.items():
        show(f"mode {mode}, {case}{' with BatchNorm' * has_norms} / stock", values)


def calls() -> None:
    import torch
    from torch.nn import Linear
    from torch.nn.utils import prune

    source = (installed_root() / "torch/_dynamo/eval_frame.py").read_text()
    (node,) = (n for n in ast.parse(source).body if getattr(n, "name", "") == WRAPPER)
    stock = dict(vars(torch._dynamo.eval_frame))
    exec("from __future__ import annotations\n" + ast.unparse(node), stock)
    x = torch.ones(2)

    class Block(Linear):
        """Dynamo starts at the ``forward`` of a user's class, and not at its call."""

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return super().forward(x)

    def compare(case: str, ours: Any, theirs: Any) -> None:
        torch._dynamo.reset()
        jobs = (lambda f=f: [f(x) for _ in range(100)] for f in (ours, theirs))
        report(f"mode 1, call of {case} / stock", next(jobs), next(jobs), 150)

    def wrappers(layer: Any, twin: Any) -> tuple[Any, Any]:
        wrapper: Any = torch.compile(layer, backend="eager")
        return wrapper, stock[WRAPPER](twin, wrapper.dynamo_ctx)

    def pruned(layer: Any) -> Any:
        apply: Any = prune.l1_unstructured
        return apply(layer, "weight", 0.5)

    layer = Linear(2, 2)
    compare("a tiny layer", *wrappers(layer, layer))
    compare("a pruned one", *wrappers(pruned(layer), layer))
    for name, cls in (("a layer", Linear), ("a user's block", Block)):
        pair = wrappers(cls(2, 2), cls(2, 2))
        for wrapper in pair:
            wrapper.register_forward_hook(lambda *args: None)
        compare(f"{name} with a hook on its wrapper", *pair)

    # Two classes of one depth, which differ only in this method.
    ours, theirs = (
        type("Hooked", (Linear,), {"_call_impl": base._call_impl})(2, 2)
        for base in (torch.nn.Module, stock_module_class())
    )
    ours.register_forward_hook(lambda *args: None)
    vars(theirs).update(vars(ours))
    compare("an eager layer with a hook", ours, theirs)


def files_and_lookups() -> None:
    import torch

    def load(data: bytes, from_file: Any) -> Any:
        sources.with_clean_names = from_file
        return torch.load(io.BytesIO(data))

    def dumps(state: Any) -> bytes:
        torch.save(state, file := io.BytesIO())
        return file.getvalue()

    sources: Any = importlib.import_module("torch.nn._compiled.lookups.from_file")
    patched = sources.with_clean_names
    for name in ("eager", "root"):
        data = dumps(as_on_stock(layouts()[name]).state_dict())
        ours, theirs = (partial(load, data, f) for f in (patched, lambda x, _: x))
        report(f"mode 1, torch.load of the keys of {name} / stock", ours, theirs, 15)

    def lookups(size: int) -> Job:
        keys = (f"_orig_mod.{i}.w" for i in range(size))
        old = load(dumps(dict.fromkeys(keys, torch.ones(1))), patched)
        names = [f"{i % size}.w" for i in range(50_000)]
        return lambda: [old[name] for name in names]

    report(
        "mode 1, a lookup among 50,000 keys / among 500",
        lookups(50_000),
        lookups(500),
        5,
    )


def migrate(folder: Path) -> None:
    import safetensors.torch

    import torch

    def convert(source: Path, action: Callable[[Path, Path], object]) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            action(source, target := folder / "converted")
        os.sync()
        shutil.rmtree(target) if target.is_dir() else target.unlink()

    sizes = [125_000_000, *[417_000] * 299]  # 1 GB, half of it in one tensor.
    state = {f"_orig_mod.layers.{i}.w": torch.rand(n) for i, n in enumerate(sizes)}
    torch.save(state, folder / "m.pt")
    safetensors.torch.save_file(state, folder / "m.safetensors")
    os.sync()
    for path in sorted(folder.iterdir()):
        ours, copy = (
            partial(convert, path, f) for f in (commands.convert, shutil.copy)
        )
        report(f"migrate 1 GB of {path.suffix} / a copy", ours, copy, 3)

    def load_and_save(source: Path, target: Path) -> None:
        torch.save(torch.load(source), target)

    small = {f"_orig_mod.{i}.w": torch.ones(4) for i in range(20_000)}
    torch.save(small, path := folder / "small.pt")
    ours, theirs = (
        partial(convert, path, f) for f in (commands.convert, load_and_save)
    )
    report("migrate 20,000 small tensors / torch.load and torch.save", ours, theirs, 2)

    def in_place(source: Path, target: Path) -> None:
        commands.convert_in_place(shutil.copytree(source, target))

    jobs = []
    for count in (4_000, 400):
        (many := folder / str(count)).mkdir()
        for i in range(count):
            torch.save({"_orig_mod.w": torch.ones(1)}, many / f"{i}.pt")
        jobs.append(partial(convert, many, in_place))
    report("migrate --in-place of 4,000 files / of 400", jobs[0], jobs[1], 1)


def dcp_metadata(folder: Path) -> None:
    import torch
    from torch.distributed.checkpoint.state_dict_saver import save

    state = {f"_orig_mod.{i}.w": torch.ones(1) for i in range(7_200)}
    save(state, checkpoint_id=folder, no_dist=True)

    def check() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            commands.check([folder], print)

    unpickle = partial(pickle.loads, (folder / ".metadata").read_bytes())
    report("migrate --check of DCP metadata / pickle.loads", check, unpickle, 2)


def main() -> None:
    if mode := os.environ.get("TORCH_COMPILE_CLEAN_KEYS"):
        loads(mode, has_norms=False)
        loads(mode, has_norms=True)
        if mode == "1":
            calls()
            files_and_lookups()
        return
    if (folder := overlay.for_installed_torch()) is None:
        sys.exit("The installed torch is patched. Use `torch-passthrough revert`.")
    patched = {**os.environ, "PYTHONPATH": overlay.python_path(folder)}
    for mode in ("load", "1"):
        env = {**patched, "TORCH_COMPILE_CLEAN_KEYS": mode}
        subprocess.run([sys.executable, *sys.argv], env=env, check=True)
    python = [sys.executable, "-c", "import torch"]
    run = [sys.executable, "-m", "torch_passthrough", "run", "--", *python]
    ours, theirs = (
        partial(subprocess.run, words, check=True) for words in (run, python)
    )
    report("import torch under `run` / stock", ours, theirs, 5)
    with tempfile.TemporaryDirectory() as scratch:
        migrate(Path(scratch))
        dcp_metadata(Path(scratch, "dcp"))


if __name__ == "__main__":
    main()
