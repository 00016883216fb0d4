"""``apply``, ``revert`` and ``status``: the patch in a real torch."""

import contextlib
import errno
import os
import py_compile
import shlex
from collections.abc import Iterator
from pathlib import Path

from .. import __version__
from ..errors import PassthroughError
from ..files import (
    copy_access,
    discard_leftovers,
    locked,
    read_if_present,
    replacing,
    sync_folder,
)
from .patch import data_root, Patch
from .record import digest, Entry, RECORD, Record
from .switch import Switch, VARIABLE
from .tree import imported_root, installed_root, State, Tree


Step = tuple[Path, bytes | None]
"""A file and its next content. None removes it."""
_WAYS_OUT = {
    **dict.fromkeys(
        (errno.EACCES, errno.EPERM, errno.EROFS),
        "Ask the install's owner, or leave it as it is and use "
        "`torch-passthrough run -- COMMAND`.",
    ),
    **dict.fromkeys(
        (errno.ENOSPC, errno.EDQUOT), "Free some disk space and try again."
    ),
    errno.EFBIG: "Raise the limit on file sizes (ulimit -f) and try again.",
}


def _drop_bytecode(path: Path) -> None:
    if path.suffix == ".py":
        for cached in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
            cached.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            (path.parent / "__pycache__").rmdir()


def _write_bytecode(root: Path, name: str) -> None:
    """In a read-only image, every process would have to compile the file again."""
    path = root / name
    with contextlib.suppress(OSError):
        if not (cache := path.parent / "__pycache__").exists():
            cache.mkdir()
            copy_access(path.parent, cache)
        # By hash, because building an image may change the file's time.
        mode = py_compile.PycInvalidationMode.CHECKED_HASH
        py_compile.compile(str(path), dfile=name, quiet=2, invalidation_mode=mode)


def _remove(path: Path) -> None:
    _drop_bytecode(path)
    path.unlink(missing_ok=True)
    sync_folder(path.parent)


@contextlib.contextmanager
def _step(path: Path, content: bytes | None) -> Iterator[None]:
    """Write the content on entry, and put it in place on a successful exit."""
    try:
        if content is None:
            yield
            _remove(path)
            return
        for folder in reversed(path.parents):
            if not folder.exists():
                folder.mkdir()
                copy_access(folder.parent, folder)
        with replacing(path) as new:
            with open(new, "xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            # A strict umask must not hide a new file from the install's other users.
            models = [path, *(folder / "__init__.py" for folder in path.parents)]
            if like := next((model for model in models if model.exists()), None):
                copy_access(like, new)
                new.touch()
            yield
            _drop_bytecode(path)
    except OSError as error:
        vars(error).setdefault("step", path)  # The first to fail names its file.
        raise


def _remove_empty(folders: set[Path]) -> None:
    """Remove those of the patch's own folders that are empty, inner ones first."""
    for folder in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):
            folder.rmdir()


def _take(steps: list[Step]) -> None:
    """Take the steps in order. Everything is written before any rename."""
    try:
        with contextlib.ExitStack() as stack:
            for step in reversed(steps):
                stack.enter_context(_step(*step))
    finally:
        _remove_empty({path.parent for path, _ in steps})


def _commit(steps: list[Step]) -> None:
    """Take all the steps in order, or none."""
    before = {path: read_if_present(path) for path, _ in steps}
    try:
        _take(steps)
    except OSError as error:
        outcome, path = "Nothing was changed.", vars(error)["step"]
        try:
            undo = reversed(before.items())
            _take([(p, old) for p, old in undo if read_if_present(p) != old])
        except OSError:
            outcome = "Torch is half-patched until `apply` or `revert` succeeds."
        way_out = _WAYS_OUT.get(error.errno or 0, "Put that right and try again.")
        raise PassthroughError(
            f"cannot write {path}: {error.strerror or error}. {outcome} {way_out}"
        ) from None


@contextlib.contextmanager
def _opened(target: Path | None) -> Iterator[Tree]:
    """Lock the torch, and clear away what a killed command left in it."""
    root = target or installed_root()
    with locked(root / "torch"):
        tree = Tree(root, Patch.load())
        folders = {(tree.root / name).parent for name in [*tree.current, RECORD]}
        for folder in folders:
            discard_leftovers(folder)
        _remove_empty(folders)
        yield tree


def _ordered(tree: Tree, files: dict[str, bytes | None]) -> list[Step]:
    """Order the changes so that a kill between any two leaves torch importable.

    An update from another release may not, until the next `apply` or `revert`.
    """

    def rank(name: str) -> tuple[int, bool]:
        # Keys change with torch/_dynamo, so it is patched last and restored first.
        patching = files[name] != tree.stock(name)
        kind = 2 if files[name] is None else int(tree.stock(name) is not None)
        return kind, name.startswith("torch/_dynamo/") == patching

    changed = [name for name in files if files[name] != tree.current[name]]
    return [(tree.root / name, files[name]) for name in sorted(changed, key=rank)]


def _report(verb: str, tree: Tree, steps: list[Step]) -> None:
    print(f"{verb} torch {tree.version} in {tree.root}")
    for path, content in steps:
        name = path.relative_to(tree.root).as_posix()
        action = "added" if tree.current[name] is None else "changed"
        print(f"  {'removed' if content is None else action:8}{name}")


def apply(target: Path | None, mode: str | None = None) -> None:
    """Patch the torch in ``target``, or the installed one, and keep the record."""
    with _opened(target) as tree:
        if tree.record is None and tree.state is State.PATCHED:
            if mode:
                raise PassthroughError(
                    f"torch in {tree.root} has the change, but not from `apply`, so "
                    f"its default cannot be set. Use {VARIABLE}={mode}."
                )
            print(f"torch {tree.version} in {tree.root} already has the change.")
            return
        files = tree.patched(mode)
        tree.warn_if_untested()
        final = {}
        for name in tree.patch.names:
            original = None if name in tree.patch.new_files else tree.stock(name)
            final[name] = Entry(original, [digest(files[name] or b"")])
        # Until the last rename, the record also owns what an earlier release wrote.
        during = dict(final)
        for name in tree.ours:
            now = [digest(tree.current[name] or b"")]
            if name not in final or final[name].written != now:
                written = now + [digest(files[name] or b"")]
                during[name] = Entry(tree.stock(name), written)
        first, last = (Record(__version__, tree.version, f) for f in (during, final))
        steps, record = _ordered(tree, files), tree.root / RECORD
        if steps or last != tree.record:
            closing: list[Step] = [] if first == last else [(record, last.dumps())]
            _commit([(record, first.dumps()), *steps, *closing])
        for name in tree.patch.names:
            _write_bytecode(tree.root, name)
    _report("Patched" if steps else "Nothing to do: already patched", tree, steps)
    if switch := Switch.of(tree.root):
        print(f"Default mode: {switch.default}")
        if switch.mode() != switch.default:
            print(
                f"{VARIABLE}={switch.mode()} overrides that only while it is set. To "
                "change the default, use: torch-passthrough apply --mode MODE"
            )
    option = f" --target {shlex.quote(str(tree.root))}" if target else ""
    print(f"To undo: torch-passthrough revert{option}")
    print(f"Upgrade notes: {data_root() / 'docs' / 'upgrading.md'}")


def revert(target: Path | None) -> None:
    """Restore each file that the record lists, and remove the record."""
    with _opened(target) as tree:
        if tree.record is None:
            if tree.state is not State.STOCK:
                raise PassthroughError(
                    f"torch in {tree.root} has the change, but {RECORD}, which "
                    "`apply` keeps, is not there. Undo it with git, or reinstall torch."
                )
            _report("Nothing to do: unpatched", tree, [])
            return
        steps = _ordered(tree, tree.restored())
        _commit([*steps, (tree.root / RECORD, None)])
        for name in tree.entries:
            with contextlib.suppress(OSError):
                _drop_bytecode(tree.root / name)
            # Unless the install has none for its other files.
            if any((tree.root / name).parent.glob("__pycache__/__init__.*.pyc")):
                _write_bytecode(tree.root, name)
    _report("Restored", tree, steps)


def status(target: Path | None) -> bool:
    """Print the state of the torch that Python would import. True if it is patched."""
    tree = Tree(target or imported_root(), Patch.load())
    state = tree.state.value
    if tree.state is State.HALF and tree.record is None:
        state += ", and not by `apply`; undo that with git, or reinstall torch"
    elif tree.state is State.HALF:
        state += "; run `torch-passthrough apply` or `revert`"
    elif tree.state is State.EDITED:
        state += f": {', '.join(tree.edited)}"
    elif tree.record and tree.record.release != __version__:
        state += f" by release {tree.record.release}; `apply` brings {__version__}"
    elif target is None and tree.root != installed_root():
        state += f", as an overlay of {installed_root() / 'torch'}"
    print(f"torch:    {tree.version}")
    print(f"location: {tree.root / 'torch'}")
    print(f"patch:    {state}")
    if switch := Switch.of(tree.root):
        print(f"default:  {switch.default}")
        print(f"switch:   {switch.describe()}")
    tree.warn_if_untested()
    return tree.state is State.PATCHED
