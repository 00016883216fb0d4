"""A folder that contains ``torch/``: finding it, and telling its state."""

import enum
import os
import re
import shutil
import sys
from pathlib import Path

from packaging.version import InvalidVersion, Version

from ..errors import PassthroughError
from ..files import read_if_present
from . import own_torch, switch
from .patch import apply_hunks, find, Patch, split_lines, SUPPORTED
from .record import digest, RECORD, Record


OVERLAY_MARKER = own_torch.MARKER


class State(enum.Enum):
    STOCK = "not patched"
    PATCHED = "patched"
    HALF = "half-patched"
    READERS = "patched in part: it reads either spelling, and cannot save clean keys"
    EDITED = "patched, then edited"


def imported_root() -> Path:
    """The folder that ``import torch`` would use. It may be an overlay."""
    # A bare torch/ folder, like this project's own, is a namespace with no origin.
    # Unlike `import`, go on to the finders that editable installs of torch add.
    for finder in sys.meta_path:
        spec = finder.find_spec("torch", None)
        if spec is not None and spec.origin:
            return Path(spec.origin).absolute().parent.parent
    raise PassthroughError(
        f"torch is not installed for {sys.executable}. "
        "Install it in the same environment: pip install torch"
    )


def installed_root() -> Path:
    """The folder of the real torch, also from inside an overlay."""
    root = imported_root()
    source = read_if_present(root / OVERLAY_MARKER)
    return root if source is None else Path(os.fsdecode(source))


def find_program(program: str) -> str:
    """Windows would look beside the base Python first, and so miss a venv's own."""
    return (shutil.which(program) or program) if sys.platform == "win32" else program


def root_for(program: str) -> Path:
    """The real torch of the environment that ``program`` is in, or else of ours."""
    folder = Path(shutil.which(program) or sys.executable).absolute().parent
    prefix = folder.parent if folder.name in ("bin", "Scripts") else folder
    if prefix.resolve() != Path(sys.prefix).resolve():
        # A Python is taken at its word. For another program, use the one beside it.
        is_python = re.fullmatch(r"python[\d.]*t?(\.exe)?", Path(program).name)
        marks = (prefix / "pyvenv.cfg", prefix / "conda-meta")
        python = shutil.which(program if is_python else str(folder / "python"))
        if python and (is_python or any(map(Path.exists, marks))):
            import subprocess

            answer = subprocess.run([python, own_torch.__file__], capture_output=True)
            if answer.returncode == 0 and answer.stdout:
                return Path(os.fsdecode(answer.stdout))
    return installed_root()


class Tree:
    """A snapshot of the files under ``root`` that concern ``patch``."""

    def __init__(self, root: Path, patch: Patch) -> None:
        self.root, self.patch = root.absolute(), patch
        self.record = Record.read(self.root)
        if self.record is None and not (self.root / "torch/__init__.py").is_file():
            raise PassthroughError(
                f"{self.root} has no torch/__init__.py. Name the folder that "
                "contains torch/: a PyTorch checkout or a site-packages."
            )
        self.entries = self.record.files if self.record else {}
        self.version = self._read_version()
        names = [*patch.names, *self.entries]
        self.current = {name: read_if_present(self.root / name) for name in names}
        self.ours = [
            name
            for name, entry in self.entries.items()
            if digest(self.current[name] or b"") in entry.written
        ]
        self.edited = [name for name in self.entries if self._is_edited(name)]

    def _read_version(self) -> str:
        text = read_if_present(self.root / "torch/version.py") or b""
        if match := re.search(rb"^__version__\b.*?['\"](.+?)['\"]", text, re.M):
            return match[1].decode()
        unbuilt = read_if_present(self.root / "version.txt")
        return unbuilt.decode().strip() if unbuilt else "unknown"

    def _is_edited(self, name: str) -> bool:
        content, original = self.current[name], self.entries[name].original
        if name in self.ours or content is None or content == original:
            return False
        added = [n for n, entry in self.entries.items() if entry.original is None]
        paths = (n.removesuffix(".py").removesuffix("/__init__") for n in added)
        modules = [path.replace("/", ".").encode() for path in paths]
        if name in added or any(module in content for module in modules):
            return True
        # It imports nothing of ours, so it may be the stock file of another torch.
        if self.record and self.record.torch_version != self.version:
            return False
        try:  # A checkout keeps its version from one commit to the next.
            apply_hunks(name, content, self.patch.hunks[name])
        except (PassthroughError, KeyError):
            return True
        return False

    @property
    def state(self) -> State:
        if self.record is None:
            # A checkout can have the change from the upstream series.
            if all(self.patch.is_in(n, self.current[n]) for n in self.patch.names):
                return State.PATCHED
            if found := switch.Switch.of(self.root):  # At an earlier commit of that.
                return State.PATCHED if "1" in found.values else State.READERS
            edited_too = any(
                find(split_lines(self.current[name] or b""), hunk.after)
                for name, hunks in self.patch.hunks.items()
                for hunk in hunks
            )
            return State.HALF if edited_too else State.STOCK
        if len(self.ours) + len(self.edited) < len(self.entries):
            return State.HALF
        if any(len(entry.written) != 1 for entry in self.entries.values()):
            return State.HALF  # An upgrade from another release did not finish.
        return State.EDITED if self.edited else State.PATCHED

    def stock(self, name: str) -> bytes | None:
        """The file as it is without the patch."""
        return self.entries[name].original if name in self.ours else self.current[name]

    def restored(self) -> dict[str, bytes | None]:
        """The changes that undo ``apply``. None stands for no file."""
        if self.edited:
            raise PassthroughError(
                f"{self.root / self.edited[0]} was edited after it was patched, and "
                "will not be overwritten. Nothing was changed. Undo the edit, or "
                f"reinstall torch and delete {self.root / RECORD}."
            )
        return {name: self.stock(name) for name in self.ours}

    def patched(self, mode: str | None = None) -> dict[str, bytes | None]:
        """What this release makes of every file that it or an earlier one touches.

        ``mode`` becomes the default. Without it, the one that is there is kept.
        """
        files = {**self.restored(), **self.patch.render(self.stock)}
        defaults = (switch.default_in(self.current[name]) for name in self.ours)
        if mode := mode or next(filter(None, defaults), None):
            files[switch.FILE] = switch.with_default(files[switch.FILE] or b"", mode)
        return files

    def warn_if_untested(self) -> None:
        try:
            is_newer = Version(self.version).release[:2] > SUPPORTED[1]
        except InvalidVersion:
            return
        if is_newer:
            newest = ".".join(map(str, SUPPORTED[1]))
            print(
                f"torch-passthrough: notice: torch {self.version} is newer than any "
                f"tested ({newest}). Check that a checkpoint saves and resumes.",
                file=sys.stderr,
            )
