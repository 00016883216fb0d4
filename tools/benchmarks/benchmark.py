"""Time the patch and `migrate`, as ratios from one run.

    python tools/benchmarks/benchmark.py [KEYS]

Run it with an unpatched torch installed. The two sides of a ratio take turns, and
the ratio is the median over those pairs.
"""

import contextlib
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


def as_on_stock(module: Any) -> Any:
    """The same layers, in which a wrapper is only a parent of its module."""
    from torch import nn

    if hasattr(module, "_orig_mod"):
        return nn.ModuleDict({"_orig_mod": module._orig_mod})
    if isinstance(module[0], nn.Linear):
        return module
    return nn.Sequential(*map(as_on_stock, module))


def in_mode(mode: str) -> None:
    file = installed_root() / "torch/nn/modules/module.py"
    stock: dict[str, Any] = {"__name__": "stock", "__package__": "torch.nn.modules"}
    exec(compile(file.read_bytes(), file, "exec"), stock)
    models = layouts()
    saved = {name: as_on_stock(m).state_dict() for name, m in layouts().items()}
    for name, model in models.items():
        # In mode 1, the dict that fits is the eager one.
        like = name if mode == "load" else "eager"
        twin = as_on_stock(models[like])
        fitting = partial(stock["Module"].load_state_dict, twin, saved[like])
        for source, state in saved.items():
            if mode == "1" or source == name or "eager" in (source, name):
                case = f"mode {mode}, keys of {source} into {name} / stock"
                report(case, partial(model.load_state_dict, state), fitting)
        if mode == "1":
            theirs = partial(stock["Module"].state_dict, twin)
            report(f"mode 1, save {name} / stock", model.state_dict, theirs)


def forward_and_torch_load() -> None:
    import torch

    # Each mode needs its own process, so the function is their common measure.
    layer, x = torch.nn.Linear(2, 2), torch.ones(2)
    wrapper = torch.compile(layer, backend="eager")
    function = torch.compile(lambda x: layer(x), backend="eager")
    ours, theirs = (lambda f=f: [f(x) for _ in range(200)] for f in (wrapper, function))
    mode = os.environ["TORCH_COMPILE_CLEAN_KEYS"]
    report(f"mode {mode}, call of a wrapper / of a compiled function", ours, theirs)
    if mode == "1":
        notices: Any = sys.modules["torch.nn._old_key_notices"]
        notices.log.disabled = True
        torch.save(as_on_stock(layouts()["root"]).state_dict(), file := io.BytesIO())

        def load(has_noticed: bool) -> None:
            notices._has_noticed_file = has_noticed
            torch.load(io.BytesIO(file.getvalue()))

        searching, plain = partial(load, False), partial(load, True)
        report("torch.load / without its search for old keys", searching, plain, 20)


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
        if mode != "0":
            in_mode(mode)
        forward_and_torch_load()
        return
    if (folder := overlay.for_installed_torch()) is None:
        sys.exit("The installed torch is patched. Use `torch-passthrough revert`.")
    patched = {**os.environ, "PYTHONPATH": overlay.python_path(folder)}
    for mode in ("load", "1", "0"):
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
