"""Apply the series to a copy of a PyTorch tree, and list what newly fails there.

    python tools/dev/upstream_suite.py CHECKOUT

The installed torch supplies the compiled parts, so it has to be the same version.
The tree is only read, and need not be a git repository. Exits 1 if a test that passes
on the installed torch does not pass with the series, or if ruff finds something new.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import series
from export_series import export, git

from torch_passthrough.errors import PassthroughError
from torch_passthrough.patching import overlay
from torch_passthrough.patching.patch import Patch
from torch_passthrough.patching.tree import installed_root, Tree


TESTS = [
    "test/dynamo/test_modules.py",
    "test/dynamo/test_hooks.py",
    "test/dynamo/test_compile.py",
    "test/dynamo/test_decorators.py",
    "test/nn/test_load_state_dict.py",
    "test/nn/test_module_hooks.py",
    "test/test_stateless.py",
    *series.SPELL_OLD_NAMES,
]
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
    return PASSED


def outcomes(tree: Path, test: str, python_path: str) -> dict[str, str]:
    """Run one file. For each test, that it passed or why it did not."""
    path, report = tree / test, (tree / test).with_suffix(".xml")
    env = {**os.environ, "PYTHONPATH": python_path}
    env.pop("TORCH_COMPILE_CLEAN_KEYS", None)
    # From the test's own folder, the tree's unbuilt torch/ cannot be imported.
    options = ["-q", "--noconftest", f"--rootdir={path.parent}", f"--junitxml={report}"]
    command = [sys.executable, "-m", "pytest", *options, path.name]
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

    for patch in export(stock, scratch / "series"):
        git(patched, "am", patch)
        changed = git(patched, "diff", "--name-only", "HEAD~").decode().split()
        new = findings(patched, changed) - findings(stock, changed)
        problems += [f"{Path(patch).name[:4]} {finding}" for finding in new]

    files = {name: (patched / name).read_bytes() for name in installed.patch.names}
    paths = [
        overlay.python_path(overlay.ensure(installed, side))
        for side in (installed.restored(), files)
    ]
    for test in (test for test in TESTS if (stock / test).exists()):
        with ThreadPoolExecutor() as pool:
            before, after = pool.map(outcomes, (stock, patched), [test] * 2, paths)
        counts = [
            f"{list(run.values()).count(PASSED)} of {len(run)}"
            for run in (before, after)
        ]
        print(f"{test}: {counts[0]} pass on stock, {counts[1]} patched", flush=True)
        if test not in series.SPELL_OLD_NAMES and PASSED not in before.values():
            problems.append(f"{test} does not run, even on stock torch")
        problems += [f"{test}: {line}" for line in newly_failing(before, after)]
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
