"""Run a command under the observer, and stop it at its first optimizer step."""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from collections import Counter, deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from torch_passthrough.errors import PassthroughError


# How long to wait for a further rank. Some may be on other machines.
_PATIENCE_SECONDS = 60
_SHOWN_LINES = 40


class Run(NamedTuple):
    records: dict[tuple[int, int], Any]
    """What each process saw, by its rank and its turn among those of that rank."""
    failure: str
    """If the command failed, the end of what it printed."""


def _all_stopped(folder: Path) -> bool:
    stopping = list(folder.glob("*.stopping"))
    records = [path.with_suffix(".json") for path in stopping]
    if not records or not all(path.exists() for path in records):
        return False
    idle = time.time() - max(path.stat().st_mtime for path in records)
    ranks: int = json.loads(records[0].read_bytes())["waits_for"]
    return len(records) >= ranks or idle > _PATIENCE_SECONDS


def _kill(process: "subprocess.Popen[bytes]", folder: Path) -> None:
    """Parents go first, so that none of them reacts to the end of a child."""
    victims = []
    if process.poll() is None:
        victims = [top := psutil.Process(process.pid), *top.children(recursive=True)]
    for path in folder.glob("*.stopping"):  # Their launcher may have ended.
        with contextlib.suppress(psutil.Error):
            victims.append(psutil.Process(int(path.stem)))
    for victim in victims:
        with contextlib.suppress(psutil.Error):
            victim.kill()
    process.wait()


def observe(command: Sequence[str], python_path: str, patched: bool) -> Run:
    with tempfile.TemporaryDirectory() as scratch:
        folder, startup = Path(scratch), str(Path(__file__).with_name("startup"))
        env = {
            "PYTHONHASHSEED": "0",
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, [startup, python_path])),
            "TORCH_COMPILE_CLEAN_KEYS": str(int(patched)),
            "TORCH_PASSTHROUGH_OBSERVE": scratch,
        }
        with open(folder / "log", "wb") as log:
            try:
                process = subprocess.Popen(
                    command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
            except OSError as error:
                message = f"cannot run {command[0]}: {error.strerror}"
                raise PassthroughError(message) from None
        try:
            while (status := process.poll()) is None and not _all_stopped(folder):
                time.sleep(0.05)
        finally:
            _kill(process, folder)

        failure = ""
        if status:
            with open(folder / "log", errors="replace") as lines:
                failure = f"{''.join(deque(lines, _SHOWN_LINES))}(exit status {status})"
        found = [json.loads(path.read_bytes()) for path in folder.glob("*.json")]
    records, turns = {}, Counter[int]()
    for record in sorted(found, key=lambda record: record["time"]):
        records[record["rank"], turns[record["rank"]]] = record
        turns[record["rank"]] += 1
    return Run(records, failure)
