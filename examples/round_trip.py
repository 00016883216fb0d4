"""Train a compiled transformer, and move its weights between compiled and eager.

torch-passthrough run -- python examples/round_trip.py
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn


class Transformer(nn.Module):
    def __init__(self, seed: int, vocabulary: int = 32, width: int = 32) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(vocabulary, width)
        layer = nn.TransformerEncoderLayer(width, 2, 64, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=2)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.encoder(self.embed(tokens)))
        return logits


def compiled(seed: int) -> nn.Module:
    # The default backend builds C++. Without a compiler, trace and run eagerly.
    compilers = (os.environ.get("CXX", "g++"), "clang++" * (sys.platform == "darwin"))
    backend = "inductor" if any(map(shutil.which, compilers)) else "aot_eager"
    if backend != "inductor":
        print("No C++ compiler found; using the aot_eager backend.")
    model = torch.compile(Transformer(seed), backend=backend)
    if not isinstance(model, nn.Module):
        raise TypeError("torch.compile did not return a module")
    return model


def compare(title: str, path: Path, target: nn.Module, expected: torch.Tensor) -> None:
    state = torch.load(path)
    target.load_state_dict(state)
    torch.testing.assert_close(target(TOKENS), expected, atol=1e-4, rtol=1e-4)
    print(f"{title:28} first key {next(iter(state))!r:26} outputs match")


TOKENS = torch.arange(32).reshape(4, 8)


def train(model: nn.Module, steps: range) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in steps:
        loss = nn.functional.cross_entropy(
            model(TOKENS).transpose(1, 2), (TOKENS + 1) % 32
        )
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}  loss {loss.item():.3f}")


def main(path: Path) -> None:
    model = compiled(seed=0)
    if any("_orig_mod" in key for key in model.state_dict()):
        sys.exit(f"Not patched. Use: torch-passthrough run -- python {sys.argv[0]}")
    print("Compiling, which can take a minute...", flush=True)
    train(model, range(5))

    expected, eager, fresh = model(TOKENS), Transformer(seed=1), compiled(seed=2)
    torch.save(model.state_dict(), path)
    compare("compiled -> eager", path, eager, expected)
    torch.save(eager.state_dict(), path)
    compare("eager -> compiled", path, fresh, expected)

    # With the switch off, torch writes what it wrote before the patch.
    env = {**os.environ, "TORCH_COMPILE_CLEAN_KEYS": "0"}
    subprocess.run([sys.executable, __file__, str(path)], env=env, check=True)
    compare("old keys -> eager", path, Transformer(seed=3), expected)
    compare("old keys -> compiled", path, resumed := compiled(seed=4), expected)
    train(resumed, range(5, 7))

    # Mode `load` keeps the old keys, and still reads a clean checkpoint.
    torch.save(model.state_dict(), path)
    env["TORCH_COMPILE_CLEAN_KEYS"] = "load"
    subprocess.run([sys.executable, __file__, str(path)], env=env, check=True)
    compare("clean -> load mode -> eager", path, Transformer(seed=6), expected)


def resave_compiled(path: Path) -> None:
    model = Transformer(seed=5)
    wrapper: Any = torch.compile(model, backend="eager")
    # With the switch off, only the eager model can read clean keys.
    is_off = os.environ["TORCH_COMPILE_CLEAN_KEYS"] == "0"
    (model if is_off else wrapper).load_state_dict(torch.load(path))
    torch.save(wrapper.state_dict(), path)


if __name__ == "__main__":
    if sys.argv[1:]:
        resave_compiled(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(folder, "model.pt"))
