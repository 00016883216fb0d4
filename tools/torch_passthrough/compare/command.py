"""The verdict of ``compare``."""

import sys
from collections.abc import Sequence

from torch_passthrough.compare.differences import differences
from torch_passthrough.compare.runs import observe, Run
from torch_passthrough.patching import overlay
from torch_passthrough.patching.tree import root_for


SAME, DIFFERENT, CANNOT_TELL = 0, 1, 2


def _doubt(run: Run, patched: bool) -> str:
    """Why nothing can be concluded from a run, if that is so."""
    records = run.records.values()
    if run.failure and not patched:
        return f"the command fails without the patch too.\n{run.failure}"
    for record in records:
        if record["error"]:
            return f"a model could not be observed.\n{record['error']}"
        if record["active"] != patched:
            return (
                "the command does not let the patch be switched. It may set "
                "TORCH_COMPILE_CLEAN_KEYS itself, or import another torch."
            )
    if not patched and not any(r["models"] or r["outputs"] for r in records):
        return (
            "no model was seen. The command has to run Python with PYTHONPATH passed "
            "on, so not with -I, -E or -S."
        )
    return ""


def _cannot_tell(*lines: str) -> int:
    print("Cannot tell:", "\n".join(lines))
    return CANNOT_TELL


def compare(command: Sequence[str]) -> int:
    """Print the verdict, and return the exit code."""
    python_path = overlay.python_path(overlay.for_installed_torch(root_for(command[0])))

    def run(patched: bool, again: str = "") -> Run:
        side = "with" if patched else "without"
        print(f"Running {side} the patch{again}...", file=sys.stderr, flush=True)
        return observe(command, python_path, patched)

    off = run(patched=False)
    if doubt := _doubt(off, patched=False):
        return _cannot_tell(doubt)
    on = run(patched=True)
    if on.failure:
        print(f"Different: the command fails only with the patch.\n{on.failure}")
        return DIFFERENT
    if doubt := _doubt(on, patched=True):
        return _cannot_tell(doubt)

    found = differences(off, on)
    if not found:
        records = off.records.values()
        stopped = any(record["waits_for"] for record in records)
        until = "its first optimizer step" if stopped else "its end"
        size = sum(
            len(f.get("parameters", ())) for r in records for _, f in r["models"]
        )
        print(f"Same: up to {until}, with {size:,} parameters compared.")
        return SAME

    again = run(patched=False, again=" again, to rule out chance")
    if doubt := _doubt(again, patched=False):
        return _cannot_tell(doubt)
    if noise := differences(off, again, remedies=False):
        advice = "Make the script repeatable: look for unseeded generators and clocks."
        return _cannot_tell("two runs without the patch also differ.", *noise, advice)
    print("Different with the patch:", *found, sep="\n")
    return DIFFERENT
