"""Running the command in a child process, also under a kill or a limit."""

import ctypes
import os
import resource
import subprocess
import sys
from pathlib import Path

from torch_passthrough.patching.patch import Patch
from torch_passthrough.patching.tree import installed_root, Tree


REPO = Path(__file__).resolve().parents[2]
STOCK = Tree(installed_root(), Patch.load())
COMMAND = [sys.executable, "-m", "torch_passthrough"]

_KILLER = """
import os, signal, sys
from torch_passthrough.cli import main

sys.dont_write_bytecode, left = True, int(sys.argv[1])

def tick():
    global left
    left -= 1
    if left < 0:
        os.kill(os.getpid(), signal.SIGKILL)

def before(function):
    return lambda *args, **kwargs: (tick(), function(*args, **kwargs))[1]

os.fsync, os.replace = before(os.fsync), before(os.replace)
sys.exit(main(sys.argv[2:]))
"""


def spawn(*words, command=COMMAND, env=None, **options):
    words = [str(word) for word in [*command, *words]]
    env = {**os.environ, **{key: str(value) for key, value in (env or {}).items()}}
    return subprocess.run(words, env=env, capture_output=True, text=True, **options)


def killed_at(step, *words):
    """Kill the command at its ``step``-th flush or rename. False if it had fewer."""
    result = spawn(step, *words, command=[sys.executable, "-c", _KILLER])
    assert result.returncode in (0, -9), result.stderr
    return result.returncode == -9


def files_up_to(size):
    """Options for ``spawn``. A write past ``size`` then fails as on a full disk."""
    return {
        "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),
        # Python would leave cut-off bytecode, on which every later import fails.
        "env": {"PYTHONDONTWRITEBYTECODE": "1"},
    }


def obey_permissions():
    """For preexec_fn. Root gives up CAP_DAC_OVERRIDE."""
    if os.geteuid() == 0:
        ctypes.CDLL(None).prctl(24, 1, 0, 0, 0)


def snapshot(root):
    paths = sorted(root.rglob("*")) if root.is_dir() else [root]
    return {
        str(path.relative_to(root)): (path.read_bytes(), path.stat().st_mode)
        for path in paths
        if path.is_file()
    }


def one_error(result, *phrases, code=1):
    """Check a process, or what `cli` returns, for one message and no traceback."""
    if not isinstance(result, tuple):
        result = result.returncode, result.stdout + result.stderr
    assert result[0] == code, result[1]
    assert result[1].startswith("torch-passthrough: error: ")
    assert len(result[1].splitlines()) == 1
    for phrase in phrases:
        assert str(phrase) in result[1]
