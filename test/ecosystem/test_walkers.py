"""Libraries that walk a model find in a compiled one what they find in its twin."""

import accelerate
import deepspeed_run
import peft
import pytest
from lightning.pytorch.strategies.deepspeed import remove_module_hooks
from peft.optimizers import create_loraplus_optimizer
from tensordict import TensorDict
from tiny_models import (
    compile_as,
    llama,
    lora,
    runs_compiled,
    same,
    TOKENS,
    train,
    trainer,
)
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import torch
import torch.distributed as dist
from compiled_models import compiled, Recorder
from marks import slow
from stock_processes import ranks, stock
from torch import nn
from torch._export.utils import (
    deregister_module_as_pytree_input_node,
    register_module_as_pytree_input_node,
)
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close


# Tracing a whole model takes several times as long as tracing its parts.
LAYOUTS = [slow("root"), "blocks", "leaf"]


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return request.param


def groups(model, optimizer):
    names = {parameter: name for name, parameter in model.named_parameters()}
    return [
        {**group, "params": [names[p] for p in group["params"]]}
        for group in optimizer.param_groups
    ]


def assert_is_compiled_twin(model, twin):
    with runs_compiled(), torch.no_grad():
        assert same(model(TOKENS).logits, twin)


def trained(model, folder):
    runner = trainer(model, folder, weight_decay=0.1, logging_steps=1)
    runner.train()
    losses = [entry["loss"] for entry in runner.state.log_history if "loss" in entry]
    return groups(model, runner.optimizer), losses


@pytest.mark.parametrize("layout", [*LAYOUTS, "regions"])
@pytest.mark.parametrize("make", [llama, lora])
def test_trainer_has_the_twins_groups_and_losses(make, layout, tmp_path):
    with runs_compiled():
        found, losses = trained(compile_as(make(1), layout), tmp_path)
    expected, twin_losses = trained(make(1), tmp_path)
    assert found == expected and found[0]["params"] and found[0]["weight_decay"] == 0.1
    assert losses == pytest.approx(twin_losses, rel=1e-4) and len(losses) == 4


def train_with_decay(layout, folder):
    return train(llama(0, layout), folder, weight_decay=0.1)


def test_trainer_resumes_old_and_eager_runs(layout, tmp_path):
    for source in (layout, "eager"):
        expected = stock().run(train_with_decay, source, tmp_path / source)
        old = tmp_path / source / "checkpoint-2"
        assert same(train(llama(1, layout), tmp_path, old, weight_decay=0.1), expected)


def test_lora_plus(layout):
    def built(model):
        options = {"lr": 0.1, "loraplus_lr_ratio": 4, "loraplus_weight_decay": 0.1}
        return groups(
            model, create_loraplus_optimizer(model, torch.optim.AdamW, **options)
        )

    assert built(compile_as(lora(1), layout)) == built(lora(1))


def test_lora_on_a_compiled_leaf():
    model, twin = (lora(1, k, target_modules=["up_proj"]) for k in ("leaf", "eager"))
    assert list(model.state_dict()) == list(twin.state_dict())
    assert_is_compiled_twin(model, twin)


def test_hidden_states(layout):
    with runs_compiled():
        found = llama(0, layout)(TOKENS, output_hidden_states=True).hidden_states
    assert_close(found, llama(0)(TOKENS, output_hidden_states=True).hidden_states)
    assert len(found) == 3


def test_gradient_checkpointing_and_resizing(layout):
    models = llama(0, layout), llama(0)
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(24, mean_resizing=False)
        model.gradient_checkpointing_enable()
        model.train()(TOKENS, labels=TOKENS).loss.backward()
        assert model.model.layers[0].gradient_checkpointing
    assert_close(*([p.grad for p in model.parameters()] for model in models))


def test_torchao(layout):
    models = llama(0, layout), llama(0)
    for model in models:
        names = {name for name, _ in model.named_modules() if name.endswith("_proj")}
        quantize_(
            model, Int8WeightOnlyConfig(), lambda _, name, names=names: name in names
        )
    kinds = [[type(p) for p in model.parameters()] for model in models]
    assert kinds[0] == kinds[1] and len(kinds[0]) - kinds[0].count(nn.Parameter) == 14
    assert_is_compiled_twin(*models)


def test_device_map(layout, tmp_path):
    def device_map(model):
        options = {"no_split_module_classes": ["LlamaDecoderLayer"]}
        return accelerate.infer_auto_device_map(model, {"cpu": 4500}, **options)

    model, twin = llama(0, layout, tied=False), llama(0, tied=False)
    assert device_map(model) == device_map(twin)
    assert set(device_map(twin).values()) == {"cpu", "disk"}
    model = accelerate.dispatch_model(
        model, device_map(twin), "cpu", offload_dir=tmp_path
    )
    assert_is_compiled_twin(model, twin)


def test_load_checkpoint_with_a_device_map(layout, tmp_path):
    torch.save(llama(0).state_dict(), path := str(tmp_path / "model.bin"))
    model = llama(1, layout, tied=False)
    accelerate.load_checkpoint_in_model(model, path, device_map={"": "cpu"})
    assert_is_compiled_twin(model, llama(0))


@pytest.mark.parametrize("to", ["cpu", slow("disk")])
def test_offload(layout, to, tmp_path):
    model = llama(0, layout)
    if to == "cpu":
        accelerate.cpu_offload(model, "cpu")
    else:
        accelerate.disk_offload(model, tmp_path, "cpu")
    assert all(parameter.is_meta for parameter in model.parameters())
    assert_is_compiled_twin(model, llama(0))


@pytest.mark.parametrize("layout", ["root", "blocks", "leaf"])
@pytest.mark.parametrize("in_ddp", [False, True])
def test_unwrap_model(layout, in_ddp, request):
    accelerator, model = accelerate.Accelerator(cpu=True), llama(0, layout)
    assert accelerate.utils.has_compiled_regions(model)
    if in_ddp:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        request.addfinalizer(dist.destroy_process_group)
        model = compile_as(DDP(llama(0)), "root") if layout == "root" else DDP(model)
    bare = accelerator.unwrap_model(model, keep_torch_compile=False)
    kept = accelerator.unwrap_model(model)
    assert type(bare) is type(llama(0)) and kept == bare
    assert list(kept.state_dict()) == list(llama(0).state_dict())
    assert_is_compiled_twin(kept, llama(0))


def test_compiled_ddp_is_still_called_after_unwrap_model(request):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    request.addfinalizer(dist.destroy_process_group)
    model, calls = compiled(ddp := DDP(nn.PReLU())), []
    ddp.register_forward_hook(lambda *args: calls.append(1))
    accelerate.Accelerator(cpu=True).unwrap_model(model)
    model(torch.ones(1))
    assert calls == [1]


def test_deepspeed_keeps_buffers_and_ties(layout, tmp_path):
    weights = ranks().run(deepspeed_run.run, 0, layout, tmp_path)
    assert_close(weights, ranks().run(deepspeed_run.run, 0, "eager"))
    assert_close(ranks().run(deepspeed_run.consolidated, tmp_path), weights)


def test_zero_3_calls_a_compiled_block_twice():
    weights = ranks().run(deepspeed_run.twice_under_zero_3, True)
    assert_close(weights, ranks().run(deepspeed_run.twice_under_zero_3, False))


def test_peft_attention_that_is_merged():
    def names(wrapper):
        model = nn.ModuleDict({"attention": nn.MultiheadAttention(4, 1)})
        model = peft.inject_adapter_in_model(
            peft.LoraConfig(target_modules=["attention"]), model
        )
        model.attention.merge()
        model["attention"] = wrapper(model.attention)
        return list(dict(model.named_parameters()))

    assert names(compiled) == names(lambda module: module) and len(names(compiled)) == 8


def test_lightning_removes_hooks():
    model = nn.Sequential(compiled(nn.Identity()))
    model[0].register_forward_hook(lambda *args: args[2] + 1)
    remove_module_hooks(model)
    assert model(torch.zeros(())) == 0


def test_trainer_reads_the_signature(tmp_path):
    runner = trainer(llama(0, "root"), tmp_path)
    runner.args.remove_unused_columns = True
    rows = [{"input_ids": row, "labels": row, "text": "unused"} for row in TOKENS]
    expected = llama(0)(TOKENS, labels=TOKENS).loss.item()
    assert runner.evaluate(rows)["eval_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("layout", ["eager", "root"])
def test_tensordict(layout):
    source = nn.Sequential(nn.Linear(2, 2))
    for how in ("load_state_dict", "to_module"):
        model = compile_as(nn.Sequential(nn.Linear(2, 2)), layout)
        if how == "to_module":
            state = TensorDict.from_module(source, use_state_dict=True)
            state.to_module(model, use_state_dict=True)
        else:
            model.load_state_dict(TensorDict(source.state_dict(), []))
        assert_close(model.state_dict(), source.state_dict())


def test_compile_regions_of_a_model_without_equal_blocks():
    model = accelerate.utils.compile_regions(inner := nn.PReLU(), backend="eager")
    accelerator = accelerate.Accelerator(cpu=True)
    assert accelerator.unwrap_model(model, keep_torch_compile=False) is inner
    assert list(model.state_dict()) == ["weight"]


def test_offload_hook_stays_outside_a_full_graph():
    backend, layer = Recorder(), nn.Linear(2, 2)
    model = torch.compile(layer, backend=backend, fullgraph=True)
    model, _ = accelerate.cpu_offload_with_hook(model, "cpu")
    assert_close(model(torch.ones(2)), layer(torch.ones(2)))
    assert backend.graphs == [["linear"]]


def test_removing_accelerates_hooks_frees_to(tmp_path):
    model = torch.compile(nn.Sequential(nn.PReLU(), nn.PReLU()), backend="eager")
    accelerate.dispatch_model(model, {"0": "cpu", "1": "disk"}, offload_dir=tmp_path)
    with pytest.raises(RuntimeError, match="can't move a model"):
        model.to(torch.double)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert model.to(torch.double) is model and model[0].weight.dtype == torch.double


def test_mapping_over_a_module_that_is_a_pytree():
    parent = nn.Sequential(torch.compile(nn.PReLU(), backend="eager"))
    register_module_as_pytree_input_node(nn.Sequential)
    try:
        doubled = torch.utils._pytree.tree_map(lambda value: value * 2, parent)
    finally:
        deregister_module_as_pytree_input_node(nn.Sequential)
    assert (parent[0].weight.item(), doubled[0].weight.item()) == (0.25, 0.5)


@pytest.mark.parametrize("layout", ["root", "leaf"])
def test_compile_regions_around_a_compiled_part(layout):
    model = compile_as(llama(0, layout), "regions")
    with runs_compiled():
        assert same(model(TOKENS).logits, llama(0))
    assert model.config.num_hidden_layers == 2
