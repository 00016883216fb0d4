"""Real installs into new environments. They need a package index."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from tool_helpers import REPO, snapshot, STOCK

from marks import slow


# nox sets uv's variables, which would make it install into the tests' own environment.
HIDDEN = ("PYTHONPATH", "UV_PROJECT_ENVIRONMENT", "UV_PYTHON")
ENV = {name: value for name, value in os.environ.items() if name not in HIDDEN}


def call(*words, **options):
    words = [str(word) for word in words]
    result = subprocess.run(words, env=ENV, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(installer, python, *words):
    if installer == "pip":
        call(sys.executable, "-m", "pip", "--python", python, *words)
    else:
        call(sys.executable, "-m", "uv", "pip", *words, "--python", python)


def new_environment(folder):
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    return folder / "bin/python", packages


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The working tree as a git repository, an sdist, and a wheel from the sdist."""
    folder = tmp_path_factory.mktemp("sources")
    junk = shutil.ignore_patterns(
        ".*", "build", "dist", "*.egg-info", "__pycache__", "*venv*"
    )
    repo = shutil.copytree(REPO, folder / "repo", ignore=junk)
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
        call("git", *words, cwd=repo)
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repo)
    return {
        "wheel": list(folder.glob("*.whl")),
        "sdist": list(folder.glob("*.tar.gz")),
        "git": [f"git+{repo.as_uri()}"],
        "editable": ["--editable", repo],
    }


@pytest.mark.parametrize("installer", ["pip", slow("uv")])
@pytest.mark.parametrize("source", ["wheel", slow("sdist"), "git", slow("editable")])
def test_works_outside_the_checkout(sources, site, tmp_path, installer, source):
    python, packages = new_environment(tmp_path / "venv")
    install(installer, python, "install", *sources[source])
    assert not (packages / "torch").exists()
    before = snapshot(shutil.move(site / "torch", packages / "torch"))
    command = python.with_name("torch-passthrough")
    notes = call(command, "apply", cwd=tmp_path).split("Upgrade notes: ")[1].strip()
    assert Path(notes).read_bytes() == (REPO / "docs/upgrading.md").read_bytes()
    for name, content in STOCK.patch.render(STOCK.stock).items():
        assert (packages / name).read_bytes() == content
    call(command, "revert", cwd=tmp_path)
    assert snapshot(packages / "torch") == before
    assert "0 of 0" in call(command, "migrate", "--check", site, cwd=tmp_path)


@pytest.mark.parametrize("source", [slow("wheel"), "git"])
def test_example_runs_outside_the_checkout(sources, tmp_path, source):
    python, packages = new_environment(tmp_path / "venv")
    install("uv", python, "install", *sources[source])
    paths = f"{STOCK.root}\n{sysconfig.get_path('purelib')}\n"
    (packages / "dependencies.pth").write_text(paths)
    example = shutil.copy(REPO / "examples/round_trip.py", tmp_path)
    run = [python.with_name("torch-passthrough"), "run", "--"]
    if source == "wheel":  # Without a compiler, the example takes another backend.
        run = ["env", "CXX=absent", *run]
    text = call(*run, python, example, cwd=tmp_path)
    assert text.count("outputs match") == 5 and "step 6" in text
    assert ("aot_eager" in text) == (source == "wheel" or not shutil.which("g++"))


@pytest.mark.slow
def test_plain_python_keeps_the_fix_after_uninstall(sources, tmp_path):
    python, packages = new_environment(tmp_path / "venv")

    def link(source, target):
        # Sources are copied, so that no fault of `apply` could reach the real torch.
        if source.endswith(".py"):
            shutil.copy2(source, target)
        else:
            os.symlink(source, target)

    ignore = shutil.ignore_patterns("include", "lib", ".torch-passthrough.json")
    shutil.copytree(
        STOCK.root / "torch", packages / "torch", ignore=ignore, copy_function=link
    )
    (packages / "torch/lib").symlink_to(STOCK.root / "torch/lib")
    for name in STOCK.patch.hunks:
        (packages / name).write_bytes(STOCK.stock(name))
    install("uv", python, "install", *sources["wheel"])
    (packages / "dependencies.pth").write_text(
        f"{STOCK.root}\n{sysconfig.get_path('purelib')}\n"
    )
    call(python.with_name("torch-passthrough"), "apply", cwd=tmp_path)
    install("uv", python, "uninstall", "torch-passthrough")
    code = (
        "import torch; model = torch.compile(torch.nn.PReLU(), backend='eager');"
        "print(torch.__file__, *model.state_dict())"
    )
    assert call(python, "-c", code, cwd=tmp_path).split() == [
        str(packages / "torch/__init__.py"),
        "weight",
    ]


def test_uv_recipe(sources, site, tmp_path):
    manual = (REPO / "docs/commands.md").read_text()
    recipe = [line.split() for line in manual.splitlines() if line.startswith("uv ")]
    (project := tmp_path / "project").mkdir()
    shutil.copytree(sources["editable"][1], project / "vendor/torch-passthrough")
    python = f"=={sys.version_info.major}.{sys.version_info.minor}.*"
    (project / "pyproject.toml").write_text(
        f'[project]\nname = "mine"\nversion = "1"\nrequires-python = "{python}"\n'
    )
    (project / "train.py").write_text("import torch; print(torch.__file__)")
    uv = [sys.executable, "-m", "uv"]
    call(*uv, *recipe[0][1:], "--python", sys.executable, cwd=project)
    assert 'name = "transformers"\nversion' not in (project / "uv.lock").read_text()
    (packages,) = project.glob(".venv/lib/*/site-packages")
    shutil.move(site / "torch", packages / "torch")
    torch = Path(call(*uv, *recipe[1][1:], cwd=project).strip()).parent
    assert (torch / "nn/_compiled/mode.py").exists()
