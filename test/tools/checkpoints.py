"""Checkpoints for the tests of `migrate`."""

import hashlib
import json
import os
import struct
from collections import OrderedDict

from safetensors.torch import save_file
from tool_helpers import one_error, snapshot

import torch
from compiled_models import build


def write_training_run(path, layout, options):
    """Runs on stock torch."""
    model = build(layout)
    optimizer = torch.optim.Adam(model.named_parameters())
    for parameter in model.parameters():
        parameter.grad = torch.rand_like(parameter)
    optimizer.step()
    state = {"epoch": 3, "state_dict": model.state_dict()}
    torch.save({**state, "optimizer_states": [optimizer.state_dict()]}, path, **options)


def tensors(prefix="_orig_mod.", names="ab", size=3):
    return {f"{prefix}{name}": torch.arange(size) + ord(name) for name in names}


def write_sharded(folder, shards, safe=True):
    folder.mkdir(parents=True, exist_ok=True)
    stem = "model{}.safetensors" if safe else "pytorch_model{}.bin"
    weight_map = {}
    for i, shard in enumerate(shards):
        (save_file if safe else torch.save)(shard, folder / stem.format(f"-{i}"))
        weight_map.update(dict.fromkeys(shard, stem.format(f"-{i}")))
    index = folder / f"{stem.format('')}.index.json"
    content = {"metadata": {"total_size": 48}, "weight_map": weight_map}
    index.write_text(json.dumps(content, indent=2))
    return index


def move_to_store(path, store):
    """Leave a link to an object that has the digest of its content as its name."""
    store.mkdir(parents=True, exist_ok=True)
    target = path.rename(store / hashlib.sha256(path.read_bytes()).hexdigest())
    path.symlink_to(os.path.relpath(target, path.parent))
    return target


def raw_safetensors(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def assert_same(actual, expected):
    """Equal in type, order, dtype and value, at any depth."""
    kinds = {type(actual), type(expected)}
    if len(kinds) > 1:
        # Patched torch reads a plain dict of tensors with old keys as a subclass.
        assert len(kinds - {dict, OrderedDict}) == 1
        assert {kind.__name__ for kind in kinds - {dict, OrderedDict}} == {"FileDict"}
        assert any("_orig_mod." in str(key) for key in expected)
    if isinstance(expected, torch.Tensor):
        assert actual.dtype == expected.dtype and torch.equal(actual, expected)
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
        assert getattr(actual, "_metadata", None) == getattr(
            expected, "_metadata", None
        )
    elif isinstance(expected, (list, tuple)):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected


def assert_refused(cli, source, *phrases):
    """Both modes stop with one message, and leave everything as it was."""
    before, names = snapshot(source.parent), sorted(source.parent.rglob("*"))
    for words in ([source, source.with_name("out")], ["--in-place", source]):
        one_error(cli("migrate", *words), *phrases, code=2)
        assert snapshot(source.parent) == before
        assert sorted(source.parent.rglob("*")) == names
