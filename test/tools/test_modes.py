"""A mode that is chosen for an install or a command stays, and can be asked for."""

import os
import sys

import pytest
from tool_helpers import COMMAND, one_error, REPO, snapshot, spawn

import torch_passthrough
from stock_processes import load_mode, stock, switched_off


VARIABLE = "TORCH_COMPILE_CLEAN_KEYS"
ASK = [sys.executable, "-c", "import torch_passthrough as p; print(p.mode())"]
DROP = ["env", "-u", VARIABLE]


@pytest.fixture
def ask(site, tmp_path):
    """Run a command with ``site`` as the installed torch. Returns what it printed."""
    path = os.pathsep.join([str(site), str(REPO / "tools")])
    env = {"PYTHONPATH": path, "TORCH_PASSTHROUGH_CACHE": tmp_path / "cache"}

    def run(*command, variable=""):
        result = spawn(command=command, env={**env, VARIABLE: variable})
        return (result.stdout + result.stderr).strip()

    return run


@pytest.mark.parametrize("mode", ["0", "load", "1"])
def test_apply(site, cli, ask, mode):
    before = snapshot(site)
    assert ask(*ASK, variable="1") == "0"
    for words in (["--mode", mode], []):
        assert f"Default mode: {mode}\n" in cli("apply", "--target", site, *words)[1]
        assert ask(*ASK) == ask(*COMMAND, "run", *ASK) == mode
    assert ask(*ASK, variable="load") == "load"
    code, text = cli("status", "--target", site)
    assert code == 0 and f"default:  {mode}\n" in text
    assert cli("revert", "--target", site)[0] == 0 and snapshot(site) == before


def test_apply_changes_the_mode_and_keeps_it_over_a_reinstall(site, cli, ask):
    wheel = snapshot(site)
    assert "overrides that only while" in ask(*COMMAND, "apply", variable="load")
    assert ask(*ASK) == "1"
    cli("apply", "--target", site, "--mode", "load")
    for name, (content, _) in wheel.items():
        (site / name).write_bytes(content)
    cli("apply", "--target", site)
    assert ask(*ASK) == "load"


@pytest.mark.parametrize("installed", [None, "1", "load"])
def test_run_and_activate(site, cli, ask, installed):
    if installed:
        cli("apply", "--target", site, "--mode", installed)
    run = [*COMMAND, "run", "--mode", "load", "--"]
    for command in (ASK, [*DROP, *ASK], [*DROP, *COMMAND, "run", *ASK]):
        assert ask(*run, *command, variable="1") == "load"
    code = (
        "import subprocess, torch_passthrough as p; p.activate(mode='0');"
        f"print(p.mode(), flush=True); subprocess.run({[*DROP, *ASK]})"
    )
    assert ask(sys.executable, "-c", code, variable="1").split() == ["0", "0"]


def test_real_torch_takes_the_default():
    code = "import torch; print(torch.nn._compiled.mode.MODE)"
    result = spawn("run", "--mode", "load", "--", *DROP, sys.executable, "-c", code)
    assert result.stdout == "load\n"


def mode():
    return torch_passthrough.mode()


def test_mode_after_torch_is_imported():
    others = [processes().run(mode) for processes in (stock, switched_off, load_mode)]
    assert (mode(), others) == ("1", ["0", "0", "load"])
    for wanted, cause in (("load", "already imported in mode 1"), ("on", "must be")):
        with pytest.raises(torch_passthrough.PassthroughError, match=cause):
            torch_passthrough.activate(mode=wanted)
    assert VARIABLE not in os.environ


def test_bad_variable(site, cli, ask):
    cli("apply", "--target", site)
    assert "PassthroughError: the mode is invalid" in ask(*ASK, variable="yes")


def test_tree_that_the_series_patched(site, cli):
    cli("apply", "--target", site)
    (site / "torch/.torch-passthrough.json").unlink()
    one_error(cli("apply", "--target", site, "--mode", "load"), f"{VARIABLE}=load")


def test_install_of_an_earlier_release(site, cli, ask, earlier_release):
    assert "Patched" in earlier_release(site).stdout
    code, text = cli("status", "--target", site)
    assert code == 0 and "patched by release 0." in text
    if (site / "torch/nn/_compiled").exists():  # Since 0.5, the switch is the same.
        assert "switch:   on" in text and ask(*ASK) == "1"
    else:
        assert "switch" not in text and "Run: torch-passthrough apply" in ask(*ASK)
    code = "import torch, os; print(*os.listdir(torch.__path__[0] + '/nn'))"
    names = ask(*COMMAND, "run", sys.executable, "-c", code).split()
    assert [n for n in names if n.startswith("_") and n[1] != "_"] == ["_compiled"]
    # Without the record, it is a checkout with that release's series.
    (site / "torch/.torch-passthrough.json").unlink()
    assert ask(*COMMAND, "run", "echo", "ran").startswith("torch-passthrough: error")


@pytest.mark.parametrize("earlier_release", ["9ddde06"], indirect=True)
def test_upgrade_keeps_the_mode(site, cli, ask, earlier_release):
    earlier_release(site, "--mode", "load")
    assert ask(*COMMAND, "run", *ASK) == "load"
    assert "Default mode: load" in cli("apply", "--target", site)[1]


def test_edited_patch_of_an_earlier_release_is_refused(site, ask, earlier_release):
    earlier_release(site)
    added = [*site.glob("torch/nn/_clean_keys.py"), site / "torch/nn/_compiled/mode.py"]
    with open(added[0], "a") as file:
        file.write("# mine\n")
    assert "error: the torch in" in ask(*COMMAND, "run", "echo", "ran")
