"""safetensors, indexes and model folders."""

import json
import os

import pytest
from checkpoints import assert_refused, assert_same, tensors, write_sharded
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tool_helpers import one_error, snapshot

import torch


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
both_formats = pytest.mark.parametrize(
    "safe", [True, False], ids=["safetensors", "bin"]
)


def metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


@pytest.fixture
def folder(tmp_path):
    write_sharded(tmp_path / "model", [tensors(names="a"), tensors(names="b")])
    return tmp_path / "model"


@pytest.mark.parametrize("name", ["m.safetensors", "M.SAFETENSORS", "m.bin", "m"])
def test_safetensors_with_ties(migrate, tmp_path, name):
    rest = {"format": "pt", "note": "_orig_mod.unknown"}
    save_file(
        tensors(size=30_000), tmp_path / name, {"_orig_mod.c": "_orig_mod.a", **rest}
    )
    new = migrate(tmp_path / name, status=1)  # The note is left.
    assert_same(load_file(new), tensors("", size=30_000))
    assert metadata(new) == {"c": "a", **rest}


def test_safetensors_with_equal_duplicates(migrate, tmp_path):
    empty = {"_orig_mod.e": torch.ones(0)}
    save_file({**tensors(names="abc"), **tensors("", "b"), **empty}, tmp_path / "m")
    new = migrate(tmp_path / "m")
    assert_same(
        dict(sorted(load_file(new).items())), {**tensors("", "abc"), "e": torch.ones(0)}
    )
    assert metadata(new) is None


@pytest.mark.parametrize("as_tie", [True, False])
def test_safetensors_with_different_duplicates(cli, tmp_path, as_tie):
    extra = {} if as_tie else {"a": torch.arange(3)}
    save_file(
        {**tensors(), **extra}, tmp_path / "m", {"a": "_orig_mod.b"} if as_tie else None
    )
    assert_refused(cli, tmp_path / "m", tmp_path / "m", "'a'", "'_orig_mod.a'")


@both_formats
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_shards_and_index(migrate, tmp_path, safe, encoding):
    shards = [tensors(names="a"), tensors("x._orig_mod.", "b")]
    index = write_sharded(tmp_path / "run/checkpoint-5", shards, safe)
    index.write_text(index.read_text(), encoding=encoding, newline="\r\n")
    new = migrate(tmp_path / "run") / "checkpoint-5"
    content = json.loads((new / index.name).read_text(encoding="utf-8"))
    assert content["metadata"] == {"total_size": 48}
    load = load_file if safe else torch.load
    weights = {
        key: load(new / name)[key] for key, name in content["weight_map"].items()
    }
    assert_same(weights, {**tensors("", "a"), **tensors("x.", "b")})


@both_formats
def test_duplicates_across_shards(cli, migrate, tmp_path, safe):
    write_sharded(tmp_path / "same", [tensors(), tensors("", "a")], safe)
    migrate(tmp_path / "same")
    index = write_sharded(tmp_path / "model", [tensors(), {"a": torch.arange(3)}], safe)
    assert_refused(
        cli, tmp_path / "model", index, "'_orig_mod.a' in", "'a' in", "-0.", "-1."
    )


def test_other_files_are_copied_as_they_are(migrate, folder):
    (folder / ".git/lfs").mkdir(parents=True)
    (folder / "empty").mkdir()
    save_file(tensors(), folder / ".git/lfs/object")
    torch.save({"seed": 1}, folder / "rng_state.pth")
    others = {
        "config.json": b'{"abc": {"_orig_mod.a": 1}}\r\n',
        "tokenizer.json": b'{"vocab": {"weight_map": 1}}',
        "notes.json": b'{"weight_map": ',
        "tokens.bin": bytes(range(256)),
        "logo.png": LFS,
        "done": b"",
    }
    for name, content in others.items():
        (folder / name).write_bytes(content)
    (folder / "done").chmod(0o700)
    before, after = snapshot(folder), snapshot(new := migrate(folder, status=1))
    assert before.keys() == after.keys() and (new / "empty").is_dir()
    assert all(
        name.startswith("model") for name in before if before[name] != after[name]
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (["_orig_mod.a", "b._orig_mod", "my_orig_mod.c"], ["a", "b", "my_orig_mod.c"]),
        ({"c._orig_mod.d": 4, r"b\._orig_mod\.q": 2}, {"c.d": 4, r"b\.q": 2}),
        (r"^_orig_mod\.h\.\d+\._orig_mod\._orig_mod\.(q|v)", r"^h\.\d+\.(q|v)"),
        (r"(_orig_mod[.]a|b\._orig_mod|.*\._orig_mod$)", r"(a|b|.*$)"),
        (r"h\.0\._orig_mod.*q", r"h\.0\..*q"),
        (r"h\._orig_mod\..*q", r"h\..*q"),
        ({"nested": {"names": ["_orig_mod.a"]}}, {"nested": {"names": ["a"]}}),
    ],
)
def test_adapter_config(migrate, folder, old, new):
    config = {"peft_type": "LORA", "base_model_name_or_path": "runs/_orig_mod.v2"}
    (folder / "adapter_config.json").write_text(json.dumps({**config, "any": old}))
    found = json.loads((migrate(folder, status=1) / "adapter_config.json").read_text())
    assert found == {**config, "any": new}


@pytest.mark.parametrize("content", [b"", b'{"peft_type": "LO', b"{", b"\0" * 40])
def test_damaged_adapter_config(cli, folder, content):
    (folder / "adapter_config.json").write_bytes(content)
    assert_refused(cli, folder, "adapter_config.json")
    assert cli("migrate", "--check", folder)[0] == 2


@pytest.mark.parametrize(
    "name", ["model-1.safetensors", "model.safetensors.index.json"]
)
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:20], "truncated"),
        (lambda data: b"", "empty"),
        (lambda data: LFS, "Git LFS pointer"),
        (lambda data: b"<html>Not found</html>", "unknown|JSON"),
    ],
)
def test_damaged_file_in_a_folder(cli, folder, name, damage, cause):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    assert_refused(cli, folder, folder / name, cause.split("|")[-name.endswith("json")])
    assert cli("migrate", "--check", folder)[0] == 2


def test_missing_shard(cli, folder):
    (folder / "model-1.safetensors").unlink()
    assert_refused(cli, folder, folder / "model-1.safetensors", "is missing")


def test_shard_outside_the_folder(cli, folder):
    (folder / "model-1.safetensors").rename(folder.parent / "outside")
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-1.safetensors", "../outside"))
    assert_refused(cli, folder, index, "is outside")


def test_index_on_its_own(cli, folder):
    assert_refused(cli, folder / "model.safetensors.index.json", "Name its folder")


def test_links_inside_the_folder_stay_links(cli, migrate, folder):
    write_sharded(folder / "checkpoint-1", [tensors()])
    (folder / "latest").symlink_to(folder / "checkpoint-1")
    (folder / "best.safetensors").symlink_to("model-0.safetensors")
    new = migrate(folder)
    assert cli("migrate", "--in-place", folder)[0] == 0
    for root in (new, folder):
        assert (root / "latest").resolve() == root / "checkpoint-1"
        assert (root / "best.safetensors").is_symlink()
        assert list(load_file(root / "best.safetensors")) == ["a"]


@pytest.fixture
def hub_snapshot(tmp_path):
    repo = tmp_path / "hub/models--org--name"
    write_sharded(repo / "blobs", [tensors()])
    (repo / "snapshots/main").mkdir(parents=True)
    for blob in (repo / "blobs").iterdir():
        (repo / "snapshots/main" / blob.name).symlink_to(f"../../blobs/{blob.name}")
    return repo / "snapshots/main"


def test_links_to_files_are_replaced(cli, migrate, hub_snapshot, tmp_path):
    blobs = hub_snapshot.parents[1] / "blobs"
    before, copy = snapshot(blobs), migrate(hub_snapshot)
    (tmp_path / "soft").symlink_to(blobs / "model-0.safetensors")
    os.link(blobs / "model-0.safetensors", tmp_path / "hard")
    for path in (tmp_path / "soft", tmp_path / "hard", hub_snapshot):
        assert cli("migrate", "--in-place", path)[0] == 0
    assert (
        list(load_file(tmp_path / "soft"))
        == list(load_file(tmp_path / "hard"))
        == ["a", "b"]
    )
    assert snapshot(blobs) == before and snapshot(hub_snapshot) == snapshot(copy)


def test_nothing_is_written_through_a_link_to_a_folder(
    cli, hub_snapshot, folder, tmp_path
):
    write_sharded(tmp_path / "shared", [tensors()])
    (folder / "base").symlink_to(tmp_path / "shared")
    (tmp_path / "alias").symlink_to(hub_snapshot)
    before = snapshot(tmp_path)
    for path in (folder, tmp_path / "alias", hub_snapshot.parents[1]):
        one_error(cli("migrate", "--in-place", path), "Convert a copy", code=2)
    assert snapshot(tmp_path) == before


def test_link_to_a_folder_above(cli, folder, tmp_path):
    (folder / "link").symlink_to(tmp_path)
    one_error(cli("migrate", folder, tmp_path / "out"), "contains it", code=2)
