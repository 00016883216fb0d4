"""Apply the series to a copy of a PyTorch tree, and list what newly fails there.

    python tools/dev/upstream_suite.py CHECKOUT

The installed torch supplies the compiled parts, so it has to be the same version.
The tree is only read, and need not be a git repository. Exits 1 if a test that passes
on the installed torch does not pass at some point of the series, or with clean keys on,
or if ruff finds something new.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

from export_series import export, git

from torch_passthrough.errors import PassthroughError
from torch_passthrough.files import read_if_present
from torch_passthrough.patching import overlay
from torch_passthrough.patching.patch import Patch
from torch_passthrough.patching.tree import installed_root, Tree


# For each file, the tests to run, as `pytest -k` takes them. Some files take hours.
TESTS = {
    "test/dynamo/test_modules.py": "",
    "test/dynamo/test_hooks.py": "",
    "test/dynamo/test_compile.py": "",
    "test/dynamo/test_decorators.py": "",
    "test/nn/test_load_state_dict.py": "",
    "test/nn/test_module_hooks.py": "",
    "test/test_nn.py": "submodule or state_dict or named_ or get_buffer",
    "test/test_stateless.py": "",
    "test/test_serialization.py": "not 2gb and not 4gb",
    "test/test_optim.py": "state_dict or param_names or named_param",
    "test/export/test_export.py": "module or buffer or constant or compile or state",
    "test/distributed/checkpoint/test_planner.py": "",
    "test/distributed/checkpoint/test_compatibility.py": "",
    "test/distributed/checkpoint/test_file_system_checkpoint_cpu.py": "thread_count_1",
    "test/distributed/checkpoint/test_state_dict.py": "",
    "test/distributed/checkpoint/e2e/test_e2e_save_and_load.py": "InitState or no_dist",
    "test/distributed/fsdp/test_checkpoint_wrapper.py": "",
    "test/distributed/fsdp/test_fsdp_optim_state.py": "rekey or compatible",
    "test/inductor/test_group_batch_fusion.py": "",
}
AT_EACH_COMMIT = ("test/dynamo/", "test/nn/", "test/test_nn.py")
# These have to be edited when clean keys become the default.
SPELLS_OLD_NAMES = "test/inductor/test_group_batch_fusion.py"
COUNTS_A_GLOBAL_HOOK_TWICE = "test_global_module_forward_pre_hook"
PASSED = "passed"


def copy_of(checkout: Path, folder: Path) -> None:
    """Make a repository of what the series and the tests need."""
    compiled = shutil.ignore_patterns("*.so*", "__pycache__", "csrc", "include", "lib")
    for name in ("torch", "test"):
        shutil.copytree(checkout / name, folder / name, symlinks=True, ignore=compiled)
    shutil.copy(checkout / "pyproject.toml", folder)
    git(folder, "init")
    git(folder, "config", "user.name", "Test")
    git(folder, "config", "user.email", "test@example.invalid")
    git(folder, "add", "--all", "--force")
    git(folder, "commit", "--message", "Base")


def outcome(case: ElementTree.Element) -> str:
    for part in case:
        if part.tag in ("failure", "error", "skipped"):
            first_line = part.get("message", "").partition("\n")[0]
            return f"{part.tag}: {first_line}"
    # A test on ranks that finds no GPU can start none, and then passes.
    if "no subprocesses were spawned" in "".join(case.itertext()):
        return "skipped: it started no rank"
    return PASSED


def outcomes(tree: Path, test: str, python_path: str, mode: str = "") -> dict[str, str]:
    """Run one file. For each test, that it passed or why it did not."""
    path, report = tree / test, tree / f"{uuid.uuid4()}.xml"
    env = {**os.environ, "PYTHONPATH": python_path, "TORCH_COMPILE_CLEAN_KEYS": mode}
    # From the test's own folder, the tree's unbuilt torch/ cannot be imported.
    options = ["-q", "--noconftest", f"--rootdir={path.parent}", f"--junitxml={report}"]
    command = [sys.executable, "-m", "pytest", *options, path.name]
    command += ["-o", "junit_logging=all", "-k", TESTS.get(test, "")]
    subprocess.run(command, cwd=path.parent, env=env, capture_output=True)
    if not report.exists():
        return {}
    return {
        f"{case.get('classname')}.{case.get('name')}": outcome(case)
        for case in ElementTree.parse(report).iter("testcase")
    }


def newly_failing(before: dict[str, str], after: dict[str, str]) -> list[str]:
    return [
        f"{name} ({after.get(name, 'did not run')})"
        for name in before
        if before[name] == PASSED and after.get(name) != PASSED
    ]


def findings(tree: Path, names: list[str]) -> Counter[str]:
    names = [name for name in names if (tree / name).exists()]
    found = Counter[str]()
    if names:
        command = [sys.executable, "-m", "ruff", "check", "--output-format=json"]
        result = subprocess.run([*command, *names], cwd=tree, capture_output=True)
        if result.returncode > 1:
            raise PassthroughError(f"ruff failed: {result.stderr.decode()}")
        for item in json.loads(result.stdout):
            name = Path(item["filename"]).relative_to(tree)
            found[f"{name}: {item['code']} {item['message']}"] += 1
    return found


def check(checkout: Path, scratch: Path) -> list[str]:
    stock, patched, problems = scratch / "stock", scratch / "patched", []
    copy_of(checkout, stock)
    git(scratch, "clone", "stock", "patched")
    shutil.copy(stock / ".git/config", patched / ".git/config")
    installed = Tree(installed_root(), Patch.load())
    for name in installed.patch.hunks:
        if (stock / name).read_bytes() != installed.stock(name):
            raise PassthroughError(
                f"{name} differs from that of torch {installed.version}"
            )

    def path_for(tree: Path) -> str:
        files = {n: read_if_present(tree / n) for n in installed.patch.names}
        return overlay.python_path(overlay.ensure(installed, files))

    sides = {"on stock": (path_for(stock), "")}
    for number, patch in enumerate(export(stock, scratch / "series"), 1):
        git(patched, "am", patch)
        changed = git(patched, "diff", "--name-only", "HEAD~").decode().split()
        new = findings(patched, changed) - findings(stock, changed)
        problems += [f"{Path(patch).name[:4]} {finding}" for finding in new]
        sides[f"after commit {number}"] = (path_for(patched), "")
    ends = ["on stock", list(sides)[-1], "with clean keys"]
    sides["with clean keys"] = (path_for(patched), "1")

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        runs = {
            test: {
                side: pool.submit(outcomes, stock, test, path, mode)
                for side, (path, mode) in sides.items()
                if side in ends or test.startswith(AT_EACH_COMMIT)
                if not (mode and test == SPELLS_OLD_NAMES)
            }
            for test in TESTS
            if (stock / test).exists()
        }
        for test, futures in runs.items():
            results = {side: future.result() for side, future in futures.items()}
            counts = (
                f"{list(run.values()).count(PASSED)} of {len(run)} {side}"
                for side, run in results.items()
            )
            print(f"{test}: {', '.join(counts)}", flush=True)
            before = results.pop("on stock")
            is_skipped = any(result.startswith("skipped") for result in before.values())
            if PASSED not in before.values() and not is_skipped:
                problems.append(f"{test} does not run, even on stock torch")
            for side, after in results.items():
                for failure in newly_failing(before, after):
                    if side != ends[-1] or COUNTS_A_GLOBAL_HOOK_TWICE not in failure:
                        problems.append(f"{test} {side}: {failure}")
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkout", type=Path)
    checkout = parser.parse_args().checkout
    try:
        with tempfile.TemporaryDirectory() as scratch:
            problems = check(checkout, Path(scratch).resolve())
    except (PassthroughError, OSError) as error:
        sys.exit(f"error: {error}")
    print(*problems, f"{len(problems)} new failures or findings.", sep="\n")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
