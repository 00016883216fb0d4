"""Put a file or folder in its place in one step, and keep the times around it.

Training tools pick the latest checkpoint, and delete the oldest, by those times.
"""

import contextlib
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..errors import PassthroughError
from ..files import copy_access, locked, replacing, short_name


def taking_turns(path: Path) -> contextlib.AbstractContextManager[bool]:
    """Let overlapping runs both succeed. They do no damage without this lock either."""
    # A lock file in the folder itself would change its time.
    return locked(Path(tempfile.gettempdir()), short_name(path.resolve()))


def identity(path: Path) -> tuple[int, ...]:
    info = path.stat()
    return info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns


def check_unchanged(path: Path, before: tuple[int, ...]) -> None:
    if identity(path) != before:
        raise PassthroughError(
            f"{path}: it changed during the conversion. Stop the program that "
            "writes it, and run the same command again."
        )


def set_times(path: Path, info: os.stat_result) -> None:
    times, is_link = (info.st_atime_ns, info.st_mtime_ns), path.is_symlink()
    try:
        os.utime(path, ns=times, follow_symlinks=not is_link)
    except (OSError, NotImplementedError) as error:  # Only its owner may, for one.
        if not is_link and path.stat().st_mtime_ns != info.st_mtime_ns:
            print(f"notice: cannot keep a modification time: {error}", file=sys.stderr)


def keep_access(path: Path, new: Path) -> None:
    """Give ``new`` the rights of ``path``. Refuse if someone could not read it then."""
    copy_access(path, new)
    before, after = path.stat(), new.stat()
    lost_owner = after.st_uid != before.st_uid
    lost_group = after.st_gid != before.st_gid
    locks_out = lost_group if before.st_mode & stat.S_IRGRP else lost_owner
    if locks_out and not before.st_mode & stat.S_IROTH:
        raise PassthroughError(
            f"{path}: you may not give a new file its owner and group, who could then "
            "no longer read it. It was not changed. Ask its owner to convert it, or "
            "convert a copy: migrate SRC DST"
        )
    if lost_owner:
        print(f"notice: {path} now belongs to you", file=sys.stderr)


@contextlib.contextmanager
def publishing(target: Path, outcome: str) -> Iterator[Path]:
    """Like ``replacing``, with an error that names the target and not its temporary."""
    new = None
    try:
        with replacing(target) as new:
            yield new
    except OSError as error:
        name = str(error.filename if new and error.filename else target)
        raise PassthroughError(
            f"{name.replace(str(new), str(target))}: {error.strerror}. {outcome} Put "
            "that right, and run the same command again."
        ) from None
