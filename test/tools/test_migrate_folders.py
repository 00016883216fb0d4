"""safetensors, indexes and model folders."""

import json
import os

import pytest
from checkpoints import (
    assert_refused,
    assert_same,
    move_to_store,
    tensors,
    write_sharded,
)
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


@both_formats
def test_shards_on_their_own(cli, tmp_path, safe):
    index = write_sharded(tmp_path, [tensors(names="a"), tensors(names="b")], safe)
    before, shards = snapshot(tmp_path), set(tmp_path.iterdir()) - {index}
    result = cli("migrate", "--in-place", *shards)
    one_error(result, index.name, "Name its folder", code=2)
    assert snapshot(tmp_path) == before
    torch.save(tensors(), other := tmp_path / "other.pt")
    assert cli("migrate", "--in-place", other)[0] == 0
    assert cli("migrate", "--in-place", *shards, tmp_path)[0] == 0


@pytest.fixture
def adapter(tmp_path):
    """An adapter on the fc of a compiled block, and on a head that was not compiled."""

    def write(**fields):
        names = ["0._orig_mod.fc.lora_A.weight", "head.fc.lora_A.weight"]
        weights = {f"base_model.model.{name}": torch.ones(1) for name in names}
        save_file(weights, tmp_path / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "target_modules": ["_orig_mod.fc", "head.fc"]}
        (tmp_path / "adapter_config.json").write_text(json.dumps(config | fields))
        return tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"

    return write


def test_adapter_weights_on_their_own(cli, adapter):
    config, weights = adapter()
    one_error(cli("migrate", "--in-place", weights), config.name, code=2)
    assert cli("migrate", "--in-place", weights, config)[0] == 0
    assert json.loads(config.read_text())["target_modules"] == r"0\.fc|head\.fc"


def test_adapter_config_without_weights(cli, adapter):
    config, weights = adapter()
    weights.unlink()
    code, text = cli("migrate", "--in-place", config)
    assert code == 1 and "'_orig_mod.fc' at ['target_modules'][0] is left" in text


def test_adapter_pattern_that_would_take_more_modules(cli, adapter):
    config, _ = adapter(alpha_pattern={"_orig_mod.fc": 4, "0._orig_mod.fc": 2})
    assert cli("migrate", "--in-place", config.parent)[0] == 1
    assert list(json.loads(config.read_text())["alpha_pattern"]) == [
        "_orig_mod.fc",
        "0.fc",
    ]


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
    for path in list(
        write_sharded(repo / "snapshots/main", [tensors()]).parent.iterdir()
    ):
        move_to_store(path, repo / "blobs")
    return repo / "snapshots/main"


def test_links_to_files_are_replaced(cli, migrate, hub_snapshot, tmp_path):
    blobs = hub_snapshot.parents[1] / "blobs"
    before, copy = snapshot(blobs), migrate(hub_snapshot)
    blob = (hub_snapshot / "model-0.safetensors").resolve()
    (tmp_path / "soft").symlink_to(blob)
    os.link(blob, tmp_path / "hard")
    for path in (tmp_path / "soft", tmp_path / "hard", hub_snapshot):
        assert cli("migrate", "--in-place", path)[0] == 0
    assert (
        list(load_file(tmp_path / "soft"))
        == list(load_file(tmp_path / "hard"))
        == ["a", "b"]
    )
    assert snapshot(blobs) == before and snapshot(hub_snapshot) == snapshot(copy)


def test_nothing_is_written_through_a_link_to_a_folder(cli, folder, tmp_path):
    write_sharded(tmp_path / "shared", [tensors()])
    (folder / "base").symlink_to(tmp_path / "shared")
    before = snapshot(tmp_path)
    one_error(cli("migrate", "--in-place", folder), "Convert a copy", code=2)
    assert snapshot(tmp_path) == before
    assert cli("migrate", "--in-place", folder, tmp_path / "shared")[0] == 0
    assert cli("migrate", "--check", folder)[0] == 0


def test_link_to_a_folder_above(cli, folder, tmp_path):
    (folder / "link").symlink_to(tmp_path)
    one_error(cli("migrate", folder, tmp_path / "out"), "contains it", code=2)
