"""A cached tree of links to an installed torch, with real copies of patched files."""

import hashlib
import importlib
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import platformdirs

from .. import __version__, modes
from ..errors import PassthroughError
from ..files import discard, discard_leftovers, locked, read_if_present, replacing
from . import own_torch, switch
from .patch import Patch
from .record import RECORD
from .tree import installed_root, OVERLAY_MARKER, State, Tree


# These are linked whole. The dynamic loader has to see through the link to find
# CUDA's libraries at torch/lib/../../nvidia, and the rest have no modules.
_WHOLE = {"torch/lib", "torch/include", "torch/share", "torch/test", "torch.libs"}
_CHECK = b'__import__("torch._own_torch")._own_torch.check_overlay()  # An overlay.'


def cache_folder() -> Path:
    if custom := os.environ.get("TORCH_PASSTHROUGH_CACHE"):
        return Path(custom).absolute()
    return platformdirs.user_cache_path("torch-passthrough").absolute()


def _walk(root: Path, folder: str, bytecode: bool) -> Iterator[tuple[str, str]]:
    """Yield the name and path of everything that gets a link."""
    with os.scandir(f"{root}/{folder}") as entries:
        listing = sorted(entries, key=lambda entry: entry.name)
    for entry in listing:
        name = f"{folder}/{entry.name}"
        if name in _WHOLE or not entry.is_dir():
            yield name, entry.path
        elif bytecode or entry.name != "__pycache__":
            yield from _walk(root, name, bytecode)


def _fingerprint(root: Path, files: Mapping[str, bytes | None]) -> str:
    state = hashlib.sha256(os.fsencode(root))
    for name, content in files.items():
        state.update(f"{name}\0{content and len(content)}\0".encode())
        state.update(content or b"")
    for name, path in _walk(root, "torch", bytecode=False):
        info = os.lstat(path)
        state.update(f"{name!r} {info.st_size} {info.st_mtime_ns}".encode())
    return state.hexdigest()[:20]


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _mirror(source: str, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.symlink(source, target, target_is_directory=os.path.isdir(source))
    except (OSError, NotImplementedError):
        if os.path.isdir(source):
            shutil.copytree(source, target, copy_function=_link_or_copy)
        else:
            _link_or_copy(source, str(target))


def _links(
    root: Path, files: Mapping[str, bytes | None], bytecode: bool
) -> Iterator[tuple[str, str]]:
    # Files are linked one by one, so that Python writes no bytecode into the install.
    for name, path in _walk(root, "torch", bytecode):
        parent, _, cached = name.partition("__pycache__/")
        source = f"{parent}{cached.partition('.')[0]}.py" if cached else name
        if source not in files and name != RECORD:
            yield name, path
    if (root / "torch.libs").is_dir():
        yield "torch.libs", str(root / "torch.libs")


def _build(root: Path, files: Mapping[str, bytes | None], folder: Path) -> None:
    import py_compile

    for name, path in _links(root, files, bytecode=True):
        _mirror(path, folder / name)
    for name, content in files.items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
            # Under PYTHONDONTWRITEBYTECODE, every import would compile it again.
            py_compile.compile(str(folder / name), quiet=2)
    (folder / OVERLAY_MARKER).write_bytes(os.fsencode(root))


def _is_whole(folder: Path, root: Path, files: Mapping[str, bytes | None]) -> bool:
    # Programs that clean caches remove single files.
    names = [OVERLAY_MARKER, *(name for name, _ in _links(root, files, False))]
    return all(os.path.lexists(f"{folder}/{name}") for name in names) and all(
        read_if_present(folder / name) == content for name, content in files.items()
    )


def ensure(tree: Tree, files: Mapping[str, bytes | None]) -> Path:
    """Return the overlay of ``tree`` with ``files`` replaced, building it if needed."""
    cache = cache_folder()
    if os.pathsep in str(cache):
        raise PassthroughError(
            f"{cache} cannot go on PYTHONPATH, since it contains {os.pathsep!r}. "
            "Set TORCH_PASSTHROUGH_CACHE to another folder."
        )
    # dill, coverage tools and debuggers take code under another name for the user's.
    folder = cache / _fingerprint(tree.root, files) / "site-packages"
    if _is_whole(folder, tree.root, files):
        return folder
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with locked(cache) as alone:
            if alone:
                discard_leftovers(cache)
            if not _is_whole(folder, tree.root, files):
                with replacing(folder.parent) as new:
                    _build(tree.root, files, new / folder.name)
                    if not _is_whole(folder, tree.root, files):
                        discard(folder.parent)
    except OSError as error:
        # With no lock to be had, another rank may have won the rename.
        if not (os.path.isdir(folder) and _is_whole(folder, tree.root, files)):
            raise PassthroughError(
                f"cannot build the overlay in {cache}: {error.strerror or error}. "
                "Set TORCH_PASSTHROUGH_CACHE to a writable folder with free space."
            ) from None
    return folder


def _with_check(source: bytes) -> bytes:
    """A mix of two versions may fail early, so this goes first. No line moves."""
    first_import = re.compile(rb"^(import \w+)(?=\r?$)", re.M)
    checked, found = first_import.subn(rb"\1; " + _CHECK, source, count=1)
    return checked if found else source + b"\n" + _CHECK + b"\n"


def _inherited_default(root: Path) -> str | None:
    """That of the overlay of ``root`` which is on PYTHONPATH already, if one is."""
    for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        if read_if_present(Path(entry, OVERLAY_MARKER)) == os.fsencode(root):
            return switch.default_in(read_if_present(Path(entry, switch.FILE)))
    return None


def for_installed_torch(
    root: Path | None = None, mode: str | None = None
) -> Path | None:
    """The overlay that patches the installed torch, or None if that needs none.

    ``mode`` becomes its default, which outlasts a launcher that drops the variable.
    """
    tree = Tree(root or installed_root(), Patch.load())
    if tree.state is State.EDITED or (tree.state is State.PATCHED and not tree.record):
        if any(tree.current[n] is None for n in tree.patch.new_files) or (
            tree.record and tree.record.release != __version__
        ):
            raise PassthroughError(
                f"the torch in {tree.root} has another version of the patch than "
                f"{__version__}, which cannot be replaced because it was edited or is "
                "not from `apply`. Undo that with git, or reinstall torch."
            )
        return None
    files = tree.patched(mode or _inherited_default(tree.root))
    if tree.state is State.PATCHED and files.items() <= tree.current.items():
        return None
    tree.warn_if_untested()
    files["torch/_own_torch.py"] = Path(own_torch.__file__).read_bytes()
    start = "torch/__init__.py"
    files[start] = _with_check((tree.root / start).read_bytes())
    files[own_torch.VERSION_COPY] = read_if_present(tree.root / "torch/version.py")
    return ensure(tree, files)


def python_path(folder: Path | None) -> str:
    """PYTHONPATH with ``folder`` first, and no other overlay."""
    current = os.environ.get("PYTHONPATH")
    entries = current.split(os.pathsep) if current else []
    kept = [e for e in entries if not os.path.exists(os.path.join(e, OVERLAY_MARKER))]
    return os.pathsep.join([str(folder), *kept] if folder else kept)


def enter(folder: Path) -> None:
    """Put ``folder`` first for this process and for its children."""
    os.environ["PYTHONPATH"] = python_path(folder)
    sys.path[:] = [str(folder), *(p for p in sys.path if p != str(folder))]
    importlib.invalidate_caches()


def activate(mode: str | None = None) -> None:
    """See :func:`torch_passthrough.activate`."""
    if mode is not None:
        switch.check_mode(mode)
    advice = (
        "Call torch_passthrough.activate() before anything imports torch; in a "
        "notebook, restart the kernel first."
    )
    if "torch" not in sys.modules:
        if folder := for_installed_torch(mode=mode):
            enter(folder)
    elif switch.MODULE not in sys.modules:
        raise PassthroughError(
            f"a torch without this release's patch is already imported. {advice}"
        )
    elif mode not in (None, modes.mode()):
        raise PassthroughError(
            f"torch is already imported in mode {modes.mode()}. {advice}"
        )
    if mode is not None:
        os.environ[switch.VARIABLE] = mode
