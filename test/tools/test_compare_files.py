"""`compare` leaves the user's files as they were. These scripts need no torch."""

import os
import re
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest
from tool_helpers import COMMAND, snapshot


PRELUDE = """
import io, logging, mmap, os, pathlib, pickle, shutil, tempfile, time
import _passthrough_guard
_passthrough_guard.has_model = True
"""


@pytest.fixture
def work(tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    (work / "run").mkdir()
    (work / "empty").mkdir()
    for name in ("ckpt", "log", "run/step-1"):
        (work / name).write_text("precious")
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
    os.remove("folder-link")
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
