import os
import shutil
import signal
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from tool_helpers import COMMAND, one_error, REPO, snapshot, spawn

import torch_passthrough
from torch_passthrough.patching import overlay
from torch_passthrough.patching.patch import Patch
from torch_passthrough.patching.tree import Tree


WHERE = [sys.executable, "-c", "import torch; print(torch.__file__)"]
KEYS = "import torch; print(*torch.compiler.disable(torch.nn.PReLU()).state_dict())"


@pytest.fixture
def env(site, tmp_path):
    """Makes ``site`` the installed torch."""
    path = os.pathsep.join([str(site), str(REPO / "tools")])
    return {"PYTHONPATH": path, "TORCH_PASSTHROUGH_CACHE": tmp_path / "cache"}


def where(env):
    result = spawn("run", "--", *WHERE, env=env)
    assert (result.returncode, result.stderr) == (0, "")
    return Path(result.stdout.strip()).parents[1]


def test_real_torch_in_a_grandchild():
    env = {"PYTHONPATH": os.environ["PYTORCH_TEST_STOCK_PYTHONPATH"]}
    shell = f'{sys.executable} -c "{KEYS}"; exit 7'
    result = spawn("run", "--", "sh", "-c", shell, env=env)
    assert (result.returncode, result.stdout) == (7, "weight\n")


def test_install_is_untouched(site, env):
    before = snapshot(site)
    code = "import torch, torch.version"
    env["PYTHONDONTWRITEBYTECODE"] = ""
    assert spawn("run", sys.executable, "-c", code, env=env).returncode == 0
    assert snapshot(site) == before
    assert b"LevelLoader" in (where(env) / "torch/nn/modules/module.py").read_bytes()


def test_arguments_input_and_signals_pass_through(env):
    result = spawn(
        "run",
        "--",
        "sh",
        "-c",
        'cat; echo "$@"',
        "sh",
        "--",
        "--help",
        "a b",
        env=env,
        input="in ",
    )
    assert result.stdout == "in -- --help a b\n"
    assert spawn("run", "--", "sh", "-c", "kill -PIPE $$", env=env).returncode == -13


def test_command_that_cannot_start(env, tmp_path):
    one_error(
        spawn("run", "--", "no-such-command", env=env), "no-such-command", code=127
    )
    one_error(spawn("run", "--", tmp_path, env=env), "Permission denied", code=126)
    for words in ([], [""]):
        result = spawn("run", "--", *words, env=env)
        assert result.returncode == 2 and "name a command" in result.stderr


@pytest.fixture
def other_environment(site, tmp_path):
    """The Python of a second environment, and the site-packages of its own torch."""
    venv.create(tmp_path / "other", symlinks=True)
    (packages,) = (tmp_path / "other").glob("lib/*/site-packages")
    shutil.copytree(site / "torch", packages / "torch")
    (packages / "torch/__init__.py").write_text("print('other torch')\n")
    return tmp_path / "other/bin/python", packages


@pytest.mark.parametrize("through", ["python", "script", "run"])
def test_other_environment_gets_its_own_torch_patched(
    other_environment, tmp_path, through
):
    python, _ = other_environment
    code = "import torch, os; print(*os.listdir(torch.__path__[0] + '/nn'))"
    command = [python, "-c", code]
    if through == "script":
        command = [python.with_name("train")]
        command[0].write_text(f"#!{python}\n{code}")
        command[0].chmod(0o755)
    elif through == "run":
        command = [*COMMAND, "run", "--", *command]
    result = spawn("run", "--", *command)
    assert "other torch" in result.stdout and "_compiled" in result.stdout
    assert result.stderr == ""


@pytest.mark.parametrize("is_same_version", [True, False])
def test_child_in_another_environment(other_environment, is_same_version):
    python, packages = other_environment
    first = python.parents[2] / "site"
    if not is_same_version:
        (packages / "torch/version.py").write_text("__version__ = '2.9.9'")
    code = (
        f"import sys, subprocess, torch_passthrough; sys.path.insert(0, '{first}');"
        "torch_passthrough.activate(); import torch;"
        f"subprocess.run(['{python}', '-c', 'import torch'])"
    )
    errors = spawn(code, command=[sys.executable, "-c"]).stderr
    refusal = f"ImportError: {python} has its own torch in {packages}"
    assert not errors if is_same_version else refusal in errors


def test_child_is_refused_after_torch_was_upgraded(site, env):
    (site / "torch/__init__.py").write_text("import os\nimport torch.version\n")
    upgrade = f"echo 'raise SystemExit(3)' > {site}/torch/version.py"
    child = f"{sys.executable} -c 'import torch'"
    result = spawn("run", "--", "sh", "-c", f"{child} && {upgrade}; {child}", env=env)
    assert result.returncode == 1 and result.stderr.count("mix of two versions") == 1


def test_windows_finds_the_program_and_leaves_ctrl_c_to_it(cli, monkeypatch):
    calls = []
    monkeypatch.setenv("PYTHONPATH", os.environ["PYTHONPATH"])
    monkeypatch.setattr(overlay, "for_installed_torch", lambda root, mode: None)
    monkeypatch.setattr(shutil, "which", lambda name: sys.executable)
    monkeypatch.setattr(signal, "signal", lambda *args: calls.append(args))
    monkeypatch.setattr(subprocess, "call", lambda words: calls.append(words) or 5)
    monkeypatch.setattr(sys, "platform", "win32")
    assert cli("run", "--", "python", "train.py")[0] == 5
    (number, handler), words = calls
    assert number == signal.SIGINT and handler(number, None) is None
    assert words == [sys.executable, "train.py"]


def test_killed_build_is_cleared_away(env):
    code = (
        "import os, py_compile, torch_passthrough;"
        "py_compile.compile = lambda *a, **k: os.kill(os.getpid(), 9);"
        "torch_passthrough.activate()"
    )
    assert spawn(code, command=[sys.executable, "-c"], env=env).returncode == -9
    cache = env["TORCH_PASSTHROUGH_CACHE"]
    assert list(cache.rglob("__init__.py"))
    (cache / "tmpnot_ours").mkdir()
    folder = where(env)
    assert set(cache.iterdir()) == {folder.parent, cache / "tmpnot_ours"}


def test_cached_until_torch_changes(site, env):
    first = where(env)
    (first / "mark").touch()
    assert (where(env) / "mark").exists()
    (site / "torch/nn/added.py").touch()
    assert (where(env) / "torch/nn/added.py").exists()
    with open(site / "torch/nn/modules/module.py", "a") as file:
        file.write("# changed\n")
    assert (where(env) / "torch/nn/modules/module.py").read_text().endswith("changed\n")


def test_rebuilt_when_the_patch_changes(site, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_PASSTHROUGH_CACHE", str(tmp_path / "cache"))
    tree = Tree(site, Patch.load())
    folders = [overlay.ensure(tree, {"torch/new.py": text}) for text in (b"1", b"2")]
    assert [(folder / "torch/new.py").read_text() for folder in folders] == ["1", "2"]


@pytest.mark.parametrize(
    "name",
    [
        "torch/__init__.py",
        "torch/nn/_compiled/mode.py",
        "torch/version.py",
        "torch/lib",
    ],
)
def test_damaged_cache_is_rebuilt(env, name):
    (where(env) / name).unlink()
    assert (where(env) / name).exists()


def test_ranks_that_start_at_once(env):
    with ThreadPoolExecutor(8) as pool:
        folders = set(pool.map(where, [env] * 8))
    assert list(env["TORCH_PASSTHROUGH_CACHE"].iterdir()) == [f.parent for f in folders]


def test_run_inside_run(env):
    code = "import os; print(os.environ['PYTHONPATH'])"
    result = spawn(
        "run", "--", *COMMAND, "run", "--", sys.executable, "-c", code, env=env
    )
    assert result.stdout.strip() == f"{where(env)}{os.pathsep}{env['PYTHONPATH']}"
    assert (
        "as an overlay of"
        in spawn("run", *COMMAND, "status", env=env, check=True).stdout
    )


@pytest.mark.parametrize("refused", [["symlink"], ["symlink", "link"]])
def test_without_links(site, tmp_path, monkeypatch, refused):
    def refuse(*args, **kwargs):
        raise PermissionError("not allowed here")

    monkeypatch.setenv("TORCH_PASSTHROUGH_CACHE", str(tmp_path / "cache"))
    for name in refused:
        monkeypatch.setattr(os, name, refuse)
    before, tree = snapshot(site), Tree(site, Patch.load())
    folder = overlay.ensure(tree, tree.patched())
    assert (folder / "torch/lib/libtorch.so").read_text() == "binary"
    assert Tree(folder, tree.patch).state.value == "patched"
    assert snapshot(site) == before


def test_patched_files_get_bytecode_of_their_own(site, env):
    options = ["-q", "--invalidation-mode", "unchecked-hash"]
    subprocess.run([sys.executable, "-m", "compileall", *options, site], check=True)
    before = snapshot(site)
    folder = where({**env, "PYTHONDONTWRITEBYTECODE": "1"})
    linked = {p.name.split(".")[0] for p in folder.rglob("*.pyc") if p.is_symlink()}
    assert linked == {"__init__", "version"}
    (cached,) = folder.glob("torch/nn/modules/__pycache__/module.*.pyc")
    assert b"LevelLoader" in cached.read_bytes()
    assert snapshot(site) == before


def test_patched_torch_gets_no_overlay(site, env, cli):
    cli("apply", "--target", site)
    assert where(env) == site


def test_half_patched_torch_gets_an_overlay(site, env, cli):
    cli("apply", "--target", site)
    (site / "torch/nn/_compiled/mode.py").unlink()
    assert Tree(where(env), Patch.load()).state.value == "patched"


def test_misfit(site, env):
    (site / "torch/nn/modules/module.py").write_text("")
    one_error(
        spawn("run", "--", "true", env=env), "does not fit torch/nn/modules/module.py"
    )


def test_missing_torch(tmp_path):
    for name in ("packaging", "platformdirs", "unidiff"):
        shutil.copytree(Path(sys.modules[name].__file__).parent, tmp_path / name)
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(REPO / "tools")])}
    command = [sys.executable, "-S", "-m", "torch_passthrough"]
    # The checkout's own torch/ is on the path, and is no torch.
    result = spawn("run", "--", "true", command=command, env=env, cwd=REPO)
    one_error(result, "torch is not installed")


def test_unusable_cache(site, env):
    env["TORCH_PASSTHROUGH_CACHE"] = site / "torch/version.py/cache"
    one_error(spawn("run", "--", "true", env=env), "Set TORCH_PASSTHROUGH_CACHE")


def test_activate(env):
    code = (
        "import subprocess, torch_passthrough as p; p.activate(); p.activate();"
        f"import torch; print(torch.__file__, flush=True); subprocess.run({WHERE})"
    )
    result = spawn(code, command=[sys.executable, "-c"], env=env)
    assert result.stdout.split() == [str(where(env) / "torch/__init__.py")] * 2


def test_activate_after_import(env):
    code = "import torch, torch_passthrough; torch_passthrough.activate()"
    result = spawn(code, command=[sys.executable, "-c"], env=env)
    assert "PassthroughError: a torch without this release's patch" in result.stderr
    import torch

    before = list(sys.path)
    torch_passthrough.activate()
    assert torch.nn._compiled.mode.CLEAN_KEYS and sys.path == before


@pytest.mark.parametrize(
    "words", [["--help"], ["--version"], ["status"], ["migrate", "--check", "."]]
)
def test_torch_is_not_imported(site, env, words):
    (site / "torch/__init__.py").write_text("raise SystemExit('imported')")
    result = spawn(*words, env=env, cwd=site)
    assert result.stdout and not result.stderr


@pytest.mark.parametrize(
    ("switch", "expected"), [("", "True"), ("0", "False"), ("load", "False")]
)
def test_is_active_before_torch_is_imported(env, switch, expected):
    code = (
        "from torch_passthrough import *; print(is_active(), activate() or is_active())"
    )
    env["TORCH_COMPILE_CLEAN_KEYS"] = switch
    result = spawn(code, command=[sys.executable, "-c"], env=env)
    assert result.stdout.split() == ["False", expected]
