"""What the files hold at each commit of the upstream series."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatch
from pathlib import Path

from series_steps import PACKAGE, Step, STEPS

from torch_passthrough.errors import PassthroughError
from torch_passthrough.patching import switch
from torch_passthrough.patching.patch import apply_hunks, Hunk, Patch


Files = Mapping[str, bytes]
STAND_INS = Path(__file__).with_name("upstream_files")


def _has(step: Step, name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in step.files)


def _mentions(line: str, texts: list[str]) -> bool:
    return any(text in line for text in texts)


def _hunks_before(later: list[Step], name: str, hunks: list[Hunk]) -> Iterator[Hunk]:
    """Yield what a file has of its hunks, while the ``later`` steps are to come."""
    later_hunks = [text for step in later for text in step.hunks.get(name, ())]
    later_lines = [text for step in later for text in step.lines.get(name, ())]
    for hunk in hunks:
        added = [line for line in hunk.after if line not in hunk.before]
        if not any(_mentions(line, later_hunks) for line in added):
            after = (line for line in hunk.after if not _mentions(line, later_lines))
            yield hunk._replace(after=tuple(after))


def commits(base: Files, patch: Patch, tests: Files) -> Iterator[tuple[str, Files]]:
    """Yield each message with all files as that commit leaves them."""
    whole = {**patch.new_files, **tests}
    whole[switch.FILE] = switch.with_default(whole[switch.FILE], "load")
    files, waiting, edited = dict(base), {*whole, *patch.hunks}, set()
    for number, step in enumerate(STEPS, 1):
        for name in step.stand_ins:
            files[f"{PACKAGE}/{name}"] = (STAND_INS / name).read_bytes()
        names = {name for name in waiting if _has(step, name)}
        waiting -= names
        files.update({name: whole[name] for name in names if name in whole})
        edited |= names - whole.keys()
        for name in edited:
            hunks = list(_hunks_before(STEPS[number:], name, patch.hunks[name]))
            files[name] = apply_hunks(name, base[name], hunks)
        yield step.message, dict(files)
    for name in waiting - (files.keys() - base.keys()):
        raise PassthroughError(f"{name} belongs to no commit. Add it to a step.")
