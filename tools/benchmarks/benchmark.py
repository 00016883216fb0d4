"""Time the patch and `migrate`, as ratios from one run.

    python tools/benchmarks/benchmark.py [KEYS]

Run it with an unpatched torch installed. The two sides of a ratio take turns, and
the ratio is the median over those pairs.
"""

import ast
import contextlib
import functools
import gc
import io
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import tempfile
import timeit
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


def report(case: str, ours: Job, reference: Job, rounds: int = 60) -> None:
    ratios, sides = [], [ours, reference]
    gc.collect()
    for _ in range(rounds + 1):
        sides.reverse()
        times = {side: timeit.timeit(side, number=1) for side in sides}
        ratios.append(times[ours] / times[reference])
    print(f"{case:62}{statistics.median(ratios[1:]):6.2f}", flush=True)


def layouts() -> dict[str, Any]:
    """Models that share their layers, since where those lie in memory moves a time.

    A load filters a parent's keys once for each child. In one long list of blocks,
    that quadratic cost would hide ours, so they are in stages of ten.
    """
    import torch
    from torch.nn import Linear, Sequential

    def stack(parts: list[Any]) -> Any:
        stages = [Sequential(*parts[i : i + 10]) for i in range(0, len(parts), 10)]
        return stack(stages) if len(stages) > 1 else stages[0]

    wrap = partial(torch.compile, backend="eager")
    blocks = [Sequential(*(Linear(2, 2) for _ in range(5))) for _ in range(KEYS // 10)]
    eager = stack(blocks)
    return {"eager": eager, "root": wrap(eager), "blocks": stack([*map(wrap, blocks)])}


@functools.cache
def stock_class(cls: type) -> type:
    """A subclass that saves and loads with the unpatched methods."""
    file = installed_root() / "torch/nn/modules/module.py"
    stock: dict[str, Any] = {"__name__": "stock", "__package__": "torch.nn.modules"}
    exec(compile(file.read_bytes(), file, "exec"), stock)
    members = vars(stock["Module"]).items()
    return type(
        cls.__name__,
        (cls,),
        {n: m for n, m in members if n.endswith(("state_dict", "extra_state"))},
    )


def as_on_stock(module: Any) -> Any:
    """The same tensors, where a wrapper is only a parent of its module."""
    from torch import nn

    if hasattr(module, "_orig_mod"):
        module = nn.ModuleDict({"_orig_mod": module._orig_mod})
    twin: Any = object.__new__(stock_class(module.__class__))
    children = {name: as_on_stock(child) for name, child in module._modules.items()}
    vars(twin).update(vars(module), _modules=children)
    return twin


def loads(mode: str) -> None:
    models = layouts()
    saved = {name: as_on_stock(m).state_dict() for name, m in layouts().items()}
    for name, model in models.items():
        # In mode 1, the dict that fits is the eager one.
        like = name if mode == "load" else "eager"
        twin = as_on_stock(models[like])
        fitting = partial(twin.load_state_dict, saved[like])
        for source, state in saved.items():
            if mode == "1" or source == name or "eager" in (source, name):
                case = f"mode {mode}, keys of {source} into {name} / stock"
                report(case, partial(model.load_state_dict, state), fitting)
        if mode == "1":
            own = partial(model.load_state_dict, layouts()[name].state_dict())
            report(f"mode 1, its own state_dict() into {name} / stock", own, fitting)
            report(f"mode 1, save {name} / stock", model.state_dict, twin.state_dict)


def calls() -> None:
    import torch
    from torch.nn.utils import prune

    source = (installed_root() / "torch/_dynamo/eval_frame.py").read_text()
    (node,) = (n for n in ast.parse(source).body if getattr(n, "name", "") == WRAPPER)
    stock = dict(vars(torch._dynamo.eval_frame))
    exec("from __future__ import annotations\n" + ast.unparse(node), stock)
    x = torch.ones(2)
    apply: Any = prune.l1_unstructured
    pruned = apply(torch.nn.Linear(2, 2), "weight", 0.5)
    for name, layer in (
        ("a tiny layer", torch.nn.Linear(2, 2)),
        ("a pruned one", pruned),
    ):
        wrapper: Any = torch.compile(layer, backend="eager")
        pair = wrapper, stock[WRAPPER](layer, wrapper.dynamo_ctx)
        ours, theirs = (lambda f=f: [f(x) for _ in range(200)] for f in pair)
        report(f"mode 1, call of {name} / stock", ours, theirs)


def files_and_lookups() -> None:
    import torch

    def load(data: bytes, from_file: Any) -> Any:
        sources.from_file = from_file
        return torch.load(io.BytesIO(data))

    def dumps(state: Any) -> bytes:
        torch.save(state, file := io.BytesIO())
        return file.getvalue()

    sources: Any = sys.modules["torch.nn._compiled.lookup_sources"]
    patched = sources.from_file
    for name in ("eager", "root"):
        data = dumps(as_on_stock(layouts()[name]).state_dict())
        ours, theirs = (partial(load, data, f) for f in (patched, lambda x, _: x))
        report(f"mode 1, torch.load of the keys of {name} / stock", ours, theirs, 30)

    def lookups(size: int) -> Job:
        old = load(dumps({f"_orig_mod.{i}.w": i for i in range(size)}), patched)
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
        report(f"migrate 1 GB of {path.suffix} / a copy", ours, copy, 6)

    def load_and_save(source: Path, target: Path) -> None:
        torch.save(torch.load(source), target)

    small = {f"_orig_mod.{i}.w": torch.ones(4) for i in range(20_000)}
    torch.save(small, path := folder / "small.pt")
    ours, theirs = (
        partial(convert, path, f) for f in (commands.convert, load_and_save)
    )
    report("migrate 20,000 small tensors / torch.load and torch.save", ours, theirs, 4)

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
    report("migrate --check of DCP metadata / pickle.loads", check, unpickle, 3)


def main() -> None:
    if mode := os.environ.get("TORCH_COMPILE_CLEAN_KEYS"):
        loads(mode)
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
    report("import torch under `run` / stock", ours, theirs, 10)
    with tempfile.TemporaryDirectory() as scratch:
        migrate(Path(scratch))
        dcp_metadata(Path(scratch, "dcp"))


if __name__ == "__main__":
    main()
