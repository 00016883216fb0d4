"""Everything under a path: folders, links, checkpoints and other files."""

import os
from collections.abc import Callable
from pathlib import Path

from torch_passthrough.errors import PassthroughError
from torch_passthrough.files import STAGED_SUFFIX
from torch_passthrough.migrate.base import BadFile, Checkpoint, reading, Shard
from torch_passthrough.migrate.dcp import DcpMetadata
from torch_passthrough.migrate.formats import is_dcp_metadata, recognise
from torch_passthrough.migrate.json_files import Index
from torch_passthrough.migrate.output import Writer


# Version control and package managers check the hashes of what they keep here.
_NOT_SEARCHED = {".git", ".hg", ".dvc", "site-packages"}


def _stop(error: Exception) -> None:
    raise error


def _identity(path: Path) -> tuple[int, int, int]:
    info = path.stat()
    return info.st_ino, info.st_size, info.st_mtime_ns


class Survey:
    def __init__(
        self, root: Path, on_error: Callable[[Exception], None] = _stop
    ) -> None:
        self.root, self._real_root, self._on_error = root, real(root), on_error
        self.folders: list[Path] = []
        self.links: dict[Path, Path] = {}
        """Links that stay inside the root, each with its target's path in there."""
        self.files: dict[Path, tuple[int, int, int]] = {}
        self.special: list[Path] = []
        self.checkpoints: dict[Path, Checkpoint] = {}
        self._data_files: set[Path] = set()
        if not root.exists():
            raise PassthroughError(f"{root}: no such file or folder")
        if root.is_dir():
            self._walk(root, ())
        elif root.is_file():
            self.files[root] = _identity(root)
        else:
            raise PassthroughError(f"{root}: it is neither a file nor a folder")
        # DCP's metadata comes first, as it tells which files are its data.
        for path in sorted(self.files, key=lambda p: not p.name.endswith(".metadata")):
            if not _NOT_SEARCHED & set(path.relative_to(root).parts):
                self._guarded(self._open, path)
        for index in self._indexes():
            self._guarded(self._shards, index)

    def _guarded(self, action: Callable[..., object], *args: object) -> None:
        try:
            action(*args)
        except (PassthroughError, OSError) as error:
            self._on_error(error)

    def _walk(self, folder: Path, above: tuple[Path, ...]) -> None:
        if real(folder) in above:
            raise PassthroughError(f"{folder}: it links to a folder that contains it")
        self.folders.append(folder)
        for path in sorted(folder.iterdir()):
            target = real(path) if path.is_symlink() else None
            if path.name.endswith(STAGED_SUFFIX):
                continue  # From a conversion that was killed.
            if target and target.is_relative_to(self._real_root):
                self.links[path] = self.root / target.relative_to(self._real_root)
            elif path.is_dir():
                self._guarded(self._walk, path, (*above, real(folder)))
            elif path.is_file():
                self.files[path] = _identity(path)
            else:
                self.special.append(path)

    def _open(self, path: Path) -> None:
        if path in self._data_files:
            return
        if path.suffix.lower() == ".distcp":
            if path != self.root and any(
                other.parent == path.parent and is_dcp_metadata(other)
                for other in self.files
                if other.name.endswith(".metadata")
            ):
                return  # Left by an earlier save, or by a conversion that was killed.
            raise PassthroughError(
                f"{path}: it is one data file of a dcp.save directory. Name the "
                "directory, which has to have its .metadata."
            )
        if checkpoint := recognise(path, required=path == self.root):
            self.checkpoints[path] = checkpoint
            if isinstance(checkpoint, DcpMetadata):
                self._data_files.update(checkpoint.data_files)

    def _indexes(self) -> list[Index]:
        return [item for item in self.checkpoints.values() if isinstance(item, Index)]

    def _shards(self, index: Index) -> list[Shard]:
        shards = []
        for path in index.shards:
            known = self.checkpoints.get(self.links.get(path, path))
            shard = known or recognise(path, required=True)
            with reading(index.path):
                if not isinstance(shard, Shard):
                    raise BadFile(f"the shard {path} holds no weights")
                if shard.old_keys and not known and self.root != index.path:
                    if path not in self.files:
                        raise BadFile(f"the shard {path} is outside {self.root}")
                    self.checkpoints[path] = shard
            shards.append(shard)
        return shards

    def conversions(self) -> dict[Path, Writer]:
        """Check all that can be checked. Return the files to write, indexes last."""
        if isinstance(self.checkpoints.get(self.root), (Index, DcpMetadata)):
            raise PassthroughError(
                f"{self.root}: it has to be converted with the files that it lists. "
                "Name its folder."
            )
        for index in self._indexes():
            shards = self._shards(index)
            if any(shard.old_keys for shard in shards):
                with reading(index.path):
                    index.check_shards(shards)
        writers: dict[Path, Writer] = {}
        for item in sorted(
            self.checkpoints.values(), key=lambda c: isinstance(c, Index)
        ):
            if item.old_keys:
                with reading(item.path):
                    writers.update(item.convert())
        return writers

    def check_unchanged(self, path: Path) -> None:
        if path in self.files and _identity(path) != self.files[path]:
            raise PassthroughError(
                f"{path}: it changed during the conversion. Stop the program that "
                "writes it, and run the same command again."
            )


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))
