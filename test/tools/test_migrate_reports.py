"""What `migrate` says it left, and healthy folders that it must not refuse."""

import gzip
import json
import os
import pickle
import struct
import tarfile
import zipfile

import numpy
import pytest
from checkpoints import (
    assert_refused,
    assert_same,
    move_to_store,
    tensors,
    write_sharded,
)
from safetensors.torch import load_file, save_file
from tool_helpers import one_error, snapshot, spawn

import torch


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


@pytest.mark.parametrize("prefix", ["_orig_mod.", ""])
def test_strings_that_are_left_are_named(cli, run, prefix):
    name = "a._orig_mod.w"
    watched = [*range(1500), name, name]
    state = {"model": tensors(prefix), "args": {"watch": watched}, "ema": {(name,): 1}}
    torch.save({**state, "my": "my_orig_mod.w"}, run / "m.pt")
    save_file(tensors(prefix), run / "m.safetensors", {"note": name})
    (run / "config.json").write_text(json.dumps({"frozen": [name]}), encoding="utf-16")
    (run / "hparams.yaml").write_text(f"lr: 1\nfreeze: {name}\n")
    for mode in ("--check", "--in-place"):
        result = cli("migrate", mode, run)
        assert result[0] == 1 and "needs no conversion" not in result[1]
        assert [
            line
            for line in result[1].replace(f"{run}/", "").splitlines()
            if "notice" in line
        ] == [
            f"config.json: notice: '{name}' at ['frozen'][0] is left as it is",
            f"hparams.yaml: notice: 'freeze: {name}' at ['line 2'] is left as it is",
            f"m.pt: notice: '{name}' at ['args']['watch'][1500] is left as it is, "
            "and 1 more like it",
            f"m.pt: notice: '{name}' at ['ema'][0] is left as it is",
            f"m.safetensors: notice: '{name}' at ['__metadata__']['note'] "
            "is left as it is",
        ]
    assert torch.load(run / "m.pt")["args"]["watch"] == watched


def test_many_places_are_counted(cli, run):
    torch.save(
        {f"k{i}": {"_orig_mod.w": "_orig_mod.v"} for i in range(25)}, run / "m.pt"
    )
    text = cli("migrate", "--check", run)[1]
    assert "['k19'] and 5 more places" in text and "strings at 5 more places" in text


def write_other_format(folder, name):
    path, weights = folder / name, folder.with_name("policy.pth")
    torch.save(tensors(), weights)
    if name.endswith(".pt.gz"):
        path.write_bytes(gzip.compress(weights.read_bytes()))
    elif name.endswith((".tar.gz", ".nemo")):
        with tarfile.open(path, "w:gz" if name.endswith("gz") else "w") as archive:
            archive.add(weights, "model_weights.ckpt")
    elif name.endswith(".pkl"):
        path.write_bytes(pickle.dumps(tensors()))
    elif name.endswith(".npz"):
        numpy.savez(path, **tensors())
    elif name.endswith(".pt2"):
        torch.export.save(torch.export.export(torch.nn.PReLU(), (torch.ones(1),)), path)
    elif name.endswith(".zip"):  # As stable-baselines3 does.
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("data", "{}")
            archive.write(weights, "policy.pth")
    else:  # As torchsnapshot does.
        (path / "0").mkdir(parents=True)
        (path / ".snapshot_metadata").write_text('{"manifest": {}}')
        torch.save({"step": 1}, path / "0/progress")
    return path


@pytest.mark.parametrize(
    "name",
    [
        "ckpt.pt.gz",
        "model.tar.gz",
        "model_final.pkl",
        "w.npz",
        "m.pt2",
        "m.nemo",
        "ppo.zip",
        "snapshot",
    ],
)
def test_other_formats_give_no_all_clear(cli, run, name):
    path = write_other_format(run, name)
    code, text = cli("migrate", "--check", run)
    assert code == 2 and f"{path}: not inspected" in text
    assert_refused(cli, run, path, "nothing in it could be inspected")
    torch.save(tensors(""), run / "m.pt")
    for mode in ("--check", "--in-place"):
        code, text = cli("migrate", mode, run)
        assert code == 1 and f"{path}: not inspected" in text
        assert cli("migrate", mode, run, "--exclude", name)[0] == 0


@pytest.mark.parametrize("name", ["model.pkl", "state.dat", "weights"])
@pytest.mark.parametrize("prefix", ["_orig_mod.", ""])
def test_plain_pickle_is_searched(cli, run, name, prefix):
    torch.save(tensors(""), run / "m.pt")
    (run / name).write_bytes(pickle.dumps(tensors(prefix)))
    code, text = cli("migrate", "--check", run)
    assert code == bool(prefix) == (str(run / name) in text)


@pytest.mark.parametrize("prefix", ["_orig_mod.", ""])
def test_bytes_after_an_archive(cli, run, prefix):
    with open(run / "m.pt", "wb") as file:
        torch.save(tensors(prefix), file)
        pickle.dump({"_orig_mod.w": 1}, file)
    assert_refused(cli, run / "m.pt", "bytes follow the end")


@pytest.mark.parametrize("member", ["best.bin", "run/checkpoint_1000"])
@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors", "zip in a zip"])
@pytest.mark.parametrize("prefix", ["_orig_mod.", ""])
def test_zip_is_judged_by_its_members(cli, run, tmp_path, member, kind, prefix):
    def pack(source, target):
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write(source, member)
        return target

    torch.save(tensors(""), run / "m.pt")
    if kind == "safetensors":
        save_file(tensors(prefix), path := tmp_path / "file")
    else:
        options = {"_use_new_zipfile_serialization": kind != "legacy"}
        torch.save(tensors(prefix), path := tmp_path / "file", **options)
    pack(
        pack(path, tmp_path / "inner") if kind == "zip in a zip" else path,
        run / "a.zip",
    )
    assert cli("migrate", "--check", run)[0] == bool(prefix)


def test_logs_and_source_code_get_no_line(cli, run):
    record = json.dumps({"grad_norm/_orig_mod.fc.weight": 1})
    with zipfile.ZipFile(run / "code.zip", "w") as archive:
        archive.writestr("train.py", "key.removeprefix('_orig_mod.')")
        archive.writestr("train.cpython-311.pyc", b"\xa7\r\r\n\0\0_orig_mod.")
    (run / "train.log").write_text("KeyError: _orig_mod.w")
    (run / "crashed.log").write_text("KeyError: _orig_mod.w\0\0")
    (run / "analysis.ipynb").write_text(json.dumps({"cells": [record]}, indent=1))
    (run / "last-step.txt").write_text(record)
    for name in ("metrics.jsonl", "stdout", "log.json"):
        (run / name).write_text(f"{record}\n{record}\n")
    # A TFRecord has a length and its checksum, and then the event with the version.
    version = b"\t" + bytes(8) + b"\x1a\rbrain.Event:2"
    events = struct.pack("<QI", len(version), 0) + version + record.encode()
    (run / "events.out.tfevents.1700000000.host.1.0").write_bytes(events)
    assert cli("migrate", "--check", run) == (
        0,
        "Old keys in 0 of 0 checkpoint files.\n",
    )


@pytest.mark.parametrize("store", [".dvc/cache", ".git/annex/objects"])
def test_weights_that_version_control_keeps(cli, migrate, run, store):
    (run / store).mkdir(parents=True)
    save_file(tensors(), run / store / "3fa2")
    (run / "model.safetensors").symlink_to(f"{store}/3fa2")
    before, copy = snapshot(run / store), migrate(run)
    assert cli("migrate", "--in-place", run)[0] == 0
    for root in (copy, run):
        assert_same(load_file(root / "model.safetensors"), tensors(""))
        assert snapshot(root / store) == before
    (run / "folder").symlink_to(store)
    one_error(cli("migrate", "--in-place", run), "through a link", code=2)


@pytest.mark.parametrize("target", ["gone", "/gone", "model.safetensors"])
def test_broken_link_to_weights(cli, run, target):
    (run / "model.safetensors").symlink_to(target)
    assert cli("migrate", "--check", run)[0] == 2
    assert_refused(cli, run, "model.safetensors", "broken link")


@pytest.mark.parametrize("target", ["gone", "/gone", "debug.log"])
def test_broken_link_to_a_log(migrate, run, target):
    torch.save(tensors(), run / "m.pt")
    (run / "debug.log").symlink_to(target)
    assert os.readlink(migrate(run) / "debug.log") == target


@pytest.mark.parametrize("prefix", ["_orig_mod.", ""])
def test_hub_cache(cli, run, tmp_path, prefix):
    repo = run / "models--org--name"
    files = write_sharded(repo / "snapshots/main", [tensors(prefix)]).parent
    blobs = [move_to_store(path, repo / "blobs") for path in sorted(files.iterdir())]
    (repo / ".no_exist/main").mkdir(parents=True)
    for name in ("model.safetensors", "adapter_config.json"):
        (repo / ".no_exist/main" / name).touch()
    assert cli("migrate", "--check", run)[0] == bool(prefix)
    before = snapshot(repo / "blobs")
    code, text = cli("migrate", run, tmp_path / "out")
    assert code == bool(prefix) == ("since it is a store's object" in text)
    assert snapshot(tmp_path / "out" / repo.name / "blobs") == before
    assert cli("migrate", "--in-place", run)[0] == bool(prefix)
    assert cli("migrate", "--check", run, "--exclude", "blobs")[0] == 0
    assert snapshot(repo / "blobs") == before
    files = tmp_path / "out" / files.relative_to(run)
    index = json.loads((files / "model.safetensors.index.json").read_text())
    assert (
        list(index["weight_map"])
        == list(load_file(files / "model-0.safetensors"))
        == ["a", "b"]
    )
    blobs[0].write_bytes(b"")  # Only a link that stayed leads to it.
    assert cli("migrate", "--check", run)[0] == (1 if prefix else 2)


def test_stale_index(cli, migrate, run):
    index = write_sharded(run, [tensors()])
    (run / "model-0.safetensors").rename(run / "model.safetensors")
    assert f"{index}: this index is stale" in cli("migrate", "--check", run)[1]
    assert_same(load_file(migrate(run, 1) / "model.safetensors"), tensors(""))
    (run / "model.safetensors").unlink()
    assert_refused(cli, run, "is missing")


def test_files_that_macos_adds(migrate, run):
    torch.save(tensors(), run / "model.pt")
    (run / "._model.pt").write_bytes(content := b"\0\5\26\7\0\2\0\0Mac OS X")
    assert (migrate(run) / "._model.pt").read_bytes() == content


@pytest.mark.parametrize(
    "name", [b"m" * 252 + b".pt", b"mod\xe8le.pt"], ids=["long", "latin"]
)
def test_file_names(run, name):
    torch.save(tensors(), run / "m.pt")
    path = (run / "m.pt").rename(run / os.fsdecode(name))
    copy = run.with_name(path.name)
    for words, code in (
        (["--check", run], 1),
        ([path, copy], 0),
        (["--in-place", run], 0),
    ):
        result = spawn("migrate", *words, env={"PYTHONIOENCODING": "utf-8:strict"})
        assert (result.returncode, result.stderr) == (code, "")
    for converted in (path, copy):
        with open(converted, "rb") as file:
            assert_same(torch.load(file), tensors(""))


@pytest.mark.parametrize(
    "glob", ["step-2", "step-2/", "*-2/m.pt", "**/step-2", "{run}/step-2"]
)
def test_exclude(cli, run, tmp_path, glob):
    for name in ("step-1", "step-2"):
        (run / name).mkdir()
        torch.save(tensors(), run / name / "m.pt")
    os.truncate(run / "step-2/m.pt", 100)
    assert_refused(cli, run, "step-2/m.pt")
    half, option = (
        snapshot(run / "step-2"),
        ["--exclude", "none", "--exclude", glob.format(run=run)],
    )
    code, text = cli("migrate", *option, "--check", run)
    assert code == 1 and "excluded" in text
    assert cli("migrate", *option, run, tmp_path / "out")[0] == 0
    assert cli("migrate", "--in-place", run, *option)[0] == 0
    for root in (run, tmp_path / "out"):
        assert_same(torch.load(root / "step-1/m.pt"), tensors(""))
        assert snapshot(root / "step-2") == half


def test_excluding_one_shard_is_refused(cli, run):
    write_sharded(run, [tensors(names="a"), tensors(names="b")])
    before = snapshot(run)
    one_error(
        cli("migrate", "--in-place", run, "--exclude", "*-1.*"), "is excluded", code=2
    )
    assert snapshot(run) == before


def test_named_file_that_is_no_checkpoint(cli, run):
    (run / "config.json").write_text('{"a": "_orig_mod.b"}')
    assert_refused(cli, run / "config.json", "format is unknown")


def test_times_that_cannot_be_kept(cli, run, monkeypatch):
    def refuse(path, **options):
        raise PermissionError(1, "Operation not permitted", path)

    torch.save(tensors(), run / "m.pt")
    os.utime(run, (0, 0))
    monkeypatch.setattr(os, "utime", refuse)
    code, text = cli("migrate", "--in-place", run)
    assert code == 0 and "cannot keep a modification time" in text
