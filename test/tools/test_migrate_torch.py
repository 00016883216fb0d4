import argparse
import os
import pickle
import sys
import zipfile
from collections import OrderedDict

import pytest
from checkpoints import assert_refused, assert_same, tensors, write_training_run
from hypothesis import given, HealthCheck, settings
from hypothesis import strategies as st

import torch
from compiled_models import build, output
from stock_processes import stock


LEGACY = {"_use_new_zipfile_serialization": False}
both_formats = pytest.mark.parametrize("options", [{}, LEGACY], ids=["zip", "legacy"])


@pytest.fixture
def through(migrate, tmp_path):
    def run(value, status=0, **options):
        torch.save(value, tmp_path / "model.pt", **options)
        return torch.load(migrate(tmp_path / "model.pt", status), weights_only=False)

    return run


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def load_safely(path, *args, **options):
    """The newest torch refuses weights_only for any file in the older format."""
    can = zipfile.is_zipfile(path) or torch.__version__ < "2.14"
    return torch.load(path, *args, weights_only=can, **options)


def load_on_stock(path):
    state = load_safely(path)
    (model := build(seed=1)).load_state_dict(state["state_dict"])
    return output(model)


def write_module(path, options):
    torch.save({"model": build("blocks"), **options.pop("beside", {})}, path, **options)


@both_formats
@pytest.mark.parametrize("layout", ["root", "blocks", "nested"])
def test_training_run_becomes_the_eager_twins(migrate, tmp_path, layout, options):
    stock().run(write_training_run, tmp_path / "old.CKPT", layout, options)
    stock().run(write_training_run, tmp_path / "twin.pt", "eager", {})
    new = migrate(tmp_path / "old.CKPT")
    state = load_safely(new, mmap=not options)
    assert_same(state, torch.load(tmp_path / "twin.pt"))
    assert state["state_dict"]["head.weight"].is_set_to(
        state["state_dict"]["stem.weight"]
    )
    assert_same(stock().run(load_on_stock, new), load_on_stock(tmp_path / "twin.pt"))
    assert zipfile.is_zipfile(new) == (not options)
    assert options or zipfile.ZipFile(new).testzip() is None


@pytest.mark.parametrize(
    "setting",
    [
        {},
        {"compute_crc32": False},
        {"storage_alignment": 4096},
        {"storage_alignment": 65536},
    ],
)
def test_offsets_are_where_torch_calculates_them(
    migrate, tmp_path, monkeypatch, setting
):
    config = pytest.importorskip("torch.utils.serialization").config
    values = [torch.randn(size) for size in (0, 1, 15, 16, 17, 0, 70_000, 3) * 2]
    with config.patch({f"save.{name}": value for name, value in setting.items()}):
        torch.save({f"_orig_mod.{i}": v for i, v in enumerate(values)}, tmp_path / "m")
    new = migrate(tmp_path / "m")
    monkeypatch.setenv("TORCH_SERIALIZATION_DEBUG", "1")
    with config.patch({"load.calculate_storage_offsets": True}):
        assert_same(list(torch.load(new, mmap=True).values()), values)


def test_archive_that_was_compressed_later(migrate, tmp_path):
    torch.save(tensors(), tmp_path / "plain.pt")
    with zipfile.ZipFile(tmp_path / "plain.pt") as source:
        with zipfile.ZipFile(tmp_path / "m.pt", "w", zipfile.ZIP_DEFLATED) as target:
            for name in source.namelist():
                target.writestr(name, source.read(name))
    assert_same(torch.load(migrate(tmp_path / "m.pt")), tensors(""))


@both_formats
def test_dtypes_views_and_device_tags(migrate, tmp_path, monkeypatch, options):
    base = torch.arange(12.0)
    kinds = [
        torch.bfloat16,
        torch.bool,
        torch.complex128,
        torch.int16,
    ]
    if not options:  # torch cannot read it back from the older format.
        kinds.append(torch.float8_e5m2)
    values = [base, base[2:8].view(2, 3).t(), *(base.to(kind) for kind in kinds)]
    with monkeypatch.context() as context:
        context.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
        torch.save(
            {f"_orig_mod.{i}": v for i, v in enumerate(values)},
            tmp_path / "m",
            **options,
        )
    tags = set()
    state = load_safely(migrate(tmp_path / "m"), lambda s, tag: tags.add(tag) or s)
    assert tags == {"cuda:0"}
    assert [(v.dtype, v.tolist()) for v in state.values()] == [
        (v.dtype, v.tolist()) for v in values
    ]
    assert state["1"].data_ptr() == state["0"][2:].data_ptr()


@both_formats
@pytest.mark.parametrize("protocol", [1, 2, 4, 5])
def test_only_names_change(through, protocol, options):
    def checkpoint(key, name="_orig_mod.w"):
        return {
            "watched": name,
            "state": {
                key: 1,
                "my_orig_mod.w": 2,
                "_orig_mod": 3,
                4: [name],
                (name,): 5,
            },
            "arguments": argparse.Namespace(ema=[{key: name}], params=[name]),
            "params": [name],
            "optimizer": {"param_groups": [{"params": [key], "note": [name]}]},
            "padding": "x" * 70_000,
        }

    new = through(checkpoint("_orig_mod.w"), 1, pickle_protocol=protocol, **options)
    assert_same(new, checkpoint("w"))


names = st.lists(
    st.sampled_from(["_orig_mod", "a", "x_orig_mod", "é"]), min_size=1, max_size=3
)
strings = names.map(".".join).map(sys.intern)


def naive_key(key):
    *path, last = key.split(".")
    return ".".join([part for part in path if part != "_orig_mod"] + [last])


def naive(value):
    if isinstance(value, dict):
        return {naive_key(key): naive(item) for key, item in value.items()}
    return type(value)(map(naive, value)) if isinstance(value, (list, tuple)) else value


values = st.recursive(
    strings | st.integers() | st.none(),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.tuples(inner, inner)
        | st.lists(
            st.tuples(strings, inner), max_size=4, unique_by=lambda p: naive_key(p[0])
        ).map(dict)
    ),
)


@settings(
    max_examples=100,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(value=values, protocol=st.sampled_from([2, 4]))
def test_against_a_naive_rename(cli, tmp_path, value, protocol):
    torch.save([value, value], tmp_path / "m.pt", pickle_protocol=protocol)
    is_left = "_orig_mod" in repr(naive(value)).replace("x_orig_mod", "")
    assert cli("migrate", "--in-place", tmp_path / "m.pt")[0] == is_left
    first, second = torch.load(tmp_path / "m.pt", weights_only=False)
    assert_same([first, second], [naive(value)] * 2)


@pytest.mark.parametrize("order", [1, -1])
def test_metadata_of_hand_stripped_keys(through, order):
    state = OrderedDict(w=1)
    entries = [("", {"version": 1}), ("_orig_mod", {"version": 3})]
    state._metadata = OrderedDict(entries[::order])
    assert through(state)._metadata == {"": {"version": 3}}


@both_formats
@pytest.mark.parametrize("protocol", [2, 4])
def test_long_runs_of_data_beside_names(through, options, protocol):
    def checkpoint(key):
        shared = {"loss": 1.5}
        return {
            "losses": [i / 3 for i in range(2500)],
            "log": [{"step": i, "best": shared} for i in range(100)],
            "by_step": {i: (i, "a") for i in range(100)},
            "mixed": [*range(100), {key: torch.ones(1)}, *range(1000), {key: shared}],
        }

    new = through(checkpoint("_orig_mod.w"), pickle_protocol=protocol, **options)
    assert_same(new, checkpoint("w"))


def test_long_lists_under_two_spellings(cli, through, tmp_path):
    first, second = list(range(2000)), list(range(2000))
    assert through({"a": first, "_orig_mod.a": second}) == {"a": first}
    second[1500] = -1
    torch.save({"a": first, "_orig_mod.a": second}, tmp_path / "m.pt")
    assert_refused(cli, tmp_path / "m.pt", "contents differ")


def test_value_that_contains_itself(through):
    state = {"_orig_mod.w": 1}
    state["self"] = state
    new = through(state)
    assert list(new) == ["w", "self"] and new["self"] is new


@both_formats
def test_code_is_not_run(migrate, tmp_path, options):
    torch.save(
        {**tensors(), "x": Payload(tmp_path / "ran")}, tmp_path / "m.pt", **options
    )
    new = migrate(tmp_path / "m.pt")
    assert not (tmp_path / "ran").exists()
    assert list(torch.load(new, weights_only=False)) == ["a", "b", "x"]
    assert (tmp_path / "ran").exists()


@both_formats
def test_whole_module(cli, migrate, tmp_path, options, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "m.pt"
    stock().run(write_module, path, options)
    before = path.read_bytes()
    code, text = cli("migrate", "--in-place", path)
    assert code == 0 and "needs no conversion: it holds a whole module" in text
    assert path.read_bytes() == before
    stock().run(write_module, path, {**options, "beside": tensors()})
    new = torch.load(migrate(path), weights_only=False)
    assert list(new) == ["model", "a", "b"] and not list(tmp_path.glob("*.patch"))
    assert isinstance(new["model"].blocks[0], torch._dynamo.OptimizedModule)
    assert_same(output(new["model"]), output(build()))


def test_names_that_a_pickled_module_keeps_are_its_own(through):
    module = torch.nn.ModuleDict({"_orig_mod": torch.nn.PReLU()})
    module.shadow = {"_orig_mod.weight": 1}
    new = through({"module": module, **tensors()}, status=1)["module"]
    assert (list(new), new.shadow) == (["_orig_mod"], module.shadow)


@both_formats
def test_equal_duplicates_merge(through, options):
    assert_same(through({**tensors(""), **tensors()}, **options), tensors(""))


@both_formats
@pytest.mark.parametrize(
    "other",
    [
        torch.arange(4),
        torch.zeros(4)[1:],
        torch.zeros(4, dtype=torch.int32),
        torch.ones(4),
        0,
    ],
)
def test_different_duplicates_stop_it(cli, tmp_path, options, other):
    state = {"a.w": torch.zeros(4), "a._orig_mod.w": other}
    torch.save({"model": state}, tmp_path / "m.pt", **options)
    assert_refused(
        cli, tmp_path / "m.pt", tmp_path / "m.pt", "'a.w'", "'a._orig_mod.w'"
    )


@both_formats
@pytest.mark.parametrize("kept", [0.1, 0.5, 0.99])
@pytest.mark.parametrize("prefix", ["_orig_mod.", ""])
def test_truncated(cli, tmp_path, options, kept, prefix):
    torch.save(tensors(prefix, size=100), path := tmp_path / "m.pt", **options)
    os.truncate(path, int(path.stat().st_size * kept))
    assert_refused(cli, path, path, "truncated")


def test_damaged_pickle(cli, tmp_path):
    torch.save(tensors(), path := tmp_path / "m.pt")
    path.write_bytes(path.read_bytes().replace(b"_orig_mod.a", b"_orig_mod.c"))
    assert_refused(cli, path, path, "checksum")


def test_data_after_a_legacy_file_is_kept(migrate, tmp_path):
    with open(tmp_path / "m.pt", "wb") as file:
        torch.save(tensors(), file, **LEGACY)
        pickle.dump("more", file)
    with open(migrate(tmp_path / "m.pt", status=1), "rb") as file:
        assert_same(torch.load(file, weights_only=False), tensors(""))
        assert pickle.load(file) == "more"
