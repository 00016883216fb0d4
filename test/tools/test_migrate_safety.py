"""The command's modes, interruptions, limits and damaged input."""

import contextlib
import fcntl
import itertools
import os
import pty
import random
import shutil
import struct
import subprocess
import termios
import tracemalloc
import zipfile
from pathlib import Path

import pytest
from checkpoints import assert_refused, raw_safetensors, tensors, write_sharded
from safetensors.torch import load_file, save_file
from tool_helpers import COMMAND, files_up_to, killed_at, one_error, snapshot, spawn

import torch
import torch.distributed.checkpoint as dcp
from torch_passthrough.migrate import commands


pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
FUZZ_ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "300"))


@pytest.fixture
def run(tmp_path):
    """A folder with every format in it."""
    root = tmp_path / "run"
    write_sharded(root, [tensors(names="a"), tensors(names="b", size=20_000)])
    groups = [{"params": ["_orig_mod.a"]}]
    state = {
        "model": torch.nn.PReLU().state_dict(prefix="_orig_mod."),
        "param_groups": groups,
    }
    torch.save(state, root / "zip.pt")
    torch.save(state, root / "legacy.pt", _use_new_zipfile_serialization=False)
    dcp.save(state, checkpoint_id=root / "dcp")
    return root


def with_pickle(path, data):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", data)
    return path


def test_check(cli, run, tmp_path):
    torch.save(tensors(""), clean := tmp_path / "clean.pt")
    before = snapshot(tmp_path)
    code, text = cli("migrate", "--check", clean, run)
    assert code == 1
    pickled = (
        "2 old keys, such as '_orig_mod.weight', in ['model'], "
        "['param_groups'][0]['params']"
    )
    assert text.replace(f"{run}/", "").splitlines() == [
        "dcp/.metadata: 2 old keys, such as 'model._orig_mod.weight', in the names of "
        "its entries, ['param_groups.0.params']",
        f"legacy.pt: {pickled}",
        "model-0.safetensors: 1 old key, such as '_orig_mod.a', in the tensor names",
        "model-1.safetensors: 1 old key, such as '_orig_mod.b', in the tensor names",
        "model.safetensors.index.json: 2 old keys, such as '_orig_mod.a', in "
        "['weight_map']",
        f"zip.pt: {pickled}",
        "Old keys in 6 of 7 checkpoint files.",
    ]
    assert cli("migrate", "--check", clean) == (
        0,
        "Old keys in 0 of 1 checkpoint file.\n",
    )
    code, text = cli("migrate", "--check", tmp_path / "absent", run)
    assert code == 2 and "absent: no such file" in text and "zip.pt: 2 old keys" in text
    assert snapshot(tmp_path) == before


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux")
def test_check_reads_no_tensor_data(cli, tmp_path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    state = tensors(size=500_000)
    torch.save(state, tmp_path / "zip.pt")
    torch.save(state, tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    save_file(state, tmp_path / "m.safetensors")
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    before = bytes_read()
    assert "4 of 4" in cli("migrate", "--check", tmp_path)[1]
    assert bytes_read() - before < 500_000


def test_destinations_that_are_refused(cli, run, tmp_path):
    (tmp_path / "link").symlink_to("nowhere")
    before = snapshot(tmp_path)
    for destination, message in (
        (run, "already exists"),
        (tmp_path / "link", "already exists"),
        (run / "out", "is inside"),
        (tmp_path / "a/b", "no such folder"),
    ):
        one_error(cli("migrate", run, destination), message, code=2)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    "words",
    [["a"], ["a", "b", "c"], ["--check", "--in-place", "a"]],
)
def test_usage(cli, words):
    with pytest.raises(SystemExit, match="2"):
        cli("migrate", *words)


@pytest.mark.parametrize("in_place", [True, False])
def test_kill_at_any_step(cli, migrate, run, tmp_path, in_place):
    old, new = snapshot(run), snapshot(migrate(run))
    for step in itertools.count():
        source = shutil.copytree(run, tmp_path / f"{step}/source")
        result = source if in_place else source.with_name("result")
        words = ["migrate", *(["--in-place"] if in_place else [source]), result]
        if not killed_at(step, *words):
            break
        now = snapshot(source)
        assert all(now[name] in (old[name], new[name]) for name in old)
        assert in_place or now == old
        if in_place or not result.exists():
            assert cli(*words)[0] == 0
        assert snapshot(result) == new
        assert len(list(source.parent.iterdir())) == 2 - in_place
    assert step > 8


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("room", [100, 2_000, 100_000])
def test_full_disk(cli, migrate, run, tmp_path, in_place, room):
    old, new = snapshot(run), snapshot(migrate(run))
    result = run if in_place else tmp_path / "result"
    words = ["migrate", *(["--in-place"] if in_place else [run]), result]
    one_error(spawn(*words, **files_up_to(room)), "File too large", "again", code=2)
    now = snapshot(run)
    assert all(now[name] in (old[name], new[name]) for name in old)
    assert not list(tmp_path.rglob("*-tmp")) and (in_place or not result.exists())
    assert cli(*words)[0] == 0 and snapshot(result) == new


def test_file_that_is_saved_again_meanwhile(cli, tmp_path, monkeypatch):
    save_file(tensors(), path := tmp_path / "m.safetensors")
    write_file = commands.write_file

    def then_save(*args):
        write_file(*args)
        save_file(tensors(names="xyz"), path)

    monkeypatch.setattr(commands, "write_file", then_save)
    one_error(cli("migrate", "--in-place", path), "changed during", code=2)
    assert list(load_file(path)) == list(tensors(names="xyz"))


def times(root):
    return {
        p.relative_to(root): p.lstat().st_mtime_ns for p in [root, *root.rglob("*")]
    }


@pytest.mark.parametrize("mode", ["copy", "in place", "killed"])
def test_times_are_kept(cli, run, tmp_path, mode):
    (run / "last.pt").symlink_to("zip.pt")
    for i, path in enumerate([*sorted(run.rglob("*"), reverse=True), run]):
        os.utime(path, (i, 10**9 + i), follow_symlinks=False)
    before, result = times(run), tmp_path / "out" if mode == "copy" else run
    if mode == "killed":
        assert killed_at(0, "migrate", "--in-place", run)
        assert killed_at(7, "migrate", "--in-place", run)
    assert cli("migrate", run if mode == "copy" else "--in-place", result)[0] == 0
    assert before.items() <= times(result).items()
    assert not list(result.rglob("*-tmp"))


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("whole", [True, False])
def test_temporaries_are_private(run, in_place, whole):
    source = run if whole else run / "zip.pt"
    words = ["--in-place", source] if in_place else [source, run.with_name("out")]
    assert killed_at(0, "migrate", *words)
    (temporary,) = run.parent.rglob("*-tmp")
    assert temporary.stat().st_mode & 0o077 == 0


def test_overlapping_runs(migrate, run):
    torch.save(tensors(size=2_000_000), run / "dcp/large.pt")
    expected = snapshot(migrate(run))
    paths = [run, run / "dcp", run / "dcp/large.pt", run]
    runs = [subprocess.Popen([*COMMAND, "migrate", "--in-place", p]) for p in paths]
    assert [process.wait() for process in runs] == [0] * 4
    assert snapshot(run) == expected


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("moment", ["before", "after"])
def test_overlap_where_locks_do_nothing(
    cli, migrate, run, tmp_path, monkeypatch, in_place, moment
):
    """A second run starts and ends while the first is writing a file."""
    expected, result = snapshot(migrate(run)), run if in_place else tmp_path / "out"
    words = ["migrate", "--in-place" if in_place else run, result]
    write_file = commands.write_file

    def interrupted(*args):
        monkeypatch.setattr(commands, "write_file", write_file)
        if moment == "after":
            write_file(*args)
        assert cli(*words)[0] == 0
        if moment == "before":
            write_file(*args)

    monkeypatch.setattr(commands, "taking_turns", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(commands, "write_file", interrupted)
    assert cli(*words)[0] == 2
    assert snapshot(result) == expected and not list(tmp_path.rglob("*-tmp"))


def test_several_paths(cli, migrate, run):
    expected = snapshot(migrate(run))
    (bad := run.with_name("bad.pt")).write_text("half")
    before = snapshot(run)
    one_error(cli("migrate", "--in-place", run, bad), bad, code=2)
    assert snapshot(run) == before
    assert cli("migrate", "--in-place", run / "zip.pt", run / "dcp", run)[0] == 0
    assert snapshot(run) == expected


def peak_memory(*words):
    tracemalloc.start()
    try:
        assert commands.check(words, print) == 1
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_does_not_grow_with_files_or_plain_data(tmp_path):
    state = tensors(names=[chr(i) for i in range(300, 350)])
    for name, copies, size in (
        ("few", 4, 2_000),
        ("many", 24, 2_000),
        ("long", 1, 40_000),
    ):
        (tmp_path / name).mkdir()
        for i in range(copies):
            history = [{"loss": j / 3} for j in range(size // 4)]
            torch.save({**state, "history": history}, tmp_path / name / f"{i}.pt")
    few, many, long = (peak_memory(tmp_path / name) for name in ("few", "many", "long"))
    assert many < 2 * few
    assert long < 2 * few + 4 * (tmp_path / "long/0.pt").stat().st_size


def test_progress_bar_on_a_terminal(run):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    command = [*COMMAND, "migrate", "--in-place", run]
    with (
        subprocess.Popen(command, stdout=theirs, stderr=theirs),
        open(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        text = b""
        with contextlib.suppress(OSError):
            while chunk := screen.read(4096):
                text += chunk
    assert b"%|" in text and b"Converted 10 keys in 6 files, in place." in text


KEY = b"X\x0b\0\0\0_orig_mod.a"


@pytest.mark.parametrize(
    "data",
    [b"(" * 10**6 + KEY, KEY + b"\x85" * 5_000 + b"."],
    ids=["marks", "tuples"],
)
def test_nesting_limit_of_pickles(cli, tmp_path, data):
    assert_refused(
        cli, with_pickle(tmp_path / "m.pt", data), "nesting is over the limit"
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (struct.pack("<Q", 100_000_001) + b'{"', "over the limit of 100,000,000"),
        (raw_safetensors(b'{"a":' + b"[" * 10**6), "nesting is over the limit"),
        (raw_safetensors({"a": {"data_offsets": [1, 2]}}, b"12"), "damaged"),
        (raw_safetensors({"a": {"data_offsets": [0, 1]}}, b"12"), "1 bytes follow"),
        (raw_safetensors({"a": {"data_offsets": "01"}}), "no valid data_offsets"),
        (raw_safetensors(b'{"a": 1, "a": 2}'), "contents differ"),
        (b"\x80\x02}.", "format is unknown"),
        (b"PK\3\4", "truncated"),
    ],
    ids=range(8),
)
def test_bad_files(cli, tmp_path, content, cause):
    (tmp_path / "m").write_bytes(content)
    assert_refused(cli, tmp_path / "m", tmp_path / "m", cause)


def test_size_limit_of_pickles(cli, tmp_path):
    with zipfile.ZipFile(tmp_path / "m.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", KEY)
        archive.filelist[0].file_size = (1 << 30) + 1
    assert_refused(cli, tmp_path / "m.pt", "over the limit of 1,073,741,824")


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        start, size = rng.randrange(len(data) or 1), rng.choice([1, 1, 1, 2, 4, 16])
        other = rng.randrange(len(data) or 1)
        pieces = [b"", rng.randbytes(size), b"\xff" * size, data[other : other + size]]
        data[start : start + size] = rng.choice(pieces)
    return bytes(data)


@pytest.mark.parametrize(
    "name",
    [
        "zip.pt",
        "pickle",
        "legacy.pt",
        "model-0.safetensors",
        "model.safetensors.index.json",
        "dcp/.metadata",
        "dcp/__0_0.distcp",
    ],
)
def test_fuzzed_input_is_converted_or_refused(cli, run, tmp_path, monkeypatch, name):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    path, rng = run / name, random.Random(name)
    source = path.parent if "dcp" in name or "index" in name else path
    # Damage inside an archive fails its checksum, so also damage the bare pickle.
    is_pickle = name == "pickle"
    original = (
        zipfile.ZipFile(run / "zip.pt").read("zip/data.pkl")
        if is_pickle
        else path.read_bytes()
    )
    outcomes = set()
    for _ in range(FUZZ_ROUNDS):
        data = damaged(original, rng)
        with_pickle(path, data) if is_pickle else path.write_bytes(data)
        code, text = cli("migrate", source, result := tmp_path / "result")
        outcomes.add(code)
        if code == 2:
            assert str(run) in text and not result.exists()
        else:
            assert cli("migrate", "--check", result)[0] == code
            shutil.rmtree(result) if result.is_dir() else result.unlink()
    assert outcomes >= {0, 2}
