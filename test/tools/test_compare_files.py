"""`compare` leaves the user's files as they were. These scripts need no torch."""

import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil
import pytest
from tool_helpers import COMMAND, snapshot, spawn


PRELUDE = """
import fcntl, glob, io, logging, mmap, os, pathlib, pickle, shutil, tempfile, time
import _passthrough_guard
"""


@pytest.fixture
def work(tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.setattr(
        tempfile, "tempdir", str(tmp_path)
    )  # Some scratch folders stay.
    monkeypatch.chdir(work)
    (work / "run").mkdir()
    (work / "empty").mkdir()
    for name in ("ckpt", "log", "run/step-1"):
        (work / name).write_text("precious")
    (work / "empty-file").touch()
    (work / "link").symlink_to("ckpt")
    (work / "folder-link").symlink_to("run")
    return work


def state(folder):
    times = {p: p.lstat().st_mtime_ns for p in folder.rglob("*") if not p.is_dir()}
    return snapshot(folder), times, sorted(folder.rglob("*"))


def command(work, script):
    (path := work.with_name("train.py")).write_text(PRELUDE + textwrap.dedent(script))
    return ["compare", "--", sys.executable, str(path)]


def test_script_sees_its_own_changes_and_the_user_none(cli, work):
    script = """
    def read(name):
        return pathlib.Path(name).read_text()

    logging.basicConfig(filename="log", filemode="a")
    logging.error("x")
    assert read("log") == "preciousERROR:root:x\\n"
    os.rename("log", "log.1")
    assert not os.path.exists("log") and "precious" in read("log.1")
    open("log", "x").close()
    pathlib.Path("run/step-1").touch()
    os.chmod("run/step-1", 0)
    with open("link", "r+b") as file:
        mmap.mmap(file.fileno(), 0)[:1] = b"P"
    assert read("ckpt") == "Precious"
    os.close(os.open("ckpt", os.O_WRONLY | os.O_TRUNC))
    assert os.path.getsize("ckpt") == 0
    for folder in (".", None):
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
            file.write("new")
        shutil.move(file.name, "ckpt")
        assert read("ckpt") == "new"
    shutil.copy2("ckpt", "run/step-2")
    os.makedirs("out/step-3")
    pathlib.Path("out/step-3/config.json").write_text("{}")
    pickle.dump(1, open("out/step-3/state", "wb"))
    os.remove("run/step-1")
    assert not os.path.exists("run/step-1")
    assert os.listdir("run") == ["step-2"] and glob.glob("run/*") == ["run/step-2"]
    os.rename("out/step-3", "out/saved")
    os.symlink("saved", "out/latest")
    assert glob.glob("out/latest/s*") == ["out/latest/state"]
    assert not os.system("test -f out/latest/state")
    os.remove("folder-link")
    assert not os.path.exists("folder-link/step-2")
    os.symlink("out/saved", "folder-link")
    assert read("folder-link/config.json") == "{}"
    assert glob.glob("folder-link/c*") == ["folder-link/config.json"]
    os.symlink("run", "next")
    os.replace("next", "folder-link")
    assert os.readlink("folder-link") == "run" and read("folder-link/step-2") == "new"
    os.link("empty-file", "second-name")
    open("second-name", "w").write("x")
    io.FileIO("raw", "w").close()
    os.makedirs("gone/a")
    shutil.rmtree("gone")
    with tempfile.TemporaryDirectory(dir=".") as folder:
        open(f"{folder}/a", "w").close()
    open(os.devnull, "w").write("x")
    """
    before = state(work)
    code, text = cli(*command(work, script))
    assert code == 2 and "no model was seen. The command has to" in text, text
    assert state(work) == before


@pytest.mark.parametrize(
    ("script", "where"),
    [
        ("shutil.rmtree('run')", "remove .*run"),
        ("os.rmdir('empty')", "remove .*empty"),
        ("os.rename('run', 'moved')", "rename the folder"),
        ("os.remove('log'); os.mkdir('log')", "put a folder in the place of .*log"),
        ("os.truncate('ckpt', 0)", "change .*ckpt"),
        ("io.FileIO('link', 'w')", "change .*ckpt"),
        ("import posix; posix.remove('ckpt')", "remove .*ckpt"),
        ("import posix; posix.rename('log', 'ckpt')", "change .*log"),
        ("_passthrough_guard.MAX_COPY_BYTES = 1; open('ckpt', 'a')", "change .*ckpt, "),
    ],
)
def test_what_has_no_stand_in_ends_the_run(cli, work, script, where):
    before = state(work)
    code, text = cli(*command(work, f"try: {script}\nfinally: open('went on', 'w')"))
    assert code == 2 and re.search(f"up to where it would {where}", text), text
    assert state(work) == before


def test_only_what_the_run_made_is_removed(cli, work):
    script = """
    os.makedirs("out/a")
    os.makedirs("empty", exist_ok=True)
    for name in ("out/ours", "deleted", "replaced"):
        open(name, "w").close()
    os.remove("deleted")
    os.system("touch out/theirs deleted new; mv new replaced")
    """
    before = set(work.rglob("*"))
    text = cli(*command(work, script))[1]
    left = {str(path.relative_to(work)) for path in set(work.rglob("*")) ^ before}
    assert left == {"out", "out/theirs", "deleted", "replaced"}
    assert f"{work / 'out'} stays, because something else put theirs there" in text
    assert f"{work / 'replaced'} stays" in text


@pytest.mark.parametrize(
    "backup",
    [
        "os.rename('ckpt', 'backup')",
        "shutil.copy('ckpt', 'backup')",
        "os.link('ckpt', 'backup')",
        "os.replace('ckpt', 'log')",
    ],
)
@pytest.mark.parametrize("loss", ["rm ckpt", "echo > ckpt"])
def test_backup_outlasts_its_original(cli, work, backup, loss):
    (work / "ckpt").write_text("the only copy")
    code, text = cli(*command(work, f"{backup}; os.system('{loss}')"))
    assert code == 2 and re.search(f"really changed.*\n  {work / 'ckpt'}\n", text)
    kept = re.search(r"what the run wrote:\n  ([^,\n]*)", text)[1]
    assert Path(kept).read_text() == "the only copy"


@pytest.mark.parametrize(
    "variable", ["HF_HUB_CACHE", "HF_DATASETS_CACHE", "TRITON_CACHE_DIR", "HF_HOME"]
)
def test_cache_above_the_users_files(cli, work, monkeypatch, variable):
    cache = work.rename(work.with_name("hub"))
    monkeypatch.setenv(variable, str(cache.parent if variable == "HF_HOME" else cache))
    script = """
    open("ckpt", "w").close()
    os.remove("log")
    for folder in ("download", "step-1"):
        os.mkdir(folder)
    open("download/blob", "w").close()
    with _passthrough_guard.saving("step-1/weights.tmp") as path:
        os.system(f"touch {path}")
    os.rename("step-1/weights.tmp", "step-1/weights")
    """
    before = state(cache)
    assert "no model was seen" in cli(*command(cache, script))[1]
    assert os.listdir(cache / "download") == ["blob"]
    shutil.rmtree(cache / "download")
    assert state(cache) == before


@pytest.mark.parametrize("lock", ["flock", "lockf"])
def test_lock_of_a_running_job(cli, work, lock):
    script = f"""
    for _ in range(2):
        with open("log", "w") as file:
            fcntl.{lock}(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    """
    assert "no model was seen" in cli(*command(work, script))[1]
    with open(work / "log", "r+") as file:
        getattr(fcntl, lock)(file, fcntl.LOCK_EX)
        assert "BlockingIOError" in spawn(*command(work, script)).stdout
    assert (work / "log").read_text() == "precious"


@pytest.mark.parametrize(
    "launcher",
    [
        "export PYTHONPATH=src; {}",
        "{0} -c pass; env -i {0}",
        "env -u TORCH_PASSTHROUGH_OBSERVE {}",
        "{} -E",
        "sleep 0.1; PYTHONPATH=src exec {}",
        "env -i setsid --wait {}",
    ],
)
def test_python_that_lost_the_observer(cli, work, launcher):
    script = "import time; time.sleep(5); open('ckpt', 'w')"
    line = f'{launcher.format(sys.executable)} -c "$0"'
    before = state(work)
    code, text = cli("compare", "--", "sh", "-c", line, script)
    assert code == 2 and "lost the observer" in text and "$PYTHONPATH:src" in text
    assert not [
        p
        for p in psutil.process_iter(["cmdline"])
        if script in (p.info["cmdline"] or ()) and is_alive(p)
    ]
    assert state(work) == before


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_signal_ends_the_script_too(work, name):
    script = """
    os.mkdir("step-2")
    open("step-2/state", "wb").close()
    if os.fork() == 0:
        os.setsid()
        pathlib.Path("../pids").write_text(f"{os.getpid()} {os.getppid()}")
        open("../ready", "w").close()
    try:
        time.sleep(600)
    finally:
        os.system("echo > ckpt")
    """
    before = state(work)
    (temporary := work.with_name("tmp")).mkdir()
    with subprocess.Popen(
        [*COMMAND, *command(work, script)],
        env={**os.environ, "TMPDIR": str(temporary)},
        start_new_session=True,
        preexec_fn=heed_signals,
    ) as process:
        wait_for(work.with_name("ready").exists)
        scripts = [
            psutil.Process(int(n)) for n in work.with_name("pids").read_text().split()
        ]
        os.killpg(process.pid, getattr(signal, name))  # As a terminal does.
    wait_for(lambda: not any(map(is_alive, scripts)) and not any(temporary.iterdir()))
    assert state(work) == before


def heed_signals():
    """A child would inherit what nohup or a shell's `&` made the tests ignore."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
