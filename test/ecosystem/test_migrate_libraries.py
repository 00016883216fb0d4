"""Each library writes on unpatched torch, and then reads what `migrate` made of it."""

import json
import os

import deepspeed_run
import lightning
import peft
import pytest
from lightning.pytorch.callbacks import BaseFinetuning
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny_models import (
    adapter_logits,
    checkpoint_logits,
    fit,
    lightning_logits,
    llama,
    logits,
    pretrained_logits,
    same,
    train,
    write,
)
from torchao.prototype.safetensors.safetensors_support import (
    flatten_tensor_state_dict,
    unflatten_tensor_state_dict,
)
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers.trainer_utils import rotate_checkpoints

import torch
from stock_processes import ranks, stock, stock_ranks
from torch.testing import assert_close
from torch_passthrough.cli import main


def migrate(folder):
    assert main(["migrate", "--check", str(folder)]) == 1
    assert main(["migrate", "--in-place", str(folder)]) == 0
    assert main(["migrate", "--check", str(folder)]) == 0


def test_deepspeed(layout, tmp_path, capsys):
    weights = stock_ranks().run(deepspeed_run.run, 0, layout, tmp_path)
    expected = stock_ranks().run(deepspeed_run.run, 1, layout, None, tmp_path)
    migrate(tmp_path)
    assert "notice" not in capsys.readouterr().out
    assert_close(stock_ranks().run(deepspeed_run.consolidated, tmp_path), weights)
    assert_close(ranks().run(deepspeed_run.run, 2, layout, None, tmp_path), expected)


BLOCK = r"model\.layers\.\d\._orig_mod"
ADAPTERS = {
    "ia3": lambda: peft.IA3Config(
        target_modules=["_orig_mod.mlp.down_proj", "k_proj"],
        feedforward_modules=["_orig_mod.mlp.down_proj"],
    ),
    "regex": lambda: peft.LoraConfig(r=2, target_modules=rf"{BLOCK}\..*\.[qv]_proj"),
    "patterns": lambda: peft.LoraConfig(
        r=2,
        target_modules=["q_proj"],
        alpha_pattern={r"0\._orig_mod\.self_attn\.q_proj": 64},
        rank_pattern={"1._orig_mod.self_attn.q_proj": 4},
    ),
}


def write_adapter(kind, folder):
    model = peft.get_peft_model(llama(0, "blocks", tied=False), ADAPTERS[kind]())
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter)
    model.save_pretrained(folder)
    return logits(model)


@pytest.mark.parametrize("kind", ADAPTERS)
def test_peft_config(kind, tmp_path):
    expected = stock().run(write_adapter, kind, tmp_path)
    migrate(tmp_path)
    assert "_orig_mod" not in (tmp_path / "adapter_config.json").read_text()
    assert same(stock().run(adapter_logits, tmp_path), expected)
    assert not same(llama(0, tied=False), expected)


def blocks_and_head(is_compiled):
    """Each block has an fc, and so has the head."""
    torch.manual_seed(0)
    parts = [torch.nn.ModuleDict({"fc": torch.nn.Linear(1, 1)}) for _ in range(21)]
    blocks = [torch.compile(part) if is_compiled else part for part in parts[1:]]
    return torch.nn.ModuleDict(
        {"blocks": torch.nn.ModuleList(blocks), "head": parts[0]}
    )


def write_adapter_of_blocks(folder):
    model = blocks_and_head(is_compiled=True)
    names = [name for name, _ in model.blocks.named_modules(prefix="blocks")]
    config = peft.LoraConfig(target_modules=[n for n in names if n.endswith("fc")])
    model = peft.get_peft_model(model, config)
    model.save_pretrained(folder)
    return [p.detach() for p in model.parameters() if p.requires_grad]


def trainable_weights(folder, is_compiled):
    base = blocks_and_head(is_compiled)
    model = peft.PeftModel.from_pretrained(base, folder, is_trainable=True)
    return [p.detach() for p in model.parameters() if p.requires_grad]


def test_peft_adapts_the_same_layers(tmp_path):
    expected = stock().run(write_adapter_of_blocks, old := tmp_path / "old")
    config = json.loads((old / "adapter_config.json").read_text())
    assert config["target_modules"] == ["_orig_mod.fc"] and len(expected) == 40
    assert main(["migrate", str(old), str(new := tmp_path / "new")]) == 0
    assert_close(trainable_weights(new, True), expected)
    assert_close(stock().run(trainable_weights, new, False), expected)
    assert main(["migrate", "--like", str(old), "--in-place", str(new)]) == 0
    assert_close(stock().run(trainable_weights, new, True), expected)


def write_adapter_of_a_compiled_model(base, folder):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(llama(0, "root", tied=False), config)
    config.base_model_name_or_path = base
    model.save_pretrained(folder, save_embedding_layers=False)
    return logits(model)


@pytest.mark.parametrize("base_is_here", [True, False])
def test_peft_auto_mapping(base_is_here, tmp_path, capsys):
    base, folder = tmp_path / "base", tmp_path / "adapter"
    expected = stock().run(write_adapter_of_a_compiled_model, str(base), folder)
    if base_is_here:
        llama(0, tied=False).save_pretrained(base)
    migrate(folder)
    assert ("set task_type" in capsys.readouterr().out) != base_is_here
    if base_is_here:
        assert same(peft.AutoPeftModel.from_pretrained(folder), expected)
    else:
        llama(0, tied=False).save_pretrained(base)
        path = folder / "adapter_config.json"
        config = json.loads(path.read_text())
        path.write_text(json.dumps({**config, "task_type": "CAUSAL_LM"}))
        assert config["auto_mapping"] is None
        assert same(peft.AutoPeftModelForCausalLM.from_pretrained(folder), expected)


class Unfreeze(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net.model.layers)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net.model.layers, optimizer)


def finetune(seed, layout, epochs, save=None, resume=None):
    return fit(seed, layout, epochs, save, resume, [Unfreeze()])


def test_lightning_finetuning(layout, tmp_path):
    stock().run(finetune, 0, layout, 2, path := tmp_path / "last.ckpt")
    expected = stock().run(finetune, 1, layout, 3, None, path)
    migrate(tmp_path)
    for target in (layout, "eager"):
        assert same(finetune(2, target, 3, resume=path), expected)


def train_and_keep(folder):
    return train(llama(0, "blocks"), folder)


def test_trainer_still_deletes_its_oldest_checkpoint(tmp_path):
    stock().run(train_and_keep, tmp_path)
    for step, name in ((2, "checkpoint-500"), (4, "checkpoint-1000")):
        os.utime(
            (tmp_path / f"checkpoint-{step}").rename(tmp_path / name), (0, step * 99)
        )
    migrate(tmp_path)
    rotate_checkpoints(str(tmp_path), save_total_limit=1, use_mtime=True)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-1000"]


def keep_every_epoch(seed, layout, epochs, folder, resume=None):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "last-{step}", save_top_k=-1
    )
    return fit(seed, layout, epochs, None, resume, [saver])


def test_lightning_still_resumes_from_its_last_checkpoint(tmp_path):
    stock().run(keep_every_epoch, 0, "blocks", 10, tmp_path)
    migrate(tmp_path)
    newest = max(tmp_path.iterdir(), key=lambda path: path.stat().st_mtime_ns)
    assert newest.name == "last-step=10.ckpt"
    resumed = keep_every_epoch(1, "eager", 10, tmp_path, "last")
    assert same(resumed, fit(0, "eager", 10)) and len(list(tmp_path.iterdir())) == 10


def write_quantized(path):
    model = torch.compile(torch.nn.Sequential(torch.nn.Linear(32, 32)), backend="eager")
    quantize_(model, Int8WeightOnlyConfig(version=2))
    tensors, metadata = flatten_tensor_state_dict(model.state_dict())
    save_file(tensors, path, metadata)
    return model._orig_mod[0].weight.dequantize()


def test_torchao(tmp_path, capsys):
    expected = stock().run(write_quantized, path := tmp_path / "model.safetensors")
    migrate(tmp_path)
    assert "notice" not in capsys.readouterr().out
    with safe_open(path, "pt") as file:
        state, _ = unflatten_tensor_state_dict(load_file(path), file.metadata())
    assert set(state) == {"0.weight", "0.bias"}
    assert_close(state["0.weight"].dequantize(), expected)


def last_checkpoint_logits(folder):
    return lightning_logits(folder / "last.ckpt")


@pytest.mark.parametrize(
    ("kind", "load"),
    [
        ("peft", adapter_logits),
        ("accelerate", checkpoint_logits),
        ("transformers", pretrained_logits),
        ("peft-all", adapter_logits),
        ("lightning", last_checkpoint_logits),
    ],
)
def test_eager_model_loads_it_and_like_brings_it_back(layout, kind, load, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    old.mkdir()
    expected = stock().run(write, kind, layout, old)
    assert main(["migrate", str(old), str(new)]) == 0
    assert same(stock().run(load, new), expected)
    assert main(["migrate", "--like", str(old), "--in-place", str(new)]) == 0
    for path in old.glob("*.safetensors"):
        assert_close(load_file(new / path.name), load_file(path), rtol=0, atol=0)
    for path in old.glob("*.ckpt"):
        first, second = (torch.load(p)["state_dict"] for p in (path, new / path.name))
        assert (list(first), first._metadata) == (list(second), second._metadata)
