"""Each case in docs/upgrading.md: it breaks as the page says, and its remedy works."""

import contextlib
import importlib.util
import pickle

import accelerate
import pytest
import timm_run
from peft.utils.hotswap import hotswap_adapter
from tiny_models import (
    adapter_logits,
    compile_as,
    Counting,
    llama,
    logits,
    lora,
    runs_compiled,
    same,
    TOKENS,
    train,
    write,
)
from transformers.trainer_utils import load_sharded_checkpoint

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from compiled_models import compiled
from stock_processes import load_mode, stock
from torch import nn
from torch.distributed.checkpoint import format_utils
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import prune
from torch_passthrough import clean_keys, match_keys
from torch_passthrough.cli import main


def filtered_logits(folder, layout="eager"):
    model, old = llama(1, layout, tied=False), torch.load(folder / "model.pt")
    kept = {key: value for key, value in old.items() if key in model.state_dict()}
    model.load_state_dict(kept, strict=False)
    return logits(model)


def by_name_logits(folder, layout="eager"):
    model, old = llama(1, layout, tied=False), torch.load(folder / "model.pt")
    for name, parameter in model.named_parameters():
        parameter.data.copy_(old[name])
    return logits(model)


def sharded_logits(folder, layout="eager"):
    load_sharded_checkpoint(model := llama(1, layout, tied=False), folder, strict=True)
    return logits(model)


def device_map_logits(folder, layout):
    model = llama(1, layout, tied=False)
    accelerate.load_checkpoint_in_model(model, str(folder), device_map={"": "cpu"})
    return logits(model)


@pytest.mark.parametrize(
    ("kind", "load", "error"),
    [
        ("torch", filtered_logits, None),
        ("accelerate", device_map_logits, None),
        ("transformers", sharded_logits, RuntimeError),
        ("torch", by_name_logits, KeyError),
    ],
)
def test_code_that_reads_an_old_checkpoint(kind, load, error, tmp_path):
    expected = stock().run(write, kind, "root", tmp_path)
    with pytest.raises(error) if error else contextlib.nullcontext():
        assert not same(load(tmp_path, "root"), expected)
    assert main(["migrate", "--in-place", str(tmp_path)]) == 0
    assert same(load(tmp_path, "root"), expected)


def prefixed_logits(respell):
    model = llama(1, "root")
    state = respell(llama(0).state_dict(), model)
    kept = {key: value for key, value in state.items() if key in model.state_dict()}
    model.load_state_dict(kept, strict=False)
    return logits(model)


def add_prefix(state, model):
    return {f"_orig_mod.{key}": value for key, value in state.items()}


def logits_with_the_prefix_added():
    return prefixed_logits(add_prefix)


def test_adding_the_prefix_and_then_filtering():
    assert same(logits_with_the_prefix_added(), llama(1))
    assert same(load_mode().run(logits_with_the_prefix_added), llama(0))
    assert same(prefixed_logits(match_keys), llama(0))


def test_filtering_by_key_gets_a_notice(tmp_path, caplog, monkeypatch):
    stock().run(write, "torch", "blocks", tmp_path)
    monkeypatch.setattr(torch.nn._old_key_notices, "_has_noticed_file", False)
    filtered_logits(tmp_path)
    assert "code that compares keys itself will skip them" in caplog.text


def train_adapter(seed, folder, resume=None):
    return train(compile_as(lora(seed), "blocks"), folder, resume)


def test_old_adapter_in_a_trainer_resume(tmp_path):
    expected = stock().run(train_adapter, 1, tmp_path / "old")
    old = tmp_path / "old/checkpoint-2"
    with pytest.raises(
        RuntimeError, match=r"_orig_mod.*lora_A.*migrate.*CLEAN_KEYS=load"
    ):
        train_adapter(2, tmp_path / "new", old)
    assert same(load_mode().run(train_adapter, 2, tmp_path / "off", old), expected)
    assert main(["migrate", "--in-place", str(old)]) == 0
    assert same(train_adapter(2, tmp_path / "new", old), expected)


def test_old_adapter_on_an_eager_model_gets_a_notice(tmp_path, caplog):
    stock().run(write, "peft", "blocks", tmp_path)
    adapter_logits(tmp_path)
    assert 'None of the 8 keys with "_orig_mod." loaded' in caplog.text


def sliced_logits():
    state, model = llama(0, "root").state_dict(), llama(1)
    model.load_state_dict({k[len("_orig_mod.") :]: v for k, v in state.items()})
    return logits(model)


def test_unconditional_slice():
    """test_habits.py has the other remedy, removeprefix."""
    with pytest.raises(RuntimeError, match="Missing key"):
        sliced_logits()
    assert same(load_mode().run(sliced_logits), llama(0))


def hotswapped_logits(folder, inner):
    model = compiled(lora(2))
    hotswap_adapter(model._orig_mod if inner else model, str(folder), "default", "cpu")
    return logits(model)


def test_hotswap_adapter(tmp_path):
    lora(1).save_pretrained(tmp_path)
    with pytest.raises(KeyError, match="_orig_mod.base_model"):
        hotswapped_logits(tmp_path, inner=False)
    assert same(hotswapped_logits(tmp_path, inner=True), lora(1))
    assert same(load_mode().run(hotswapped_logits, tmp_path, False), lora(1))


@pytest.mark.skipif(not importlib.util.find_spec("timm"), reason="needs timm")
def test_old_timm_run():
    old = stock().run(timm_run.resumed_groups)
    with pytest.raises(ValueError, match="parameter group"):
        timm_run.resumed_groups(old)
    assert load_mode().run(timm_run.resumed_groups, old) == old


def test_search_by_exact_type():
    model = llama(0, "leaf")
    found = [m for m in model.modules() if isinstance(m, nn.Linear)]
    assert sum(type(m) is nn.Linear for m in model.modules()) < 15
    assert len(found) == 15 == sum(m.__class__ is nn.Linear for m in model.modules())


def test_hook_for_generate():
    model, calls = llama(0, "root"), []
    for module in model.modules():
        if module.__class__.__name__ == "LlamaForCausalLM":
            module.register_forward_hook(lambda *args: calls.append("by a walk"))
    model._orig_mod.register_forward_hook(lambda *args: calls.append(1))
    model.generate(TOKENS, max_new_tokens=2, min_new_tokens=2)
    assert calls == [1, 1]


def test_change_on_the_module_inside_a_full_graph():
    model, calls = nn.Sequential(compiled(nn.Identity())), []
    model[0]._orig_mod.forward = lambda x: x + 1
    model[0].register_forward_hook(lambda *args: calls.append(1))
    assert compiled(model, fullgraph=True)(torch.zeros(())) == 1 and calls == [1]
    model[0].forward = lambda x: x + 1
    torch._dynamo.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="`forward` was replaced"):
        compiled(model, fullgraph=True)(torch.zeros(()))


def test_telling_a_wrapper_from_its_module():
    module = nn.Identity()
    both = [module, wrapper := compiled(module)]
    assert len(set(both)) == 1 and wrapper.__class__ is nn.Identity
    assert len({id(m) for m in both}) == 2 and wrapper is not module
    assert [type(m).__name__ for m in both] == ["Identity", "OptimizedModule"]
    assert wrapper._orig_mod is module
    assert [m for m in both if m is not wrapper][0] is module


def test_compiling_in_place_for_code_that_compares_modules():
    """As sentence-transformers keeps the model in its loss, unless the two differ."""
    in_the_loss = model = llama(0)
    wrapper = compile_as(model, "root")
    assert (wrapper if in_the_loss != wrapper else in_the_loss) is model
    model.compile(backend=Counting())
    with runs_compiled():
        (model if in_the_loss != model else in_the_loss)(TOKENS)


def test_hooks_from_before_compiling():
    wrapper = compiled(prune.l1_unstructured(nn.Linear(2, 2), "weight", 0.5))
    assert prune.is_pruned(wrapper._orig_mod) and not prune.is_pruned(wrapper)
    prune.remove(wrapper._orig_mod, "weight")
    assert set(wrapper.state_dict()) == {"weight", "bias"}


def test_forward_that_is_set_before_compiling():
    model, before = compile_as(nn.Identity(), "root"), Counting.calls
    list(model.modules())[-1].forward = lambda x: x + 1
    assert (model(torch.zeros(())), Counting.calls) == (1, before)
    module = nn.Identity()
    module.forward = lambda x: x + 1
    with runs_compiled():
        assert compile_as(module, "root")(torch.zeros(())) == 1


def test_replaced_part_in_a_non_strict_load():
    old = {"0._orig_mod.earlier": torch.ones(1), "1.weight": torch.ones(1)}
    model = nn.Sequential(compiled(nn.PReLU()), nn.PReLU())
    with pytest.raises(RuntimeError, match="None of the 1 keys"):
        model.load_state_dict(old, strict=False)
    assert model.load_state_dict(clean_keys(old), strict=False) == (
        ["0.weight"],
        ["0.earlier"],
    )
    assert model[1].weight == 1


class AddOne:
    def __call__(self, module, args, output):
        return output + 1


def test_hook_that_a_pickle_keeps():
    model = compiled(nn.Identity())
    for module in (list(model.modules())[-1], model._orig_mod):
        module.register_forward_hook(AddOne())
    assert model(torch.zeros(())) == 2
    assert pickle.loads(pickle.dumps(model))(torch.zeros(())) == 1


def test_replacing_by_class_before_compiling():
    late = nn.SyncBatchNorm.convert_sync_batchnorm(compiled(nn.BatchNorm1d(1)))
    assert type(late) is nn.SyncBatchNorm
    model = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(nn.BatchNorm1d(1)))
    model = compile_as(model.eval(), "blocks", model)
    with runs_compiled():
        model(torch.ones(2, 1))
    assert isinstance(model[0], nn.SyncBatchNorm)


def ignored_by_ddp(name):
    model = compiled(nn.Linear(1, 1))
    model._orig_mod.register_buffer("freqs", torch.ones(1))
    model._ddp_params_and_buffers_to_ignore = {name}
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        return not DDP(model).modules_buffers
    finally:
        dist.destroy_process_group()


def test_name_with_the_segment_in_a_script():
    assert ignored_by_ddp("freqs") and not ignored_by_ddp("_orig_mod.freqs")
    assert load_mode().run(ignored_by_ddp, "_orig_mod.freqs")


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
    with pytest.raises(dcp.CheckpointException):
        broadcast_logits(tmp_path)
    assert main(["migrate", "--in-place", str(tmp_path)]) == 0
    assert same(broadcast_logits(tmp_path), expected)


def old_spelling_logits(path, layout):
    """How a compiled model on stock torch takes clean keys."""
    model = llama(1, layout)
    assert model.load_state_dict(torch.load(path), strict=False).missing_keys
    model.load_state_dict(match_keys(torch.load(path), model))
    return logits(model)


def test_clean_checkpoint_on_stock_torch(layout, tmp_path):
    torch.save(llama(0, layout).state_dict(), tmp_path / "model.pt")
    assert same(
        stock().run(old_spelling_logits, tmp_path / "model.pt", layout), llama(0)
    )
