"""Tiny random models, and the steps that the tests also run on stock torch."""

import contextlib

import accelerate
import lightning
import peft
import transformers

import torch
from torch import nn


TOKENS = torch.arange(8).reshape(2, 4)


class Counting:
    """A backend that counts how often compiled code runs."""

    calls = 0

    def __call__(self, graph, inputs):
        def run(*args):
            Counting.calls += 1
            return graph(*args)

        return run


@contextlib.contextmanager
def runs_compiled():
    before = Counting.calls
    yield
    assert Counting.calls > before, "nothing ran compiled"


def compile_as(model, layout, blocks=None, backend=None):
    def compiled(module):
        return torch.compile(module, backend=backend or Counting())

    if layout == "blocks":
        blocks = model.get_decoder().layers if blocks is None else blocks
        for i, block in enumerate(blocks):
            blocks[i] = compiled(block)
    elif layout == "leaf":
        mlp = model.get_decoder().layers[0].mlp
        mlp.up_proj = compiled(mlp.up_proj)
    elif layout == "regions":
        return accelerate.utils.compile_regions(model, backend=Counting())
    return compiled(model) if layout == "root" else model


def llama(seed, layout="eager", tied=True):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.5,
        tie_word_embeddings=tied,
        use_cache=False,
    )
    return compile_as(transformers.LlamaForCausalLM(config).eval(), layout)


def lora(seed, layout="eager", **options):
    """A random adapter on the base model of seed 0."""
    options = {"target_modules": ["q_proj", "v_proj"], **options}
    base = llama(0, layout, tied=False)
    torch.manual_seed(seed)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, **options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter)
    return model


def logits(model):
    """Depends on every weight, and needs no compiling."""
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        return model(TOKENS).logits


def same(actual, expected):
    actual, expected = (logits(x) if callable(x) else x for x in (actual, expected))
    return torch.allclose(actual, expected, atol=1e-5)


def pretrained_logits(folder):
    return logits(transformers.AutoModelForCausalLM.from_pretrained(folder))


def adapter_logits(folder):
    return logits(peft.PeftModel.from_pretrained(llama(0, tied=False), folder))


def checkpoint_logits(folder):
    model = llama(1, tied=False)
    accelerate.load_checkpoint_in_model(model, str(folder), device_map={"": "cpu"})
    return logits(model)


def trainer(model, folder, **options):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        save_steps=2,
        per_device_train_batch_size=2,
        learning_rate=0.05,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
        **options,
    )
    rows = [
        {"input_ids": row, "labels": row} for row in torch.arange(32).view(8, 4) % 16
    ]
    return transformers.Trainer(model, arguments, train_dataset=rows)


def train(model, folder, resume=None, **options):
    trainer(model, folder, **options).train(resume and str(resume))
    return logits(model)


class Lit(lightning.LightningModule):
    def __init__(self, seed=1, layout="eager"):
        super().__init__()
        self.net = llama(seed, layout)

    def forward(self, tokens):
        return self.net(tokens)

    def training_step(self, batch):
        return self.net(batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 0.05)


def fit(seed, layout, epochs, save=None, resume=None, callbacks=None):
    model = Lit(seed, layout).train()
    quiet = (
        "logger",
        "enable_progress_bar",
        "enable_model_summary",
    )
    runner = lightning.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        callbacks=callbacks,
        enable_checkpointing=any(hasattr(c, "dirpath") for c in callbacks or ()),
        **dict.fromkeys(quiet, False),
    )
    batches = torch.utils.data.DataLoader(TOKENS, batch_size=2)
    runner.fit(model, batches, ckpt_path=resume)
    if save:
        runner.save_checkpoint(save)
    return logits(model)


def lightning_logits(path):
    return logits(Lit.load_from_checkpoint(path))


def write(kind, layout, folder):
    """Save the way that one library does. Returns the saved model's logits."""
    if kind == "lightning":
        return fit(0, layout, 1, save=folder / "last.ckpt")
    if kind.startswith("peft"):
        options = {"target_modules": "all-linear"} if kind == "peft-all" else {}
        # Compiled after the adapter went in, as training scripts do.
        model = lora(1, layout if options else "eager", **options)
        if not options:
            model.base_model.model = compile_as(model.base_model.model, layout)
        model.save_pretrained(folder, save_embedding_layers=False)
    elif kind == "transformers":
        model = llama(0, layout, tied=False)
        model.save_pretrained(
            folder, state_dict=model.state_dict(), max_shard_size="2KB"
        )
    elif kind == "accelerate":
        model = llama(0, layout, tied=False)
        accelerate.Accelerator(cpu=True).save_model(model, folder, max_shard_size="2KB")
    else:
        model = llama(0, layout, tied=False)
        torch.save(model.state_dict(), folder / "model.pt")
    return logits(model)
