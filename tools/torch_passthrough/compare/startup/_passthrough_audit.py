"""Note what a script makes, and end the run at a change that no stand-in took.

As an audit hook, this also sees the calls that go past _passthrough_guard.
"""

from __future__ import annotations

import os
from typing import Any

from _passthrough_files import File
from _passthrough_guard import cut_short, is_folder, is_path, own_calls, thread, WRITES


_EVENTS = {"os.remove", "os.rmdir", "os.rename", "os.truncate", "shutil.rmtree"}
_EVENTS |= {"os.link", "os.mkdir", "os.symlink"}

# While a saver runs, what is made does not stay, even in a cache.
savers_running = 0


def _note_move(source: File, target: File) -> None:
    inside = os.walk(source.path) if is_folder(source) else ()
    paths = [
        os.path.join(top, n) for top, folders, files in inside for n in folders + files
    ]
    for path in paths:
        if note := File(path, follow=False).made():
            moved = File(target.path + path[len(source.path) :], follow=False)
            moved.note_made(note["is_saved"], note["inode"])
    target.note_made(is_saved=(source.made() or {}).get("is_saved", False))


def _audit_change(event: str, args: tuple[Any, ...]) -> None:
    changed, new = [], None
    if event == "open":
        file = File(args[0])
        changed, new = [] if os.path.isdir(file.path) else [file], file
    elif event in ("os.remove", "os.rmdir"):
        changed = [File(args[0], args[1], follow=False)]
    elif event == "os.rename":
        changed = [File(args[i], args[i + 2], follow=False) for i in (0, 1)]
    elif event in ("os.truncate", "shutil.rmtree"):
        changed = [File(args[0])]
    elif event == "os.link":  # A write to the new name would reach the file.
        changed, new = [File(args[0], args[2])], File(args[1], args[3], follow=False)
    elif event == "os.mkdir":
        new = File(args[0], args[2], follow=False)
    elif event == "os.symlink":
        new = File(args[1], args[2], follow=False)
    else:
        new = File(args[1], follow=False)

    if event == "os.link" and new and os.path.lexists(new.path):
        return  # The call fails.
    for file in filter(File.is_the_users, changed):
        verb = "remove" if ".rm" in event or "remove" in event else "change"
        is_move = event == "os.rename" and is_folder(file)
        cut_short(f"{'rename the folder' if is_move else verb} {file.path}")
    if event == "os.rename" and os.path.lexists(changed[0].path):
        _note_move(*changed)
    elif new and not os.path.lexists(new.path):
        new.note_made(is_saved=savers_running > 0)


def audit(event: str, args: tuple[Any, ...]) -> None:
    if event == "open":
        is_change = args[2] & WRITES and not getattr(thread, "has_opener", False)
    elif event == "socket.bind":  # Multiprocessing puts these into its new folders.
        is_change = is_path(args[1]) and os.fsdecode(args[1])[0] != "\0"
    else:
        is_change = event in _EVENTS
    if is_change and not getattr(thread, "is_ours", False):
        if event == "socket.bind" or is_path(args[0]):
            with own_calls():
                _audit_change(event, args)
