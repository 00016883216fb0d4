"""The three modes of ``migrate``. Each holds one checkpoint in memory at a time."""

import contextlib
import functools
import itertools
import os
import shutil
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from tqdm import tqdm

from ..errors import PassthroughError
from ..files import discard, leftovers, short_name, sync_folder
from .adapter_config import AdapterConfig, WEIGHTS
from .base import Checkpoint, reading
from .dcp import DcpMetadata
from .formats import recognise
from .json_files import Index
from .like import Example, NOUN
from .output import Progress, write_file
from .replacing import (
    check_unchanged,
    identity,
    keep_access,
    publishing,
    set_times,
    taking_turns,
)
from .report import count, describe, describe_skipped
from .rules import Rule
from .survey import followed, holds_weights, Survey


def _rules(like: Path | None) -> tuple[Callable[[Path], Rule], list[Path]]:
    """The rule for each file, and ``like`` if some of its names cannot be restored."""
    if like is None:
        return lambda path: Rule(), []
    example = Example(like)
    for line in example.notices:
        print(line)
    return example.rule_for, [like] * example.is_partial


def check(
    paths: Sequence[Path],
    complain: Callable[[Exception], None],
    exclude: Sequence[str] = (),
    like: Path | None = None,
) -> int:
    """List the files that have old keys, and return the exit status.

    It changes nothing, and goes on after an error, which it passes to ``complain``.
    """
    rule_for, unsure = _rules(like)
    errors: set[str] = set()
    old = total = 0

    def record(error: Exception) -> None:
        if str(error) not in errors:
            errors.add(str(error))
            complain(error)

    for root in paths:
        try:
            survey = Survey(root, record, exclude, rule_for=rule_for)
            for path in survey.searched():
                with survey.guarded(path):
                    if found := survey.inspect(path):
                        old += bool(found.old_keys)
                        unsure += [path] * bool(found.left or found.is_partial)
                        for line in describe(found, rule_for(path).noun):
                            print(line)
            total += survey.inspected
            unsure += survey.unsure
            for line in describe_skipped(survey):
                print(line)
            survey.check_inspected()
        except (PassthroughError, OSError) as error:
            record(error)
    failed = f" {count(len(errors), 'error')}." if errors else ""
    nouns = f"{(Rule.noun if like is None else NOUN).capitalize()}s"
    if unsure:
        failed += f" Names may be left in {count(len(unsure), 'file')}, named above."
    print(f"{nouns} in {old:,} of {count(total, 'checkpoint file')}.{failed}")
    return 2 if errors else int(bool(old or unsure))


def _rank(found: Checkpoint) -> int:
    """Order the files so that a conversion which was killed can be run again.

    An adapter's config needs the old names of its weights, so it comes before them.
    An index comes after its shards.
    """
    if isinstance(found, AdapterConfig):
        return 0
    return 2 if isinstance(found, Index) else 1


class _Plan:
    """The files to convert. Making it checks all that can be checked beforehand."""

    def __init__(self, survey: Survey, keep_last: bool = True) -> None:
        self.survey, self._keep_last = survey, keep_last
        self.keys: dict[Path, int] = {}
        """For each file that is to be converted, how many keys change."""
        self.ranks: dict[Path, int] = {}
        """Where each of them comes in the order. See :func:`_rank`."""
        self._noun = survey.rule_for(survey.root).noun
        self.lines: list[str] = []
        self.partly_converted: list[Path] = []
        self._last: dict[tuple[Path, tuple[int, ...]], Checkpoint] = {}
        for folder, paths in itertools.groupby(survey.searched(), lambda p: p.parent):
            with taking_turns(folder):
                for path in paths:
                    with survey.guarded(path):
                        self._add(path)
        survey.check_inspected()
        self.partly_converted += survey.unsure

    def _add(self, path: Path) -> None:
        before = identity(path)
        if (found := self.survey.inspect(path)) is None:
            return
        if path == self.survey.root and isinstance(found, (Index, DcpMetadata)):
            raise PassthroughError(
                f"{path}: it has to be converted with the files that it lists. "
                "Name its folder."
            )
        self.lines += describe(found, self._noun)
        if found.left or found.is_partial:
            self.partly_converted.append(path)
        with reading(path):
            if isinstance(found, Index):
                for names in self.survey.shard_sets(found):
                    shards = [self.survey.open_shard(found, name) for name in names]
                    if any(shard.old_keys for shard in shards):
                        found.check_shards(shards)
            if found.old_keys:
                found.convert()
                self.keys[path] = len(found.old_keys)
                self.ranks[path] = _rank(found)
                if self._keep_last:  # A single file is then read only once.
                    self._last = {(path, before): found}

    def reopen(self, path: Path, now: tuple[int, ...]) -> Checkpoint | None:
        """The file, if it has to be converted. Another run may have done that."""
        if path not in self.ranks:
            return None
        found = self._last.get((path, now)) or self.survey.open(path)
        return found if found and found.old_keys else None

    def summarise(self, place: str, otherwise: str = "") -> None:
        """Print what was found, and then what was done, or else ``otherwise``."""
        for path in self.survey.vanished:
            self.keys.pop(path, None)
        if self.keys:
            keys = count(sum(self.keys.values()), "key")
            last = f"Converted {keys} in {count(len(self.keys), 'file')}, {place}."
        elif self.ranks:
            last = f"Nothing was left to convert in {self.survey.root}."
        else:
            end = "to convert" if self.partly_converted else "and needs no conversion"
            last = f"{self.survey.root} has no {self._noun}s {end}.{otherwise}"
        print(*self.lines, *describe_skipped(self.survey), last, sep="\n")


def _status(plans: list[_Plan], others: list[Path]) -> int:
    """Return 1, and say why, if an old name may be left after these conversions."""
    if paths := [path for plan in plans for path in plan.partly_converted] + others:
        print(
            f"Only partly converted: {count(len(paths), 'file')}, such as {paths[0]}. "
            "The lines above say what was left. Put that right, or use --exclude."
        )
    return int(bool(paths))


@contextlib.contextmanager
def _progress(paths: Iterable[Path]) -> Iterator[Progress]:
    total = 0
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        yield bar.update


def _copy_tree(plan: _Plan, top: Path, progress: Progress) -> None:
    """Write the converted copy of the plan's file or folder to ``top``."""
    survey = plan.survey
    copies: dict[object, Path] = {}  # For a file with several names, its first copy.

    def link(source: object, target: Path) -> bool:
        """Give an earlier copy one more name, if there is one and the disk allows."""
        with contextlib.suppress(KeyError, OSError):
            os.link(copies[source], target)
            return True
        return False

    def place(path: Path) -> Path:
        return top / path.relative_to(survey.root)

    def copy(path: Path, searched: bool) -> None:
        before, info = identity(path), path.stat()
        with reading(path):
            found = plan.reopen(path, before)
            contents = found.convert() if found else {}
            if info.st_nlink > 1 and not path.is_symlink() and len(contents) < 2:
                source = _conversion_of(info, found)
                if link(source, place(path)):
                    progress(info.st_size)
                    return
                copies[source] = place(path)
            for target, content in contents.items():
                write_file(place(target), content, progress)
        if not contents:
            with open(shutil.copyfile(path, place(path)), "r+b") as file:
                os.fsync(file.fileno())
            progress(info.st_size)
        written.update(contents)
        for target in contents or [path]:
            shutil.copystat(path, place(target))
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
        except (OSError, PassthroughError):
            if os.path.lexists(path) or path == survey.root:
                raise
            place(path).unlink(missing_ok=True)  # A running job removed its file.
            if holds_weights(path) or path in plan.keys:
                survey.vanished.append(path)
    for path, target in survey.links.items():
        if not path.is_symlink():
            continue  # A running job removed it.
        if target is None:
            target = Path(os.readlink(path))
        elif target.is_relative_to(survey.root):
            target = Path(os.path.relpath(target, path.parent))
        place(path).symlink_to(target)
        set_times(place(path), path.lstat())
    for folder in reversed(survey.folders[1:]):
        if not folder.exists():  # A part of a checkpoint would be found by a resume.
            shutil.rmtree(place(folder))
            survey.vanished.append(folder)
    for folder in filter(Path.exists, survey.folders):
        # Private stays private, but a read-only source gives a usable copy.
        shutil.copystat(folder, place(folder))
        place(folder).chmod(folder.stat().st_mode & 0o7777 | 0o700)
        sync_folder(place(folder))


def convert(
    source: Path,
    destination: Path,
    exclude: Sequence[str] = (),
    like: Path | None = None,
) -> int:
    """Write a converted copy, which appears whole or not at all. Return the status."""

    def refuse_if_taken() -> None:
        if os.path.lexists(destination):
            raise PassthroughError(
                f"{destination} already exists. Name a new path, or use --in-place."
            )

    if not destination.parent.is_dir():
        raise PassthroughError(f"{destination.parent}: no such folder")
    refuse_if_taken()
    rule_for, unsure = _rules(like)
    survey = Survey(source, exclude=exclude, for_copy=True, rule_for=rule_for)
    if destination.resolve().is_relative_to(source.resolve()):
        raise PassthroughError(f"{destination} is inside {source}. Name another.")
    for path in survey.special:
        raise PassthroughError(f"{path}: it is a special file. Use --exclude.")
    plan = _Plan(survey)
    with taking_turns(destination), _progress(survey.files) as progress:
        for path in leftovers(destination.parent)[short_name(destination.name)]:
            discard(path)
        with publishing(destination, "Nothing was written.") as top:
            refuse_if_taken()
            _copy_tree(plan, top, progress)
            refuse_if_taken()
    plan.summarise(f"into {destination}", f" Copied it into {destination}.")
    return _status([plan], unsure)


def _entry(path: Path) -> Path:
    """Return the real place of ``path`` itself, even if it is a link."""
    return path.parent.resolve() / path.name


def _refuse_outside(surveys: list[Survey], path: Path) -> None:
    """A link to a file is replaced. A link to a folder would be written through."""
    folders = (survey for survey in surveys if survey.root.is_dir())
    if not any(survey.owns(_entry(path)) for survey in folders):
        raise PassthroughError(
            f"{path} is reached through a link that leaves the folders that you named. "
            "Nothing was changed. Convert a copy: migrate SRC DST"
        )


def _describers(
    rule_for: Callable[[Path], Rule], folder: Path
) -> dict[str, list[Path]]:
    """For the name of a file in ``folder``, the JSON files that have its old names."""
    result = defaultdict(list)
    for path in folder.glob("*.json"):
        with contextlib.suppress(OSError, PassthroughError):  # It was not named.
            found = recognise(path, False, rule_for(path))
            if isinstance(found, (AdapterConfig, Index)) and found.old_keys:
                for name in found.shard_names if isinstance(found, Index) else WEIGHTS:
                    result[name].append(path)
    return result


def _refuse_alone(path: Path, describers: list[Path], planned: set[Path]) -> None:
    """Refuse a file whose index or config would no longer fit it."""
    for other in describers:
        if _entry(other) not in planned:
            raise PassthroughError(
                f"{path}: it has to be converted with {other.name}, which has its "
                "names. Nothing was changed. Name its folder."
            )


def _content(info: os.stat_result) -> tuple[int, ...]:
    """Unlike ``identity``, this stays when one of a file's hard links is replaced."""
    return info.st_dev, info.st_ino, info.st_size, info.st_mtime_ns


def _conversion_of(info: os.stat_result, found: Checkpoint | None) -> object:
    """Return a value that is equal for two names only if they are to stay one file."""
    return _content(info), hash(tuple(found.old_keys if found else ()))


class _InPlace:
    """Replaces files. The hard links to one become links to its conversion."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._leftovers = progress, functools.cache(leftovers)
        self._converted: dict[object, tuple[Path, tuple[int, ...]]] = {}
        self.links_left: dict[tuple[int, ...], tuple[Path, int]] = {}

    def _link(self, source: object, temporary: Path) -> bool:
        """False if there is no conversion to link to, or a job has saved over it."""
        if source not in self._converted:
            return False
        converted, content = self._converted[source]
        with contextlib.suppress(FileNotFoundError):
            os.link(converted, temporary)
            if _content(temporary.stat()) == content:
                return True
            temporary.unlink()
        return False

    def replace(self, plan: _Plan, path: Path) -> None:
        """Convert one file, unless that has been done since the plan was made."""
        outcome = "Every file is whole, but some may not be converted yet."
        before, info, own = identity(path), path.stat(), path.lstat()
        folder, folder_info = path.parent.resolve(), path.parent.stat()
        with reading(path):
            if (found := plan.reopen(path, before)) is None:
                del plan.keys[path]
                return
            contents = found.convert()
        # A symbolic link becomes a file of its own.
        source = _conversion_of(own, found)
        for target, content in contents.items():
            try:
                for killed in self._leftovers(folder).pop(short_name(target.name), []):
                    discard(killed)
                with publishing(target, outcome) as new, reading(path):
                    set_times(folder, folder_info)  # At once, in case of a kill.
                    if len(contents) > 1 or not self._link(source, new):
                        write_file(new, content, self._progress)
                        keep_access(path, new)
                        set_times(new, info)
                    written = _content(new.stat())
                    check_unchanged(path, before)
            finally:
                set_times(folder, folder_info)
        if own.st_nlink > 1 and not stat.S_ISLNK(own.st_mode):
            self._converted[source] = path, written
        first, _ = self.links_left.get(_content(own), (path, 0))
        self.links_left[_content(own)] = first, own.st_nlink - 1


def convert_in_place(
    source: Path, *others: Path, exclude: Sequence[str] = (), like: Path | None = None
) -> int:
    """Replace each file that has old keys, in one step. Return the exit status."""
    rule_for, unsure = _rules(like)
    roots = map(followed, (source, *others))
    surveys = [Survey(root, exclude=exclude, rule_for=rule_for) for root in roots]
    plans = [_Plan(survey, keep_last=not others) for survey in surveys]
    work = [(plan, path) for plan in plans for path in plan.ranks]
    # A link comes after the files. If its target was among them, it stays a link.
    work.sort(key=lambda item: (item[0].ranks[item[1]], item[1].is_symlink()))
    planned = {_entry(path) for _, path in work}
    describers = functools.cache(functools.partial(_describers, rule_for))
    for plan, path in work:
        if path == plan.survey.root:
            _refuse_alone(path, describers(path.parent)[path.name], planned)
        else:
            _refuse_outside(surveys, path)
    with _progress(path for _, path in work) as progress:
        files = _InPlace(progress)
        for plan, path in work:
            try:
                with taking_turns(path.parent):
                    files.replace(plan, path)
            except (OSError, PassthroughError):
                if os.path.lexists(path):
                    raise
                plan.survey.vanished.append(path)
    for path, outside in files.links_left.values():
        if outside:
            links = count(outside, "hard link")
            print(f"{path}: notice: {links} to it elsewhere kept the old keys")
    for plan in plans:
        plan.summarise("in place")
    if like is None and any(plan.keys for plan in plans):
        print(
            "Each _orig_mod that was removed is assumed to be from torch.compile. If "
            "your model has a child of that name, save its state_dict() as OLD, and "
            "undo this with: torch-passthrough migrate --like OLD --in-place PATH"
        )
    return _status(plans, unsure)
