"""`migrate --like OLD` gives back what stock torch wrote."""

import json
import shutil
from copy import copy

import pytest
from checkpoints import assert_same, tensors, write_sharded, write_training_run
from compiled_runs import resume_run, write_run
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from test_migrate_dcp import contents, dcp_save, training_state
from tool_helpers import one_error, snapshot

import torch
from compiled_models import build, compiled, output, wrap, WRAPPED
from stock_processes import ranks, stock, stock_ranks
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    checkpoint_wrapper,
)


pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture
def back(cli):
    """Convert ``new`` back, as a copy and in place. Returns the copy."""

    def run(old, new):
        before, result = snapshot(old), new.with_name(f"back-{new.name}")
        assert cli("migrate", "--like", old, "--check", new)[0] == 1
        code, text = cli("migrate", "--like", old, new, result)
        assert code == 0 and "Converted" in text and "notice" not in text, text
        for _ in range(2):
            assert cli("migrate", "--like", old, "--in-place", new)[0] == 0
            assert snapshot(new) == snapshot(result)
        assert cli("migrate", "--like", old, "--check", new)[0] == 0
        assert snapshot(old) == before
        return result

    return run


@pytest.fixture
def saved_back(back, tmp_path):
    def run(old, new, **options):
        torch.save(old, tmp_path / "old.pt")
        torch.save(new, tmp_path / "new.pt", **options)
        return read(back(tmp_path / "old.pt", tmp_path / "new.pt"))

    return run


def read(path):
    return torch.load(path, weights_only=False)


def resumed_output(path, layout):
    (model := build(layout, seed=1)).load_state_dict(read(path)["state_dict"])
    return output(model)


@pytest.mark.parametrize("layout", WRAPPED)
@pytest.mark.parametrize("zipped", [True, False])
def test_there_and_back(migrate, back, tmp_path, layout, zipped):
    options = {"_use_new_zipfile_serialization": zipped}
    stock().run(write_training_run, old := tmp_path / "old.pt", layout, options)
    write_training_run(new := tmp_path / "new.pt", layout, options)
    for path in (back(old, migrate(old)), back(old, new)):
        assert_same(read(path), read(old))
        assert (
            stock()
            .run(resumed_output, path, layout)
            .equal(resumed_output(old, "eager"))
        )


def one_layer():
    return compiled(torch.nn.BatchNorm1d(1)).state_dict()


@pytest.mark.parametrize("protocol", [1, 2, 4])
def test_metadata_of_one_entry(saved_back, protocol):
    old = stock().run(one_layer)
    assert_same(saved_back(old, one_layer(), pickle_protocol=protocol), old)


def test_each_place_has_its_spelling(saved_back):
    """The pickle stores each of these names once."""
    clean = tensors("") | {"fc.w": torch.ones(1)}
    old = {f"_orig_mod.{key}": value for key, value in clean.items()}
    names = [f"layer{i}.w" for i in range(100)]

    def run(model, prefix):
        groups = [{"params": [prefix + name for name in names]}]
        return {
            "nets": [dict(clean), model],
            "ema": dict(clean),
            "param_groups": groups,
        }

    expected = run(old, "_orig_mod.")
    assert_same(saved_back(expected, run(dict(clean), "")), expected)


def test_key_that_old_lacks_follows_the_wrappers_above_it(saved_back):
    old = ["_orig_mod.a.0._orig_mod.w", "_orig_mod.a.1.w", "step"]
    new = ["a.0.w", "a.0.lora.w", "a.1.b", "a.00.w", "bias", "step"]
    result = saved_back(*(dict.fromkeys(keys, torch.ones(2)) for keys in (old, new)))
    assert [key.replace("_orig_mod", "_") for key in result] == [
        *("_.a.0._.w", "_.a.0._.lora.w", "_.a.1.b", "_.a.00.w", "_.bias", "step")
    ]


def saved_with(layout, extras):
    (state := build(layout).state_dict()).update(extras)
    return state


@pytest.mark.parametrize("loss", [0.5, torch.tensor(0.5)], ids=["float", "tensor"])
def test_new_entry_beside_the_weights(saved_back, loss):
    old, extras = stock().run(saved_with, "root", {}), {"best_loss": loss}
    expected = stock().run(saved_with, "root", extras)
    assert_same(saved_back(old, saved_with("root", extras)), expected)


def with_block(has_weights):
    torch.manual_seed(0)
    block = torch.nn.BatchNorm1d(1, affine=has_weights, track_running_stats=False)
    return torch.nn.Sequential(compiled(torch.nn.PReLU()), compiled(block)).state_dict()


def test_block_that_only_the_metadata_shows(saved_back):
    result = saved_back(stock().run(with_block, False), with_block(True))
    assert_same(result, stock().run(with_block, True))


def checkpointed(order):
    model = build()
    for letter in order:
        wrap(model, "blocks.0", compiled if letter == "c" else checkpoint_wrapper)
    return model.state_dict()


@pytest.mark.parametrize(("order", "kind"), [("ca", dict), ("ca", copy), ("ac", copy)])
def test_metadata_around_activation_checkpointing(saved_back, order, kind):
    expected = stock().run(checkpointed, order)
    assert_same(saved_back(kind(expected), checkpointed(order)), expected)


def other_model():
    return compiled(torch.nn.Sequential(torch.nn.PReLU())).state_dict()


def test_old_of_another_model(cli, tmp_path):
    torch.save(stock().run(other_model), old := tmp_path / "old.pt")
    torch.save(build().state_dict(), new := tmp_path / "new.pt")
    one_error(cli("migrate", "--like", old, "--in-place", new), "shares no key", code=2)


def test_shards_that_are_split_otherwise(back, tmp_path):
    old, new = tensors("0._orig_mod.") | tensors("1."), tensors("0.") | tensors("1.")
    write_sharded(tmp_path / "old", [dict([item]) for item in old.items()][::-1])
    write_sharded(tmp_path / "new", [dict([*new.items()][:3]), {"1.b": new["1.b"]}])
    for side in ("old", "new"):
        save_file(tensors("0."), tmp_path / side / "ema.safetensors")
    folder = back(tmp_path / "old", tmp_path / "new")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert list(index["weight_map"]) == list(old)
    for key, name in index["weight_map"].items():
        assert load_file(folder / name)[key].equal(old[key])
    assert list(load_file(folder / "ema.safetensors")) == ["0.a", "0.b"]


def test_files_are_matched_by_their_names(back, tmp_path):
    for step, prefix in ((1000, "_orig_mod."), (9000, "")):
        (folder := tmp_path / f"step-{step}").mkdir()
        torch.save(tensors(prefix), folder / f"model-{step}.pt")
        torch.save(tensors(""), folder / f"ema-{step}.pt")
    result = back(tmp_path / "step-1000", folder)
    assert_same(torch.load(result / "model-9000.pt"), tensors())
    assert_same(torch.load(result / "ema-9000.pt"), tensors(""))


def test_ties_and_other_metadata(migrate, back, tmp_path):
    metadata = {"format": "pt", "_orig_mod.tied": "_orig_mod.a"}
    save_file(tensors(), old := tmp_path / "m.safetensors", metadata)
    with safe_open(back(old, migrate(old)), "pt") as file:
        assert (file.metadata(), list(file.keys())) == (metadata, list(tensors()))


def test_directory(migrate, back, tmp_path):
    state = training_state("_orig_mod.")
    del state["note"]
    stock().run(dcp_save, state, old := tmp_path / "run")
    assert_same(contents(back(old, migrate(old))), state)


def test_stock_ranks_resume_a_run_of_the_default_mode(back, tmp_path):
    stock_ranks().run(write_run, "fsdp1", "blocks", old := tmp_path / "old")
    expected = ranks().run(write_run, "fsdp1", "blocks", tmp_path / "new")
    args = ("fsdp1", "blocks", True, False, back(old, tmp_path / "new"))
    torch.testing.assert_close(stock_ranks().run(resume_run, *args), expected)


def test_what_is_not_restored_gets_a_notice(cli, migrate, tmp_path):
    config = {
        "peft_type": "LORA",
        "target_modules": r"_orig_mod\.layers\.\d+\.q",
        "modules_to_save": ["_orig_mod.head", "norm"],
    }
    (old := tmp_path / "old").mkdir()
    (old / "adapter_config.json").write_text(json.dumps(config))
    torch.save({"model": tensors("_orig_mod.fc.")}, old / "run.pt")
    new = migrate(old)
    torch.save({"model": tensors("fc."), "ema": tensors("fc.")}, new / "run.pt")
    code, text = cli("migrate", "--like", old, "--in-place", new)
    assert code == 1 and "q' at ['target_modules'] is not restored" in text
    assert "'fc.a' at ['ema'] is left as it is" in text
    result = json.loads((new / "adapter_config.json").read_text())
    assert result == {**config, "target_modules": r"layers\.\d+\.q"}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (tensors(), tensors("", "cd"), "shares no key"),
        (
            {"model": tensors(), "n": 1},
            {"model": tensors("", "c"), "n": 1},
            "shares no",
        ),
        ({"model": tensors()}, {"net": tensors("")}, "shares no key"),
        (
            {"a": tensors(), "b": tensors("")},
            dict.fromkeys("ab", tensors("")),
            "one obj",
        ),
        ({"_orig_mod.a.w": 1, "a._orig_mod.w": 2}, {"a.w": 1}, "cannot tell whether"),
    ],
)
def test_refusals(cli, tmp_path, old, new, cause):
    torch.save(old, like := tmp_path / "old.pt")
    torch.save(new, path := tmp_path / "new.pt")
    before = snapshot(tmp_path)
    for words in ([path, tmp_path / "out.pt"], ["--in-place", path]):
        one_error(cli("migrate", "--like", like, *words), path, cause, code=2)
    assert snapshot(tmp_path) == before


def test_old_without_a_checkpoint(cli, tmp_path):
    torch.save(tensors(""), path := tmp_path / "new.pt")
    (old := tmp_path / "old").mkdir()
    words = ("migrate", "--like", old, "--in-place", path)
    one_error(cli(*words), old, "no checkpoint", code=2)
    shutil.rmtree(old)
    one_error(cli(*words), old, "no such file", code=2)


@pytest.mark.parametrize("mode", ["--in-place", "--check"])
def test_old_without_an_old_key(cli, tmp_path, mode):
    for name in ("old.pt", "new.pt"):
        torch.save(build("root").state_dict(), tmp_path / name)
    result = cli("migrate", "--like", tmp_path / "old.pt", mode, tmp_path / "new.pt")
    one_error(result, "has no old key", "in mode `load`", code=2)
