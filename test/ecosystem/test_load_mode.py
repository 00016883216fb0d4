"""Mode `load` is the remedy for each row of "What can break", and the way back."""

import collections
import pickle

import accelerate
import deepspeed_run
import lightning
import peft
import pytest
import test_what_can_break as page
from tensordict import TensorDict, TensorDictParams
from tiny_models import (
    compile_as,
    Counting,
    fit,
    llama,
    logits,
    TOKENS,
    trainer,
    write,
)
from transformers.trainer_utils import load_sharded_checkpoint

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from compiled_models import compiled
from marks import slow
from stock_processes import load_mode, load_mode_ranks, stock, stock_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import prune
from torch.testing import assert_close


def in_a_group(function, *args):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        return function(*args)
    finally:
        dist.destroy_process_group()


def own_reader(folder):
    model, old = llama(1, "root", tied=False), torch.load(folder / "model.pt")
    kept = {key: value for key, value in old.items() if key in model.state_dict()}
    model.load_state_dict(kept, strict=False)
    same = [old[name].equal(p) for name, p in model.named_parameters()]
    return logits(model), same, in_a_group(page.broadcast_logits, folder)


def adapter(folder):
    base = llama(0, "blocks", tied=False)
    return logits(peft.PeftModel.from_pretrained(base, folder))


def device_map(folder):
    model = llama(1, "root", tied=False)
    accelerate.load_checkpoint_in_model(model, str(folder), device_map={"": "cpu"})
    return logits(model)


def pretrained(folder):
    load_sharded_checkpoint(model := llama(1, "root", tied=False), folder, strict=True)
    return logits(model)


@pytest.mark.parametrize(
    ("kind", "read"),
    [
        ("torch", own_reader),
        ("peft", adapter),
        ("accelerate", device_map),
        ("transformers", pretrained),
    ],
)
def test_code_that_reads_an_old_checkpoint_by_itself(kind, read, tmp_path):
    saved = stock().run(write, kind, "blocks" if kind == "peft" else "root", tmp_path)
    found = load_mode().run(read, tmp_path)
    assert_close(found, stock().run(read, tmp_path))
    assert_close(found[0] if isinstance(found, tuple) else found, saved)


@pytest.mark.slow
def test_deepspeed_resumes_a_run_with_frozen_layers(tmp_path):
    stock_ranks().run(deepspeed_run.run, 0, "root", tmp_path)
    args = (deepspeed_run.run, 1, "root", None, tmp_path)
    assert_close(load_mode_ranks().run(*args), stock_ranks().run(*args))


def rule_with_the_segment():
    names = dict(llama(0, "root").named_parameters())
    return sum(name.startswith("_orig_mod.model.layers.0.") for name in names)


def exact_type():
    return sum(type(m) is nn.Linear for m in llama(0, "leaf").modules())


def hooks_under_generate():
    model, calls = llama(0, "root"), []
    for module in model.modules():
        module.register_forward_hook(lambda m, *_: calls.append(type(m).__name__))
    model.generate(TOKENS, max_new_tokens=1)
    return collections.Counter(calls)


def changes_inside_a_full_graph():
    model = nn.Sequential(compiled(nn.Identity()))
    model[0].register_full_backward_hook(lambda *args: None)
    return compiled(model, fullgraph=True)(torch.ones(())).item()


def pickled_hook():
    model = nn.Sequential(compiled(nn.Identity()))
    list(model.modules())[-1].register_forward_hook(page.AddOne())
    return pickle.loads(pickle.dumps(model))(torch.zeros(())).item()


def replacing_by_class():
    model = nn.Sequential(compiled(nn.BatchNorm1d(1)))
    return repr(nn.SyncBatchNorm.convert_sync_batchnorm(model))


def equality():
    wrapper = compiled(module := nn.Identity())
    return wrapper != module, len({wrapper, module})


def class_of_the_wrapper():
    wrapper = in_a_group(lambda: compiled(DDP(nn.PReLU())))
    return wrapper.__class__.__name__, isinstance(wrapper, DDP)


def module_as_a_child():
    wrapper = compiled(module := nn.PReLU())
    return wrapper._modules["_orig_mod"] is next(wrapper.children()) is module


def hooks_from_before_compiling():
    return prune.is_pruned(compiled(prune.identity(nn.PReLU(), "weight")))


def forward_set_by_a_walk():
    model, before = compile_as(nn.Identity(), "root"), Counting.calls
    list(model.modules())[-1].forward = lambda x: x + 1
    return model(torch.zeros(())).item(), Counting.calls - before


def replaced_part():
    model = nn.Sequential(compiled(nn.PReLU()))
    return list(model.load_state_dict({"0._orig_mod.earlier": 1}, strict=False))


def outcome(function):
    torch._dynamo.reset()
    try:
        return function()
    except (KeyError, RuntimeError) as error:
        return type(error).__name__


@pytest.mark.parametrize(
    "caller",
    [
        rule_with_the_segment,
        exact_type,
        hooks_under_generate,
        changes_inside_a_full_graph,
        pickled_hook,
        replacing_by_class,
        equality,
        class_of_the_wrapper,
        module_as_a_child,
        hooks_from_before_compiling,
        forward_set_by_a_walk,
        replaced_part,
    ],
)
def test_code_that_depends_on_the_wrappers_shape(caller):
    """test_what_can_break.py has the slice, hotswap_adapter, timm and a PEFT resume."""
    assert load_mode().run(outcome, caller) == stock().run(caller)


class Losses(lightning.Callback):
    def __init__(self):
        self.values = []

    def on_train_batch_end(self, trainer, module, outputs, *args):
        self.values.append(outputs["loss"].item())


def lightning_losses(seed, layout, epochs, folder):
    """Go on from the epoch before, if that was saved."""
    torch._dynamo.reset()
    losses, earlier = Losses(), folder / f"{epochs - 1}.ckpt"
    resume = earlier if earlier.exists() else None
    fit(seed, layout, epochs, folder / f"{epochs}.ckpt", resume, [losses])
    return losses.values


def trainer_losses(seed, layout, steps, folder):
    torch._dynamo.reset()
    options = {"logging_steps": 1, "lr_scheduler_type": "constant"}
    runner = trainer(llama(seed, layout, tied=False), folder, **options)
    runner.args.max_steps, runner.args.save_steps = steps, 1
    earlier = folder / f"checkpoint-{steps - 1}"
    runner.train(resume := str(earlier) if earlier.exists() else None)
    losses = [entry["loss"] for entry in runner.state.log_history if "loss" in entry]
    return losses[-1:] if resume else losses


@pytest.mark.parametrize("layout", [slow("root"), "blocks"])
@pytest.mark.parametrize("run", [lightning_losses, trainer_losses])
def test_way_back(run, layout, tmp_path):
    (whole := tmp_path / "whole").mkdir()
    losses = stock().run(run, 0, layout, 1, tmp_path)
    losses += run(1, layout, 2, tmp_path)
    losses += load_mode().run(run, 2, layout, 3, tmp_path)
    expected = run(0, "eager", 3, whole)
    assert losses == pytest.approx(expected, rel=1e-4) and len(set(losses)) == 3


def with_tensordict(seed):
    """Such a module writes and takes keys of its own, which have the segment."""
    torch.manual_seed(seed)
    net = compiled(nn.Sequential(nn.Linear(2, 2)))
    params = TensorDictParams(TensorDict.from_module(net).data.clone())
    return nn.ModuleDict({"net": net, "target": params})


def tensordict_round_trips(folder):
    source, models = with_tensordict(0), [with_tensordict(seed) for seed in (1, 2, 3)]
    assert "target._orig_mod.0.weight" in source.state_dict()
    models[0].load_state_dict(source.state_dict())
    dcp.save({"model": source}, checkpoint_id=folder)
    dcp.load({"model": models[1]}, checkpoint_id=folder)
    state = TensorDict.from_module(source.net, use_state_dict=True)
    state.to_module(models[2].net, use_state_dict=True)
    results = [source, *models[:2]], [source.net, models[2].net]
    for first, *others in results:
        for other in others:
            assert_close(other.state_dict(), first.state_dict())
    return dict(source.state_dict())


def test_module_that_writes_keys_with_the_segment(tmp_path):
    expected = stock().run(tensordict_round_trips, tmp_path / "stock")
    assert_close(load_mode().run(tensordict_round_trips, tmp_path / "load"), expected)
