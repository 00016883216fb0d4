"""The three modes of ``migrate``. Each holds one checkpoint in memory at a time."""

import contextlib
import itertools
import os
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from torch_passthrough.errors import PassthroughError
from torch_passthrough.files import sync_folder
from torch_passthrough.migrate.base import Checkpoint, reading
from torch_passthrough.migrate.dcp import DcpMetadata
from torch_passthrough.migrate.json_files import Index
from torch_passthrough.migrate.output import copier, Output, write_file, Writer
from torch_passthrough.migrate.replacing import (
    check_unchanged,
    identity,
    keep_access,
    replacing,
    set_times,
    taking_turns,
)
from torch_passthrough.migrate.report import count, describe, describe_skipped
from torch_passthrough.migrate.survey import holds_weights, in_hub_cache, Survey


Progress = Callable[[int], object]


def check(
    paths: Sequence[Path],
    complain: Callable[[Exception], None],
    exclude: Sequence[str] = (),
) -> int:
    errors: set[str] = set()
    old = total = 0

    def record(error: Exception) -> None:
        if str(error) not in errors:
            errors.add(str(error))
            complain(error)

    for root in paths:
        try:
            survey = Survey(root, record, exclude)
            for path in survey.searched():
                with survey.guarded(path):
                    if found := survey.inspect(path):
                        old += bool(found.old_keys)
                        for line in describe(found):
                            print(line)
            total += survey.inspected
            for line in describe_skipped(survey):
                print(line)
            survey.check_inspected()
        except (PassthroughError, OSError) as error:
            record(error)
    failed = f" {count(len(errors), 'error')}." if errors else ""
    print(f"Old keys in {old:,} of {count(total, 'checkpoint file')}.{failed}")
    return 2 if errors else int(old > 0)


class _Plan:
    """The files to convert. Making it checks all that can be checked beforehand."""

    def __init__(self, survey: Survey, keep_last: bool = True) -> None:
        self.survey, self.keys, self._keep_last = survey, 0, keep_last
        self.lines: list[str] = []
        self.partly_converted: list[Path] = []
        self._last: dict[tuple[Path, tuple[int, ...]], Checkpoint] = {}
        self._old: dict[Path, bool] = {}
        for folder, paths in itertools.groupby(survey.searched(), lambda p: p.parent):
            with taking_turns(folder):
                for path in paths:
                    with survey.guarded(path):
                        self._add(path)
        survey.check_inspected()
        self.lines += describe_skipped(survey)
        self.paths = sorted(self._old, key=self._old.__getitem__)  # Indexes last.

    def _add(self, path: Path) -> None:
        before = identity(path)
        if (found := self.survey.inspect(path)) is None:
            return
        if path == self.survey.root and isinstance(found, (Index, DcpMetadata)):
            raise PassthroughError(
                f"{path}: it has to be converted with the files that it lists. "
                "Name its folder."
            )
        self.lines += describe(found)
        with reading(path):
            if isinstance(found, Index):
                for names in self.survey.shard_sets(found):
                    shards = [self.survey.open_shard(found, name) for name in names]
                    if any(shard.old_keys for shard in shards):
                        found.check_shards(shards)
            if found.old_keys:
                found.convert()
                self.keys += len(found.old_keys)
                if found.left or found.has_unread_part:
                    self.partly_converted.append(path)
                self._old[path] = isinstance(found, Index)
                if self._keep_last:  # A single file is then read only once.
                    self._last = {(path, before): found}

    def writers(self, path: Path, now: tuple[int, ...]) -> dict[Path, Writer]:
        """What to write for ``path``. Another run may have converted it meanwhile."""
        if path not in self._old:
            return {}
        found = self._last.get((path, now)) or self.survey.open(path)
        with reading(path):
            return found.convert() if found and found.old_keys else {}

    def summarise(self, place: str, otherwise: str = "") -> None:
        if self.paths:
            files = count(len(self.paths), "file")
            last = f"Converted {count(self.keys, 'key')} in {files}, {place}."
        else:
            last = f"{self.survey.root} has no old keys and needs no conversion."
        print(*self.lines, last + otherwise * (not self.paths), sep="\n")


def _say_if_partly_converted(plans: list[_Plan]) -> None:
    if paths := [path for plan in plans for path in plan.partly_converted]:
        print(
            f"Only partly converted: {count(len(paths), 'file')}, such as {paths[0]}. "
            "The lines above say what was left. Check that it loads."
        )


@contextlib.contextmanager
def _progress(paths: Iterable[Path]) -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from tqdm import tqdm

    total = sum(path.stat().st_size for path in paths)
    with tqdm(total=total, unit="B", unit_scale=True, leave=False) as bar:
        yield bar.update


def _copy_tree(plan: _Plan, top: Path, progress: Progress) -> None:
    survey = plan.survey

    def place(path: Path) -> Path:
        return top / path.relative_to(survey.root)

    def copy(path: Path, searched: bool) -> None:
        before, info = identity(path), path.stat()
        writers = plan.writers(path, before) or {path: copier(path)}
        for target, writer in writers.items():
            written.add(target)
            with reading(path):
                write_file(place(target), writer, progress)
            shutil.copymode(path, place(target))
            set_times(place(target), info)
        if searched:
            check_unchanged(path, before)

    for folder in survey.folders:
        place(folder).mkdir(0o700)
    written: set[Path] = set()
    for path, searched in survey.files.items():
        if path in written:
            continue  # A killed conversion left the data file that was just added.
        try:
            copy(path, searched)
        except FileNotFoundError:
            if os.path.lexists(path) or holds_weights(path) or path in plan.paths:
                raise
            place(path).unlink(missing_ok=True)  # A running job removed its file.
    for path, target in survey.links.items():
        if target is None:
            target = Path(os.readlink(path))
        elif target.is_relative_to(survey.root):
            target = Path(os.path.relpath(target, path.parent))
        place(path).symlink_to(target)
        set_times(place(path), path.lstat())
    for folder in filter(Path.exists, survey.folders):
        # Private stays private, but a read-only source gives a usable copy.
        place(folder).chmod(folder.stat().st_mode & 0o7777 | 0o700)
        set_times(place(folder), folder.stat())
        sync_folder(place(folder))


def convert(source: Path, destination: Path, exclude: Sequence[str] = ()) -> None:
    def refuse_if_taken() -> None:
        if os.path.lexists(destination):
            raise PassthroughError(
                f"{destination} already exists. Name a new path, or use --in-place."
            )

    if not destination.parent.is_dir():
        raise PassthroughError(f"{destination.parent}: no such folder")
    refuse_if_taken()
    survey = Survey(source, exclude=exclude, for_copy=True)
    if destination.resolve().is_relative_to(source.resolve()):
        raise PassthroughError(f"{destination} is inside {source}. Name another.")
    for path in survey.special:
        raise PassthroughError(f"{path}: it is a special file. Use --exclude.")
    plan = _Plan(survey)
    with taking_turns(destination), _progress(survey.files) as progress:
        with replacing(destination, "Nothing was written.") as top:
            refuse_if_taken()
            _copy_tree(plan, top, progress)
            refuse_if_taken()
    sync_folder(destination.parent)
    plan.summarise(f"into {destination}", f" Copied it into {destination}.")
    _say_if_partly_converted([plan])


def _refuse_shared(survey: Survey, path: Path) -> None:
    """A link to a file is replaced. A link to a folder would be written through."""
    folder, named = path.parent.resolve(), Path(os.path.abspath(path.parent))
    if in_hub_cache(folder) and (not in_hub_cache(named) or folder.name == "blobs"):
        why = "is in a model hub's cache"
    elif path != survey.root and not survey.owns(folder):
        why = f"is reached through a link that leaves {survey.root}"
    else:
        return
    raise PassthroughError(
        f"{path} {why}. Nothing was changed. Convert a copy: migrate SRC DST"
    )


def _replace_file(
    plan: _Plan, path: Path, progress: Progress, converted: Path | None
) -> None:
    """``converted`` was a hard link to the same file, and is to be one again."""
    outcome = "Every file is whole, but some may not be converted yet."
    before, info = identity(path), path.stat()
    folder, folder_info = path.parent.resolve(), path.parent.stat()

    writers = plan.writers(path, before)
    for target, writer in writers.items():

        def write(output: Output, writer: Writer = writer) -> None:
            set_times(folder, folder_info)  # At once, in case this run is killed.
            writer(output)

        try:
            with replacing(target, outcome) as temporary, reading(path):
                if converted and len(writers) == 1:
                    os.link(converted, temporary)
                else:
                    write_file(temporary, write, progress)
                    keep_access(path, temporary)
                    set_times(temporary, info)
                check_unchanged(path, before)
        finally:
            set_times(folder, folder_info)
        sync_folder(folder)


def convert_in_place(source: Path, *others: Path, exclude: Sequence[str] = ()) -> None:
    plans = [_Plan(Survey(p, exclude=exclude), not others) for p in (source, *others)]
    work = [(plan, path) for plan in plans for path in plan.paths]
    for plan, path in work:
        _refuse_shared(plan.survey, path)
    # Hard links are names of one file. A symbolic link becomes a file of its own.
    names: dict[tuple[int, int], list[Path]] = defaultdict(list)
    files = {path: path.lstat() for _, path in work}
    with _progress(files) as progress:
        for plan, path in work:
            earlier = names[files[path].st_dev, files[path].st_ino]
            is_linked = bool(earlier) and files[path].st_nlink > 1
            with taking_turns(path.parent):
                _replace_file(plan, path, progress, earlier[0] if is_linked else None)
            earlier.append(path)
    for path, *same in names.values():
        if (outside := files[path].st_nlink - len({path, *same})) > 0:
            links = count(outside, "hard link")
            print(f"{path}: notice: {links} to it elsewhere kept the old keys")
    for plan in plans:
        plan.summarise("in place")
    _say_if_partly_converted(plans)
