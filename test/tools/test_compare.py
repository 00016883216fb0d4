import re
import sys
import textwrap

import pytest
from tool_helpers import snapshot, STOCK

from clean_keys_processes import stock
from torch_passthrough.patching import overlay, tree


MODEL = """
import copy, os, random, sys, numpy, torch
from torch import nn

def build():
    first = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    return nn.Sequential(torch.compile(first), torch.compile(nn.Linear(4, 4)))

model = build()
x = torch.rand(3, 4) + random.random() + numpy.random.rand()
with open("runs", "a") as file:
    file.write("x")
"""
TRAIN = """
optimizer = globals().get("optimizer") or torch.optim.Adam(model.parameters())
try:
    model(x).square().sum().backward()
    optimizer.step()
finally:
    torch.save(model.state_dict(), "saved.pt")
"""


@pytest.fixture
def compare(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*parts, launcher=()):
        (tmp_path / "train.py").write_text("".join(map(textwrap.dedent, parts)))
        code, text = cli("compare", "--", sys.executable, *launcher, "train.py")
        runs = tmp_path / "runs"
        return code, text, len(runs.read_text()) if runs.exists() else 0

    return run


def write_old_run(folder):
    import torch

    exec(MODEL.partition("model = build()")[0], names := {})
    model = names["build"]()
    optimizer = torch.optim.Adam(model.parameters())
    with torch.compiler.set_stance("force_eager"):
        model(torch.rand(3, 4)).square().sum().backward()
    optimizer.step()
    moments = {name: optimizer.state[p] for name, p in model.named_parameters()}
    torch.save({"model": model.state_dict(), "moments": moments}, folder / "old.pt")


def test_same_and_nothing_is_saved(compare, tmp_path):
    stock().run(write_old_run, tmp_path)
    resume = """
    from torch.distributed.checkpoint.state_dict import get_state_dict
    model.load_state_dict(torch.load("old.pt")["model"])
    optimizer = torch.optim.Adam(model.named_parameters())
    get_state_dict(model, optimizer)  # It takes a step, to create the state.
    open("went on", "w").close()
    """
    code, text, runs = compare(MODEL, resume, TRAIN)
    assert (code, runs) == (0, 2)
    assert "Same: up to its first optimizer step, with 6 parameters" in text
    assert set(snapshot(tmp_path)) == {"old.pt", "runs", "train.py", "went on"}


def test_each_kind_of_difference(compare, tmp_path):
    stock().run(write_old_run, tmp_path)
    by_name = """
    old = torch.load("old.pt")
    kept = {k: v for k, v in old["model"].items() if k in model.state_dict()}
    model.load_state_dict(kept, strict=False)
    groups = []
    for name, p in model.named_parameters():
        p.requires_grad_(name != "1._orig_mod.bias")
        decay = 0.1 * name.startswith("0._orig_mod.1")
        groups.append({"params": p, "weight_decay": decay})
    optimizer = torch.optim.Adam(groups)
    for name, p in model.named_parameters():
        optimizer.state[p] = old["moments"].get(name, {})
    """
    code, text, runs = compare(MODEL, by_name, TRAIN)
    assert (code, runs) == (1, 3)
    for line in (
        "6 parameters have other values, such as 0.0.weight, 0.0.bias, 0.1.weight\n",
        "3 buffers have other values, such as 0.1.running_mean",
        "1 parameter has another requires_grad, such as 1.bias\n",
        "2 parameters have other optimizer options, such as 0.1.weight "
        "(weight_decay was 0.1, is 0.0)",
        "6 parameters have other optimizer state",
        "6 parameters have other gradients",
        "torch-passthrough migrate",
    ):
        assert line in text


def test_script_without_an_optimizer(compare):
    script = """
    def main():
        net = build()
        for module in net.modules():
            if type(module) is nn.Linear:
                nn.init.zeros_(module.bias)
        net(x)
    del model
    main()
    """
    code, text, _ = compare(MODEL, script)
    assert code == 1 and "1 parameter has other values, such as 1.bias\n" in text
    assert "1 module call has other outputs, such as Sequential (call 1)" in text


def test_model_that_is_not_called_yet(compare):
    script = """
    average = copy.deepcopy(model)
    for name, p in average.named_parameters():
        p.data.mul_(name == "1._orig_mod.bias")
    """
    code, text, _ = compare(MODEL, script, TRAIN)
    assert code == 1 and "such as 1.bias in Sequential number 2\n" in text


def test_tensors_of_every_kind(compare):
    script = """
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.lazy = nn.Embedding(9, 2, sparse=True), nn.LazyLinear(2)
            self.unused, self.me = nn.Linear(2, 2, device="meta"), [self]
            self.register_buffer("wide", torch.rand(3, 2**21 + 1).bfloat16().t())
            self.register_buffer("empty", torch.ones(0))

        def forward(self, ids):
            return {"out": self.table(ids), "other": object()}

    odd = torch.compile(Odd())
    odd(torch.arange(3))["out"].sum().backward()
    """
    code, text, _ = compare(MODEL, script)
    assert code == 0 and "Same: up to its end, with 11 parameters" in text


def test_fails_only_with_the_patch(compare):
    code, text, runs = compare(MODEL, 'model.state_dict()["1._orig_mod.bias"]', TRAIN)
    assert (code, runs) == (1, 2)
    assert (
        "fails only with the patch" in text and "KeyError: '1._orig_mod.bias'" in text
    )


@pytest.mark.parametrize(
    ("parts", "why", "expected_runs"),
    [
        (["print(1)"], "no model was seen", 0),
        ([MODEL, "1 / 0"], "without the patch too.*ZeroDivisionError", 1),
        ([MODEL, "x += os.getpid()", TRAIN], "also differ.*other gradients", 3),
        (
            ["import os; os.environ['TORCH_COMPILE_CLEAN_KEYS'] = '1'", MODEL],
            "be switched",
            1,
        ),
    ],
    ids=["no model", "fails", "chance", "switch"],
)
def test_cannot_tell(compare, parts, why, expected_runs):
    code, text, runs = compare(*parts)
    assert (code, runs) == (2, expected_runs)
    assert re.search(f"Cannot tell: .*{why}", text, re.DOTALL)


def test_command_that_cannot_start(cli):
    code, text = cli("compare", "--", "no-such-command")
    assert code == 2 and "error: cannot run no-such-command" in text


def test_users_sitecustomize_still_runs(compare, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("open('runs', 'a').write('x')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    assert compare("pass")[2] == 1


def test_install_that_apply_has_patched(compare, cli, tmp_path, monkeypatch):
    files = {name: STOCK.stock(name) for name in STOCK.patch.names}
    monkeypatch.setenv("TORCH_PASSTHROUGH_CACHE", str(tmp_path / "cache"))
    install = overlay.ensure(STOCK, files)
    (install / tree.OVERLAY_MARKER).unlink()  # That makes it an install like any other.
    assert cli("apply", "--target", install)[0] == 0
    monkeypatch.setenv("PYTHONPATH", str(install))
    monkeypatch.setattr(tree, "imported_root", lambda: install)
    check = f"assert torch.__file__.startswith('{install}')\n"
    code, text, _ = compare(MODEL, check, "model.state_dict()['1._orig_mod.bias']")
    assert code == 1 and "KeyError" in text


def test_each_rank_under_torchrun(compare, tmp_path):
    script = """
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
    if torch.distributed.get_rank() == 1:
        optimizer = torch.optim.SGD([
            {"params": p, "lr": 0.5 if name == "module.1._orig_mod.bias" else 0.1}
            for name, p in model.named_parameters()
        ])
    """
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    code, text, runs = compare(MODEL, script, TRAIN, launcher=launcher)
    assert (code, runs) == (1, 6) and "rank 0" not in text
    assert (
        "rank 1: 1 parameter has other optimizer options, such as module.1.bias" in text
    )
    assert not (tmp_path / "saved.pt").exists()
