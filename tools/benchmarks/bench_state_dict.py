"""Time saving and loading, as ratios from one run.

    python tools/benchmarks/bench_state_dict.py

Run it with an unpatched torch installed; it builds the overlay itself. The two
sides of a ratio take turns. The ratio is the median over those pairs.
"""

import argparse
import contextlib
import gc
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch_passthrough.patching import overlay
from torch_passthrough.patching.tree import installed_root


Timer = Callable[[], float]
KEYS_PER_BLOCK = 10


def build(keys: int, layout: str = "eager") -> tuple[Any, Any]:
    """A model of tiny blocks, in stages of ten, and its eager twin.

    The two share their layers, since where those lie in memory moves a time by
    several percent.

    Loading filters all of a parent's keys once for each child. With one long list
    of blocks, that quadratic cost would hide ours.
    """
    import torch
    from torch import nn

    def stack(modules: list[Any]) -> Any:
        stages = [
            nn.Sequential(*modules[i : i + 10]) for i in range(0, len(modules), 10)
        ]
        return stack(stages) if len(stages) > 1 else stages[0]

    blocks = [
        nn.Sequential(*(nn.Linear(2, 2) for _ in range(KEYS_PER_BLOCK // 2)))
        for _ in range(keys // KEYS_PER_BLOCK)
    ]
    twin = stack(blocks)
    if layout == "blocks":
        return stack([torch.compile(b, backend="eager") for b in blocks]), twin
    return torch.compile(twin, backend="eager") if layout == "root" else twin, twin


def timer(function: Callable[..., object], *args: object) -> Timer:
    def run() -> float:
        start = time.perf_counter()
        function(*args)
        return time.perf_counter() - start

    return run


def ratio(ours: Timer, reference: Timer, rounds: int) -> float:
    pairs = []
    for i in range(rounds + 1):
        times = {side: side() for side in (ours, reference)[:: -1 if i % 2 else 1]}
        pairs.append(times[ours] / times[reference])
    return statistics.median(pairs[1:])


def serve(keys: int) -> None:
    """Time compiled forward passes, once for each line read."""
    import torch

    model, _ = build(keys)
    # Compiling thousands of layers takes minutes and would hide the wrapper.
    first = next(m for m in model.modules() if isinstance(m, torch.nn.Linear))
    model.forward = lambda x: first(x)
    compiled, x = torch.compile(model, backend="eager"), torch.ones(2)
    run = timer(lambda: [compiled(x).shape for _ in range(200)])
    gc.disable()
    for _ in sys.stdin:
        print(run(), flush=True)


@contextlib.contextmanager
def worker(env: dict[str, str], keys: int) -> Iterator[Timer]:
    command = [sys.executable, __file__, "--serve", "--keys", str(keys)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe) as process:
        streams: Any = process

        def run() -> float:
            streams.stdin.write(b"\n")
            streams.stdin.flush()
            return float(streams.stdout.readline())

        yield run


def old_checkpoint(model: Any) -> Any:
    """What stock torch saves, where a wrapper has its module as a child."""
    from torch import nn

    def as_on_stock(module: Any) -> Any:
        if hasattr(module, "_orig_mod"):
            return nn.ModuleDict({"_orig_mod": as_on_stock(module._orig_mod)})
        if isinstance(module, nn.Sequential):
            return nn.Sequential(*map(as_on_stock, module))
        return module

    return as_on_stock(model).state_dict()


def load_stripped(model: Any, old: dict[str, Any]) -> None:
    model.load_state_dict({k.replace("_orig_mod.", ""): v for k, v in old.items()})


def against_twin(keys: int, rounds: int) -> Iterator[tuple[str, float, float]]:
    for layout, limit, old_limit in (("root", 1.03, 1.15), ("blocks", 1.15, 1.25)):
        (model, twin), (source, _) = build(keys, layout), build(keys, layout)
        clean, old = source.state_dict(), old_checkpoint(source)
        gc.collect()
        save = ratio(timer(model.state_dict), timer(twin.state_dict), rounds)
        yield f"save, {layout} compiled / eager twin", save, limit
        loads = [timer(m.load_state_dict, clean) for m in (model, twin)]
        yield (
            f"load, {layout} compiled / eager twin",
            ratio(loads[0], loads[1], rounds),
            limit,
        )
        ours, by_hand = (
            timer(model.load_state_dict, old),
            timer(load_stripped, twin, old),
        )
        yield (
            f"load old keys, {layout} / by hand",
            ratio(ours, by_hand, rounds),
            old_limit,
        )


def stock_load() -> Any:
    """Stock's load_state_dict, to run in this process on the same layers."""
    file = installed_root() / "torch/nn/modules/module.py"
    stock: dict[str, Any] = {"__name__": "stock", "__package__": "torch.nn.modules"}
    exec(compile(file.read_bytes(), file, "exec"), stock)
    return stock["Module"].load_state_dict


def load_against_stock(keys: int, rounds: int) -> float:
    model, state = build(keys)[0], build(keys)[0].state_dict()
    theirs = timer(stock_load(), model, state)
    return ratio(timer(model.load_state_dict, state), theirs, rounds)


def without_our_hooks(module: Any) -> Any:
    """The same layers, in wrappers that are as stock torch makes them."""
    import torch

    if hasattr(module, "_orig_mod"):
        wrapper: Any = torch.compile(module._orig_mod, backend="eager")
        wrapper._load_state_dict_pre_hooks.clear()
        return wrapper
    return torch.nn.Sequential(*map(without_our_hooks, module))


def in_load_mode(keys: int, rounds: int) -> Iterator[tuple[str, float, float]]:
    """Each is compared with stock's load of a dict that fits."""
    yield "no wrapper", load_against_stock(keys, rounds), 1.02
    for layout in ("root", "blocks"):
        model, twin = build(keys, layout)
        old, clean = (source.state_dict() for source in build(keys, layout))
        for case, target, reference, given, fitting, limit in (
            ("dict that fits", model, without_our_hooks(model), old, old, 1.05),
            ("clean keys", model, without_our_hooks(model), clean, old, 1.25),
            ("old keys, eager model", twin, twin, old, clean, 1.25),
        ):
            gc.collect()
            ours = timer(target.load_state_dict, given)
            theirs = timer(stock_load(), reference, fitting)
            yield f"{case}, {layout}", ratio(ours, theirs, rounds), limit


def notice_cost(keys: int, rounds: int) -> Iterator[tuple[str, float]]:
    """Time torch.load as it first runs, against when the notice has been given."""
    import io
    import logging

    import torch

    notices: Any = sys.modules["torch.nn._old_key_notices"]
    notices.log.setLevel(logging.ERROR)
    model = build(keys, "root")[0]
    clean, history = model.state_dict(), [i / 3 for i in range(100 * keys)]
    floats = [i / 3 for i in range(2_000_000)]
    for case, value, zipped in (
        ("clean keys", clean, True),
        ("old keys", old_checkpoint(model), True),
        ("clean keys and floats", {**clean, "losses": history}, True),
        ("clean keys, pre-1.6", clean, False),
        ("2M floats, old keys", {"losses": floats, "model": {"_orig_mod.w": 1}}, True),
        ("2M floats, pre-1.6", floats, False),
    ):
        torch.save(value, file := io.BytesIO(), _use_new_zipfile_serialization=zipped)

        def load(has_noticed: bool, file: io.BytesIO = file, case: str = case) -> None:
            notices._has_noticed_file = has_noticed
            file.seek(0)
            # The unpickler that is not safe is far faster, so the search shows more.
            torch.load(file, weights_only="2M" not in case)

        yield case, ratio(timer(load, False), timer(load, True), rounds)
        gc.collect()


def forward_against_stock(
    patched: dict[str, str], stock: dict[str, str], keys: int, rounds: int
) -> float:
    # One process can be a few percent faster than its double, so use several.
    results = []
    for _ in range(5):
        with worker(patched, keys) as ours, worker(stock, keys) as theirs:
            results.append(ratio(ours, theirs, rounds // 2))
    return statistics.median(results)


def report(case: str, keys: object, value: float, limit: float) -> None:
    verdict = "" if value <= limit else "  over"
    print(f"{case:42}{keys:>7}{value:8.3f}{limit:8.2f}{verdict}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, nargs="+", default=[1_000, 10_000])
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--twin-only", action="store_true", help="skip stock torch")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--load-mode", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.load_mode:
        gc.disable()
        for keys in args.keys:
            for case, value, limit in in_load_mode(keys, args.rounds):
                report(f"mode load, {case}", keys, value, limit)
        return
    if args.serve:
        serve(args.keys[0])
        return
    if (folder := overlay.for_installed_torch()) is None:
        sys.exit(
            "The installed torch is patched. Run `torch-passthrough revert` first."
        )
    stock = {**os.environ, "PYTHONPATH": overlay.python_path(None)}
    overlay.enter(folder)
    patched = dict(os.environ)
    gc.disable()
    print(f"{'case':42}{'keys':>7}{'ratio':>8}{'limit':>8}")
    for keys in args.keys:
        for case, value, limit in against_twin(keys, args.rounds):
            report(case, keys, value, limit)
    subprocess.run(
        [sys.executable, *sys.argv, "--load-mode"],
        env={**patched, "TORCH_COMPILE_CLEAN_KEYS": "load"},
        check=True,
    )
    if args.twin_only:
        return
    for case, value in notice_cost(args.keys[0], args.rounds):
        limit = 1.1 if "2M" in case else 1.02
        report(f"torch.load notice, {case}", args.keys[0], value, limit)
    for keys in args.keys:
        report("eager load / stock", keys, load_against_stock(keys, args.rounds), 1.02)
        value = forward_against_stock(patched, stock, keys, args.rounds)
        report("compiled forward / stock", keys, value, 1.02)

    def run(env: dict[str, str], *words: str) -> None:
        subprocess.run([sys.executable, *words], env=env, check=True)

    ours, theirs = (timer(run, env, "-c", "import torch") for env in (patched, stock))
    report("import torch / stock", "", ratio(ours, theirs, args.rounds // 2), 1.02)
    wrapped = timer(run, stock, "-m", "torch_passthrough", "run", "--", "true")
    report(
        "seconds that `run` adds",
        "",
        statistics.median(wrapped() for _ in range(11)),
        0.2,
    )


if __name__ == "__main__":
    main()
