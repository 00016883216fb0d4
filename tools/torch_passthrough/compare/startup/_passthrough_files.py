"""What a run knows about a path. It is on disk, so that all processes share it.

Something that the run *made* is real, and is removed afterwards. A file that existed
is the *user's*. It is *diverted* to a stand-in in the scratch folder before it would
change, and a removed one has no stand-in. ../cleanup.py reads these notes.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
from typing import Any

from _passthrough_stop import RUN, write_json


HAS_DIVERTED = os.path.join(RUN, "has-diverted")
_NOT_FILES = (os.path.dirname(RUN) + os.sep, "/proc/", "/sys/")
_BYTECODE = re.compile(r"__pycache__([\\/][^\\/]*\.pyc(\.\d+)?)?$")
_MAX_LINKS = 40


def _cache_folders() -> tuple[str, ...]:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    hub = os.environ.get("HF_HOME") or f"{cache}/huggingface"
    folders = [
        os.environ.get("HF_HUB_CACHE") or f"{hub}/hub",
        os.environ.get("HF_DATASETS_CACHE") or f"{hub}/datasets",
        f"{hub}/modules",
        f"{hub}/xet",
        f"{os.environ.get('TORCH_HOME') or cache + '/torch'}/hub",
        os.environ.get("TORCH_EXTENSIONS_DIR") or f"{cache}/torch_extensions",
        os.environ.get("TRITON_CACHE_DIR") or os.path.expanduser("~/.triton"),
    ]
    return tuple(os.path.realpath(folder) + os.sep for folder in folders)


def _note(kind: str, path: str) -> str:
    return os.path.join(RUN, kind, hashlib.sha256(os.fsencode(path)).hexdigest()[:32])


def _read(note: str) -> Any:
    with contextlib.suppress(FileNotFoundError), open(note) as file:
        return json.load(file)
    return None


class File:
    """A path that the script named. ``follow`` is false for a link itself."""

    def __init__(self, path: Any, dir_fd: int | None = None, follow: bool = True):
        self.given, self._is_rerouted, self._links = path, False, 0
        name = os.fsdecode(path)
        if not os.path.isabs(name):
            has_folder = dir_fd is not None and dir_fd >= 0
            name = os.path.join(
                f"/dev/fd/{dir_fd}" if has_folder else os.getcwd(), name
            )
        self.path = self._resolve(name, follow)
        self.stand_in = _note("stand-ins", self.path)

    def _resolve(self, path: str, follow: bool, is_last: bool = True) -> str:
        """Like realpath, but a link such as `latest` may have a stand-in."""
        folder, name = os.path.split(path)
        if folder == path:
            return path
        folder = self._resolve(folder, True, is_last=False)
        link = path = os.path.normpath(os.path.join(folder, name))
        if follow and (is_last or os.path.islink(path)):
            if os.path.exists(_note("diverted", path)):
                link, self._is_rerouted = _note("stand-ins", path), True
            if os.path.islink(link) and self._links < _MAX_LINKS:
                self._links += 1
                return self._resolve(os.path.join(folder, os.readlink(link)), True)
            if not is_last and link != path:  # The link was removed.
                return link
        return path

    def seen(self) -> Any:
        """What to hand to a call in place of the given path."""
        if self.is_diverted():
            return self.stand_in
        return self.path if self._is_rerouted else self.given

    def is_diverted(self) -> bool:
        return os.path.exists(_note("diverted", self.path))

    def is_exempt(self) -> bool:
        return self.path.startswith(_NOT_FILES) or bool(_BYTECODE.search(self.path))

    def made(self) -> Any:
        """The note that the run made this, unless something else has replaced it."""
        note = _read(_note("made", self.path))
        with contextlib.suppress(OSError):
            if note and note["inode"] in (None, os.lstat(self.path).st_ino):
                return note
        return None

    def is_the_users(self) -> bool:
        path = self.path
        # Terminals, pipes and the like hold nothing.
        if not (os.path.isfile(path) or os.path.isdir(path) or os.path.islink(path)):
            return False
        if self.is_exempt() or self.made():
            return False
        # Compiled code may have written it, into a folder that is new.
        is_recent = os.lstat(path).st_mtime >= os.stat(f"{RUN}/start").st_mtime
        return not (is_recent and File(os.path.dirname(path)).made())

    def note_made(self, is_saved: bool = False, inode: int | None = None) -> None:
        """Call this first, so that a kill leaves nothing unnoted. Then ``settle``."""
        if not self.is_exempt():
            stays = not is_saved and self.path.startswith(_cache_folders())
            note = {
                "path": self.path,
                "inode": inode,
                "stays": stays,
                "is_saved": is_saved,
            }
            write_json(_note("made", self.path), note)

    def settle(self) -> None:
        """Tie the note to what is there now, or drop it if nothing is."""
        path = _note("made", self.path)
        with contextlib.suppress(FileNotFoundError):
            if not os.path.lexists(self.path):
                os.remove(path)
            elif (note := _read(path)) and note["inode"] is None:
                write_json(path, {**note, "inode": os.lstat(self.path).st_ino})

    def note_touched(self) -> None:
        """``compare`` checks that such a file has not really changed."""
        note = _note("touched", self.path)
        if not os.path.exists(note) and not os.path.isdir(self.path):
            if self.is_the_users():
                info = os.lstat(self.path)
                state = [info.st_ino, info.st_size, info.st_mtime_ns]
                write_json(note, {"path": self.path, "state": state})

    def is_locked(self) -> bool:
        return os.path.exists(_note("locked", self.path))

    def note_locked(self) -> None:
        write_json(_note("locked", self.path), None)

    def divert(self) -> str:
        if not self.is_diverted():
            self.note_touched()
            write_json(_note("diverted", self.path), self.path)
            write_json(HAS_DIVERTED, None)
        return self.stand_in
