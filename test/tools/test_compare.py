"""The verdicts of `compare`. Each run starts Python again, so cases share scripts."""

import re
import sys
import textwrap

import pytest
from safetensors.torch import save_file
from tool_helpers import snapshot, STOCK

import torch
from stock_processes import stock
from torch_passthrough.patching import overlay, tree


MODEL = """
import copy, os, random, sys, numpy, torch
from torch import nn

def build():
    first = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    return nn.Sequential(torch.compile(first), torch.compile(nn.Linear(4, 4)))

model = build()
x = torch.rand(3, 4) + random.random() + numpy.random.rand()
"""
# Without a wrapper or an optimizer, Dynamo is not imported, which saves seconds.
EAGER = """
import os, torch
model, x = torch.nn.Linear(4, 4), torch.ones(4)
"""
TRAIN = """
optimizer = globals().get("optimizer") or torch.optim.Adam(model.parameters())
try:
    model(x).square().sum().backward()
    optimizer.step()
finally:
    torch.save(model.state_dict(), "saved.pt")
"""
ONCE = """
if os.environ["TORCH_COMPILE_CLEAN_KEYS"] == "1":
    assert os.system("mkdir failed")
"""
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


@pytest.fixture
def compare(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*parts, launcher=(), options=(), shell=""):
        (tmp_path / "train.py").write_text("".join(map(textwrap.dedent, parts)))
        command = [sys.executable, *launcher, "train.py"]
        if shell:
            command = ["sh", "-c", shell.format(python=sys.executable)]
        code, text = cli("compare", *options, "--", *command)
        return code, text, text.count("Running with")

    return run


def write_old_run(folder):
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
    for name in ("ckpt.pt", "open.pt", "m.safetensors", "dcp/.metadata", "log.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("precious")
    before = snapshot(tmp_path)
    resume = """
    from torch.distributed.checkpoint.state_dict import get_state_dict
    print("started", file=open("log.txt", "w"))
    model.load_state_dict(torch.load("old.pt")["model"])
    optimizer = torch.optim.Adam(model.named_parameters())
    get_state_dict(model, optimizer)  # It takes a step, to create the state.
    os.system("touch went-on")
    """
    save = """
    import safetensors.torch, torch.distributed.checkpoint as dcp
    state = model.state_dict()
    for name in ("ckpt.pt", "new.pt", "ckpt.tmp"):
        torch.save({"model": state}, name)
    os.replace("ckpt.tmp", "old.pt")
    with open("open.pt", "wb") as file:
        torch.save(state, file)
    os.makedirs("out/step-0")
    for name in ("m.safetensors", "out/step-0/m.safetensors"):
        safetensors.torch.save_file(state, name)
        model.load_state_dict(safetensors.torch.load_file(name))
    for name in ("dcp", "new-dcp"):
        dcp.save({"model": model}, checkpoint_id=name)
        dcp.load({"model": model}, checkpoint_id=name)
    model.load_state_dict(torch.load("new.pt", mmap=True)["model"])
    open("latest", "w").write("step-0")
    """
    odd_tensors = """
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
    with torch._subclasses.FakeTensorMode():
        fake = nn.Linear(4, 4)
        fake(torch.rand(4))
    if hasattr(torch.jit, "trace"):
        traced = torch.jit.trace(nn.Sequential(nn.Tanh()), x)
        traced.save("ckpt.pt")
        traced._save_for_lite_interpreter("ckpt.pt")
        torch.jit.trace(torch.tanh, x).save("ckpt.pt")
    with torch.package.PackageExporter("ckpt.pt") as package:
        package.save_text("a", "b", "c")
    assert torch.package.PackageImporter("ckpt.pt").load_text("a", "b") == "c"
    """
    code, text, runs = compare(MODEL, resume, save, odd_tensors, TRAIN)
    assert (code, runs) == (0, 3), text
    assert "both from old keys and from clean ones" in text and "--until" not in text
    assert "Same: up to its first optimizer step, with 13 parameters" in text
    assert "Saved tensors: 72" in text and "Nothing was compiled" not in text
    assert text.index("experiment trackers") < text.index("Running")
    after = snapshot(tmp_path)
    assert after.pop("went-on") and after.pop("train.py") and after == before
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["dcp"]


def test_optimizer_of_its_own_kind_and_nothing_compiled(compare, tmp_path):
    (tmp_path / "ckpt.pt").write_text("precious")
    script = """
    while True:
        model(x).sum().backward()
        model.bias.data -= model.bias.grad
        torch.save(model.state_dict(), "ckpt.pt")
    """
    code, text, _ = compare(EAGER, script)
    assert code == 0 and "Same: up to its first save after a backward pass" in text
    assert "Nothing was compiled" in text and "No resume was checked" in text
    assert (tmp_path / "ckpt.pt").read_text() == "precious"


def test_each_kind_of_difference(compare, tmp_path):
    stock().run(write_old_run, tmp_path)
    by_name = """
    torch.optim.SGD(model.parameters()).step()  # As for a scheduler.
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
    average = nn.Sequential(torch.compile(nn.Identity()), torch.compile(nn.PReLU()))
    average = copy.deepcopy(average)
    for name, p in average.named_parameters():
        p.data.mul_(name == "1._orig_mod.weight")
    wrapper = torch.compile(module := nn.Softmax(0))
    (wrapper if wrapper != module else module)(x)
    state = torch.compile(nn.Embedding(1, 1)).state_dict()
    torch.save({k[10:]: v for k, v in state.items()}, "a.pt")
    """
    code, text, runs = compare(MODEL, by_name, TRAIN)
    assert (code, runs) == (1, 4)
    for line in (
        "7 parameters have other values, such as 0.0.weight in Sequential, 0.0.bias",
        "3 buffers have other values, such as 0.1.running_mean",
        "1 parameter has another requires_grad, such as 1.bias in Sequential\n",
        "2 parameters have other optimizer options, such as 0.1.weight in Sequential "
        "(weight_decay was 0.1, is 0.0)",
        "6 parameters have other optimizer state",
        "6 parameters have other gradients",
        "number of compiled calls, such as Softmax (only without the patch)",
        "2 saved tensors have another name or value, such as save 1 ['weight']",
        "torch-passthrough migrate",
        "change nothing else, set TORCH_COMPILE_CLEAN_KEYS=load",
    ):
        assert line in text


def test_models_that_are_gone_by_the_end(compare, tmp_path):
    stock().run(write_old_run, tmp_path)
    script = """
    def resume(net):
        old = torch.load("old.pt")["model"]
        kept = {k: v for k, v in old.items() if k in net.state_dict()}
        net.load_state_dict(kept, strict=False)

    def main():
        resume(build())
        net = nn.Sequential(nn.Tanh(), torch.compile(nn.PReLU()))
        for module in net.modules():
            if type(module) is nn.PReLU:
                nn.init.zeros_(module.weight)
        net(-x)

    del model
    import multiprocessing
    worker = multiprocessing.get_context("fork").Process(target=lambda: resume(build()))
    worker.start()
    worker.join()
    main()
    """
    code, text, _ = compare(MODEL, script)
    assert code == 1 and "7 parameters have other values" in text
    assert "1 module call has other outputs, such as Sequential (call 1)" in text
    assert "6 parameters have other values, such as 0.0.weight, 0.0.bias" in text


def test_skipped_weights_beside_noisy_gradients(compare):
    script = """
    if "_orig_mod.bias" in torch.compiler.disable(model).state_dict():
        torch.nn.init.zeros_(model.bias)
    (model(x) * os.getpid()).sum().backward()
    """
    code, text, _ = compare(EAGER, script)
    assert code == 1 and "1 parameter has other values, such as bias" in text
    assert "gradients" not in text


@pytest.mark.parametrize(
    ("strict", "cause"), [(True, "Missing key"), (False, "1 keys, such as bias, are")]
)
def test_patch_cures_it(compare, strict, cause):
    state = '{"weight": torch.eye(4), "_orig_mod.bias": x}'
    code, text, runs = compare(EAGER, f"model.load_state_dict({state}, {strict})")
    assert (code, runs) == (1, 4) and "Different: the patch cures" in text
    assert cause in text and "migrate" not in text


@pytest.mark.parametrize(
    ("parts", "why", "expected_runs"),
    [
        (["print(1)"], "no model was seen", 1),
        (["1 / 0"], "without the patch too.*ZeroDivisionError", 2),
        ([EAGER, "model(x * os.getpid())"], "also differ.*other outputs", 3),
        (
            ["import os; assert not os.system('mkdir lock')", EAGER],
            "not the patch's fault.*exists",
            3,
        ),
        (
            [EAGER, "import shutil; os.system('mkdir -p logs'); shutil.rmtree('logs')"],
            "ended early.*would remove",
            2,
        ),
        (["import torch; torch.nn.Tanh()(torch.ones(1))"], "no parameters", 2),
        ([EAGER, ONCE], "only one of two runs with the patch", 4),
        (
            ["import os; os.environ['TORCH_COMPILE_CLEAN_KEYS'] = '1'", EAGER],
            "be switched",
            1,
        ),
    ],
    ids=["no model", "fails", "chance", "lock", "cut", "empty", "once", "switch"],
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
    (tmp_path / "site/sitecustomize.py").write_text(
        "import os; os.getenv('TORCH_PASSTHROUGH_OBSERVE') and os.system('> runs')"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    compare("pass")
    assert (tmp_path / "runs").exists()


def test_failure_on_an_install_that_apply_has_patched(
    compare, cli, tmp_path, monkeypatch
):
    files = {name: STOCK.stock(name) for name in STOCK.patch.names}
    monkeypatch.setenv("TORCH_PASSTHROUGH_CACHE", str(tmp_path / "cache"))
    install = overlay.ensure(STOCK, files)
    (install / tree.OVERLAY_MARKER).unlink()  # That makes it an install like any other.
    assert cli("apply", "--target", install)[0] == 0
    monkeypatch.setenv("PYTHONPATH", str(install))
    monkeypatch.setattr(tree, "imported_root", lambda: install)
    check = f"assert torch.__file__.startswith('{install}')\n"
    check += "assert model.load_state_dict({'_orig_mod.bias': x}, False)[1], 'taken'"
    code, text, runs = compare(EAGER, check)
    assert (code, runs) == (1, 4)
    assert "fails only with the patch" in text and "AssertionError: taken" in text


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
    code, text, runs = compare(MODEL, script, TRAIN, launcher=TORCHRUN)
    assert (code, runs) == (1, 4) and "rank 0" not in text
    assert (
        "rank 1: 1 parameter has other optimizer options, such as module.1.bias" in text
    )
    assert not (tmp_path / "saved.pt").exists()


def test_error_under_torchrun(compare):
    code, text, _ = compare("{}['the key']", launcher=TORCHRUN)
    assert code == 2 and "KeyError: 'the key'" in text and "elastic" not in text


def test_resume_from_a_new_file(compare, tmp_path, monkeypatch):
    """The script keeps only old keys, and has its checkpoints under $TMPDIR."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    old = {"_orig_mod.bias": torch.ones(4)}
    torch.save(old, tmp_path / "old.pt")
    save_file({"_orig_mod.weight": torch.eye(4)}, tmp_path / "old.safetensors")
    script = """
    import safetensors.torch, tempfile
    saved = torch.load(f"{tempfile.gettempdir()}/old.pt")
    saved.update(safetensors.torch.load_file("old.safetensors"))
    kept = {k[10:]: v for k, v in saved.items() if k.startswith("_orig_mod.")}
    model.load_state_dict(kept, strict=False)
    """
    code, text, runs = compare(EAGER, script)
    assert (code, runs) == (1, 5) and "Different at its next resume" in text
    assert "2 parameters have other values" in text and "keeps only the keys" in text
    assert list(torch.load(tmp_path / "old.pt")) == list(old)
    code, text, runs = compare(EAGER, script, options=["--mode", "load"])
    assert (code, runs) == (0, 2) and "A resume was checked, from" in text
    assert "No save was seen. To go on to the first one, use --until save" in text


def test_until_save(compare, tmp_path):
    script = """
    model = torch.compile(nn.ModuleDict({"module": nn.Linear(4, 4)}))
    optimizer = torch.optim.SGD(model.parameters())
    torch.save({"early": x}, "early.pt")
    for step in range(3):
        optimizer.step(lambda: model.module(x).sum().backward())
    torch.save(optimizer.state_dict() | {"state": {0: x}}, "optimizer.pt")
    state = model.state_dict()
    torch.save({k.removeprefix("_orig_mod.module."): state[k] for k in state}, "m.pt")
    os.system("touch went-on")
    """
    code, text, _ = compare(MODEL, script, options=["--until", "save"])
    assert code == 1 and "4 saved tensors have another name" in text
    assert "save 3 ['weight'] (only without the patch)" in text
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]
    code, text, _ = compare(EAGER, options=["--until", "save"])
    assert code == 2 and "no save of weights was seen up to its end" in text


def test_until_save_on_ranks_of_fsdp2(compare, tmp_path):
    script = """
    from torch.distributed.fsdp import fully_shard
    torch.distributed.init_process_group("gloo")
    model = torch.nn.Sequential(model, torch.nn.Linear(4, 1))  # It has one bias.
    fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.Adam(model.parameters())
    while True:
        model(x).sum().backward()
        optimizer.step()
        state = {k: v.full_tensor() for k, v in model.state_dict().items()}
        if torch.distributed.get_rank() == 0:
            torch.save(state, "m.pt")
        torch.distributed.barrier()
    """
    code, text, _ = compare(
        EAGER, script, launcher=TORCHRUN, options=["--until", "save"]
    )
    assert "Same: up to the end of its first save, with 8 param" in text and code == 0
    assert "Saved tensors: 4" in text and not (tmp_path / "m.pt").exists()


@pytest.mark.parametrize(
    ("ending", "how"),
    [
        ("1 / 0", "ZeroDivisionError.*exit status 1"),
        ("exit(3)", "exit status 3"),
        ("os.kill(os.getpid(), 9)", "was killed"),
    ],
)
def test_failure_behind_a_pipe(compare, ending, how):
    code, text, _ = compare("import os\n", ending, shell="{python} train.py | cat")
    assert code == 2 and re.search(f"without the patch too.*{how}", text, re.DOTALL)


def test_workers(compare):
    """How far a DataLoader's workers get is chance. A pool's model is compared."""
    script = """
    import multiprocessing, os, time, torch

    def load(batch):
        for _ in range(os.getpid() % 7):
            torch.nn.PReLU()(torch.ones(1))
        return batch

    def work(is_called):
        globals()["model"] = model = torch.nn.Linear(2, 2)
        return is_called and model(torch.ones(2)).sum().item()

    if __name__ == "__main__":
        rows = torch.utils.data.DataLoader(range(9), num_workers=1, collate_fn=load)
        next(iter(rows))
        torch.nn.PReLU()(torch.ones(1))
        pool = multiprocessing.get_context("spawn").Pool(1)
        pool.apply(work, [os.path.exists("call")])
        pool._pool[0].kill()
        os._exit(0)
    """
    code, text, _ = compare(script)
    assert code == 2 and "a worker process ended before its model" in text
    open("call", "w").close()
    code, text, _ = compare(script)
    assert code == 0 and "with 3 parameters" in text
