"""The processes of a run: which they are, whether they are observed, their end."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil


VARIABLE = "TORCH_PASSTHROUGH_OBSERVE"
STARTUP = str(Path(__file__).with_name("startup"))
# Ctrl-C would make a script start its save-on-interrupt, which the kill then cuts.
DETACHED: dict[str, Any] = {"start_new_session": True}
if sys.platform == "win32":
    DETACHED = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
_PYTHON = re.compile(r"(python|pypy)[\d.]*t?(\.exe)?", re.IGNORECASE)
_HIDING_OPTION = re.compile(r"-[bBdEiIOPqsSuvx]*[EIS]")
# The observer reports within far less than this, unless another sitecustomize hid it.
_CPU_SECONDS_TO_START = 0.5


class Members:
    """Goes by session, parent and environment, since a launcher may change any two."""

    def __init__(self, run: Path) -> None:
        self._run, self._others = run, set[int]()
        self._found: dict[int, psutil.Process] = {}
        self._suspects: set[int] = set()

    def _belongs(self, process: psutil.Process) -> bool:
        session = os.getsid(process.pid) if hasattr(os, "getsid") else process.pid
        return (
            (self._run / f"{session}.leader").exists()
            or process.ppid() in self._found
            or process.environ().get(VARIABLE) == str(self._run)
        )

    def alive(self) -> list[psutil.Process]:
        pids = psutil.pids()
        self._others &= set(pids)
        self._found = {pid: p for pid, p in self._found.items() if p.is_running()}
        for pid in pids:
            if pid not in self._others and pid not in self._found:
                self._others.add(pid)
                with contextlib.suppress(psutil.Error, OSError):
                    if self._belongs(process := psutil.Process(pid)):
                        self._found[pid] = process
                        self._others.remove(pid)
        result = []
        for process in self._found.values():
            with contextlib.suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    result.append(process)
        return result

    def _has_lost_the_observer(self, process: psutil.Process) -> bool:
        if (self._run / f"{process.pid}.started").exists():
            return False
        # An earlier object remembers the program from before an exec.
        process = psutil.Process(process.pid)
        if not _PYTHON.fullmatch(Path(process.exe()).name):
            return False
        env, words = process.environ(), process.cmdline()[1:]
        options = [
            w for i, w in enumerate(words) if all(x[:1] == "-" for x in words[:i])
        ]
        return (
            STARTUP not in env.get("PYTHONPATH", "").split(os.pathsep)
            or VARIABLE not in env
            or any(map(_HIDING_OPTION.match, options))
            or process.cpu_times().user > _CPU_SECONDS_TO_START
        )

    def unobserved(self) -> str:
        """The command line of a Python that runs without the observer, if one does."""
        suspects = set()
        for process in self.alive():
            with contextlib.suppress(psutil.Error):
                if self._has_lost_the_observer(process):
                    # In the midst of an exec, a process shows no environment.
                    if process.pid in self._suspects or process.environ():
                        return " ".join(process.cmdline()) or process.exe()
                    suspects.add(process.pid)
        self._suspects = suspects
        return ""


def kill(run: Path, members: Members | None = None) -> None:
    members, victims = members or Members(run), set[psutil.Process]()
    # All are halted first, so that none of them reacts to the end of another.
    while new := set(members.alive()) - victims:
        victims |= new
        for process in new:
            with contextlib.suppress(psutil.Error):
                process.suspend()
    for process in victims:
        with contextlib.suppress(psutil.Error):
            process.kill()
    for path in run.glob("*.leader"):  # Its number may be used again.
        path.unlink()
