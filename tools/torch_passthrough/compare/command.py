"""The verdict of ``compare``."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence

from torch_passthrough.compare.differences import differences
from torch_passthrough.compare.runs import observe, Run
from torch_passthrough.compare.scratch import scratch_folder
from torch_passthrough.patching import overlay
from torch_passthrough.patching.tree import find_program, root_for


SAME, DIFFERENT, CANNOT_TELL = 0, 1, 2
_UNGUARDED = (
    "Your command really runs. What it saves from Python goes to a scratch folder.\n"
    "Not guarded: programs that are not Python, Python with -I, -E or -S, libraries "
    "that write from compiled code (such as HDF5 and SQLite), remote storage and "
    "experiment trackers."
)
_LOAD_MODE = (
    "To load either spelling and change nothing else, set "
    "TORCH_COMPILE_CLEAN_KEYS=load."
)


def _doubt(run: Run, patched: bool) -> str:
    """Why nothing can be concluded from a run that did not fail, if that is so."""
    for record in run.records.values():
        if record["error"]:
            return f"a model could not be observed.\n{record['error']}"
        if record["active"] != patched:
            return (
                "the command does not let the patch be switched. It may set "
                "TORCH_COMPILE_CLEAN_KEYS itself, or import another torch."
            )
    return ""


def _saw_nothing(run: Run) -> str:
    if any(r["models"] or r["outputs"] for r in run.records.values()):
        return ""
    if run.end != "its end":
        return f"no model was seen up to {run.end}."
    return (
        "no model was seen. The command has to run Python with PYTHONPATH passed "
        "on, so not with -I, -E or -S."
    )


def _cannot_tell(*lines: str) -> int:
    print("Cannot tell:", "\n".join(lines))
    return CANNOT_TELL


def _different(*lines: str) -> int:
    print(*lines, sep="\n")
    return DIFFERENT


def _same(run: Run) -> int:
    records = run.records.values()
    size = sum(len(f.get("parameters", ())) for r in records for _, f in r["models"])
    calls = sum(record["calls"] for record in records)
    saved = sum(len(record["saved"]) for record in records)
    print(
        f"Same: up to {run.end}, with {size:,} parameters compared. "
        f"Module calls: {calls:,}. Saved tensors: {saved:,}."
    )
    if not any(record["has_wrapper"] for record in records):
        print(
            "Nothing was compiled with torch.compile(module) up to there, so the "
            "patch had no keys to change."
        )
    return SAME


def _missing_keys(run: Run) -> Counter[str]:
    return Counter(key for record in run.records.values() for key in record["missing"])


def _after_stock_failed(off: Run, run: Callable[..., Run]) -> int:
    on = run(patched=True)
    if on.failure:
        return _cannot_tell(f"the command fails without the patch too.\n{off.failure}")
    if doubt := _doubt(on, patched=True) or _saw_nothing(on):
        return _cannot_tell(doubt)
    if not run(patched=False, again=True).failure:
        return _cannot_tell(f"only the command's first run failed.\n{off.failure}")
    return _different(
        f"Different: the patch cures it. With the patch, the command runs up to "
        f"{on.end}. Without it, it fails:\n{off.failure}"
    )


def _verdict(run: Callable[..., Run]) -> int:
    off = run(patched=False)
    if off.failure:
        return _after_stock_failed(off, run)
    if doubt := _doubt(off, patched=False) or _saw_nothing(off):
        return _cannot_tell(doubt)
    on = run(patched=True)
    if not on.failure:
        if doubt := _doubt(on, patched=True):
            return _cannot_tell(doubt)
        if not differences(off, on):
            return _same(off)

    control = run(patched=False, again=True)
    if control.failure:
        return _cannot_tell(
            "the command fails when it runs again, also without the patch, so that is "
            "not the patch's fault. Its first run may have left a folder or a lock.",
            control.failure,
        )
    if on.failure:
        title = "Different: the command fails only with the patch."
        return _different(title, on.failure, _LOAD_MODE)
    if doubt := _doubt(control, patched=False):
        return _cannot_tell(doubt)

    skipped, still_skipped = _missing_keys(off), _missing_keys(on)
    is_cure = still_skipped < skipped
    found = differences(off, on, control, is_cure)
    if not found:
        noise = differences(off, control, remedies=False)
        advice = "Make the script repeatable: look for unseeded generators and clocks."
        return _cannot_tell("two runs without the patch also differ.", *noise, advice)
    if is_cure:
        cured = skipped - still_skipped
        return _different(
            f"Different: the patch cures a load. Without it, {cured.total():,} keys, "
            f"such as {next(iter(cured))}, are silently not loaded.",
            *found,
            _LOAD_MODE,
        )
    return _different("Different with the patch:", *found, _LOAD_MODE)


def compare(command: Sequence[str]) -> int:
    """Print the verdict, and return the exit code."""
    python_path = overlay.python_path(overlay.for_installed_torch(root_for(command[0])))
    command = [find_program(command[0]), *command[1:]]
    print(_UNGUARDED, file=sys.stderr, flush=True)
    with scratch_folder() as scratch:

        def run(patched: bool, again: bool = False) -> Run:
            side = "with the patch" if patched else "without the patch"
            why = " again, as a control" if again else ""
            print(f"Running {side}{why}...", file=sys.stderr, flush=True)
            return observe(command, python_path, patched, scratch)

        return _verdict(run)
