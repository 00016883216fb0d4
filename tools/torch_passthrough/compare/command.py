"""The verdict of ``compare``."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from torch_passthrough.compare.cleanup import FilesChanged, scratch_folder
from torch_passthrough.compare.converted import checkpoints
from torch_passthrough.compare.differences import differences
from torch_passthrough.compare.runs import observe, Run, Unobserved
from torch_passthrough.patching import overlay
from torch_passthrough.patching.tree import find_program, root_for


SAME, DIFFERENT, CANNOT_TELL = 0, 1, 2
_UNGUARDED = (
    "Your command really runs. From Python, it changes no file that exists, and what "
    "it makes is removed after each run, so download your data first.\n"
    "Not guarded: programs that are not Python, libraries that write from compiled "
    "code (such as HDF5 and SQLite), remote storage and experiment trackers."
)
_LOAD_MODE = (
    "To load either spelling and change nothing else, set "
    "TORCH_COMPILE_CLEAN_KEYS=load."
)
_NEXT_RESUME = (
    "The script does the same with its old checkpoint, but not with the clean keys "
    "that it will save from now on. Look for code that keeps only the keys that start "
    "with `_orig_mod.`, or cuts that without testing for it, and use `removeprefix`. "
    "Until then, use mode `load`, which goes on saving old keys."
)
_MEND_LAUNCHER = (
    "Its files were not guarded either, so the run was ended at once. A launcher has "
    "to pass its environment on, and add to PYTHONPATH, as in: "
    'export PYTHONPATH="$PYTHONPATH:src". Python must not get -I, -E or -S.'
)
Runner = Callable[..., Run]


class _CannotTell(Exception):
    def __init__(self, *lines: str) -> None:
        super().__init__("\n".join(lines))


def _checked(run: Run) -> Run:
    """Stop if nothing can be concluded from a run that did not fail."""
    for record in () if run.failure else run.records.values():
        if record["error"]:
            raise _CannotTell("a model could not be observed.", record["error"])
        if record["mode"] != run.mode:
            raise _CannotTell(
                "the command does not let the patch be switched. It may set "
                "TORCH_COMPILE_CLEAN_KEYS itself, or import another torch."
            )
    return run


def _check_saw_a_model(run: Run) -> None:
    if any(r["models"] or r["outputs"] for r in run.records.values()):
        return
    if run.end != "its end":
        raise _CannotTell(f"no model was seen up to {run.end}.")
    raise _CannotTell(
        "no model was seen. The command has to run Python with PYTHONPATH passed "
        "on, so not with -I, -E or -S."
    )


def _parameters(run: Run) -> int:
    models = (model for record in run.records.values() for model in record["models"])
    return sum(len(facts.get("parameters", ())) for _, facts in models)


def _check_whole(run: Run, until_save: bool) -> None:
    """Two runs may agree only because both missed what matters."""
    records = run.records.values()
    if run.is_cut_short:
        raise _CannotTell(
            f"the runs agree, but had to be ended early. They went up to {run.end}."
        )
    if any(record["is_worker"] and record["has_unseen"] for record in records):
        raise _CannotTell("a worker process ended before its model could be compared.")
    if not _parameters(run):
        raise _CannotTell(f"no parameters were seen up to {run.end}.")
    if until_save and not any(record["has_saved"] for record in records):
        raise _CannotTell(
            f"no save of weights was seen up to {run.end}. Only those by torch.save, "
            "safetensors and dcp.save are."
        )


def _different(*lines: str) -> int:
    print(*lines, sep="\n")
    return DIFFERENT


def _same(run: Run, about_resume: str) -> int:
    records = run.records.values()
    calls = sum(record["calls"] for record in records)
    saved = sum(len(record["saved"]) for record in records)
    print(
        f"Same: up to {run.end}, with {_parameters(run):,} parameters compared. "
        f"Module calls: {calls:,}. Saved tensors: {saved:,}."
    )
    print(about_resume)
    if not saved:
        print("No save was seen. To go on to the first one, use --until save.")
    if not any(record["has_wrapper"] for record in records):
        print(
            "Nothing was compiled with torch.compile(module) up to there, so the "
            "patch had no keys to change."
        )
    return SAME


def _missing_keys(run: Run) -> Counter[str]:
    return Counter(key for record in run.records.values() for key in record["missing"])


def _after_stock_failed(off: Run, run: Runner, mode: str) -> int:
    if (on := run(mode)).failure:
        raise _CannotTell("the command fails without the patch too.", off.failure)
    _check_saw_a_model(on)
    if not run("0", again=True).failure:
        raise _CannotTell("only the command's first run failed.", off.failure)
    if failure := run(mode, again=True).failure:
        raise _CannotTell(
            "the command fails without the patch, and at times with it.", failure
        )
    if on.is_cut_short:
        raise _CannotTell(
            f"with the patch, it had to be ended early. It went up to {on.end}. "
            "Without the patch, it fails.",
            off.failure,
        )
    return _different(
        f"Different: the patch cures it. With the patch, the command runs up to "
        f"{on.end}. Without it, it fails:\n{off.failure}"
    )


def _by_chance(side: str, first: Run, second: Run) -> _CannotTell:
    return _CannotTell(
        f"two runs {side} the patch also differ.",
        *differences(first, second, explain=False),
        "Make the script repeatable: look for unseeded generators and clocks.",
    )


def _explain(off: Run, on: Run, run: Runner, converted: Sequence[Path] = ()) -> int:
    """The two runs differ. That counts only if both sides do the same again."""
    control = run("0", again=True)
    if control.failure:
        raise _CannotTell(
            "the command fails when it runs again, also without the patch, so that is "
            "not the patch's fault. An unguarded program may have left a file.",
            control.failure,
        )
    if not on.failure and not differences(off, on, control):
        raise _by_chance("without", off, control)
    repeat = run(on.mode, again=True, converted=converted)
    if bool(on.failure) != bool(repeat.failure):
        raise _CannotTell(
            "the command failed in only one of two runs with the patch.",
            on.failure or repeat.failure,
        )
    title, advice = "Different with the patch:", [_LOAD_MODE] * (on.mode == "1")
    if converted:
        title, advice = "Different at its next resume:", [_NEXT_RESUME]
    if on.failure:
        why = "Different: the command fails only with the patch."
        return _different(title if converted else why, on.failure, *advice)

    skipped, still_skipped = _missing_keys(off), _missing_keys(on)
    is_cure = still_skipped < skipped and not converted
    found = differences(off, on, control, repeat, is_cure, explain=not converted)
    if not found:
        raise _by_chance("with", on, repeat)
    if is_cure:
        cured = skipped - still_skipped
        title = (
            f"Different: the patch cures a load. Without it, {cured.total():,} keys, "
            f"such as {next(iter(cured))}, are silently not loaded."
        )
    return _different(title, *found, *advice)


def _verdict(run: Runner, mode: str, until_save: bool) -> int:
    off = run("0")
    if off.failure:
        return _after_stock_failed(off, run, mode)
    _check_saw_a_model(off)
    on = run(mode)
    if on.failure or differences(off, on):
        return _explain(off, on, run)
    for each in (off, on):
        _check_whole(each, until_save)

    read = {found.path: bool(found.old_keys) for found in checkpoints(on.touched)}
    old = [path for path in read if read[path]]
    if old and mode == "1":
        resumed = run(mode, converted=old)
        if resumed.failure or differences(off, resumed):
            return _explain(off, resumed, run, old)
        _check_whole(resumed, until_save)
        return _same(
            off, "A resume was checked, both from old keys and from clean ones."
        )
    if old or (read and any(record["loads"] for record in on.records.values())):
        return _same(off, f"A resume was checked, from {(old or [*read])[0]}.")
    return _same(off, "No resume was checked, since the script read no checkpoint.")


def compare(command: Sequence[str], mode: str = "1", until_save: bool = False) -> int:
    """Print the verdict, and return the exit code."""
    python_path = overlay.python_path(overlay.for_installed_torch(root_for(command[0])))
    command = [find_program(command[0]), *command[1:]]
    print(_UNGUARDED, file=sys.stderr, flush=True)
    with scratch_folder() as scratch:

        def run(mode: str, again: bool = False, converted: Sequence[Path] = ()) -> Run:
            side = "without the patch" if mode == "0" else "with the patch"
            side += ", as if its checkpoint had clean keys" * bool(converted)
            print(f"Running {side}{', again' * again}...", file=sys.stderr, flush=True)
            return _checked(
                observe(command, python_path, scratch, mode, until_save, converted)
            )

        try:
            return _verdict(run, mode, until_save)
        except Unobserved as error:
            print(
                f"Cannot tell: this Python lost the observer: {error}\n{_MEND_LAUNCHER}"
            )
        except (_CannotTell, FilesChanged) as error:
            print(f"Cannot tell: {error}")
        return CANNOT_TELL
