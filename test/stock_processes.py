"""The processes of the tests that stay here, which have an unpatched torch too."""

import functools
import os

from mode_processes import in_mode, Processes


def stock_environment():
    return {**os.environ, "PYTHONPATH": os.environ["PYTORCH_TEST_STOCK_PYTHONPATH"]}


@functools.cache
def stock():
    return Processes(1, stock_environment())


@functools.cache
def stock_ranks():
    return Processes(2, stock_environment(), "gloo")


ranks = functools.partial(in_mode, "1", 2)
switched_off = functools.partial(in_mode, "0")
load_mode = functools.partial(in_mode, "load")
load_mode_ranks = functools.partial(in_mode, "load", 2)
