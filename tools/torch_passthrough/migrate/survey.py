"""Everything under a path: folders, links, checkpoints and other files."""

import fnmatch
import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import PassthroughError
from ..files import STAGED_SUFFIX
from .base import BadFile, Checkpoint, reading, Shard
from .formats import recognise
from .json_files import Index, OtherText
from .names import has_segment
from .other_files import has_our_name, may_hold_old_names
from .rules import Rule
from .stores import is_store_object


# Version control, package managers and a hub's cache keep their own files here.
_NOT_SEARCHED = {".git", ".hg", ".dvc", "site-packages", "__pycache__", ".no_exist"}
_UNSHARDED = ("*model.safetensors", "*pytorch_model.bin")


def _stop(error: Exception) -> None:
    raise error


def _is_readable(path: Path) -> bool:
    return os.access(path, os.R_OK | (os.X_OK if path.is_dir() else 0))


def followed(path: Path) -> Path:
    """Return the file that a named link stands for, if that is in the same folder."""
    if not (path.is_symlink() and path.is_file()) or is_store_object(path):
        return path
    target = path.resolve()
    if target.parent != path.parent.resolve() or is_store_object(target):
        return path
    return path.with_name(target.name)


def holds_weights(path: Path) -> bool:
    return has_our_name(path) or path.suffix == ".distcp"


class Survey:
    """Paths only. A checkpoint is opened when it is needed, and is not kept."""

    def __init__(
        self,
        root: Path,
        on_error: Callable[[Exception], None] = _stop,
        exclude: Sequence[str] = (),
        for_copy: bool = False,
        rule_for: Callable[[Path], Rule] = lambda path: Rule(),
    ) -> None:
        if not root.exists():
            raise PassthroughError(f"{root}: no such file or folder")
        self.root, self._real_root = root, root.resolve()
        self._on_error, self._exclude, self._for_copy = on_error, exclude, for_copy
        self.rule_for = rule_for
        self.folders: list[Path] = []
        self.links: dict[Path, Path | None] = {}
        """Links that stay links, with their targets. None is broken."""
        self.files: dict[Path, bool] = {}
        """For each file, whether it is searched for keys."""
        self.special: list[Path] = []
        self.excluded: list[Path] = []
        self.unreadable: list[Path] = []
        """These are not searched, and are left out of a copy."""
        self.uninspected: list[Path] = []
        self.named_with_segment: list[Path] = []
        self.store_objects: list[Path] = []
        """Those that may have old keys. They are never rewritten."""
        self.vanished: list[Path] = []
        """Checkpoints that a running job removed."""
        self.inspected = 0
        self._has_metadata = functools.cache(lambda f: any(f.glob("*.metadata")))
        self._links_to: dict[Path, list[Path]] = defaultdict(list)
        self._is_object = functools.cache(is_store_object)
        if root.is_dir():
            self._walk(root, (), searched=True)
        elif root.is_file():
            self.files[root] = not self._excludes(root)
        else:
            raise PassthroughError(f"{root}: it is neither a file nor a folder")

    @property
    def unsure(self) -> list[Path]:
        """The paths that may keep an old name, though no checkpoint of ours says so."""
        return self.uninspected + self.named_with_segment + self.store_objects

    @contextmanager
    def guarded(self, path: Path) -> Iterator[None]:
        """Report a refusal of ``path``, unless a running job has just removed that."""
        try:
            yield
        except (PassthroughError, OSError) as error:
            if not os.path.lexists(path) and not (self._for_copy and path == self.root):
                if holds_weights(path) or path == self.root or path in self.folders:
                    self.vanished.append(path)
            elif path == self.root:
                self._on_error(error)
            else:
                hint = "To leave it as it is and go on, use --exclude."
                self._on_error(PassthroughError(f"{str(error).rstrip('.')}. {hint}"))

    def owns(self, target: Path) -> bool:
        """Whether a resolved path is inside the root, and is ours to change."""
        if not target.is_relative_to(self._real_root):
            return False
        parts = target.relative_to(self._real_root).parts
        return _NOT_SEARCHED.isdisjoint(parts) and not self._is_object(target)

    def _excludes(self, path: Path) -> bool:
        names = (path.name, path.relative_to(self.root).as_posix(), path.as_posix())
        if any(fnmatch.fnmatch(n, glob) for glob in self._exclude for n in names):
            self.excluded.append(path)
            return True
        return False

    def _is_excluded(self, path: Path) -> bool:
        return not {path, *path.parents}.isdisjoint(self.excluded)

    def _walk(self, folder: Path, above: tuple[Path, ...], searched: bool) -> None:
        resolved = folder.resolve()
        if resolved in above:
            raise PassthroughError(f"{folder}: it links to a folder that contains it")
        self.folders.append(folder)
        if searched and (folder / ".snapshot_metadata").exists():  # A torchsnapshot.
            self.uninspected.append(folder)
            searched = False
        for path in sorted(folder.iterdir()):
            if path.name.endswith(STAGED_SUFFIX):
                continue  # Another conversion's, which may have been killed.
            # macOS keeps the attributes of model.pt in ._model.pt.
            skipped = path.name in _NOT_SEARCHED or path.name.startswith("._")
            with self.guarded(path):
                search = searched and not skipped and not self._excludes(path)
                if search and has_segment(path.name):
                    self.named_with_segment.append(path)
                if search or self._for_copy:
                    self._add(path, (*above, resolved), search)

    def _add(self, path: Path, above: tuple[Path, ...], searched: bool) -> None:
        """Sort one entry. A link that may not be followed counts as a file itself."""
        if path.is_symlink():
            if not path.exists():
                if searched and holds_weights(path):
                    raise PassthroughError(f"{path}: it is a broken link")
                self.links[path] = None
                return
            target = path.resolve()
            inside = target.is_relative_to(self._real_root)
            is_left_alone = not searched or self._is_object(path)
            if self.owns(target) or (inside and is_left_alone):
                self.links[path] = own = self.root / target.relative_to(self._real_root)
                self._links_to[own] += [path] * (not is_left_alone)
                return
            if path.is_dir() and self._is_excluded(path):
                self.links[path] = target
                return
        if not searched and path.exists() and not _is_readable(path):
            self.unreadable.append(path)
        elif path.is_dir():
            self._walk(path, above, searched)
        elif path.is_file():
            self.files[path] = searched
        elif searched and path.exists():
            self.special.append(path)

    def searched(self) -> list[Path]:
        return [path for path, searched in self.files.items() if searched]

    def open(self, path: Path) -> Checkpoint | None:
        """Return the file as a checkpoint, or None if it is no checkpoint."""
        if path.suffix.lower() == ".distcp":
            if path == self.root or not self._has_metadata(path.parent):
                raise PassthroughError(
                    f"{path}: it is one data file of a dcp.save directory. Name the "
                    "directory, which has to have its .metadata."
                )
            return None
        links = self._links_to.get(path, [])
        weights = any(has_our_name(link) and link.suffix != ".json" for link in links)
        found = recognise(path, weights or path == self.root, self.rule_for(path))
        if isinstance(found, Index) and not self.shard_sets(found):
            found = OtherText(path, dict.fromkeys(found.old_keys[:1]))
            found.note = "this index is stale, as none of its shards is there"
        return found

    def inspect(self, path: Path) -> Checkpoint | None:
        """Open a file for the first time: count it, and check what it points to."""
        if self._is_object(path) and not (self._for_copy and path == self.root):
            if self._may_have_old_keys(path):
                self.store_objects.append(path)
            return None
        found = self.open(path)
        if found is None or isinstance(found, OtherText):
            if not found and path.suffix != ".distcp" and may_hold_old_names(path):
                self.uninspected.append(path)
            return found
        self.inspected += 1
        if isinstance(found, Index):
            for shard in itertools.chain(*self.shard_sets(found)):
                # A searched file with one of our names has a turn of its own.
                if not (self.files.get(shard) and has_our_name(shard)):
                    self.open_shard(found, shard)
        return found

    def _may_have_old_keys(self, path: Path) -> bool:
        """For a store's object, which lacks the neighbours that its format may need."""
        with suppress(PassthroughError):
            if found := recognise(path, False, self.rule_for(path)):
                return bool(found.old_keys)
        return may_hold_old_names(path)

    def check_inspected(self) -> None:
        """Refuse to call a folder clean if all of its checkpoints are unreadable."""
        if self.uninspected and not self.inspected:
            raise PassthroughError(
                f"{self.root}: nothing in it could be inspected. These are in formats "
                f"that migrate does not read: {', '.join(map(str, self.uninspected))}"
            )

    def shard_sets(self, index: Index) -> list[list[Path]]:
        """Return the index's shards, beside it and beside each link to it."""
        names = [*self._links_to.get(index.path, []), index.path]
        sets = []
        for folder in (name.parent for name in names):
            shards = [folder / name for name in index.shard_names]
            missing = [shard for shard in shards if not shard.is_file()]
            # A hub fetches only the files that are used, and a new save may not shard.
            if missing == shards and (
                self._is_object(index.path.resolve())
                or any(any(folder.glob(name)) for name in _UNSHARDED)
            ):
                continue
            if missing:
                with reading(index.path):
                    raise BadFile(f"the shard {missing[0]} is missing")
            sets.append(shards)
        return sets

    def open_shard(self, index: Index, path: Path) -> Shard:
        """Open a shard. Refuse if it has old keys, and would not be converted."""
        shard = recognise(path, True, self.rule_for(path))
        with reading(index.path):
            if not isinstance(shard, Shard):
                raise BadFile(f"the shard {path} holds no weights")
            stored = self.links.get(path) or path
            is_converted = self.files.get(stored) or self.root == index.path
            if shard.old_keys and self._is_object(stored):
                raise BadFile(f"the shard {path} is a store's object")
            if shard.old_keys and not is_converted:
                if self._is_excluded(stored):
                    raise BadFile(f"the shard {path} is excluded")
                raise BadFile(f"the shard {path} is outside {self.root}")
        return shard
