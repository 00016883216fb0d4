import errno
import importlib.util
import itertools
import json
import marshal
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tool_helpers import (
    files_up_to,
    killed_at,
    obey_permissions,
    one_error,
    snapshot,
    spawn,
)

from torch.testing._internal.common_utils import TEST_WITH_SLOW
from torch_passthrough.patching import install
from torch_passthrough.patching.patch import Hunk, Patch


MODULE = "torch/nn/modules/module.py"
NEW = "torch/nn/_compiled/mode.py"
RECORD = "torch/.torch-passthrough.json"


@pytest.fixture
def on_site(cli, site):
    return lambda command: cli(command, "--target", site)


def apply_earlier_release(site, monkeypatch):
    """A release that had other hunks, one more edited file and another new one."""
    (site / "torch/dropped.py").write_text("a = 1\n")
    before = snapshot(site)
    anchor = Patch.load().hunks[MODULE][0].before
    patch = Patch(
        {NEW: b"old = True\n", "torch/nn/_gone.py": b"gone = True\n"},
        {
            MODULE: [Hunk(anchor, ("import _clean_keys", *anchor))],
            "torch/dropped.py": [Hunk(("a = 1",), ("a = 2",))],
        },
    )
    with monkeypatch.context() as context:
        context.setattr(Patch, "load", lambda: patch)
        context.setattr(install, "__version__", "0.0.1")
        install.apply(site)
    return before


def test_apply_status_revert(site, on_site):
    (site / MODULE).chmod(0o640)
    before = snapshot(site)
    code, text = on_site("status")
    assert code == 1 and "patch:    not patched" in text and str(site / "torch") in text
    code, text = on_site("apply")
    assert code == 0 and f"changed {MODULE}" in text and f"added   {NEW}" in text
    assert f"revert --target {site}" in text
    assert os.path.isfile(text.split("Upgrade notes: ")[1].strip())
    assert (site / MODULE).stat().st_mode & 0o777 == 0o640
    after = snapshot(site)
    assert "Nothing to do" in on_site("apply")[1] and snapshot(site) == after
    assert on_site("status")[0] == 0
    for _ in range(2):
        assert on_site("revert")[0] == 0 and snapshot(site) == before
    assert not (site / NEW).parent.exists()


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("0", "off"),
        ("load", "load"),
        ("1", "on"),
        ("", "on"),
        ("no", "invalid: it must be 0, load or 1"),
    ],
)
def test_status_shows_the_switch(on_site, monkeypatch, value, shown):
    monkeypatch.setenv("TORCH_COMPILE_CLEAN_KEYS", value)
    on_site("apply")
    assert f"switch:   {shown}" in on_site("status")[1]
    on_site("revert")
    assert on_site("status")[1].endswith("patch:    not patched\n")


def test_hard_links_and_bytecode(site, on_site, tmp_path):
    os.link(site / MODULE, tmp_path / "uv-cache")
    before = (site / MODULE).read_bytes()
    for command in ("apply", "revert"):
        subprocess.run([sys.executable, "-m", "compileall", "-q", site], check=True)
        on_site(command)
        for path in site.rglob("*.py"):
            cached = Path(importlib.util.cache_from_source(path)).read_bytes()
            code = compile(path.read_bytes(), "", "exec")
            assert marshal.loads(cached[16:]).co_names == code.co_names
        assert len(list(site.rglob("*.pyc"))) == len(list(site.rglob("*.py")))
    assert (tmp_path / "uv-cache").read_bytes() == before


def test_new_files_are_readable_whatever_the_umask(site):
    spawn("apply", "--target", site, umask=0o077, check=True)
    assert (site / NEW).stat().st_mode == (site / "torch/__init__.py").stat().st_mode


@pytest.mark.parametrize("name", [MODULE, NEW])
@pytest.mark.parametrize("mode", ["a", "w"])
def test_edited_file_is_kept(site, on_site, name, mode):
    on_site("apply")
    with open(site / name, mode) as file:
        file.write("# mine\n")
    before = snapshot(site)
    for command in ("revert", "apply"):
        one_error(on_site(command), site / name, "was edited")
    code, text = on_site("status")
    assert code == 1 and f"edited: {name}" in text
    assert snapshot(site) == before


@pytest.mark.parametrize("command", ["apply", "revert"])
@pytest.mark.parametrize("change", [None, "commit", "version"])
def test_reinstalled_torch(site, on_site, tmp_path, command, change):
    wheel = shutil.copytree(site, tmp_path / "wheel")
    if change == "version":
        (wheel / "torch/version.py").write_text("__version__ = '2.9.9'\n")
    if change:
        (wheel / MODULE).write_bytes(b"# upgraded\n" + (wheel / MODULE).read_bytes())
    on_site("apply")
    shutil.copytree(wheel, site, dirs_exist_ok=True)
    code, text = on_site("status")
    assert code == 1 and "half-patched" in text
    assert on_site(command)[0] == 0
    assert on_site("status")[0] == (command == "revert")
    on_site("revert")
    assert snapshot(site) == snapshot(wheel)


def test_revert_after_torch_was_uninstalled(site, on_site):
    names = list(snapshot(site))
    on_site("apply")
    for name in names:
        (site / name).unlink()
    assert on_site("revert")[0] == 0 and not snapshot(site)


@pytest.mark.parametrize("command", ["apply", "revert", "upgrade"])
def test_kill_at_any_step(site, tmp_path, cli, monkeypatch, command):
    # It comes after the last step, and would take most of the time.
    monkeypatch.setattr(install, "_write_bytecode", lambda *args: None)
    stock = apply_earlier_release(site, monkeypatch)
    cli("apply", "--target", done := shutil.copytree(site, tmp_path / "done"))
    if command != "upgrade":
        cli("revert" if command == "apply" else "apply", "--target", site)
    start, verb = snapshot(site), "revert" if command == "revert" else "apply"
    # nox tries every step. An odd stride still meets both flushes and renames.
    for step in itertools.count(0, 1 if TEST_WITH_SLOW else 19):
        tree = shutil.copytree(site, tmp_path / f"{step}")
        if not killed_at(step, verb, "--target", tree):
            break
        files = {k: v for k, v in snapshot(tree).items() if "-tmp" not in k}
        if cli("status", "--target", tree)[0] == 0:
            assert files in (start, snapshot(done))
        other = shutil.copytree(tree, tmp_path / f"{step}-other")
        assert (
            cli("apply", "--target", tree)[0]
            == cli("revert", "--target", other)[0]
            == 0
        )
        assert snapshot(tree) == snapshot(done) and snapshot(other) == stock
    assert step > 20


def test_revert_of_an_earlier_release(site, on_site, monkeypatch):
    before = apply_earlier_release(site, monkeypatch)
    assert "by release 0.0.1" in on_site("status")[1]
    assert on_site("revert")[0] == 0 and snapshot(site) == before


@pytest.mark.parametrize("upgrade", [True, False])
def test_install_that_a_release_patched(
    site, on_site, cli, earlier_release, tmp_path, upgrade
):
    stock, fresh = snapshot(site), shutil.copytree(site, tmp_path / "fresh")
    cli("apply", "--target", fresh)
    earlier_release(site)
    assert "by release 0." in on_site("status")[1]
    if upgrade:
        assert on_site("apply")[0] == 0 and snapshot(site) == snapshot(fresh)
    assert on_site("revert")[0] == 0 and snapshot(site) == stock


def test_record_format_1(site, on_site):
    """Every later release has to revert this record."""
    before = {**snapshot(site), "torch/a.py": (b"a = 1\n", 0o100644)}
    for name, text in (("torch/a.py", "a = 2\n"), ("torch/b.py", "a = 2\n")):
        (site / name).write_text(text)
        (site / name).chmod(0o644)
    written = ["1382c01db535c28d9d2e3137ea7b6ff14ed03537bc4dab2e8d40182bd48bbd69"]
    files = {
        "torch/a.py": {
            "original": "YSA9IDEK",
            "original_sha256": "cb78bd8a17f7b751fe0d4663366dcbc2"
            "57204033ef7ddd64b1f2969573b5b2e2",
            "written": written,
        },
        "torch/b.py": {
            "original": None,
            "original_sha256": "e3b0c44298fc1c149afbf4c8996fb924"
            "27ae41e4649b934ca495991b7852b855",
            "written": written,
        },
    }
    record = {"format": 1, "release": "0.1.0", "torch": "2.13.0", "files": files}
    (site / RECORD).write_text(json.dumps(record))
    assert on_site("revert")[0] == 0 and snapshot(site) == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "newer format"),
        ('"files"', "", "damaged"),
        ('"original": "', '"original": "AAAA', "has changed"),
        (f'"{MODULE}"', '"torch/../../x.py"', "not a file of torch"),
    ],
)
def test_unusable_record(site, on_site, old, new, message):
    on_site("apply")
    (site / RECORD).write_text((site / RECORD).read_text().replace(old, new))
    before = snapshot(site)
    one_error(on_site("revert"), RECORD, message)
    assert snapshot(site) == before


def test_change_that_came_from_the_series(site, on_site):
    on_site("apply")
    (site / RECORD).unlink()
    before = snapshot(site)
    assert on_site("status")[0] == on_site("apply")[0] == 0
    one_error(on_site("revert"), "Undo it with git")
    assert snapshot(site) == before


def test_misfit(site, on_site):
    (site / "torch/nn/utils/stateless.py").write_text("")
    before = snapshot(site)
    one_error(on_site("apply"), "torch/nn/utils/stateless.py", "2.6 to 2.16")
    assert snapshot(site) == before


def test_read_only_install(site):
    (site / "torch/distributed/fsdp").chmod(0o555)
    before = snapshot(site)
    result = spawn("apply", "--target", site, preexec_fn=obey_permissions)
    one_error(result, site / "torch/distributed/fsdp", "torch-passthrough run")
    assert snapshot(site) == before


@pytest.mark.parametrize("command", ["apply", "revert"])
def test_full_disk(site, on_site, command):
    if command == "revert":
        on_site("apply")
    before = snapshot(site)
    result = spawn(command, "--target", site, **files_up_to(50_000))
    one_error(result, "cannot write", site, "Nothing was changed", "File too large")
    assert "ulimit" in result.stderr and "disk space" not in result.stderr
    assert snapshot(site) == before


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EIO, errno.EBUSY])
def test_failed_rename_is_rolled_back(site, on_site, monkeypatch, number):
    before, replace, calls = snapshot(site), os.replace, itertools.count()

    def fail_once(*args):
        if next(calls) == 7:
            raise OSError(number, os.strerror(number))
        replace(*args)

    monkeypatch.setattr(os, "replace", fail_once)
    one_error(result := on_site("apply"), os.strerror(number), "Nothing was changed")
    assert ("disk space" in result[1]) == (number == errno.ENOSPC)
    assert snapshot(site) == before


def test_target_without_torch(cli, tmp_path):
    one_error(cli("apply", "--target", tmp_path), tmp_path, "contains torch/")


@pytest.mark.parametrize(("version", "notice"), [("2.16.3", False), ("2.17.0a0", True)])
def test_newer_torch(site, on_site, version, notice):
    (site / "torch/version.py").unlink()
    (site / "version.txt").write_text(f"{version}\n")  # As in an unbuilt checkout.
    code, text = on_site("apply")
    assert code == 0 and ("newer than any tested" in text) == notice
