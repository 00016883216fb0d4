"""Run the tests, and their child processes, on the patch in the working tree."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from torch_passthrough import PassthroughError
from torch_passthrough.patching import overlay
from torch_passthrough.patching.patch import Patch
from torch_passthrough.patching.tree import installed_root, Tree


REPO = Path(__file__).resolve().parents[1]

# The tests that go upstream are written for the newest torch. Older ones need these.
NEEDS_TORCH = {
    "test_export_child_strict_False": "2.11",
    "test_export_root_strict_False": "2.11",
    "test_export_leaves_no_fake_tensor_behind": "2.11",
    "test_input_of_a_traced_function_use_compile": "2.7",
    "test_input_of_a_traced_function_use_export": "2.7",
    "test_functional_call_in_a_full_graph": "2.7",
    "test_aot_compiled_wrapper_is_traced": "2.10",
    "test_earlier_hook_is_in_the_top_frame": "2.8",
    "test_hook_changes_nothing_but_the_call_use_vmap": "2.13",
    # On the CPU, its eager twin fails in the backward pass.
    "test_fsdp2_finds_compiled_modules": "2.7",
}
STREAM_METHODS = b"""
# FSDP2 calls these on the CPU too, where there is nothing to wait for.
Stream.record_event = Stream.wait_event = lambda *args: None
"""


def for_this_version(tree):
    """Files to add to the overlays, so that the ranks' processes get them too."""
    source = (tree.root / "torch/cpu/__init__.py").read_bytes()
    if b"def record_event" in source:
        return {}
    return {"torch/cpu/__init__.py": source + STREAM_METHODS}


def pytest_addoption(parser):
    parser.addoption(
        "--stock", action="store_true", help="run without the patch, to see tests fail"
    )


def pytest_configure(config):
    if "torch" in sys.modules:
        raise pytest.UsageError("a plugin imported torch before it could be patched")
    try:
        tree = Tree(installed_root(), Patch.load(REPO))
        extra = for_this_version(tree)
        stock_files = {**tree.restored(), **extra}
        under_test = stock = overlay.ensure(tree, stock_files) if stock_files else None
        if not config.getoption("--stock"):
            under_test = overlay.ensure(tree, {**tree.patched("1"), **extra})
    except PassthroughError as error:
        raise pytest.UsageError(str(error)) from None
    os.environ.pop("TORCH_COMPILE_CLEAN_KEYS", None)
    os.environ["PYTHONPATH"] = overlay.python_path(REPO / "tools")
    # Old checkpoints are written by child processes that get this path.
    os.environ["PYTORCH_TEST_STOCK_PYTHONPATH"] = overlay.python_path(stock)
    if under_test:
        overlay.enter(under_test)


def pytest_collection_modifyitems(items):
    import torch
    from torch.testing._internal.common_utils import TEST_WITH_SLOW

    for item in items:
        if item.get_closest_marker("slow") and not TEST_WITH_SLOW:
            item.add_marker(pytest.mark.skip("slow: nox -s tests runs it"))
        for start, version in NEEDS_TORCH.items():
            if item.name.startswith(start) and torch.__version__ < version:
                item.add_marker(pytest.mark.skip(f"needs torch {version}"))


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The repository as it was released. Its files and records must open."""

    @functools.cache
    def unpack(commit):
        folder = tmp_path_factory.mktemp(commit)
        command = ["git", "-C", REPO, "archive", commit, "torch", "tools", "docs"]
        archive = subprocess.run(command, capture_output=True)
        if archive.returncode:
            pytest.skip("needs a clone with its history")
        subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
        return folder

    return unpack


@pytest.fixture(scope="session")
def released_torch(release):
    """For a commit, a process whose torch has that release's patch."""
    from mode_processes import Processes

    @functools.cache
    def start(commit):
        tree = Tree(installed_root(), Patch.load(release(commit)))
        path = overlay.python_path(overlay.ensure(tree, tree.patch.render(tree.stock)))
        return Processes(1, {**os.environ, "PYTHONPATH": path})

    return start
