"""The scratch folder of ``compare``, and clearing up after its runs.

Run as a script, this waits until ``compare`` is gone, however it ended, and clears up.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil


VARIABLE = "TORCH_PASSTHROUGH_OBSERVE"
# Ctrl-C would make a script start its save-on-interrupt, which the kill then cuts.
DETACHED: dict[str, Any] = {"start_new_session": True}
if sys.platform == "win32":
    DETACHED = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}


def _processes(run: Path) -> set[psutil.Process]:
    """By their environment, since a launcher may have ended or detached them."""
    found = set()
    stopped = {int(path.stem) for path in run.glob("*.stopping")}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.status() == psutil.STATUS_ZOMBIE:
                continue
            if process.pid in stopped or process.environ().get(VARIABLE) == str(run):
                found.update([process, *process.children(recursive=True)])
    return found


def _kill(run: Path) -> None:
    victims: set[psutil.Process] = set()
    # All are halted first, so that none of them reacts to the end of another.
    while new := _processes(run) - victims:
        victims |= new
        for process in new:
            with contextlib.suppress(psutil.Error):
                process.suspend()
    for process in victims:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _noted(folder: Path) -> set[Path]:
    return {Path(os.fsdecode(marker.read_bytes())) for marker in folder.iterdir()}


def _remove_hollow_folders(run: Path) -> None:
    """A folder that was made for a checkpoint would be found by a resume."""
    made = _noted(run.parent / "made")
    hollow = made & {path.parent for path in _noted(run / "diverted")}
    above = {parent for folder in hollow for parent in folder.parents}
    for path in sorted(made, reverse=True):
        if path in hollow or path in above or not hollow.isdisjoint(path.parents):
            with contextlib.suppress(OSError):  # It keeps what others put there.
                path.rmdir() if path.is_dir() else path.unlink()


def new_run(scratch: Path) -> Path:
    run = Path(tempfile.mkdtemp(prefix="run", dir=scratch))
    for name in ("diverted", "stand-ins"):
        (run / name).mkdir()
    return run


def end_run(run: Path) -> None:
    _kill(run)
    _remove_hollow_folders(run)
    shutil.rmtree(run / "stand-ins", ignore_errors=True)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    scratch = Path(tempfile.mkdtemp(prefix="compare")).resolve()
    for name in ("made", "tmp"):
        (scratch / name).mkdir()
    command = [sys.executable, __file__, str(scratch)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, **DETACHED):
        yield scratch


if __name__ == "__main__":
    sys.stdin.read()
    for unfinished in Path(sys.argv[1]).glob("run*/stand-ins"):
        end_run(unfinished.parent)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
