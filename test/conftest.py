"""Run the tests, and their child processes, on the patch in the working tree."""

import os
import sys
from pathlib import Path

import pytest

from torch_passthrough import overlay, PassthroughError
from torch_passthrough.patch import Patch
from torch_passthrough.tree import installed_root, Tree


REPO = Path(__file__).resolve().parents[1]


def pytest_addoption(parser):
    parser.addoption(
        "--stock", action="store_true", help="run without the patch, to see tests fail"
    )


def pytest_configure(config):
    if "torch" in sys.modules:
        raise pytest.UsageError("a plugin imported torch before it could be patched")
    try:
        tree = Tree(installed_root(), Patch.load(REPO))
        stock = overlay.ensure(tree, tree.restored()) if tree.record else None
        under_test = stock
        if not config.getoption("--stock"):
            under_test = overlay.ensure(tree, tree.patched())
    except PassthroughError as error:
        raise pytest.UsageError(str(error)) from None
    os.environ.pop("TORCH_COMPILE_CLEAN_KEYS", None)
    os.environ["PYTHONPATH"] = overlay.python_path(REPO / "tools")
    # Old checkpoints are written by child processes that get this path.
    os.environ["PYTORCH_TEST_STOCK_PYTHONPATH"] = overlay.python_path(stock)
    if under_test:
        overlay.enter(under_test)
