"""`migrate` keeps rights and links, and leaves alone what is not its business."""

import ctypes
import hashlib
import os
import pickle
import shutil
import struct
from pathlib import Path

import pytest
from checkpoints import assert_same, raw_safetensors, tensors
from safetensors.torch import load_file
from tool_helpers import one_error, snapshot, spawn

import torch
from torch_passthrough import files
from torch_passthrough.migrate import commands, survey


needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="has to play another user")
OWNER, GROUP = 4001, 4002


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    torch.save(tensors(), tmp_path / "run/model.pt")
    return tmp_path / "run"


def as_a_user(*groups):
    """Options for ``spawn``. Root gives up its power over owners and permissions."""

    def drop():
        if os.geteuid() == 0:
            os.setgroups(groups)
            for capability in range(5):
                ctypes.CDLL(None).prctl(24, capability, 0, 0, 0)

    return {"preexec_fn": drop}


@needs_root
def test_file_of_another_owner_keeps_its_group(run):
    os.chown(path := run / "model.pt", OWNER, GROUP)
    path.chmod(0o660)
    result = spawn("migrate", "--in-place", run, **as_a_user(GROUP))
    assert result.returncode == 0 and "now belongs to you" in result.stderr
    assert (path.stat().st_gid, path.stat().st_mode & 0o777) == (GROUP, 0o660)
    assert list(torch.load(path)) == ["a", "b"]


@needs_root
def test_group_is_not_locked_out(run):
    os.chown(path := run / "model.pt", 0, GROUP)
    path.chmod(0o640)
    before = snapshot(run)
    one_error(
        spawn("migrate", "--in-place", run, **as_a_user()), "no longer read", code=2
    )
    assert snapshot(run) == before


def test_access_list_is_kept_and_none_is_gained(cli, run):
    entries = [(1, 6, -1), (2, 4, OWNER), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *e) for e in entries)
    torch.save(tensors(), run / "private.pt")
    try:
        os.setxattr(run / "model.pt", "system.posix_acl_access", acl)
        os.setxattr(run, "system.posix_acl_default", acl)
    except OSError:
        pytest.skip("needs a file system with access lists")
    assert cli("migrate", "--in-place", run)[0] == 0
    assert os.getxattr(run / "model.pt", "system.posix_acl_access") == acl
    assert "system.posix_acl_access" not in os.listxattr(run / "private.pt")


def test_extended_attributes_are_kept(cli, run, tmp_path):
    (run / "notes.txt").write_text("x")
    names = ["", "model.pt", "notes.txt"]
    try:
        for name in names:
            os.setxattr(run / name, "user.origin", b"job 7")
    except OSError:
        pytest.skip("needs a file system with extended attributes")
    assert cli("migrate", run, tmp_path / "copy")[0] == 0
    assert cli("migrate", "--in-place", run)[0] == 0
    for root in (run, tmp_path / "copy"):
        assert {os.getxattr(root / name, "user.origin") for name in names} == {b"job 7"}


def test_named_link_to_a_file_beside_it_stays_a_link(cli, run):
    (link := run / "latest.pt").symlink_to("model.pt")
    assert cli("migrate", "--in-place", link)[0] == 0
    assert link.is_symlink() and list(torch.load(run / "model.pt")) == ["a", "b"]


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("by", ["link", "folder"])
def test_link_is_followed_only_under_a_named_folder(cli, run, tmp_path, is_named, by):
    (link := tmp_path / "best/latest.pt").parent.mkdir()
    link.symlink_to("../run/model.pt")
    paths = [link if by == "link" else link.parent, *[run] * is_named]
    assert cli("migrate", "--in-place", *paths)[0] == 0
    assert list(torch.load(link)) == ["a", "b"] and link.is_symlink() == is_named
    assert_same(torch.load(run / "model.pt"), tensors("" if is_named else "_orig_mod."))


@pytest.mark.parametrize(
    "name", ["{sha256}", "{md5:.30}", "{sha256}.pt", "SHA256E-s9--{sha256}.pt"]
)
def test_object_of_a_store_is_never_rewritten(cli, run, name):
    content = (link := run / "model.pt").read_bytes()
    digests = {n: hashlib.new(n, content).hexdigest() for n in ("md5", "sha256")}
    target = link.rename(run / name.format(**digests))
    link.symlink_to(target)
    assert cli("migrate", "--in-place", link)[0] == 0
    assert list(torch.load(link)) == ["a", "b"]
    for path in (target, run):
        code, text = cli("migrate", "--in-place", path)
        assert code == 1 and f"{target}: notice: it keeps its keys" in text
    assert target.read_bytes() == content
    assert cli("migrate", target, copy := run / "copy.pt")[0] == 0
    assert list(torch.load(copy)) == ["a", "b"]


def test_file_that_is_named_by_the_id_of_a_run(migrate, run):
    path = (run / "model.pt").rename(run / f"{'3f' * 16}.pt")
    assert list(torch.load(migrate(run) / path.name)) == ["a", "b"]


@pytest.mark.parametrize(
    "words",
    [
        ["--in-place", ""],
        ["--check", ""],
        ["", "../out"],
        ["--like", "", "--in-place", "model.pt"],
        ["--exclude", "", "--in-place", "model.pt"],
    ],
)
def test_empty_path(cli, run, monkeypatch, words):
    monkeypatch.chdir(run)
    before = snapshot(run.parent)
    one_error(cli("migrate", *words), "a path is empty", code=2)
    assert snapshot(run.parent) == before


def test_folder_above_that_cannot_be_listed(run, tmp_path):
    (home := tmp_path / "home").mkdir()
    run = run.rename(home / "run")
    torch.save(tensors(), home / "m.pt")
    home.chmod(0o300)
    for words in ([run, tmp_path / "out"], ["--in-place", run, home / "m.pt"]):
        result = spawn("migrate", *words, **as_a_user())
        assert result.returncode == 0, result.stderr
    home.chmod(0o700)
    assert list(torch.load(tmp_path / "out/model.pt")) == ["a", "b"]


def test_hard_links_in_a_copy(migrate, run):
    (run / "notes.txt").write_text("x")
    for name in ("model.pt", "notes.txt"):
        os.link(run / name, run / f"best-{name}")
    copy = migrate(run)
    for name in ("model.pt", "notes.txt"):
        assert (copy / name).samefile(copy / f"best-{name}")
        assert not (copy / name).samefile(run / name)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("uses", [1, 2, 3])
def test_converted_file_differs_in_size(cli, run, zipped, uses):
    """It keeps its time, and rsync goes by those two."""
    for length in range(1, 70):
        state = [{f"{'a' * length}._orig_mod.w": torch.ones(1)}]
        state += [dict(state[0]) for _ in range(uses - 1)]
        torch.save(state, run / f"{length}.pt", _use_new_zipfile_serialization=zipped)
    before = {path: path.stat() for path in run.iterdir()}
    assert cli("migrate", "--in-place", run)[0] == 0
    for path, info in before.items():
        assert path.stat().st_size != info.st_size
        assert path.stat().st_mtime_ns == info.st_mtime_ns
        assert "_orig_mod" not in repr(torch.load(path, weights_only=zipped))


def test_hard_links(cli, run, tmp_path):
    for link in (run / "best.pt", tmp_path / "backup.pt"):
        os.link(run / "model.pt", link)
    code, text = cli("migrate", "--in-place", run)
    assert code == 0 and "1 hard link to it elsewhere kept the old keys" in text
    assert (run / "best.pt").samefile(run / "model.pt")
    assert list(torch.load(run / "model.pt")) == ["a", "b"]
    assert list(torch.load(tmp_path / "backup.pt")) == list(tensors())


@pytest.mark.parametrize("name", ["lost+found", "project", "model.bin"])
def test_refusal_names_exclude_which_goes_past_it(run, tmp_path, name):
    if name == "lost+found":
        (run / name).mkdir(0)
    elif name == "project":
        (run / name).symlink_to("..")
    else:  # As llama2.c exports it.
        (run / name).write_bytes(struct.pack("<7i", *range(1, 8)) + bytes(64))
    copy = tmp_path / "copy"
    for words, code in (
        (["--check", run], 1),
        ([run, copy], 0),
        (["--in-place", run], 0),
    ):
        result = spawn("migrate", *words, **as_a_user())
        assert result.returncode == 2 and "use --exclude" in result.stderr
        result = spawn("migrate", *words, "--exclude", name, **as_a_user())
        assert result.returncode == code, result.stderr
        if copy in words:
            assert ("the copy does not have it" in result.stdout) == (
                name == "lost+found"
            )
    assert list(torch.load(copy / "model.pt")) == list(torch.load(run / "model.pt"))
    assert name == "lost+found" or (copy / name).exists()
    assert name != "project" or (copy / name).resolve() == tmp_path


@pytest.mark.parametrize("mode", ["--check", "--in-place", "copy"])
@pytest.mark.parametrize("when", ["listed", "surveyed", "planned"])
def test_unrelated_file_that_vanishes(cli, run, monkeypatch, mode, when):
    (log := run / "z.log").write_text("x")
    owner, name = {
        "listed": (survey.Survey, "_add"),
        "surveyed": (survey.Survey, "searched"),
        "planned": (commands, "_progress"),
    }[when]
    step = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (log.unlink(True), step(*args))[1])
    words = [run, run.with_name("copy")] if mode == "copy" else [mode, run]
    code, text = cli("migrate", *words)
    assert code == (mode == "--check") and "z.log" not in text


def test_last_line_says_that_a_file_is_partly_converted(cli, run):
    torch.save({**tensors(), "frozen": ["_orig_mod.a"]}, run / "partly.pt")
    torch.save(tensors(), other := run.with_name("other.pt"))
    code, text = cli("migrate", "--in-place", run, other)
    assert code == 1 and text.splitlines()[-1].startswith(
        f"Only partly converted: 1 file, such as {run / 'partly.pt'}."
    )


def test_second_object_in_a_file(cli, run):
    with open(path := run / "two.pt", "wb") as file:
        for _ in range(2):
            torch.save(tensors(), file, _use_new_zipfile_serialization=False)
    assert "bytes after its first object" in cli("migrate", "--check", path)[1]
    assert "partly" in cli("migrate", "--in-place", path)[1].splitlines()[-1]


@pytest.mark.parametrize("replaced", ["a.pt", "z.pt"])
def test_hard_link_that_a_job_saves_over(cli, run, monkeypatch, replaced):
    (run / "model.pt").rename(run / "a.pt")
    os.link(run / "a.pt", run / "z.pt")
    torch.save(newer := tensors("", size=5), saved := run.with_name("saved.pt"))
    sync = files.sync_folder

    def save_after_the_first_file(folder):
        if saved.exists():
            saved.replace(run / replaced)
        sync(folder)

    monkeypatch.setattr(files, "sync_folder", save_after_the_first_file)
    assert cli("migrate", "--in-place", run)[0] == 0
    for name in ("a.pt", "z.pt"):
        assert_same(torch.load(run / name), newer if name == replaced else tensors(""))


@pytest.mark.parametrize("mode", ["--check", "--in-place", "paths", "copy"])
@pytest.mark.parametrize("when", ["before it is read", "after the plan"])
def test_checkpoint_that_a_job_rotates_away(cli, run, monkeypatch, mode, when):
    (gone := run / "a-step-1").mkdir()
    torch.save(tensors(), gone / "model.pt")
    owner, name = survey.Survey, "searched"
    if when == "after the plan" and mode != "--check":
        owner, name = commands, "_progress"
    function = getattr(owner, name)

    def rotate(*args):
        shutil.rmtree(gone, ignore_errors=True)
        return function(*args)

    monkeypatch.setattr(owner, name, rotate)
    result = run.with_name("copy") if mode == "copy" else run
    words = {
        "copy": [run, result],
        "paths": ["--in-place", gone / "model.pt", run / "model.pt"],
    }
    code, text = cli("migrate", *words.get(mode, [mode, run]))
    assert code == (mode == "--check") and "Errno" not in text
    assert f"{gone / 'model.pt'}: notice: it was removed during the run" in text
    assert [path.name for path in result.iterdir()] == ["model.pt"]
    if mode != "--check":
        assert_same(torch.load(result / "model.pt"), tensors(""))


def test_folder_is_listed_once_however_many_files_it_has(cli, run, monkeypatch):
    for i in range(20):
        shutil.copy(run / "model.pt", run / f"{i}.pt")
    listed, glob = [], Path.glob
    monkeypatch.setattr(Path, "glob", lambda *args: listed.append(args) or glob(*args))
    assert cli("migrate", "--in-place", run)[0] == 0 and len(listed) == 1


def test_names_of_files_and_folders(cli, run):
    (folder := run / "zero/_orig_mod.0.weight").mkdir(parents=True)
    assert f"{folder}: notice: its name" in cli("migrate", "--check", run)[1]
    text = cli("migrate", "--in-place", run)[1]
    assert f"Only partly converted: 1 file, such as {folder}" in text


@pytest.mark.parametrize("others", [{}, tensors("_orig_mod.head.")])
def test_level_of_ddp_that_stays(cli, run, others):
    state = {"model": tensors("_orig_mod.module.") | others, "ema": tensors()}
    torch.save(state, run / "model.pt")
    text = cli("migrate", "--in-place", run)[1]
    assert ("becomes 'module.a'. If `module.` is from DDP" in text) == (not others)


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("kind", [bytes, bytearray])
def test_checkpoint_that_is_stored_as_bytes(cli, run, protocol, kind):
    # In the inner pickle, the length of this key is a letter before the segment.
    inner = kind(pickle.dumps({"_orig_mod.".ljust(ord("a"), "w"): 1}, 4))
    torch.save(
        {"blobs": [*range(100), inner]}, run / "model.pt", pickle_protocol=protocol
    )
    assert "at ['blobs'][100]" in cli("migrate", "--check", run)[1]


@pytest.mark.parametrize(
    ("key", "notice"),
    [
        ("model_ema._orig_modfcweight", True),
        ("model_ema.blocks0_orig_modfcweight", True),
        ("_orig_model.weight", False),
    ],
)
def test_key_whose_dots_were_removed(cli, run, key, notice):
    torch.save({key: 1}, run / "model.pt")
    code, text = cli("migrate", "--check", run)
    assert (f"notice: {key!r}" in text) == notice == code


@pytest.mark.parametrize("space", [b" ", b"\n\t", b" " * 200])
def test_safetensors_header_that_starts_with_spaces(migrate, tmp_path, space):
    header = b'{"_orig_mod.a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
    (path := tmp_path / "m.safetensors").write_bytes(
        raw_safetensors(space + header, b"7")
    )
    assert load_file(path)["_orig_mod.a"] == load_file(migrate(path))["a"]
