"""Keep a script from changing the user's files, or from leaving a checkpoint.

A file that must not be written gets a *stand-in* in the scratch folder, which the
script then reads, renames and removes in its place. The user's file never moves.
What cannot be imitated ends the run. All state is on disk, so that every process of
the command shares it.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import hashlib
import io
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from _passthrough_stop import RUN, stop


MAX_COPY_BYTES = 1 << 30
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_CREAT | os.O_APPEND
_SCRATCH = os.path.dirname(RUN)
_HAS_DIVERTED = os.path.join(RUN, "has-diverted")
_exists = os.access
_thread = threading.local()

# New files are made for real, unless they may be part of a checkpoint.
has_model = has_saved = False


def _unguarded_folders() -> tuple[str, ...]:
    """Downloads and builds are read by compiled code, which sees no stand-in."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    hub = os.environ.get("HF_HOME") or f"{cache}/huggingface"
    folders = [
        _SCRATCH,
        "/proc",
        os.environ.get("HF_HUB_CACHE") or f"{hub}/hub",
        os.environ.get("HF_DATASETS_CACHE") or f"{hub}/datasets",
        f"{hub}/modules",
        f"{hub}/xet",
        f"{os.environ.get('TORCH_HOME') or cache + '/torch'}/hub",
        os.environ.get("TORCH_EXTENSIONS_DIR") or f"{cache}/torch_extensions",
        os.environ.get("TRITON_CACHE_DIR") or os.path.expanduser("~/.triton"),
    ]
    return tuple(os.path.realpath(folder) + os.sep for folder in folders)


_UNGUARDED = _unguarded_folders()


@contextlib.contextmanager
def _own_calls() -> Iterator[None]:
    before, _thread.is_ours = getattr(_thread, "is_ours", False), True
    try:
        yield
    finally:
        _thread.is_ours = before


class _File:
    """A path that the script named. ``follow`` is false for a link itself."""

    def __init__(self, path: Any, dir_fd: int | None = None, follow: bool = True):
        self.given, name = path, os.fsdecode(path)
        if dir_fd is not None and dir_fd >= 0:
            name = os.path.join(f"/dev/fd/{dir_fd}", name)
        folder, last = os.path.split(name.rstrip(os.sep) or name)
        if follow:
            self.path = os.path.realpath(name)
        else:
            self.path = os.path.join(os.path.realpath(folder), last)
        key = hashlib.sha256(os.fsencode(self.path)).hexdigest()[:32]
        self.stand_in = os.path.join(RUN, "stand-ins", key)
        self._diverted = os.path.join(RUN, "diverted", key)
        self._made = os.path.join(_SCRATCH, "made", key)

    def _note(self, marker: str) -> None:
        with open(marker, "wb") as file:
            file.write(os.fsencode(self.path))

    def note_as_made(self) -> None:
        if not self.is_unguarded():
            self._note(self._made)

    def is_unguarded(self) -> bool:
        if self.path.startswith(_UNGUARDED) or "__pycache__" in self.path.split(os.sep):
            return True
        is_plain = os.path.isfile(self.path) or os.path.isdir(self.path)
        # Terminals, pipes and the like hold nothing.
        return not is_plain and os.path.exists(self.path)

    def is_diverted(self) -> bool:
        return os.path.exists(self._diverted)

    def is_the_users(self) -> bool:
        if not os.path.lexists(self.path) or os.path.exists(self._made):
            return False
        return not self.is_unguarded()

    def divert(self, keep_content: bool) -> str:
        if not self.is_diverted():
            if keep_content and os.path.isfile(self.path):
                if os.path.getsize(self.path) > MAX_COPY_BYTES:
                    stop(f"where it would change {self.path}, which is over 1 GiB")
                shutil.copyfile(self.path, self.stand_in)
            self._note(self._diverted)
            self._note(_HAS_DIVERTED)
        return self.stand_in

    def to_read(self) -> Any:
        return self.stand_in if self.is_diverted() else self.given

    def to_write(self, keep_content: bool, is_binary: bool) -> Any:
        # The call itself will fail for these two.
        if os.path.isdir(self.path) or not os.path.isdir(os.path.dirname(self.path)):
            return self.given
        if self.is_diverted() or self.is_the_users():
            return self.divert(keep_content)
        if self.is_unguarded():
            return self.given
        if has_saved or (has_model and is_binary):
            return self.divert(keep_content)
        self.note_as_made()
        return self.given


def _is_path(value: object) -> bool:
    return isinstance(value, (str, bytes, os.PathLike))


def path_to_read(path: Any) -> Any:
    # Importing torch looks at 20,000 paths, and resolving them would take seconds.
    if not _is_path(path) or not _exists(_HAS_DIVERTED, os.F_OK):
        return path
    with _own_calls():
        return _File(path).to_read()


def path_to_save(path: Any) -> Any:
    """For savers that write from compiled code."""
    global has_saved
    has_saved = has_saved or has_model
    if not _is_path(path):
        return path
    with _own_calls():
        file = _File(path)
        if file.is_unguarded() or not os.path.isdir(os.path.dirname(file.path)):
            return path
        return file.divert(keep_content=False)


def _open(run: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    # An opener, such as tempfile's, calls os.open with a path of its own choice.
    if _is_path(file) and kwargs.get("opener") is None:
        with _own_calls():
            if set(mode).isdisjoint("wax+"):
                file = _File(file).to_read()
            else:
                file = _File(file).to_write("w" not in mode, "b" in mode)
        return run(file, mode, *args, **kwargs)
    _thread.has_opener = True
    try:
        return run(file, mode, *args, **kwargs)
    finally:
        _thread.has_opener = False


def _os_open(run: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
    with _own_calls():
        file = _File(path, kwargs.get("dir_fd"))
        if flags & _WRITES:
            path = file.to_write(not flags & os.O_TRUNC, is_binary=True)
        else:
            path = file.to_read()
    return run(path, flags, *args, **kwargs)


def _look(run: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_path(path) and kwargs.get("dir_fd") is None:
        path = path_to_read(path)
    return run(path, *args, **kwargs)


def _alter(run: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    """Times, modes and the like. Those of the user's files are just not set."""
    if _is_path(path):
        with _own_calls():
            file = _File(path, kwargs.get("dir_fd"))
            if file.is_the_users() and not file.is_diverted():
                return None
            path = file.to_read()
    return run(path, *args, **kwargs)


def _remove(run: Any, path: Any, *, dir_fd: int | None = None) -> Any:
    with _own_calls():
        file = _File(path, dir_fd, follow=False)
        if file.is_diverted():
            return run(file.stand_in)
        if file.is_the_users():
            file.divert(keep_content=False)
            return None
    return run(path, dir_fd=dir_fd)


def _rename(run: Any, src: Any, dst: Any, **kwargs: Any) -> Any:
    with _own_calls():
        source = _File(src, kwargs.get("src_dir_fd"), follow=False)
        target = _File(dst, kwargs.get("dst_dir_fd"), follow=False)
        is_folder = os.path.isdir(source.path) and not os.path.islink(source.path)
        if is_folder and not (source.is_unguarded() and target.is_unguarded()):
            stop(f"where it would rename the folder {source.path}")
        if source.is_diverted() or source.is_the_users():
            src = source.divert(keep_content=True)
            dst = dst if target.is_unguarded() else target.divert(keep_content=False)
        else:
            dst = target.to_write(keep_content=False, is_binary=True)
        if src is not source.given or dst is not target.given:
            if not os.path.lexists(src) and os.path.islink(source.path):
                return None  # It is a link to a folder.
            shutil.move(src, dst)  # The scratch folder may be on another disk.
            return None
    return run(src, dst, **kwargs)


def _mkdir(run: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    run(path, *args, **kwargs)
    with _own_calls():
        _File(path, kwargs.get("dir_fd")).note_as_made()


def _audit(event: str, args: tuple[Any, ...]) -> None:
    """End the run at a change that went past the functions above."""
    if event == "open":
        if not args[2] & _WRITES or getattr(_thread, "has_opener", False):
            return
        changes = [(args[0], None, True)]
    elif event in ("os.remove", "os.rmdir"):
        changes = [(args[0], args[1], False)]
    elif event == "os.rename":
        changes = [(args[0], args[2], False), (args[1], args[3], False)]
    elif event in ("os.truncate", "shutil.rmtree"):
        changes = [(args[0], None, True)]
    else:
        return
    if getattr(_thread, "is_ours", False):
        return
    with _own_calls():
        for file in (_File(*change) for change in changes if _is_path(change[0])):
            is_opened_folder = event == "open" and os.path.isdir(file.path)
            if file.is_the_users() and not is_opened_folder:
                verb = "remove" if ".rm" in event or "remove" in event else "change"
                stop(f"where it would {verb} {file.path}")


class _Guarded:
    """Unlike a function, and like what it replaces, this never becomes a method."""

    def __init__(self, run: Any, guard: Callable[..., Any]) -> None:
        functools.update_wrapper(self, run)
        self._run, self._guard = run, guard

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if getattr(_thread, "is_ours", False):
            return self._run(*args, **kwargs)
        return self._guard(self._run, *args, **kwargs)

    def __reduce__(self) -> str:
        return str(self._run.__name__)


def install() -> None:
    vars(builtins)["open"] = vars(io)["open"] = _Guarded(open, _open)
    guards: dict[Callable[..., Any], list[str]] = {
        _os_open: ["open"],
        _look: ["stat", "lstat", "access"],
        _alter: ["utime", "chmod", "chown", "setxattr", "removexattr"],
        _remove: ["remove", "unlink"],
        _rename: ["rename", "replace"],
        _mkdir: ["mkdir"],
    }
    for guard, names in guards.items():
        for name in filter(vars(os).__contains__, names):
            original = getattr(os, name)
            setattr(os, name, guarded := _Guarded(original, guard))
            for able in (
                os.supports_dir_fd,
                os.supports_fd,
                os.supports_follow_symlinks,
            ):
                if original in able:
                    able.add(guarded)
    sys.addaudithook(_audit)
