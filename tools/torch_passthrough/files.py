"""File operations that survive a kill, a full disk and a second process."""

import contextlib
import hashlib
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path


STAGED_SUFFIX = ".torch-passthrough-tmp"


def short_name(name: str | Path) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


def read_if_present(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None


def copy_access(source: Path, target: Path) -> None:
    """Give ``target`` the owner and attributes of ``source``, as far as is allowed."""
    info = source.stat()
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # It inherited this one from its folder.
            os.removexattr(target, "system.posix_acl_access")
    if sys.platform != "win32":
        # Anyone in the group may give a file to it. Only root may set the owner.
        for owner, group in ((-1, info.st_gid), (info.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(target, owner, group)
    with contextlib.suppress(PermissionError):  # Some mounts have no modes.
        shutil.copystat(source, target)


def sync_folder(folder: Path) -> None:
    """Make renames in ``folder`` durable, on file systems that can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _scratch(folder: Path, prefix: str) -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(
        STAGED_SUFFIX, prefix, folder, ignore_cleanup_errors=True
    )


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a private path to fill, then give it the name ``target`` in one step.

    It is never a write to ``target``, which may be a hard link into uv's cache.
    """
    with _scratch(target.parent, f".{short_name(target.name)}.") as scratch:
        yield Path(scratch, "new")
        os.replace(Path(scratch, "new"), target)
    sync_folder(target.parent)


def leftovers(folder: Path) -> dict[str, list[Path]]:
    """What killed runs of ``replacing`` left, by the ``short_name`` of its target."""
    found = defaultdict(list)
    for path in folder.glob(f".*.*{STAGED_SUFFIX}"):
        found[path.name.split(".")[1]].append(path)
    return found


def discard(path: Path) -> None:
    """If another run is filling ``path``, it now fails, and cannot publish a part."""
    with contextlib.suppress(OSError):
        with _scratch(path.parent, path.name[:18]) as scratch:
            path.rename(Path(scratch, "discarded"))


def discard_leftovers(folder: Path) -> None:
    for paths in leftovers(folder).values():
        for path in paths:
            discard(path)


@contextlib.contextmanager
def locked(folder: Path, name: str = "lock") -> Iterator[bool]:
    """Wait for others that hold this lock. Yield False if there can be no lock."""
    from filelock import FileLock  # Not at the top, as a cached `run` has to be quick.

    def remove() -> None:
        with contextlib.suppress(OSError):
            path.unlink()

    path = folder / f".{name}{STAGED_SUFFIX}"
    with contextlib.ExitStack() as stack:
        held = False
        with contextlib.suppress(OSError, NotImplementedError):
            if folder.is_dir():
                stack.enter_context(FileLock(path))
                stack.callback(remove)  # Whoever waits sees that, and starts again.
                held = True
        yield held
