"""How migrate's time and memory grow from 1x to 10x the input.

    python tools/benchmarks/bench_migrate_scale.py

Each figure is from a new process. Memory is the peak above that for a tiny file.
"""

import pickle
import shutil
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench_migrate import measure

import torch
from torch.distributed.checkpoint.state_dict_saver import save as dcp_save


def many_files(folder: Path, scale: int) -> None:
    state = {f"_orig_mod.layers.{i}.w": torch.ones(1) for i in range(1_200)}
    torch.save(state, folder / "0.pt")
    for i in range(1, 10 * scale):
        shutil.copy(folder / "0.pt", folder / f"{i}.pt")


def equal_pairs(folder: Path, scale: int) -> None:
    names = [f"{p}w{i}" for i in range(500 * scale) for p in ("", "_orig_mod.")]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp_save({name: torch.ones(1) for name in names}, checkpoint_id=folder)


def many_ranks(folder: Path, scale: int) -> None:
    """The metadata of 900 tensors, each with a chunk from every rank."""
    state = {f"_orig_mod.layers.{i}.w": torch.ones(1) for i in range(900)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        metadata: Any = dcp_save(state, checkpoint_id=folder)
    stored, metadata.storage_data = metadata.storage_data, {}
    for index, place in stored.items():
        entry = metadata.state_dict_metadata[index.fqn]
        offsets = [torch.Size([rank]) for rank in range(8 * scale)]
        entry.chunks = [replace(entry.chunks[0], offsets=o) for o in offsets]
        for offset in offsets:
            metadata.storage_data[replace(index, offset=offset)] = replace(place)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def floats(folder: Path, scale: int) -> None:
    losses = [i / 3 for i in range(190_000 * scale)]
    torch.save({"_orig_mod.w": torch.ones(1), "losses": losses}, folder / "m.pt")


CASES = [
    ("--check, 10 files of 1,200 tensors", "check", many_files),
    ("convert 10 files of 1,200 tensors", "migrate", many_files),
    ("merge 500 pairs of equal DCP keys", "migrate", equal_pairs),
    ("--check, DCP, 900 keys on 8 ranks", "check", many_ranks),
    ("convert a 1.7 MB list of floats", "migrate", floats),
]


def main() -> None:
    print(f"{'at 1x':38}{'s':>7}{'10x s':>7}{'MB':>7}{'10x MB':>7}")
    with tempfile.TemporaryDirectory() as scratch:
        torch.save({"_orig_mod.w": torch.ones(1)}, tiny := Path(scratch, "tiny.pt"))
        _, floor = measure("migrate", tiny)
        for name, method, make in CASES:
            results = []
            for scale in (1, 10):
                (folder := Path(scratch, "source")).mkdir()
                make(folder, scale)
                results.append(measure(method, folder))
                shutil.rmtree(folder)
            seconds = "".join(f"{time:7.1f}" for time, _ in results)
            megabytes = "".join(f"{peak - floor:7.1f}" for _, peak in results)
            print(f"{name:38}{seconds}{megabytes}", flush=True)


if __name__ == "__main__":
    main()
