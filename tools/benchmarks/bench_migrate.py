"""Time `migrate` against a plain copy and a load-rename-save script.

    python tools/benchmarks/bench_migrate.py [--folder DIR] [--huge]

Every side ends by flushing the file and its folder. Each runs in a new process, and
is timed after its imports. The source is in the page cache. Figures are medians.
"""

import argparse
import contextlib
import io
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch_passthrough.files import sync_folder


FORMATS = ["zip", "legacy", "safetensors"]
TENSORS = 300


def save(state: dict[str, Any], path: Path) -> None:
    import safetensors.torch

    import torch

    if path.suffix == ".safetensors":
        safetensors.torch.save_file(state, path)
    else:
        torch.save(state, path, _use_new_zipfile_serialization=path.suffix == ".zip")


def make(path: Path, megabytes: int) -> None:
    """Half of the file is one tensor, which must not have to fit in memory."""
    import torch

    half = megabytes * 10**6 // 8
    sizes = [half, *[half // TENSORS] * (TENSORS - 1)]
    save({f"_orig_mod.layers.{i}.w": torch.rand(n) for i, n in enumerate(sizes)}, path)


def prepare(method: str) -> Callable[[Path, Path], object]:
    if method == "copy":
        return shutil.copyfile
    if method in ("migrate", "check"):
        import filelock  # noqa: F401  # migrate imports it late.

        from torch_passthrough.migrate.commands import check, convert

        return convert if method == "migrate" else lambda path, _: check([path], print)
    import safetensors.torch

    import torch

    def script(source: Path, target: Path) -> None:
        is_safe = source.suffix == ".safetensors"
        state = safetensors.torch.load_file(source) if is_safe else torch.load(source)
        save({k.replace("_orig_mod.", ""): v for k, v in state.items()}, target)

    return script


def child(method: str, source: Path) -> None:
    action, target = prepare(method), source.with_stem("converted")
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        action(source, target)
    if target.is_file():
        with open(target, "rb+") as file:
            os.fsync(file.fileno())
    sync_folder(target.parent)
    seconds = time.perf_counter() - start
    shutil.rmtree(target) if target.is_dir() else target.unlink(missing_ok=True)
    os.sync()
    # Unlike ru_maxrss, this does not start from the parent's peak.
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    print(seconds, int(peak) / 1000)


def measure(method: str, source: Path) -> tuple[float, float]:
    command = [sys.executable, __file__, "--child", method, str(source)]
    seconds, megabytes = map(float, subprocess.check_output(command).split())
    return seconds, megabytes


def compare(path: Path, megabytes: int, rounds: int) -> None:
    make(path, 0)
    _, floor = measure("migrate", path)
    make(path, megabytes)
    os.sync()
    # A disk's speed depends on what it did last, so the order changes each round.
    orders = itertools.cycle(itertools.permutations(["copy", "migrate", "script"]))
    runs = [
        {method: measure(method, path) for method in order}
        for order in itertools.islice(orders, rounds)
    ]
    copy, script = (
        statistics.median(run["migrate"][0] / run[other][0] for run in runs)
        for other in ("copy", "script")
    )
    extra = max(run["migrate"][1] for run in runs) - floor
    print(
        f"{path.suffix[1:]:12}{megabytes:6}{copy:9.2f}{script:10.2f}{extra:10.1f}",
        flush=True,
    )
    path.unlink()


def check_huge(path: Path) -> None:
    """One tensor is over 4 GiB, and others lie beyond it."""
    import safetensors.torch

    import torch
    from torch.utils.serialization import config
    from torch_passthrough.migrate.commands import convert_in_place

    sizes = [5, 2**29 + 1, 0, 3, 1000]
    state = {f"t{i}": torch.arange(size) + i for i, size in enumerate(sizes)}
    save({f"_orig_mod.{key}": value for key, value in state.items()}, path)
    with contextlib.redirect_stdout(io.StringIO()):
        convert_in_place(path)
    config.load.calculate_storage_offsets = True
    is_safe = path.suffix == ".safetensors"
    new = safetensors.torch.load_file(path) if is_safe else torch.load(path, mmap=True)
    if new.keys() != state.keys() or not all(new[k].equal(state[k]) for k in state):
        sys.exit(f"{path.suffix[1:]}: wrong tensors")
    print(
        f"{path.suffix[1:]}: {path.stat().st_size / 2**30:.4f} GiB converted correctly"
    )
    path.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="a folder on the disk to measure")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument(
        "--huge", action="store_true", help="only check files over 4 GiB"
    )
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        child(args.child[0], Path(args.child[1]))
        return
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        paths = [Path(folder, f"model.{kind}") for kind in FORMATS]
        if args.huge:
            for path in paths:
                check_huge(path)
            return
        print(f"{'format':12}{'MB':>6}{'/ copy':>9}{'/ script':>10}{'extra MB':>10}")
        for megabytes in args.megabytes:
            for path in paths:
                compare(path, megabytes, args.rounds)


if __name__ == "__main__":
    main()
