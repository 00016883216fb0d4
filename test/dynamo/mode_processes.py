"""Child processes that run a test's functions, since the mode is read only once."""

import atexit
import contextlib
import functools
import importlib
import inspect
import io
import multiprocessing.connection
import os
import subprocess
import sys
import tempfile
import traceback
import unittest
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


TIMEOUT = 300
TESTS = Path(__file__).absolute().parents[1]


def _send(connection, value):
    torch.save(value, buffer := io.BytesIO())
    connection.send_bytes(buffer.getvalue())


def _receive(connection):
    return torch.load(io.BytesIO(connection.recv_bytes()), weights_only=False)


class Processes:
    def __init__(self, count, env=None, backend=""):
        self.count, self.env, self.backend = count, env, backend
        self.connections, self.cleanup = [], contextlib.ExitStack()
        atexit.register(self.cleanup.close)

    def _start(self):
        folder = self.cleanup.enter_context(tempfile.TemporaryDirectory())
        for rank in range(self.count):
            ours, theirs = multiprocessing.connection.Pipe()
            words = [theirs.fileno(), self.backend, rank, self.count, folder]
            command = [sys.executable, __file__, *map(str, words)]
            process = subprocess.Popen(command, env=self.env, pass_fds=words[:1])
            self.cleanup.enter_context(process)
            self.cleanup.callback(process.kill)
            theirs.close()
            self.connections.append(self.cleanup.enter_context(ours))
        self.cleanup.callback(self.connections.clear)

    def run(self, function, *args):
        """Call a module-level function in every process. Return the first's result."""
        if not self.connections:
            self._start()
        path, results = Path(inspect.getfile(function)).absolute(), {}
        search = [folder for folder in sys.path if Path(folder).is_relative_to(TESTS)]
        try:
            for connection in self.connections:
                _send(connection, (search, path.stem, function.__name__))
                _send(connection, args)
            while waiting := [c for c in self.connections if c not in results]:
                if not (ready := multiprocessing.connection.wait(waiting, TIMEOUT)):
                    raise TimeoutError(f"{function.__name__}{args} did not finish")
                failure, results[ready[0]] = _receive(ready[0])
                if failure:
                    raise AssertionError(f"In a child process:\n{failure}")
        except BaseException:
            # A failure on one rank spoils the process group for later tests.
            self.cleanup.close()
            raise
        return results[self.connections[0]]


@functools.cache
def in_mode(mode, ranks=0):
    """One process, or that many ranks, in this mode."""
    env = {**os.environ, "TORCH_COMPILE_CLEAN_KEYS": mode}
    return Processes(ranks or 1, env, "gloo" if ranks else "")


def with_old_keys(function, *args):
    """Call ``function`` in a process where compiled models still have old keys."""
    return in_mode("0").run(function, *args)


def _run_test(file, class_name, name):
    try:
        getattr(importlib.import_module(file), class_name)(name).debug()
    except unittest.SkipTest as reason:
        return str(reason)


def runs_in(mode):
    """Run a class's tests in this mode: here if that is ours, or else in a child."""

    def decorate(cls):
        # Not at the top, where every child process would wait for it.
        from torch.testing._internal.common_utils import TestCase

        if getattr(sys.modules.get("torch.nn._compiled.mode"), "MODE", mode) == mode:
            return cls
        place = (Path(inspect.getfile(cls)).stem, cls.__name__)

        def forwarded(name):
            def test(self):
                if (reason := in_mode(mode).run(_run_test, *place, name)) is not None:
                    self.skipTest(reason)

            return test

        names = unittest.TestLoader().getTestCaseNames(cls)
        tests = {name: forwarded(name) for name in names}
        return type(cls.__name__, (TestCase,), {**tests, "__module__": cls.__module__})

    return decorate


def _serve(descriptor, backend, rank, count, folder):
    connection = multiprocessing.connection.Connection(int(descriptor))
    torch.set_num_threads(1)
    if backend:
        dist.init_process_group(
            backend,
            init_method=f"file://{folder}/store",
            rank=int(rank),
            world_size=int(count),
            timeout=timedelta(seconds=TIMEOUT),
        )
    while True:
        try:
            search, module, name = _receive(connection)
        except EOFError:
            return
        try:
            sys.path += [folder for folder in search if folder not in sys.path]
            function = getattr(importlib.import_module(module), name)
            _send(connection, (None, function(*_receive(connection))))
        except BaseException:  # CheckpointException is not an Exception.
            _send(connection, (traceback.format_exc(), None))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
