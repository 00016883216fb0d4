"""File operations that survive a kill, a full disk and a second process."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path


STAGED_SUFFIX = ".torch-passthrough-tmp"


def staged(path: Path) -> Path:
    """Where ``path`` is written before its rename. Fixed, so a rerun finds it."""
    return path.with_name(f".{path.name}{STAGED_SUFFIX}")


def read_if_present(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None


def copy_access(source: Path, target: Path) -> None:
    """Give ``target`` the access rights of ``source``, as far as that is allowed."""
    info = source.stat()
    if sys.platform != "win32":
        # Anyone in the group may give a file to it. Only root may set the owner.
        for owner, group in ((-1, info.st_gid), (info.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(target, owner, group)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # It inherited this one from its folder.
            os.removexattr(target, "system.posix_acl_access")
        with contextlib.suppress(OSError):
            for name in os.listxattr(source):  # Access lists are among these.
                with contextlib.suppress(OSError):
                    os.setxattr(target, name, os.getxattr(source, name))
    with contextlib.suppress(PermissionError):  # Some mounts have no modes.
        target.chmod(info.st_mode & 0o7777)


def sync_folder(folder: Path) -> None:
    """Make renames in ``folder`` durable, on file systems that can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def locked(folder: Path, name: str = "lock") -> Iterator[bool]:
    """Wait for others that hold this lock. Yield False if there can be no lock."""
    from filelock import FileLock  # Not at the top, as a cached `run` has to be quick.

    def remove() -> None:
        with contextlib.suppress(OSError):
            path.unlink()

    path = staged(folder / name)
    with contextlib.ExitStack() as stack:
        held = False
        with contextlib.suppress(OSError, NotImplementedError):
            if folder.is_dir():
                stack.enter_context(FileLock(path))
                stack.callback(remove)  # Whoever waits sees that, and starts again.
                held = True
        yield held
