"""How a process of the command tells ``compare`` that it has stopped, or failed."""

from __future__ import annotations

import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn


RUN = os.environ["TORCH_PASSTHROUGH_OBSERVE"]
before_stopping: list[Callable[[], object]] = []


def report(kind: str, content: object) -> None:
    name = os.path.join(RUN, str(os.getpid()))
    with open(f"{name}.partial", "w") as file:
        json.dump(content, file)
    os.replace(f"{name}.partial", f"{name}.{kind}")


def stop(where: str, ranks: int = 1) -> NoReturn:
    """``compare`` kills the command once this many ``ranks`` have stopped."""
    report("stopping", None)
    for action in before_stopping:
        action()
    report("stopped", {"where": where, "ranks": ranks})
    # Exiting would make handlers and launchers go on. Other ranks may need this one.
    while os.path.isdir(RUN):
        time.sleep(1)
    os._exit(1)


def report_errors() -> None:
    """A launcher prints so much after its script's error that the log is no help."""

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "sys.excepthook" and args[1].__name__ != "ChildFailedError":
            report("error", "".join(traceback.format_exception(*args[1:])))

    sys.addaudithook(audit)
