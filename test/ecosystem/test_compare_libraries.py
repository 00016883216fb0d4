"""`compare` on scripts that use real libraries. Each run starts Python again."""

import importlib.util
import os
import sys
import textwrap
from pathlib import Path

import pytest
from tiny_models import write

from stock_processes import stock
from torch_passthrough.cli import main


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)

    def run(script, *options):
        Path("train.py").write_text(textwrap.dedent(script))
        capsys.readouterr()
        code = main(["compare", *options, "--", sys.executable, "train.py"])
        return code, capsys.readouterr().out

    return run


def test_trainer_with_a_mapped_dataset_and_a_tokenizer(compare, tmp_path):
    Path("tokenizer.json").write_text("precious")
    script = """
        import datasets, tokenizers
        from tiny_models import compile_as, lora, trainer

        rows = datasets.Dataset.from_dict({"input_ids": [[1, 2, 3], [4, 5, 6]]})
        rows.save_to_disk("data")
        rows = datasets.load_from_disk("data").map(lambda r: {"labels": r["input_ids"]})
        for name in ("tokenizer.json", "new.json"):
            tokenizers.Tokenizer(tokenizers.models.BPE()).save(name)
        runner = trainer(compile_as(lora(1), "blocks"), "out", weight_decay=0.1)
        runner.train_dataset = rows
        runner.train()
    """
    code, text = compare(script, "--until", "save")
    assert code == 0 and "Same: up to the end of its first save, with 29 param" in text
    assert "Saved tensors: 8" in text
    assert sorted(os.listdir()) == ["tokenizer.json", "train.py"]
    assert Path("tokenizer.json").read_text() == "precious"


def test_offloading_loader_and_a_hook_under_generate(compare, tmp_path):
    stock().run(write, "accelerate", "root", tmp_path / "old")
    code, text = compare("""
        from tiny_models import *
        model = llama(1, "root", tied=False)
        accelerate.load_checkpoint_in_model(model, "old", device_map={"": "cpu"})
        for module in model.modules():
            if isinstance(module, transformers.LlamaForCausalLM):
                module.register_forward_hook(lambda *args: None)
        model.generate(TOKENS, max_new_tokens=1)
    """)
    assert code == 1 and "16 parameters have other values, such as model.embed" in text
    assert "1 module runs forward hooks in one run only, such as LlamaFor" in text


@pytest.mark.skipif(not importlib.util.find_spec("timm"), reason="needs timm")
def test_lightning_and_timm(compare):
    code, text = compare(
        """
        import lightning, torch
        from timm_run import start

        vit, vit_optimizer = start()

        class Lit(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = torch.compile(torch.nn.Linear(2, 2))

            def training_step(self, batch):
                names = dict(self.named_parameters())
                penalty = names.get("net._orig_mod.bias", torch.zeros(1)).sum()
                return self.net(batch).sum() + penalty

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())

        batches = torch.utils.data.DataLoader(torch.rand(4, 2))
        lightning.Trainer(max_epochs=1, accelerator="cpu").fit(Lit(), batches)
    """,
        "--until",
        "save",
    )
    assert code == 1
    assert "1 parameter has other gradients, such as net.bias in Lit" in text
    assert "2 parameters have other optimizer options, such as cls_token" in text
    assert "TORCH_COMPILE_CLEAN_KEYS=load" in text
    assert "saved tensors have another name or value" in text
    assert os.listdir() == ["train.py"]
