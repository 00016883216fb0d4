"""Keep a script from changing the user's files. _passthrough_files has the words.

Python's file functions are replaced, to send a change to a stand-in.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from _passthrough_files import File, HAS_DIVERTED
from _passthrough_stop import stop


MAX_COPY_BYTES = 1 << 30
WRITES = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_CREAT | os.O_APPEND
_exists = os.access
thread = threading.local()

# The user's file for each stand-in that this process opened, by the stand-in's inode.
opened_stand_ins: dict[tuple[int, int], str] = {}


def cut_short(action: str) -> NoReturn:
    stop(f"where it would {action}", is_cut_short=True)


@contextlib.contextmanager
def own_calls() -> Iterator[None]:
    """An error in here is ours. The script might catch it, and go another way."""
    before, thread.is_ours = getattr(thread, "is_ours", False), True
    try:
        yield
    except OSError as error:
        stop(f"an error in guarding its files ({error})", is_cut_short=True)
    finally:
        thread.is_ours = before


def is_path(value: object) -> bool:
    return isinstance(value, (str, bytes, os.PathLike)) and bool(os.fspath(value))


def _copy(file: File, target: str) -> None:
    if os.lstat(file.path).st_size > MAX_COPY_BYTES:
        cut_short(f"change {file.path}, which is over 1 GiB")
    file.note_touched()
    shutil.copy2(file.path, target, follow_symlinks=False)


def _to_write(file: File, keep_content: bool) -> Any:
    if not file.is_diverted() and file.is_the_users() and os.path.isfile(file.path):
        if keep_content:
            _copy(file, file.stand_in)
        else:
            open(file.stand_in, "a").close()
        file.divert()
    return file.seen()


def path_to_read(path: Any) -> Any:
    if not is_path(path):
        return path
    with own_calls():
        (file := File(path)).note_touched()
        return file.seen()


@contextlib.contextmanager
def _settling(*files: File) -> Iterator[None]:
    try:
        yield
    finally:
        with own_calls():
            for file in files:
                file.settle()


@contextlib.contextmanager
def saving(target: Any) -> Iterator[Any]:
    """For savers, which may write from compiled code. Yields where to save to."""
    path = target if is_path(target) else getattr(target, "name", None)
    if not is_path(path):
        yield target
        return
    with own_calls():
        file = File(path)
        if path is target:
            target = _to_write(file, keep_content=False)
        if file.made() or not os.path.lexists(file.path):
            file.note_made(is_saved=True)
    with _settling(file):
        yield target


def _opening(run: Any, file: File, flags: int, *args: Any, **kwargs: Any) -> Any:
    with own_calls():
        file.note_touched()
        writes = flags & WRITES
        path = _to_write(file, not flags & os.O_TRUNC) if writes else file.seen()
    with _settling(file) if writes else contextlib.nullcontext():
        result = run(path, *args, **kwargs)
    if path is file.stand_in:
        info = os.fstat(result if isinstance(result, int) else result.fileno())
        opened_stand_ins[info.st_dev, info.st_ino] = file.path
    return result


def _open(run: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    # An opener, such as tempfile's, calls os.open with a path of its own choice.
    if is_path(file) and kwargs.get("opener") is None:
        flags = os.O_RDONLY if set(mode).isdisjoint("wax+") else os.O_RDWR
        with own_calls():
            file = File(file)
        return _opening(
            run, file, flags | os.O_TRUNC * ("w" in mode), mode, *args, **kwargs
        )
    thread.has_opener = True
    try:
        return run(file, mode, *args, **kwargs)
    finally:
        thread.has_opener = False


def _os_open(run: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
    thread.has_opener = False
    if not is_path(path):
        return run(path, flags, *args, **kwargs)
    with own_calls():
        file = File(path, kwargs.get("dir_fd"))
    return _opening(run, file, flags, flags, *args, **kwargs)


def _look(run: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    # Importing torch looks at 20,000 paths, and resolving them would take seconds.
    if _exists(HAS_DIVERTED, os.F_OK) and is_path(path):
        follow = kwargs.get(
            "follow_symlinks", run.__name__ not in ("lstat", "readlink")
        )
        with own_calls():
            path = File(path, kwargs.get("dir_fd"), follow).seen()
    return run(path, *args, **kwargs)


def _is_removed(folder: Any, name: Any) -> bool:
    with own_calls():
        if isinstance(folder, int):
            file = File(name, folder, follow=False)
        else:
            path = os.path.join(os.fsdecode(folder or "."), os.fsdecode(name))
            file = File(path, follow=False)
        return file.is_diverted() and not os.path.lexists(file.stand_in)


def _listdir(run: Any, path: Any = None) -> Any:
    if not _exists(HAS_DIVERTED, os.F_OK):
        return run(path)
    return [name for name in _look(run, path) if not _is_removed(path, name)]


class _Entries(contextlib.closing):  # type: ignore[type-arg]
    """What os.scandir returns, without the files that the script removed."""

    def __init__(self, entries: Any, folder: Any) -> None:
        self._entries = (e for e in entries if not _is_removed(folder, e.name))
        self.close = entries.close
        super().__init__(self)

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        return next(self._entries)


def _scandir(run: Any, path: Any = None) -> Any:
    if not _exists(HAS_DIVERTED, os.F_OK):
        return run(path)
    return _Entries(_look(run, path), path)


def _alter(run: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    """Times, modes and the like. Those of the user's files are just not set."""
    if is_path(path):
        with own_calls():
            file = File(path, kwargs.get("dir_fd"), kwargs.get("follow_symlinks", True))
            if file.is_the_users() and not file.is_diverted():
                return None
            path = file.seen()
    return run(path, *args, **kwargs)


def is_folder(file: File) -> bool:
    return os.path.isdir(file.path) and not os.path.islink(file.path)


def _remove(run: Any, path: Any, *, dir_fd: int | None = None) -> Any:
    with own_calls():
        file = File(path, dir_fd, follow=False)
        if run.__name__ != "rmdir" and not is_folder(file):
            if file.is_the_users() and not file.is_diverted():
                file.divert()
                return None
        path = file.seen()
    with _settling(file):
        return run(path, dir_fd=dir_fd)


def _make(run: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    with own_calls():
        file = File(path, kwargs.get("dir_fd"), follow=False)
        if file.is_diverted() and not os.path.lexists(file.stand_in):
            cut_short(f"put a folder in the place of {file.path}")
        path = file.seen()
    with _settling(file):
        run(path, *args, **kwargs)


def _symlink(run: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
    with own_calls():
        dst = (file := File(dst, kwargs.get("dir_fd"), follow=False)).seen()
    with _settling(file):
        run(src, dst, *args, **kwargs)


def _rename_or_link(run: Any, src: Any, dst: Any, **kwargs: Any) -> None:
    """A backup of the user's file is a real copy, whatever becomes of the original."""
    is_link = run.__name__ == "link"
    with own_calls():
        source = File(src, kwargs.get("src_dir_fd"), follow=False)
        target = File(dst, kwargs.get("dst_dir_fd"), follow=False)
        src, dst = source.seen(), target.seen()
        now, then = (
            f.stand_in if f.is_diverted() else f.path for f in (source, target)
        )
        if is_folder(source) and target.is_diverted():
            cut_short(f"put a folder in the place of {target.path}")
        is_valid = os.path.lexists(now) and os.path.isdir(os.path.dirname(then))
        if is_valid and not is_folder(source) and not is_folder(target):
            if is_link and os.path.lexists(then):
                pass  # The call fails.
            elif source.is_the_users() or target.is_the_users():
                _imitate(source, target, keep_source=is_link)
                return
    with _settling(source, target):
        run(src, dst, **kwargs)


def _imitate(source: File, target: File, keep_source: bool) -> None:
    if source.path == target.path:
        return
    if target.is_the_users():
        then = target.divert()
    else:
        target.note_made(is_saved=True)
        then = target.path
    with contextlib.suppress(FileNotFoundError):
        os.remove(then)
    if source.is_the_users() and not source.is_diverted():
        _copy(source, then)
        if not keep_source:
            source.divert()
    else:
        now = source.stand_in if source.is_diverted() else source.path
        # The scratch folder may be on another disk.
        (shutil.copy2 if keep_source else shutil.move)(now, then)
    source.settle()
    target.settle()


class _Guarded:
    """Unlike a function, and like what it replaces, this never becomes a method."""

    def __init__(self, run: Any, guard: Callable[..., Any]) -> None:
        functools.update_wrapper(self, run)
        self._run, self._guard = run, guard

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if getattr(thread, "is_ours", False):
            return self._run(*args, **kwargs)
        return self._guard(self._run, *args, **kwargs)

    def __reduce__(self) -> str:
        return str(self._run.__name__)


def install() -> None:
    vars(builtins)["open"] = vars(io)["open"] = _Guarded(open, _open)
    guards: dict[Callable[..., Any], list[str]] = {
        _os_open: ["open"],
        _look: ["stat", "lstat", "access", "readlink", "chdir"],
        _listdir: ["listdir"],
        _scandir: ["scandir"],
        _alter: ["utime", "chmod", "chown", "setxattr", "removexattr"],
        _remove: ["remove", "unlink", "rmdir"],
        _rename_or_link: ["rename", "replace", "link"],
        _make: ["mkdir"],
        _symlink: ["symlink"],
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
