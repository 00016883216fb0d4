"""The series, on a git repository made from the installed wheel's Python files."""

import json
import os
import re
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest
from tool_helpers import REPO, snapshot, spawn, STOCK


IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "Test"), ("EMAIL", "test@example.invalid"))
}
# `nox -s series` runs every exported test after each commit.
EVERY_TEST = bool(os.environ.get("SERIES_TESTS"))
# For each commit, a file of tests that it adds, and some quick ones in it.
OWN_TESTS = {
    "test_flat_parameter_names": "",
    "test_optimizer_names": "",
    "test_load_with_hooks": "",
    "test_override_state_dict": "TestOverrides",
    "test_resume_either_spelling": "TestInOneProcess and directory",
    "test_look_up_keys": "test_dicts_at_any_depth",
    "test_use_old_names": "test_functional_call_writes_back",
    "test_quantize_compiled_model": "test_compiled_layer_is_found",
}
FIRST_WITH_A_SWITCH, FIRST_WITH_CLEAN_KEYS = 3, 4
UPSTREAM_TESTS = ("test/dynamo", "test/distributed")
OUTSIDE = r"passthrough|peft|deepspeed|diffusers|lightning|accelerate|timm|tensordict"


def git(folder, *words):
    return spawn(*words, command=["git"], cwd=folder, env=IDENTITY, check=True).stdout


def export(checkout, output):
    command = [sys.executable, REPO / "tools/dev/export_series.py"]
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
    for name in ("torch/include", "torch/lib"):  # Inductor needs the headers.
        (root / name).symlink_to(STOCK.root / name)
    for name in STOCK.patch.names:
        (root / name).unlink(missing_ok=True)
        if name in STOCK.patch.hunks:
            (root / name).write_bytes(STOCK.stock(name))
    (root / ".gitignore").write_text("*\n!*/\n!*.py\n")
    commit_all(root)
    return root


def test_series(checkout, tmp_path, cli, capsys):
    patches = export(checkout, tmp_path / "series").stdout.split()
    assert len(patches) == len(OWN_TESTS) and not git(checkout, "status", "--porcelain")

    def python(*words, **variables):
        env = {"PYTHONPATH": checkout, **variables}
        result = spawn(*words, command=[sys.executable], env=env, cwd=checkout)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    for number, (patch, own) in enumerate(zip(patches, OWN_TESTS), 1):
        git(checkout, "am", "--whitespace=error", patch)
        added = "\n".join(re.findall(r"^[+\w].*", Path(patch).read_text(), re.M))
        assert not re.findall(OUTSIDE, added, re.I)
        code, status = cli("status", "--target", checkout)
        assert code == (number < FIRST_WITH_CLEAN_KEYS)
        if number >= FIRST_WITH_A_SWITCH:
            assert "switch:   load" in status and "half" not in status
        changed = git(
            checkout, "diff", "--name-only", "--diff-filter=d", "HEAD~"
        ).split()
        (own_file,) = (name for name in changed if Path(name).stem == own)
        if EVERY_TEST:
            folders = [name for name in UPSTREAM_TESTS if (checkout / name).exists()]
            summary = python("-m", "pytest", "-q", *folders).splitlines()[-1]
            with capsys.disabled():  # Or else `cli` would take the line.
                print(number, summary)
        else:
            # In the mode that the tests need, they start no second process.
            mode = "1" if 'runs_in("1")' in (checkout / own_file).read_text() else ""
            words = ["-m", "pytest", own_file, "-k", OWN_TESTS[own]]
            python(*words, TORCH_COMPILE_CLEAN_KEYS=mode)
        # No commit uses a name that only a later one has.
        edited = [name for name in changed if name in STOCK.patch.hunks]
        lint = ["-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F821"]
        python(*lint, *edited)
        ours = [name for name in changed if name not in STOCK.patch.hunks]
        config = ["--config", REPO / "tools/dev/upstream_ruff.toml", "--no-cache"]
        python("-m", "ruff", "check", *config, *ours)
        python("-m", "ruff", "format", "--check", *config, *ours)
    # run_tests() takes another runner when CI is set, and that one writes a report.
    card = "test/dynamo/test_optimized_module_state_dict.py"
    python(card, "TestStateDict.test_keys", CI="true")
    assert list(checkout.glob("**/test-reports/**/*.xml"))
    for name, content in STOCK.patched("load").items():
        assert (checkout / name).read_bytes() == content or name.endswith("advice.py")
    for name in UPSTREAM_TESTS:
        for path in (REPO / name).rglob("*.py"):
            assert (checkout / path.relative_to(REPO)).read_bytes() == path.read_bytes()


def test_hunks_add_no_lint(site, cli):
    def findings():
        config = ["--config", REPO / "tools/dev/upstream_ruff.toml", "--no-cache"]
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
    assert findings() - before == Counter()


def test_refusals(site, tmp_path):
    output = tmp_path / "series"
    assert "not a git repository" in export(site, output).stderr
    (site / "torch/nn/modules/module.py").write_text("")
    commit_all(site)
    assert "does not fit torch/nn/modules/module.py" in export(site, output).stderr
    assert not output.exists()
    before = snapshot(site)
    assert "not empty" in export(site, site).stderr and snapshot(site) == before
