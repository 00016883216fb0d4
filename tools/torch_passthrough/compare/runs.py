"""Run a command under the observer, until it stops or ends."""

import json
import os
import re
import subprocess
import time
from collections import Counter, deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch_passthrough.compare.cleanup import end_run, new_run, notes
from torch_passthrough.compare.converted import divert_to_converted
from torch_passthrough.compare.processes import (
    DETACHED,
    kill,
    Members,
    STARTUP,
    VARIABLE,
)
from torch_passthrough.errors import PassthroughError


# How long to wait for a further rank. Some may be on other machines.
_PATIENCE_SECONDS = 60
_POLL_SECONDS = 0.02
_SHOWN_LINES = 40
_LAUNCHER_REPORT = re.compile(r"elastic.*(failed \(exitcode|Sending process)")


class Unobserved(Exception):
    """A Python of the command, which this names, had neither observer nor guard."""


class Run(NamedTuple):
    mode: str
    records: dict[tuple[int, int], Any]
    """What each process saw, by its rank and its turn among those of that rank."""
    failure: str
    """If the command failed, its error."""
    end: str
    """How far it got, in words that follow "up to"."""
    is_cut_short: bool
    touched: list[Path]
    """The user's files that it opened."""


def _reports(run: Path, kind: str) -> dict[int, Any]:
    """By process, from the earliest."""
    paths = sorted(run.glob(f"*.{kind}"), key=lambda path: path.stat().st_mtime_ns)
    return {int(path.stem): json.loads(path.read_bytes()) for path in paths}


def _all_stopped(run: Path) -> bool:
    stopped = [path.with_suffix(".stopped") for path in run.glob("*.stopping")]
    if not stopped or not all(path.exists() for path in stopped):
        return False
    idle = time.time() - max(path.stat().st_mtime for path in stopped)
    ranks = min(report["ranks"] for report in _reports(run, "stopped").values())
    return len(stopped) >= ranks or idle > _PATIENCE_SECONDS


def _last_lines(run: Path) -> str:
    """The end of what it printed, or under a launcher, the first worker's error."""
    lines = deque[str](maxlen=_SHOWN_LINES)
    with open(run / "log", errors="replace") as log:
        for line in log:
            if _LAUNCHER_REPORT.search(line):
                if errors := [*_reports(run, "error").values()]:
                    lines.clear()
                    lines.extend(errors[0].splitlines(keepends=True))
                break
            lines.append(line)
    return "".join(lines)


def _hidden_failure(run: Path, alive: set[int]) -> str:
    """A failure that the command's exit status does not show, as behind a pipe."""
    starts, statuses, records, stops, errors = (
        _reports(run, kind) for kind in ("started", "ended", "json", "stopped", "error")
    )
    for pid, start in starts.items():
        record, status = records.get(pid), statuses.get(pid)
        # Scripts and launchers also start helpers, which may fail or be killed.
        has_torch = (run / f"{pid}.torch").exists()
        is_stage = (has_torch or not stops) if start["is_top"] else has_torch and status
        if status == 0 or pid in stops or not (record or is_stage):
            continue
        if status is not None:
            how = f"ended with exit status {status}"
        elif record and record["is_worker"]:  # A pool kills its workers.
            continue
        elif pid not in alive:
            how = "was killed"
        elif not stops:
            how = "was still running when the command ended"
        else:
            continue
        return f"{errors.get(pid) or _last_lines(run)}(a Python of the command {how})"
    return ""


def _start(command: Sequence[str], env: dict[str, str], run: Path) -> Any:
    with open(run / "log", "wb") as log:
        streams: Any = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        try:
            process = subprocess.Popen(command, env=env, **streams, **DETACHED)
        except OSError as error:
            message = f"cannot run {command[0]}: {error.strerror}"
            raise PassthroughError(message) from None
    (run / f"{process.pid}.leader").touch()
    return process


def observe(
    command: Sequence[str],
    python_path: str,
    scratch: Path,
    mode: str,
    until_save: bool,
    converted: Sequence[Path] = (),
) -> Run:
    run = new_run(scratch)
    divert_to_converted(run, converted)
    if until_save:
        (run / "until-save").touch()
    env = {
        "PYTHONHASHSEED": "0",
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [STARTUP, python_path])),
        "TORCH_COMPILE_CLEAN_KEYS": mode,
        VARIABLE: str(run),
    }
    process = _start(command, env, run)
    members = Members(run)
    try:
        while (status := process.poll()) is None and not _all_stopped(run):
            if words := members.unobserved():
                raise Unobserved(words)
            time.sleep(_POLL_SECONDS)
        if words := members.unobserved():
            raise Unobserved(words)
        alive = {member.pid for member in members.alive()}
    finally:
        kill(run, members)
        process.wait()
        end_run(run)

    records, turns = {}, Counter[int]()
    for record in sorted(_reports(run, "json").values(), key=lambda r: r["time"]):
        records[record["rank"], turns[record["rank"]]] = record
        turns[record["rank"]] += 1
    failure = f"{_last_lines(run)}(exit status {status})" if status else ""
    stops = sorted(
        _reports(run, "stopped").values(), key=lambda s: not s["is_cut_short"]
    )
    end = stops[0]["where"] if stops else "its end"
    is_cut_short = bool(stops) and stops[0]["is_cut_short"]
    if (run / "has-saved").exists() and stops:  # What follows the save is not needed.
        end, is_cut_short = "the end of its first save", False
    touched = [Path(note["path"]) for note in notes(run, "touched")]
    failure = failure or _hidden_failure(run, alive)
    return Run(mode, records, failure, end, is_cut_short, sorted(touched))
