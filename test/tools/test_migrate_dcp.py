import os
import pickle
from pathlib import Path

import pytest
from checkpoints import assert_refused, assert_same, tensors
from compiled_runs import resume_run, write_run
from tool_helpers import snapshot

import torch
import torch.distributed.checkpoint as dcp
from stock_processes import ranks, stock, stock_ranks
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save


pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def contents(folder):
    dcp_to_torch_save(folder, path := folder.with_name(f"{folder.name}.pt"))
    return torch.load(path, weights_only=False)


def training_state(prefix):
    groups = [{"lr": 0.1, "params": [f"{prefix}a"], "param_names": [f"{prefix}a"]}]
    optimizer = {
        "state": {f"{prefix}a": {"step": torch.ones(())}},
        "param_groups": groups,
    }
    return {"model": tensors(prefix), "optim": optimizer, "note": ["_orig_mod.a"]}


@pytest.fixture
def folder(tmp_path):
    stock().run(dcp_save, training_state("_orig_mod."), tmp_path / "run")
    return tmp_path / "run"


def dcp_save(state, folder):
    dcp.save(state, checkpoint_id=folder)


@pytest.mark.parametrize("wrapper", ["fsdp1", "fsdp2"])
def test_run_on_two_ranks_resumes_uncompiled(migrate, tmp_path, wrapper):
    expected = stock_ranks().run(write_run, wrapper, "blocks", tmp_path / "run")
    new = migrate(tmp_path / "run")
    for processes in (stock_ranks(), ranks()):
        actual = processes.run(resume_run, wrapper, "blocks", False, False, new)
        torch.testing.assert_close(actual, expected)


def test_names_in_keys_paths_and_values(cli, migrate, folder):
    data = {k: v for k, v in snapshot(folder).items() if k.endswith(".distcp")}
    new = migrate(folder, status=1)  # The note is left.
    assert_same(contents(new), training_state(""))
    assert cli("migrate", "--in-place", folder)[0] == 1
    assert snapshot(folder) == snapshot(new) and data.items() <= snapshot(new).items()


def test_strings_that_are_left_are_named(cli, tmp_path):
    dcp_save({"note": "_orig_mod.a", "watch": ["_orig_mod.b"]}, tmp_path)
    code, text = cli("migrate", "--check", tmp_path)
    assert code == 1 and "a' at ['note'] is left" in text and "['watch'][0]" in text


def test_old_names_only_in_values(migrate, tmp_path):
    dcp_save({"param_groups": [{"params": ["_orig_mod.a"], "lr": 1}]}, tmp_path / "run")
    assert contents(migrate(tmp_path / "run")) == {
        "param_groups": [{"params": ["a"], "lr": 1}]
    }


def test_dict_that_has_the_segment_as_a_key(migrate, tmp_path):
    dcp_save({"_orig_mod": tensors()}, tmp_path / "run")
    assert_same(contents(migrate(tmp_path / "run", 1)), {"_orig_mod": tensors("")})


def test_duplicates(cli, migrate, tmp_path):
    dcp_save({**tensors(), **tensors("", "a")}, tmp_path / "same")
    assert_same(contents(migrate(tmp_path / "same")), tensors(""))
    dcp_save({**tensors(), "a": torch.arange(3)}, tmp_path / "run")
    assert_refused(cli, tmp_path / "run", ".metadata", "'a'", "'_orig_mod.a'")


@pytest.mark.parametrize(
    ("name", "size", "cause"),
    [
        ("__0_0.distcp", None, "is missing"),
        ("__0_0.distcp", 2000, "truncated"),
        (".metadata", None, "has to have its .metadata"),
        (".metadata", 200, "truncated"),
        (".metadata", 0, "empty"),
    ],
)
def test_damaged_directory(cli, folder, name, size, cause):
    os.remove(folder / name) if size is None else os.truncate(folder / name, size)
    assert_refused(cli, folder, name, cause)


def test_metadata_that_would_run_code(cli, folder, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    metadata = dcp.FileSystemReader(folder).read_metadata()
    metadata.planner_data = Payload()
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    assert_refused(cli, folder, ".metadata", "mkdir")


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_part_of_a_directory(cli, folder, name):
    assert_refused(cli, folder / name, name, "Name")


@pytest.mark.skipif(torch.__version__ < "2.9", reason="needs the Hugging Face storage")
def test_hugging_face_storage(migrate, tmp_path):
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path / "run"))
    dcp.save(tensors(), storage_writer=writer)
    state = {name: torch.zeros(3, dtype=torch.long) for name in "ab"}
    reader = dcp.HuggingFaceStorageReader(str(migrate(tmp_path / "run")))
    dcp.load(state, storage_reader=reader)
    assert_same(state, tensors(""))


@pytest.mark.skipif(torch.__version__ < "2.7", reason="needs DCP's extensions")
@pytest.mark.parametrize("named", [False, True])
def test_extensions(cli, migrate, tmp_path, named):
    from torch.testing._internal.distributed import checkpoint_utils as utils

    def state(prefix, value):
        name = f"{prefix}a" if named else 0
        groups = [{"params": [name], "lr": value}]
        optimizer = {"state": {name: torch.tensor(value)}, "param_groups": groups}
        return {"model": {f"{prefix}a": torch.tensor(value)}, "optim": optimizer}

    writer = dcp.FileSystemWriter(tmp_path / "run", _extensions=[utils.Rot13Example()])
    dcp.save(state("_orig_mod.", 1), storage_writer=writer)
    if named:
        assert_refused(cli, tmp_path / "run", "encoded by an extension")
        return
    registry, loaded = utils.get_test_extension_registry(), state("", 0)
    reader = dcp.FileSystemReader(migrate(tmp_path / "run", status=1), registry)
    dcp.load(loaded, storage_reader=reader)
    assert_same(loaded, state("", 1))


class OwnPath(type(Path())):
    pass


def test_own_kind_of_path_and_enums_of_python_3_11_2(migrate, tmp_path, monkeypatch):
    def by_name(member, protocol):
        return getattr, (type(member), member.name)

    monkeypatch.setattr(dcp.metadata._MEM_FORMAT_ENCODING, "__reduce_ex__", by_name)
    dcp_save(tensors(), OwnPath(folder := tmp_path / "run"))
    metadata = (folder / ".metadata").read_bytes()
    assert b"getattr" in metadata and b"OwnPath" in metadata
    assert_same(contents(migrate(folder)), tensors(""))


@pytest.mark.parametrize(
    "call",
    [
        (os.system, ("touch ran",)),
        (getattr, ("text", "upper")),
        (getattr, (Path, "home")),
    ],
)
def test_other_calls_in_the_place_of_a_path(cli, folder, monkeypatch, call):
    monkeypatch.chdir(folder)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.storage_meta.checkpoint_id = type(
        "A", (), {"__reduce__": lambda _: call}
    )()
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    assert_refused(cli, folder, "which DCP does not write")
