"""Each case in docs/upgrading.md: its remedy works, and its notice is given."""

import importlib.util
import pickle

import pytest
import timm_run
from peft.utils.hotswap import hotswap_adapter
from tiny_models import (
    adapter_logits,
    checkpoint_logits,
    compile_as,
    Counting,
    lightning_logits,
    llama,
    logits,
    lora,
    pretrained_logits,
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
from clean_keys_models import compiled
from stock_processes import load_mode, stock
from torch import nn
from torch.distributed.checkpoint import format_utils
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import prune
from torch_passthrough import clean_keys, match_keys
from torch_passthrough.cli import main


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
    ("kind", "load"),
    [
        ("torch", filtered_logits),
        ("peft", adapter_logits),
        ("accelerate", checkpoint_logits),
        ("transformers", pretrained_logits),
        ("transformers", sharded_logits),
        ("torch", by_name_logits),
        ("peft-all", adapter_logits),
        ("lightning", last_checkpoint_logits),
    ],
)
def test_migrate_is_the_remedy(layout, kind, load, tmp_path):
    expected = stock().run(write, kind, layout, tmp_path)
    assert main(["migrate", "--check", str(tmp_path)]) == 1
    assert main(["migrate", "--in-place", str(tmp_path)]) == 0
    assert same(load(tmp_path), expected)
    assert same(stock().run(load, tmp_path), expected)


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
    assert same(load_mode().run(sliced_logits), llama(0))


def hotswapped_logits(folder, inner):
    model = compiled(lora(2))
    hotswap_adapter(model._orig_mod if inner else model, str(folder), "default", "cpu")
    return logits(model)


def test_hotswap_adapter(tmp_path):
    lora(1).save_pretrained(tmp_path)
    assert same(hotswapped_logits(tmp_path, inner=True), lora(1))
    assert same(load_mode().run(hotswapped_logits, tmp_path, False), lora(1))


@pytest.mark.skipif(not importlib.util.find_spec("timm"), reason="needs timm")
def test_old_timm_run():
    old = stock().run(timm_run.resumed_groups)
    assert load_mode().run(timm_run.resumed_groups, old) == old


def test_search_by_exact_type():
    model = llama(0, "leaf")
    found = [m for m in model.modules() if isinstance(m, nn.Linear)]
    assert len(found) == 15 == sum(m.__class__ is nn.Linear for m in model.modules())


def test_hook_for_generate():
    model, calls = llama(0, "root"), []
    model._orig_mod.register_forward_hook(lambda *args: calls.append(1))
    model.generate(TOKENS, max_new_tokens=2, min_new_tokens=2)
    assert calls == [1, 1]


def test_change_on_the_module_inside_a_full_graph():
    model, calls = nn.Sequential(compiled(nn.Identity())), []
    model[0]._orig_mod.forward = lambda x: x + 1
    model[0].register_forward_hook(lambda *args: calls.append(1))
    assert compiled(model, fullgraph=True)(torch.zeros(())) == 1 and calls == [1]


def test_telling_a_wrapper_from_its_module():
    module = nn.Identity()
    both = [module, wrapper := compiled(module)]
    assert len({id(m) for m in both}) == 2 and wrapper is not module
    assert [type(m).__name__ for m in both] == ["Identity", "OptimizedModule"]
    assert wrapper._orig_mod is module
    assert [m for m in both if m is not wrapper][0] is module


def test_compiling_in_place_for_code_that_compares_modules():
    """As sentence-transformers keeps the model in its loss, unless the two differ."""
    in_the_loss = model = llama(0)
    model.compile(backend=Counting())
    with runs_compiled():
        (model if in_the_loss != model else in_the_loss)(TOKENS)


def test_hooks_from_before_compiling():
    wrapper = compiled(prune.l1_unstructured(nn.Linear(2, 2), "weight", 0.5))
    assert prune.is_pruned(wrapper._orig_mod)
    prune.remove(wrapper._orig_mod, "weight")
    assert set(wrapper.state_dict()) == {"weight", "bias"}


def test_forward_that_is_set_before_compiling():
    module = nn.Identity()
    module.forward = lambda x: x + 1
    with runs_compiled():
        assert compile_as(module, "root")(torch.zeros(())) == 1


def test_replaced_part_in_a_non_strict_load():
    old = {"0._orig_mod.earlier": torch.ones(1), "1.weight": torch.ones(1)}
    model = nn.Sequential(compiled(nn.PReLU()), nn.PReLU())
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
    model._orig_mod.register_forward_hook(AddOne())
    assert pickle.loads(pickle.dumps(model))(torch.zeros(())) == 1


def test_replacing_by_class_before_compiling():
    model = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(nn.BatchNorm1d(1)))
    model = compile_as(model.eval(), "blocks", model)
    with runs_compiled():
        model(torch.ones(2, 1))
    assert isinstance(model[0], nn.SyncBatchNorm)


@pytest.mark.parametrize("layout", ["root", "leaf"])
def test_compile_regions_around_a_compiled_part(layout):
    model = compile_as(llama(0, layout), "regions")
    with runs_compiled():
        assert same(model(TOKENS).logits, llama(0))
    assert model.config.num_hidden_layers == 2


def ignored_by_ddp(name):
    model = compiled(nn.Linear(1, 1))
    DDP._set_params_and_buffers_to_ignore_for_model(model, [name])
    return hasattr(model.bias, "_ddp_ignored")


def test_name_with_the_segment_in_a_script():
    assert ignored_by_ddp("bias") and load_mode().run(ignored_by_ddp, "_orig_mod.bias")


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
    assert main(["migrate", "--in-place", str(tmp_path)]) == 0
    assert same(broadcast_logits(tmp_path), expected)


def old_spelling_logits(path, layout):
    """How a compiled model on stock torch takes clean keys."""
    model = llama(1, layout)
    model.load_state_dict(match_keys(torch.load(path), model))
    return logits(model)


def test_clean_checkpoint_on_stock_torch(layout, tmp_path):
    torch.save(llama(0, layout).state_dict(), tmp_path / "model.pt")
    assert same(
        stock().run(old_spelling_logits, tmp_path / "model.pt", layout), llama(0)
    )
