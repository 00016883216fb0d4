"""A lock on a stand-in has to wait for a job that has locked the real file."""

from __future__ import annotations

import functools
import os
from typing import Any

from _passthrough_files import File
from _passthrough_guard import opened_stand_ins, own_calls


def guard_fcntl(fcntl: Any) -> None:
    held: dict[tuple[Any, str], int] = {}

    def lock_real_file(run: Any, path: str, operation: int, *args: Any) -> None:
        if (earlier := held.pop((run, path), None)) is not None:
            os.close(earlier)
        if operation & fcntl.LOCK_UN:
            return
        with own_calls():
            access = os.O_RDWR if run.__name__ == "lockf" else os.O_RDONLY
            real = held[run, path] = os.open(path, access)
            file = File(path)
            is_first = not file.is_locked()
        # The stand-in's lock keeps the run's processes apart, and ends when they close
        # it. So they share the real one.
        if is_first:
            run(real, operation, *args)
        run(real, fcntl.LOCK_SH | operation & fcntl.LOCK_NB, *args)
        with own_calls():
            file.note_locked()

    def lock(run: Any, file: Any, operation: int, /, *args: Any) -> None:
        run(file, operation, *args)
        descriptor = file if isinstance(file, int) else file.fileno()
        info = os.fstat(descriptor)
        if path := opened_stand_ins.get((info.st_dev, info.st_ino)):
            try:
                lock_real_file(run, path, operation, *args)
            except OSError:
                run(file, fcntl.LOCK_UN, *args)
                raise

    for name in ("flock", "lockf"):
        setattr(fcntl, name, functools.partial(lock, getattr(fcntl, name)))
