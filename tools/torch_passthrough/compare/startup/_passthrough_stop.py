"""How a process of the command tells ``compare`` that it started, stopped or ended."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn


RUN = os.environ["TORCH_PASSTHROUGH_OBSERVE"]
_HAS_PARENT = "TORCH_PASSTHROUGH_OBSERVED_PARENT"
before_stopping: list[Callable[[], object]] = []
before_exit: list[Callable[[], object]] = []


def write_json(path: str, content: object) -> None:
    partial = os.path.join(RUN, f"{os.getpid()}-{threading.get_ident()}.partial")
    with open(partial, "w") as file:
        json.dump(content, file)
    os.replace(partial, path)


def report(kind: str, content: object) -> None:
    write_json(os.path.join(RUN, f"{os.getpid()}.{kind}"), content)


def stop(where: str, ranks: int = 1, is_cut_short: bool = False) -> NoReturn:
    """``compare`` kills the command once this many ``ranks`` have stopped."""
    report("stopping", None)
    for action in before_stopping:
        action()
    report("stopped", {"where": where, "ranks": ranks, "is_cut_short": is_cut_short})
    # Exiting would make handlers and launchers go on. Other ranks may need this one.
    while os.path.isdir(RUN):
        time.sleep(1)
    os._exit(1)


def report_start_and_end() -> None:
    """A pipe hides a script's exit status, and a launcher buries its error."""
    status: object = 0

    def end() -> None:
        with contextlib.suppress(OSError):  # `compare` may be gone.
            for action in before_exit:
                action()
            report("ended", status if isinstance(status, int) else int(bool(status)))

    def noting(leave: Callable[..., Any], is_last: bool) -> Callable[..., Any]:
        def note_and_leave(code: object = None) -> Any:
            nonlocal status
            if is_last or threading.current_thread() is threading.main_thread():
                status = code
            if is_last:
                end()
            return leave(code)

        return note_and_leave

    def audit(event: str, args: tuple[Any, ...]) -> None:
        nonlocal status
        if event == "sys.excepthook":
            status = 1
            if args[1].__name__ != "ChildFailedError":
                report("error", "".join(traceback.format_exception(*args[1:])))
        elif event == "os.exec" and os.path.isfile(args[0]):
            # The next program has to report for itself.
            with contextlib.suppress(FileNotFoundError):
                os.remove(os.path.join(RUN, f"{os.getpid()}.started"))

    def start() -> None:
        report("started", {"is_top": _HAS_PARENT not in os.environ})
        os.environ[_HAS_PARENT] = "1"

    start()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=start)
    for owner, name in (
        (sys, "exit"),
        (builtins, "exit"),
        (builtins, "quit"),
        (os, "_exit"),
    ):
        setattr(owner, name, noting(getattr(owner, name), is_last=owner is os))
    atexit.register(end)
    sys.addaudithook(audit)
