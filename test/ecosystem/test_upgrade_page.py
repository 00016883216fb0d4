"""Each case in docs/upgrading.md: what happens, and that its remedy works."""

import os

import accelerate
import pytest
import transformers
from peft.utils.hotswap import hotswap_adapter
from tiny_models import (
    adapter_logits,
    checkpoint_logits,
    compile_as,
    lightning_logits,
    llama,
    logits,
    lora,
    pretrained_logits,
    same,
    train,
    trainer,
    write,
)
from transformers.trainer_utils import load_sharded_checkpoint

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from clean_keys_models import compiled
from clean_keys_processes import Processes, stock
from torch import nn
from torch.distributed.checkpoint import format_utils
from torch.nn.parallel import DistributedDataParallel as DDP
from torch_passthrough.cli import main


@pytest.fixture(scope="module")
def switched_off():
    processes = Processes(1, {**os.environ, "TORCH_COMPILE_CLEAN_KEYS": "0"})
    yield processes
    processes.cleanup.close()


def filtered_logits(folder):
    model, old = llama(1, tied=False), torch.load(folder / "model.pt")
    kept = {key: value for key, value in old.items() if key in model.state_dict()}
    model.load_state_dict(kept, strict=False)
    return logits(model)


def by_name_logits(folder):
    model, old = llama(1, tied=False), torch.load(folder / "model.pt")
    for name, parameter in model.named_parameters():
        parameter.data.copy_(old[name])
    return logits(model)


def sharded_logits(folder):
    load_sharded_checkpoint(model := llama(1, tied=False), folder, strict=True)
    return logits(model)


def last_checkpoint_logits(folder):
    return lightning_logits(folder / "last.ckpt")


@pytest.mark.parametrize(
    ("kind", "load", "before"),
    [
        ("torch", filtered_logits, "silent"),
        ("peft", adapter_logits, "silent"),
        ("accelerate", checkpoint_logits, "silent"),
        ("transformers", pretrained_logits, "silent"),
        ("transformers", sharded_logits, "error"),
        ("torch", by_name_logits, "error"),
        ("peft-all", adapter_logits, "error"),
        ("lightning", last_checkpoint_logits, "loads"),
    ],
)
def test_migrate_is_the_remedy(layout, kind, load, before, tmp_path):
    expected = stock().run(write, kind, layout, tmp_path)
    try:
        outcome = "loads" if same(load(tmp_path), expected) else "silent"
    except (RuntimeError, KeyError, ValueError):
        outcome = "error"
    assert outcome == before
    assert main(["migrate", "--check", str(tmp_path)]) == 1
    assert main(["migrate", "--in-place", str(tmp_path)]) == 0
    assert same(load(tmp_path), expected)
    assert same(stock().run(load, tmp_path), expected)


def decayed(layout, folder, kind=transformers.Trainer, **options):
    model = llama(0, layout)
    if layout == "in_place":
        for block in model.model.layers:
            block.compile(backend="eager")
    runner = trainer(model, folder, kind, weight_decay=0.1, **options)
    if options:
        runner.train()
    runner.create_optimizer()
    return len(runner.optimizer.param_groups[0]["params"])


class CleanNamesTrainer(transformers.Trainer):
    def get_decay_parameter_names(self, model):
        names = super().get_decay_parameter_names(model)
        return [name.replace("_orig_mod.", "") for name in names]


def train_with_decay(layout, folder):
    return train(llama(0, layout), folder, weight_decay=0.1)


def test_trainer_weight_decay(layout, switched_off, tmp_path):
    assert decayed("eager", tmp_path) == 15
    assert decayed(layout, tmp_path) == {"root": 0, "blocks": 1}[layout]
    assert decayed(layout, tmp_path, CleanNamesTrainer) == 15
    assert decayed("in_place", tmp_path) == 15
    assert switched_off.run(decayed, layout, tmp_path) == 15


def test_trainer_that_compiles_by_itself(tmp_path, monkeypatch):
    # The option is passed on to accelerate through the environment and a singleton.
    monkeypatch.setattr(os, "environ", dict(os.environ))
    try:
        assert decayed("eager", tmp_path, torch_compile_backend="eager") == 15
    finally:
        accelerate.state.AcceleratorState._reset_state(True)


def test_trainer_resume_of_an_old_run(layout, tmp_path):
    expected = stock().run(train_with_decay, layout, tmp_path / "old")
    old, options = tmp_path / "old/checkpoint-2", {"weight_decay": 0.1}
    with pytest.raises(ValueError, match="parameter group that doesn't match"):
        train(llama(1, layout), tmp_path / "new", old, **options)
    resumed = train(
        llama(1, layout), tmp_path / "new", old, kind=CleanNamesTrainer, **options
    )
    assert same(resumed, expected)
    assert same(train(llama(1), tmp_path / "new", old, **options), expected)


def test_trainer_resume_across_layouts(layout, tmp_path):
    expected = train(llama(0), tmp_path / "eager")
    checkpoint = tmp_path / "eager/checkpoint-2"
    with pytest.raises(ValueError, match="parameter group that doesn't match"):
        train(llama(1, layout), tmp_path / "new", checkpoint)
    resumed = train(
        llama(1, layout), tmp_path / "new", checkpoint, kind=CleanNamesTrainer
    )
    assert same(resumed, expected)


def sliced_logits():
    state, model = llama(0, "root").state_dict(), llama(1)
    model.load_state_dict({k[len("_orig_mod.") :]: v for k, v in state.items()})
    return logits(model)


def test_unconditional_slice(switched_off):
    """test_habits.py has the other remedy, removeprefix."""
    with pytest.raises(RuntimeError, match="Missing key"):
        sliced_logits()
    assert same(switched_off.run(sliced_logits), llama(0))


def hotswapped_logits(folder, inner):
    model = compiled(lora(2))
    hotswap_adapter(model._orig_mod if inner else model, str(folder), "default", "cpu")
    return logits(model)


def test_hotswap_adapter(switched_off, tmp_path):
    lora(1).save_pretrained(tmp_path)
    with pytest.raises(KeyError, match="_orig_mod"):
        hotswapped_logits(tmp_path, inner=False)
    assert same(hotswapped_logits(tmp_path, inner=True), lora(1))
    assert same(switched_off.run(hotswapped_logits, tmp_path, False), lora(1))


def offloaded_logits(layout):
    return logits(accelerate.cpu_offload(llama(0, layout), "cpu"))


def test_cpu_offload(layout, switched_off):
    with pytest.raises(KeyError, match="_orig_mod"):
        offloaded_logits(layout)
    assert same(compile_as(accelerate.cpu_offload(llama(0), "cpu"), layout), llama(0))
    assert same(switched_off.run(offloaded_logits, layout), llama(0))


def dispatched_bias(folder, compile_first):
    def make():
        return nn.Sequential(
            compiled(nn.Linear(1, 1)) if compile_first else nn.Linear(1, 1)
        )

    source, model, path = make(), make(), str(folder / "model.bin")
    nn.init.constant_(source[0].bias, 7)
    torch.save(source.state_dict(), path)
    accelerate.load_checkpoint_in_model(model, path, device_map={"": "cpu"})
    return (model[0] if compile_first else compiled(model[0])).bias.item()


def test_device_map_into_a_compiled_leaf(switched_off, tmp_path):
    with pytest.raises(ValueError, match="does not have a parameter or a buffer"):
        dispatched_bias(tmp_path, compile_first=True)
    assert dispatched_bias(tmp_path, compile_first=False) == 7
    assert switched_off.run(dispatched_bias, tmp_path, True) == 7


def test_writing_into_modules_by_name():
    model, new = llama(0, "blocks"), nn.Identity()
    parent = model.get_submodule("model.layers.0")
    parent._modules["mlp"] = new
    assert same(model, llama(0))
    setattr(parent, "mlp", new)  # noqa: B010
    assert parent.mlp is new and not same(model, llama(0))


def ignored_by_ddp(name):
    model = compiled(nn.Linear(1, 1))
    DDP._set_params_and_buffers_to_ignore_for_model(model, [name])
    return hasattr(model.bias, "_ddp_ignored")


def test_name_with_the_segment_in_a_script(switched_off):
    assert not ignored_by_ddp("_orig_mod.bias")
    assert ignored_by_ddp("bias") and switched_off.run(ignored_by_ddp, "_orig_mod.bias")


def broadcast_logits(folder):
    model = llama(1, "root", tied=False)
    dcp.load(
        model.state_dict(),
        storage_reader=format_utils.BroadcastingTorchSaveReader(),
        planner=format_utils.DynamicMetaLoadPlanner(),
        checkpoint_id=folder / "model.pt",
    )
    return logits(model)


def test_broadcasting_reader(tmp_path, request):
    expected = stock().run(write, "torch", "root", tmp_path)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    request.addfinalizer(dist.destroy_process_group)
    with pytest.raises(dcp.CheckpointException, match="KeyError"):
        broadcast_logits(tmp_path)
    assert main(["migrate", "--in-place", str(tmp_path)]) == 0
    assert same(broadcast_logits(tmp_path), expected)


def old_spelling_logits(path, layout):
    """How a compiled model on stock torch takes clean keys."""
    model, state = llama(1, layout), torch.load(path)
    state = {key: state[key.replace("_orig_mod.", "")] for key in model.state_dict()}
    model.load_state_dict(state)
    return logits(model)


def test_clean_checkpoint_on_stock_torch(layout, tmp_path):
    torch.save(llama(0, layout).state_dict(), tmp_path / "model.pt")
    assert same(
        stock().run(old_spelling_logits, tmp_path / "model.pt", layout), llama(0)
    )
