"""``apply``, ``revert`` and ``status``: the patch in a real torch."""

import contextlib
import errno
import os
import py_compile
import shlex
from collections.abc import Iterator
from pathlib import Path

from torch_passthrough import __version__
from torch_passthrough.errors import PassthroughError
from torch_passthrough.files import (
    copy_access,
    locked,
    read_if_present,
    staged,
    sync_folder,
)
from torch_passthrough.patching.patch import data_root, Patch
from torch_passthrough.patching.record import digest, Entry, RECORD, Record
from torch_passthrough.patching.switch import MEANINGS, Switch, VARIABLE
from torch_passthrough.patching.tree import imported_root, installed_root, State, Tree


Step = tuple[Path, bytes | None]
"""A file and its next content. None removes it."""


def _stage(path: Path, content: bytes, temporary: Path) -> None:
    temporary.unlink(missing_ok=True)
    with open(temporary, "xb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    # A strict umask must not hide a new file from the install's other users.
    models = [path, *(folder / "__init__.py" for folder in path.parents)]
    if like := next((model for model in models if model.exists()), None):
        copy_access(like, temporary)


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


def _put(path: Path, temporary: Path | None) -> None:
    _drop_bytecode(path)
    if temporary is None:
        path.unlink(missing_ok=True)
    else:
        os.replace(temporary, path)  # Never a write: uv hard-links files to its cache.
    sync_folder(path.parent)


def _temporaries(path: Path) -> list[Path]:
    return [staged(path), staged(path.with_name(path.name + ".last"))]


def _commit(steps: list[Step]) -> None:
    """Take all the steps in order, or none. Everything is written before any rename."""
    before = {path: read_if_present(path) for path, _ in steps}
    ready: list[tuple[Path, Path | None]] = []
    done: list[Path] = []
    path = steps[0][0]
    try:
        for path, content in steps:
            temporary = _temporaries(path)[any(path == p for p, _ in ready)]
            if content is not None:
                _stage(path, content, temporary)
            ready.append((path, None if content is None else temporary))
        for path, source in ready:
            _put(path, source)
            done.append(path)
    except OSError as error:
        outcome = "Nothing was changed."
        try:
            for changed in reversed(dict.fromkeys(done)):
                if (old := before[changed]) is not None:
                    _stage(changed, old, staged(changed))
                _put(changed, None if old is None else staged(changed))
        except OSError:
            outcome = "Torch is half-patched until `apply` or `revert` succeeds."
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            way_out = (
                "Ask the install's owner, or leave it as it is and use "
                "`torch-passthrough run -- COMMAND`."
            )
        elif error.errno in (errno.ENOSPC, errno.EDQUOT):
            way_out = "Free some disk space and try again."
        elif error.errno == errno.EFBIG:
            way_out = "Raise the limit on file sizes (ulimit -f) and try again."
        else:
            way_out = "Put that right and try again."
        raise PassthroughError(
            f"cannot write {path}: {error.strerror or error}. {outcome} {way_out}"
        ) from None
    finally:
        _sweep(list(before))


def _sweep(paths: list[Path]) -> None:
    for path in paths:
        for temporary in _temporaries(path):
            with contextlib.suppress(OSError):
                temporary.unlink()


@contextlib.contextmanager
def _opened(target: Path | None) -> Iterator[Tree]:
    root = target or installed_root()
    with locked(root / "torch"):
        tree = Tree(root, Patch.load())
        _sweep([tree.root / name for name in [*tree.current, RECORD]])
        yield tree


def _ordered(tree: Tree, files: dict[str, bytes | None]) -> list[Step]:
    """Order the changes so that a kill between any two leaves torch importable.

    An update from another release may not, but the next `apply` or `revert` mends it.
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
        state += "; `torch-passthrough apply` or `revert` mends it"
    elif tree.state is State.EDITED:
        state += f": {', '.join(tree.edited)}"
    elif tree.record and tree.record.release != __version__:
        state += f" by release {tree.record.release}; `apply` brings {__version__}"
    elif target is None and tree.root != installed_root():
        state += f", as an overlay of {installed_root() / 'torch'}"
    print(f"torch:    {tree.version}")
    print(f"location: {tree.root / 'torch'}")
    print(f"patch:    {state}")
    switch = Switch.of(tree.root) or Switch(list(MEANINGS), default="1")
    print(f"default:  {switch.default}")
    print(f"switch:   {switch.describe()}")
    tree.warn_if_untested()
    return tree.state is State.PATCHED
