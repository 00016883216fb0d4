"""The series, on a git repository made from the installed wheel's Python files."""

import json
import os
import shutil
import sys
from collections import Counter

import pytest
from tool_helpers import REPO, snapshot, spawn, STOCK


IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "Test"), ("EMAIL", "test@example.invalid"))
}
# `nox -s series` runs every exported test after each commit. This is a quick share.
SELECTION = os.environ.get(
    "SERIES_TESTS", "test_keys or test_old_keys_load_without_dynamo or pickled_module"
)


def git(folder, *words):
    return spawn(*words, command=["git"], cwd=folder, env=IDENTITY, check=True).stdout


def export(checkout, output):
    command = [sys.executable, REPO / "tools/export_upstream.py"]
    return spawn(checkout, output, command=command, env=IDENTITY)


def commit_all(folder):
    for words in (["init"], ["add", "."], ["commit", "-m", "Wheel"]):
        git(folder, *words)


@pytest.fixture
def checkout(tmp_path):
    """Tracks the Python files. The rest is linked in and ignored, like a build."""
    root = tmp_path / "pytorch"

    def place(source, target):
        (shutil.copy2 if source.endswith(".py") else os.symlink)(source, target)

    ignore = shutil.ignore_patterns("include", "lib", ".torch-passthrough.json")
    shutil.copytree(
        STOCK.root / "torch", root / "torch", ignore=ignore, copy_function=place
    )
    (root / "torch/lib").symlink_to(STOCK.root / "torch/lib")
    for name in STOCK.patch.names:
        (root / name).unlink(missing_ok=True)
        if name in STOCK.patch.hunks:
            (root / name).write_bytes(STOCK.stock(name))
    (root / ".gitignore").write_text("*\n!*/\n!*.py\n")
    commit_all(root)
    return root


def test_series(checkout, tmp_path):
    patches = export(checkout, tmp_path / "series").stdout.split()
    assert len(patches) == 2 and not git(checkout, "status", "--porcelain")
    env = {"PYTHONPATH": checkout}
    del_stock = ["env", "-u", "PYTORCH_TEST_STOCK_PYTHONPATH", sys.executable]

    def python(*words, **variables):
        result = spawn(*words, command=del_stock, env=env | variables, cwd=checkout)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    for patch, default in zip(patches, ("False", "True")):
        git(checkout, "am", "--whitespace=error", patch)
        assert (
            python("-c", "import torch; print(torch.nn._clean_keys.ENABLED)").strip()
            == default
        )
        summary = python("-m", "pytest", "-q", "test", "-k", SELECTION).splitlines()[-1]
        assert " passed" in summary
        print(summary)
        added = git(checkout, "diff", "--name-only", "--diff-filter=A", "HEAD~").split()
        if added:
            config = ["--config", REPO / "tools/upstream_ruff.toml", "--no-cache"]
            python("-m", "ruff", "check", *config, *added)
            python("-m", "ruff", "format", "--check", *config, *added)
    # run_tests() takes another runner when CI is set, and that one writes a report.
    script = "test/dynamo/test_optimized_module_state_dict.py"
    for ci in ("", "true"):
        python(script, "TestTwinRule.test_keys", CI=ci)
        assert bool(list(checkout.glob("**/test-reports/**/*.xml"))) == bool(ci)
    for name, content in STOCK.patch.render(STOCK.stock).items():
        assert (checkout / name).read_bytes() == content
    for name in ("test/dynamo", "test/distributed"):
        for path in (REPO / name).rglob("*.py"):
            assert (checkout / path.relative_to(REPO)).read_bytes() == path.read_bytes()


def test_hunks_add_no_lint(site, cli):
    def findings():
        config = ["--config", REPO / "tools/upstream_ruff.toml", "--no-cache"]
        ruff = [sys.executable, "-m", "ruff"]
        words = [*config, *STOCK.patch.hunks]
        check = spawn("check", "--output-format=json", *words, command=ruff, cwd=site)
        diff = spawn("format", "--diff", *words, command=ruff, cwd=site)
        assert max(check.returncode, diff.returncode) < 2
        rules = [(item["filename"], item["code"]) for item in json.loads(check.stdout)]
        lines = [line for line in diff.stdout.splitlines() if line[:1] in ("+", "-")]
        return Counter(rules + lines)

    before = findings()
    cli("apply", "--target", site)
    assert not findings() - before


def test_refusals(site, tmp_path):
    output = tmp_path / "series"
    assert "not a git repository" in export(site, output).stderr
    (site / "torch/nn/modules/module.py").write_text("")
    commit_all(site)
    assert "does not fit torch/nn/modules/module.py" in export(site, output).stderr
    assert not output.exists()
    before = snapshot(site)
    assert "not empty" in export(site, site).stderr and snapshot(site) == before
