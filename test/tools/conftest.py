import shutil

import pytest
from tool_helpers import snapshot, spawn, STOCK

from releases import RELEASES
from torch_passthrough.cli import main
from torch_passthrough.patching.patch import Patch


@pytest.fixture
def site(tmp_path):
    """A site-packages with the real files that the patch edits, and a stub of torch."""
    root = tmp_path / "site"
    for name in [*STOCK.patch.hunks, "torch/version.py"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if name in STOCK.patch.hunks:
            (root / name).write_bytes(STOCK.stock(name))
        else:
            shutil.copy(STOCK.root / name, root / name)
        (root / name).with_name("__init__.py").touch()
    (root / "torch/lib").mkdir()
    (root / "torch/lib/libtorch.so").write_text("binary")
    return root


@pytest.fixture(params=RELEASES)
def earlier_release(request, release, site):
    """A function that runs the `apply` of a released main."""
    folder = release(request.param)
    for name in Patch.load(folder).hunks:
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(STOCK.root / name, site / name)
    env = {"PYTHONPATH": folder / "tools"}
    return lambda *words: spawn("apply", "--target", *words, env=env, check=True)


@pytest.fixture
def cli(capsys):
    """Run the command in this process. Returns its exit code and what it printed."""

    def run(*words):
        capsys.readouterr()
        code = main([str(word) for word in words])
        return code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def migrate(cli):
    """Convert a copy, and check what holds for every conversion. Returns the copy."""

    def run(source, status=0):
        before = snapshot(source)
        once, twice = (
            source.with_name(f"{n}-{source.name}") for n in ("once", "twice")
        )
        assert cli("migrate", "--check", source)[0] == 1
        code, text = cli("migrate", source, once)
        assert code == status and "Converted" in text, text
        assert snapshot(source) == before
        assert cli("migrate", "--check", once)[0] == status
        assert cli("migrate", once, twice)[0] == status
        assert snapshot(twice) == snapshot(once)
        return once

    return run
