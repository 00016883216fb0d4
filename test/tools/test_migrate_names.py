"""Which parts of a name `migrate` takes for a wrapper's."""

import pytest
from checkpoints import assert_refused, assert_same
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


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("ema/_orig_mod.0.weight", "ema/0.weight"),
        ("ema__orig_mod.0.weight", "ema_0.weight"),
        ("ema-_orig_mod.0._orig_mod.weight", "ema-0.weight"),
        ("lora_fc__orig_mod.up.weight", "lora_fc.up.weight"),
    ],
)
def test_key_with_two_readings_stays(cli, migrate, tmp_path, old, new):
    torch.save({old: torch.ones(1), "_orig_mod.w": 1}, path := tmp_path / "old.pt")
    assert list(torch.load(migrate(path, status=1))) == [old, "w"]
    assert f"{old!r} at the top level is left" in cli("migrate", "--check", path)[1]
    # A file that has one of the readings shows which it is.
    torch.save({new: torch.ones(1), "w": 1}, result := tmp_path / "new.pt")
    assert cli("migrate", "--like", path, "--in-place", result)[0] == 0
    assert list(torch.load(result)) == list(torch.load(path))


@pytest.mark.parametrize("kind", ["torch", "dcp"])
def test_setting_beside_the_weights_stays(migrate, tmp_path, kind):
    state = {"_orig_mod.w": 1, "_orig_mod_stripped": False, "_orig_mod_info": {"a": 1}}
    save, load = (torch.save, torch.load) if kind == "torch" else (dcp_save, contents)
    save(state, tmp_path / "run")
    expected = {"w": 1, "_orig_mod_stripped": False, "_orig_mod_info": {"a": 1}}
    assert load(migrate(tmp_path / "run", status=1)) == expected


def state_with_extras():
    wrapper = torch.compile(torch.nn.Sequential(torch.nn.PReLU()))
    wrapper.register_buffer("step", torch.ones(1))
    (state := torch.nn.Sequential(wrapper).state_dict())["0.loss.scale"] = torch.ones(1)
    return state


@pytest.mark.parametrize("kind", ["torch", "safetensors", "dcp"])
def test_weights_beside_a_wrapper_show_no_own_child(migrate, tmp_path, kind):
    save, load = {
        "torch": (torch.save, torch.load),
        "safetensors": (save_file, load_file),
        "dcp": (dcp_save, contents),
    }[kind]
    save(stock().run(state_with_extras), tmp_path / "m")
    assert set(load(migrate(tmp_path / "m"))) == {
        "0.step",
        "0.0.weight",
        "0.loss.scale",
    }


def test_each_dict_is_judged_by_itself(migrate, tmp_path):
    own = state_with_own_child([])
    model = {"outer._orig_mod.fc.weight": torch.ones(1)}
    torch.save({"own": own, "model": model}, tmp_path / "m.pt")
    result = torch.load(migrate(tmp_path / "m.pt"))
    assert (list(result["own"]), list(result["model"])) == (
        list(own),
        ["outer.fc.weight"],
    )


def state_with_own_child(paths, clash=False):
    torch.manual_seed(0)
    return with_own_child(paths, clash).state_dict()


@pytest.mark.parametrize("paths", [[], [""], ["outer"], ["outer._orig_mod", ""]])
@pytest.mark.parametrize("clash", [True, False])
def test_own_child_is_kept(cli, tmp_path, paths, clash):
    old, twin = (stock().run(state_with_own_child, p, clash) for p in (paths, []))
    torch.save(old, tmp_path / "m.pt")
    code, text = cli("migrate", "--in-place", tmp_path)
    assert code == 0 and "_orig_mod' is kept as a child" in text
    assert cli("migrate", "--check", tmp_path)[0] == 0
    assert_same(torch.load(tmp_path / "m.pt"), twin)


def test_own_child_without_metadata(cli, migrate, tmp_path):
    save_file(state_with_own_child([], clash=True), tmp_path / "clash.safetensors")
    assert_refused(cli, tmp_path / "clash.safetensors", "would become one key")
    torch.save(state := state_with_own_child([]), old := tmp_path / "old.pt")
    save_file(state, tmp_path / "m.safetensors")
    assert "outer.fc.weight" in load_file(new := migrate(tmp_path / "m.safetensors"))
    assert cli("migrate", "--like", old, "--in-place", new)[0] == 0
    assert load_file(new).keys() == state.keys()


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
