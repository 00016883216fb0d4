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

from torch_passthrough.compare.scratch import DETACHED, end_run, new_run, VARIABLE
from torch_passthrough.errors import PassthroughError


# How long to wait for a further rank. Some may be on other machines.
_PATIENCE_SECONDS = 60
_SHOWN_LINES = 40
_LAUNCHER_REPORT = re.compile(r"elastic.*(failed \(exitcode|Sending process)")


class Run(NamedTuple):
    records: dict[tuple[int, int], Any]
    """What each process saw, by its rank and its turn among those of that rank."""
    failure: str
    """If the command failed, its error."""
    end: str
    """How far it got, in words that follow "up to"."""


def _reports(run: Path, kind: str) -> list[Any]:
    paths = sorted(run.glob(f"*.{kind}"), key=lambda path: path.stat().st_mtime_ns)
    return [json.loads(path.read_bytes()) for path in paths]


def _all_stopped(run: Path) -> bool:
    stopped = [path.with_suffix(".stopped") for path in run.glob("*.stopping")]
    if not stopped or not all(path.exists() for path in stopped):
        return False
    idle = time.time() - max(path.stat().st_mtime for path in stopped)
    ranks = min(report["ranks"] for report in _reports(run, "stopped"))
    return len(stopped) >= ranks or idle > _PATIENCE_SECONDS


def _failure(run: Path) -> str:
    """The end of what it printed, or under a launcher, the first worker's error."""
    lines = deque[str](maxlen=_SHOWN_LINES)
    with open(run / "log", errors="replace") as log:
        for line in log:
            if _LAUNCHER_REPORT.search(line):
                if errors := _reports(run, "error"):
                    lines.clear()
                    lines.extend(errors[0].splitlines(keepends=True))
                break
            lines.append(line)
    return "".join(lines)


def observe(
    command: Sequence[str], python_path: str, patched: bool, scratch: Path
) -> Run:
    run, startup = new_run(scratch), str(Path(__file__).with_name("startup"))
    env = {
        "PYTHONHASHSEED": "0",
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [startup, python_path])),
        "TMPDIR": str(scratch / "tmp"),
        "TORCH_COMPILE_CLEAN_KEYS": str(int(patched)),
        VARIABLE: str(run),
    }
    with open(run / "log", "wb") as log:
        streams: Any = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        try:
            process = subprocess.Popen(command, env=env, **streams, **DETACHED)
        except OSError as error:
            message = f"cannot run {command[0]}: {error.strerror}"
            raise PassthroughError(message) from None
    try:
        while (status := process.poll()) is None and not _all_stopped(run):
            time.sleep(0.05)
    finally:
        end_run(run)
        process.kill()
        process.wait()

    records, turns = {}, Counter[int]()
    for record in sorted(_reports(run, "json"), key=lambda record: record["time"]):
        records[record["rank"], turns[record["rank"]]] = record
        turns[record["rank"]] += 1
    failure = f"{_failure(run)}(exit status {status})" if status else ""
    stops = _reports(run, "stopped")
    return Run(records, failure, stops[0]["where"] if stops else "its end")
