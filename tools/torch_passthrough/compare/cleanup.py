"""The scratch folder of ``compare``, and clearing up after its runs.

Run as a module, this waits until ``compare`` is gone, however it ended, and clears up.
startup/_passthrough_files.py writes the notes that are read here.
"""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch_passthrough.compare.processes import DETACHED, kill


class FilesChanged(Exception):
    """Something that is not guarded changed a file of the user's."""


def notes(run: Path, kind: str) -> list[Any]:
    return [json.loads(path.read_bytes()) for path in (run / kind).iterdir()]


def _has_changed(note: Any) -> bool:
    try:
        info = Path(note["path"]).lstat()
    except OSError:
        return True
    return bool([info.st_ino, info.st_size, info.st_mtime_ns] != note["state"])


def _remove_made(run: Path) -> Iterator[str]:
    """Yield a notice for each thing that has to stay, though the run made it."""
    made = {Path(note["path"]): note for note in notes(run, "made")}
    for path, note in sorted(made.items(), reverse=True):
        try:
            if note["inode"] not in (None, path.lstat().st_ino):
                yield f"{path} stays, because something else has replaced it."
            elif path.is_dir() and not path.is_symlink():
                shutil.rmtree(path / "__pycache__", ignore_errors=True)
                inside = sorted(path.iterdir())
                others = [entry.name for entry in inside if entry not in made]
                if not inside:
                    path.rmdir()
                elif others and not note["stays"]:
                    yield f"{path} stays, because something else put {others[0]} there."
            elif not note["stays"]:
                path.unlink()
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            yield f"{path} stays: {error.strerror}."


def new_run(scratch: Path) -> Path:
    run = Path(tempfile.mkdtemp(prefix="run", dir=scratch))
    for name in ("diverted", "made", "touched", "locked", "stand-ins"):
        (run / name).mkdir()
    (run / "start").touch()
    return run


def end_run(run: Path) -> None:
    """Kill what is left of a run. Remove what it made, unless a backup is needed."""
    kill(run)
    if changed := sorted(n["path"] for n in notes(run, "touched") if _has_changed(n)):
        (run.parent / "keep").touch()
        made = sorted(n["path"] for n in notes(run, "made") if Path(n["path"]).exists())
        for note in (run / "diverted").iterdir():
            if (stand_in := run / "stand-ins" / note.name).exists():
                made.append(f"{stand_in}, for {json.loads(note.read_bytes())}")
        lines = [
            "these files really changed, through compiled code or another program:",
            *(f"  {path}" for path in changed),
            "Nothing was removed, since a backup may be among what the run wrote:",
            *(f"  {path}" for path in made or ["It wrote nothing."]),
        ]
        raise FilesChanged("\n".join(lines))
    for notice in _remove_made(run):
        print(f"notice: {notice}", file=sys.stderr)
    shutil.rmtree(run / "stand-ins", ignore_errors=True)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    scratch = Path(tempfile.mkdtemp(prefix="compare")).resolve()
    command = [sys.executable, "-m", __name__, str(scratch)]
    package = Path(__file__).parents[2]  # It may not be installed.
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=package, **DETACHED):
        yield scratch


def _clear_up(scratch: Path) -> None:
    if (scratch / "keep").exists():
        return
    for unfinished in scratch.glob("run*/stand-ins"):
        end_run(unfinished.parent)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    sys.stdin.read()
    try:
        _clear_up(Path(sys.argv[1]))
    except FilesChanged as error:
        sys.exit(f"torch-passthrough: {error}")
