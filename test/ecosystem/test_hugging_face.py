import accelerate
import diffusers
import pytest
from diffusers.models.model_loading_utils import _load_state_dict_into_model
from safetensors.torch import load_file, load_model, save_model
from tiny_models import (
    adapter_logits,
    checkpoint_logits,
    compile_as,
    llama,
    lora,
    pretrained_logits,
    runs_compiled,
    same,
    TOKENS,
    train,
)

import torch
from marks import slow
from stock_processes import stock


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("shard_size", ["2KB", "1GB"])
def test_save_pretrained(layout, tied, shard_size, tmp_path):
    model = llama(0, layout, tied)
    model.save_pretrained(
        tmp_path, state_dict=model.state_dict(), max_shard_size=shard_size
    )
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == (shard_size == "2KB")
    assert same(pretrained_logits(tmp_path), model)
    assert same(stock().run(pretrained_logits, tmp_path), model)


@pytest.mark.parametrize("make", [slow(llama), lora])
def test_trainer_resume(layout, make, tmp_path):
    with runs_compiled():
        expected = train(make(1, layout), tmp_path / "first")
    with runs_compiled():
        resumed = train(make(2, layout), tmp_path, tmp_path / "first/checkpoint-2")
    assert same(resumed, expected)
    load = pretrained_logits if make is llama else adapter_logits
    assert same(stock().run(load, tmp_path / "first/checkpoint-4"), expected)


@pytest.mark.parametrize("extra", [None, ["lm_head", "post_attention_layernorm"]])
@pytest.mark.parametrize("compile_first", [True, False])
def test_lora_adapter(layout, extra, compile_first, tmp_path):
    model = lora(1, layout if compile_first else "eager", modules_to_save=extra)
    if not compile_first:
        model = compile_as(model, layout)
    model.save_pretrained(tmp_path / "compiled")
    lora(1, modules_to_save=extra).save_pretrained(tmp_path / "twin")
    saved, twin = (
        load_file(tmp_path / n / "adapter_model.safetensors")
        for n in ("compiled", "twin")
    )
    assert saved.keys() == twin.keys() and len(saved) == (11 if extra else 8)
    assert same(stock().run(adapter_logits, tmp_path / "compiled"), model)
    assert not same(model, llama(0, tied=False))


def prepared(seed, layout):
    accelerator, model = accelerate.Accelerator(cpu=True), llama(seed, layout)
    return accelerator, *accelerator.prepare(
        model, torch.optim.Adam(model.parameters(), 0.05)
    )


def step(model, optimizer):
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return model


@pytest.mark.parametrize("safe", [True, False])
def test_save_state_and_load_state(layout, safe, tmp_path):
    for source, target in ((layout, "eager"), ("eager", layout)):
        (first, *run), (second, *resumed) = prepared(0, source), prepared(1, target)
        step(*run)
        first.save_state(tmp_path / source, safe_serialization=safe)
        second.load_state(tmp_path / source)
        assert same(step(*resumed), step(*run))


@pytest.mark.parametrize("layout", ["root", "blocks", "regions"])
def test_save_model_and_unwrap_model(layout, tmp_path):
    accelerator, model = accelerate.Accelerator(cpu=True), llama(0, layout, tied=False)
    accelerator.save_model(model, tmp_path, max_shard_size="2KB")
    assert same(stock().run(checkpoint_logits, tmp_path), model)
    model.load_state_dict(llama(2, tied=False).state_dict())
    for keep in (True, False):
        unwrapped = accelerator.unwrap_model(model, keep_torch_compile=keep)
        assert (unwrapped is model) == (keep or layout == "blocks")
        (eager := llama(1, tied=False)).load_state_dict(unwrapped.state_dict())
        assert same(eager, llama(2, tied=False))


def test_safetensors_with_tied_weights(layout, tmp_path):
    for source, target in ((layout, "eager"), ("eager", layout)):
        save_model(llama(0, source), tmp_path / source)
        load_model(model := llama(1, target), tmp_path / source)
        assert same(model, llama(0))
        assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("assign", [True, False])
def test_diffusers_recursive_loader(layout, assign, tmp_path):
    def make(seed, layout):
        torch.manual_seed(seed)
        model = diffusers.DiTTransformer2DModel(
            num_attention_heads=1,
            attention_head_dim=4,
            num_layers=2,
            sample_size=4,
            num_embeds_ada_norm=2,
        )
        return compile_as(model, layout, model.transformer_blocks)

    source, model = make(0, "eager"), make(1, layout)
    assert _load_state_dict_into_model(model, source.state_dict(), assign) == []
    model.save_pretrained(tmp_path)
    for loaded in (model, type(source).from_pretrained(tmp_path)):
        torch.testing.assert_close(list(loaded.parameters()), list(source.parameters()))
