"""Which parts of a name `migrate` takes for a wrapper's."""

import json

import pytest
from checkpoints import assert_same, write_sharded
from safetensors.torch import load_file, save_file
from test_migrate_dcp import contents, dcp_save

import torch
from compiled_models import with_own_child
from stock_processes import stock


pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("lora_body_0__orig_mod_fc.up.weight", "lora_body_0_fc.up.weight"),
        ("lora_fc__orig_mod.up.weight", "lora_fc.up.weight"),
        ("lora__orig_mod__orig_mod_fc.alpha", "lora_fc.alpha"),
        ("_orig_mod_fc.weight", "fc.weight"),
        ("loras.body-_orig_mod-fc.weight", "loras.body-fc.weight"),
    ],
)
@pytest.mark.parametrize("name", ["m.pt", "m.safetensors"])
def test_segment_inside_a_name(cli, migrate, tmp_path, old, new, name):
    save, load = (torch.save, torch.load) if "pt" in name else (save_file, load_file)
    save({old: torch.ones(1), "my_orig_mod_fc.w": torch.ones(1)}, tmp_path / name)
    result = migrate(tmp_path / name)
    assert set(load(result)) == {new, "my_orig_mod_fc.w"}
    assert cli("migrate", "--like", tmp_path / name, "--in-place", result)[0] == 0
    assert set(load(result)) == {old, "my_orig_mod_fc.w"}


def state_with_own_child(paths, clash=False):
    torch.manual_seed(0)
    return with_own_child(paths, clash).state_dict()


@pytest.mark.parametrize("paths", [[], [""], ["outer"], ["outer._orig_mod", ""]])
@pytest.mark.parametrize("kind", ["clash", "metadata", "keys", "shards", "dcp"])
def test_own_child_is_kept(cli, tmp_path, paths, kind):
    old, twin = (
        stock().run(state_with_own_child, p, kind == "clash") for p in (paths, [])
    )
    if kind == "shards":
        index = write_sharded(tmp_path, [dict([item]) for item in old.items()])
    elif kind == "dcp":
        dcp_save({"model": old}, tmp_path)
    else:
        torch.save(dict(old) if kind == "keys" else old, tmp_path / "m.pt")
    code, text = cli("migrate", "--in-place", tmp_path)
    assert code == 0 and "_orig_mod' is kept as a child" in text
    assert cli("migrate", "--check", tmp_path)[0] == 0
    if kind == "shards":
        shards = json.loads(index.read_text())["weight_map"].items()
        result = {key: load_file(tmp_path / name)[key] for key, name in shards}
    elif kind == "dcp":
        result = contents(tmp_path)["model"]
    else:
        result = torch.load(tmp_path / "m.pt")
    assert_same(list(result.items()), list(twin.items()))
    assert getattr(result, "_metadata", twin._metadata) == twin._metadata


@pytest.mark.parametrize("paths", [[""], ["outer"], ["outer._orig_mod"], ["outer", ""]])
def test_own_child_is_converted_back(cli, migrate, tmp_path, paths):
    torch.save(
        old := stock().run(state_with_own_child, paths), path := tmp_path / "m.pt"
    )
    code, text = cli("migrate", "--like", path, "--in-place", new := migrate(path))
    assert code == 0 and "not restored" not in text
    assert_same(torch.load(new), old)


def test_only_child_is_taken_for_a_wrapper_and_can_be_restored(cli, tmp_path):
    state = torch.nn.ModuleDict({"_orig_mod": torch.nn.PReLU()}).state_dict()
    for name in ("m.pt", "old.pt"):
        torch.save(state, tmp_path / name)
    text = cli("migrate", "--in-place", path := tmp_path / "m.pt")[1]
    assert "assumed to be from torch.compile" in text and "migrate --like OLD" in text
    assert cli("migrate", "--like", tmp_path / "old.pt", "--in-place", path)[0] == 0
    assert_same(torch.load(path), state)
