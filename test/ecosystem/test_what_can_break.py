"""Code that matches keys itself gets the right weights, or an error and a remedy."""

import importlib.util

import accelerate
import peft
import pytest
import timm_run
from peft.utils.hotswap import hotswap_adapter
from safetensors.torch import load_file, save_file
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
from torch_passthrough import match_keys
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


@pytest.mark.parametrize("load", [filtered_logits, by_name_logits])
def test_script_that_looks_names_up_in_an_old_checkpoint(load, layout, tmp_path):
    expected = stock().run(write, "torch", layout, tmp_path)
    assert same(load(tmp_path, layout), expected)


@pytest.mark.parametrize(
    ("kind", "load"),
    [("accelerate", device_map_logits), ("transformers", sharded_logits)],
)
def test_library_that_never_shows_torch_the_keys(kind, load, tmp_path):
    expected = stock().run(write, kind, "root", tmp_path)
    assert main(["migrate", "--check", str(tmp_path)]) == 1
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
    assert same(logits_with_the_prefix_added(), llama(0))
    assert same(load_mode().run(logits_with_the_prefix_added), llama(0))
    assert same(prefixed_logits(match_keys), llama(0))


def train_adapter(seed, folder, resume=None):
    return train(compile_as(lora(seed), "blocks"), folder, resume)


def test_old_adapter_in_a_trainer_resume(tmp_path):
    expected = stock().run(train_adapter, 1, tmp_path / "old")
    old = tmp_path / "old/checkpoint-2"
    with pytest.raises(RuntimeError, match=r"_orig_mod.*lora_A.*migrate --in-place"):
        train_adapter(2, tmp_path / "new", old)
    assert same(load_mode().run(train_adapter, 2, tmp_path / "off", old), expected)
    assert main(["migrate", "--in-place", str(old)]) == 0
    assert same(train_adapter(2, tmp_path / "new", old), expected)


def error_of(function, *args):
    with pytest.raises(RuntimeError) as caught:
        function(*args)
    return str(caught.value)


def test_new_adapter_in_a_trainer_resume_in_load_mode(tmp_path):
    stock().run(train_adapter, 1, tmp_path / "old")
    expected, new = train_adapter(1, tmp_path / "new"), tmp_path / "new/checkpoint-2"
    resume = (train_adapter, 2, tmp_path / "resumed", new)
    assert "migrate --like OLD" in load_mode().run(error_of, *resume)
    like = str(tmp_path / "old/checkpoint-2")
    assert main(["migrate", "--like", like, "--in-place", str(new)]) == 0
    assert same(load_mode().run(*resume), expected)


def write_adapter_and_head(folder):
    model = compile_as(lora(1, modules_to_save=["lm_head"]), "blocks")
    model.save_pretrained(folder, save_embedding_layers=False)
    return logits(model)


@pytest.mark.parametrize("has_head", [False, True])
def test_old_adapter_on_an_eager_model(tmp_path, has_head):
    writer = [write_adapter_and_head] if has_head else [write, "peft", "blocks"]
    expected = stock().run(*writer, tmp_path)
    assert "migrate --in-place" in error_of(adapter_logits, tmp_path)
    assert "migrate --in-place" in load_mode().run(error_of, adapter_logits, tmp_path)
    assert main(["migrate", "--in-place", str(tmp_path)]) == 0
    assert same(adapter_logits(tmp_path), expected)


def load_adapter_logits(folder, layout):
    (model := llama(0, layout, tied=False)).load_adapter(str(folder))
    return logits(model)


def test_old_adapter_through_load_adapter(tmp_path):
    expected = stock().run(write, "peft", "blocks", tmp_path)
    assert same(load_adapter_logits(tmp_path, "blocks"), expected)
    # An eager model cannot tell that the patch is there, or that one was compiled.
    on_stock = stock().run(load_adapter_logits, tmp_path, "eager")
    assert same(load_adapter_logits(tmp_path, "eager"), on_stock)
    assert main(["migrate", "--in-place", str(tmp_path)]) == 0
    assert same(load_adapter_logits(tmp_path, "eager"), expected)


def test_going_back_with_an_example_from_load_mode(tmp_path):
    expected = write("peft", "blocks", new := tmp_path / "new")
    load_mode().run(write, "peft", "blocks", example := tmp_path / "example")
    assert main(["migrate", "--like", str(example), "--in-place", str(new)]) == 0
    for process in (stock(), load_mode()):
        assert same(process.run(load_adapter_logits, new, "blocks"), expected)


def prompt_tuned_logits(folder, layout):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    (source := peft.get_peft_model(llama(0), config)).save_pretrained(folder)
    model = peft.PeftModel.from_pretrained(llama(0, layout), folder)
    return logits(model), logits(source)


def test_prompt_tuning_fills_nothing_on_purpose(layout, tmp_path):
    assert same(*prompt_tuned_logits(tmp_path, layout))
    assert same(*load_mode().run(prompt_tuned_logits, tmp_path, layout))


def named_by_path(seed):
    """An adapter that names its parts as kohya's scripts do."""
    torch.manual_seed(seed)
    body = nn.Sequential(compiled(nn.ModuleDict({"fc": nn.Linear(1, 1)})))
    paths = [n for n, m in body.named_modules(prefix="body") if n.endswith("fc")]
    return nn.ModuleDict(
        {f"lora_{p}".replace(".", "_"): nn.Linear(1, 1) for p in paths}
    )


def write_by_path(path):
    save_file(named_by_path(0).state_dict(), path)


def read_by_path(path):
    (model := named_by_path(1)).load_state_dict(load_file(path), strict=False)
    return list(model.parameters())


def test_adapter_whose_names_have_the_segment_inside(tmp_path):
    stock().run(write_by_path, old := tmp_path / "old.safetensors")
    assert "migrate --in-place" in error_of(read_by_path, old)
    assert main(["migrate", str(old), str(new := tmp_path / "new.safetensors")]) == 0
    torch.testing.assert_close(read_by_path(new), list(named_by_path(0).parameters()))
    assert "migrate --like" in load_mode().run(error_of, read_by_path, new)
    assert main(["migrate", "--like", str(old), "--in-place", str(new)]) == 0
    torch.testing.assert_close(*(stock().run(read_by_path, p) for p in (new, old)))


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


def test_hook_of_a_walk_runs_under_generate():
    model, calls = llama(0, "root"), []
    next(model.modules()).register_forward_hook(lambda *args: calls.append(1))
    model.generate(TOKENS, max_new_tokens=2, min_new_tokens=2)
    assert calls == [1, 1]


def test_compiling_in_place_for_code_that_compares_modules():
    (model := llama(0)).compile(backend=Counting())
    with runs_compiled():
        assert same(model(TOKENS).logits, llama(0))


def test_telling_a_wrapper_from_its_module():
    module = nn.Identity()
    both = [module, wrapper := compiled(module)]
    assert len(set(both)) == 1 and wrapper.__class__ is nn.Identity
    assert len({id(m) for m in both}) == 2 and wrapper is not module
    assert [type(m).__name__ for m in both] == ["Identity", "OptimizedModule"]
    assert wrapper._orig_mod is module
    assert [m for m in both if m is not wrapper][0] is module


class AddOne:
    def __call__(self, module, args, output):
        return output + 1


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
