"""The three modes of ``migrate``."""

import contextlib
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from torch_passthrough.errors import PassthroughError
from torch_passthrough.files import copy_access, locked, staged, sync_folder
from torch_passthrough.migrate.base import Checkpoint
from torch_passthrough.migrate.output import copier, write_file
from torch_passthrough.migrate.survey import real, Survey


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _describe(checkpoint: Checkpoint) -> str:
    keys = checkpoint.old_keys
    return f"{checkpoint.path}: {_count(len(keys), 'old key')}, such as {keys[0]!r}"


def _list(survey: Survey) -> list[Checkpoint]:
    """Print the checkpoints that deserve a line. Return those with old keys."""
    for checkpoint in survey.checkpoints.values():
        if checkpoint.old_keys:
            print(_describe(checkpoint))
        elif checkpoint.note:
            print(f"{checkpoint.path}: needs no conversion: {checkpoint.note}")
    return [item for item in survey.checkpoints.values() if item.old_keys]


def check(paths: Sequence[Path], complain: Callable[[Exception], None]) -> int:
    errors: dict[str, Exception] = {}
    old = total = 0

    def record(error: Exception) -> None:
        if errors.setdefault(str(error), error) is error:
            complain(error)

    for path in paths:
        try:
            survey = Survey(path, record)
        except (PassthroughError, OSError) as error:
            record(error)
        else:
            old, total = old + len(_list(survey)), total + len(survey.checkpoints)
    failed = f" {_count(len(errors), 'error')}." if errors else ""
    print(f"Old keys in {old:,} of {_count(total, 'checkpoint file')}.{failed}")
    return 2 if errors else int(old > 0)


@contextlib.contextmanager
def _progress(
    survey: Survey, paths: Iterable[Path]
) -> Iterator[Callable[[int], object]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from tqdm import tqdm

    total = sum(path.stat().st_size for path in paths if path in survey.files)
    with tqdm(total=total, unit="B", unit_scale=True, leave=False) as bar:
        yield bar.update


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def _replacing(target: Path, outcome: str) -> Iterator[Path]:
    """Yield a path to fill, then give it the name ``target`` in one step."""
    temporary = staged(target)
    try:
        _remove(temporary)
        yield temporary
        os.replace(temporary, target)
        sync_folder(target.parent)
    except OSError as error:
        name = str(error.filename or target).replace(str(temporary), str(target))
        raise PassthroughError(
            f"{name}: {error.strerror}. {outcome} Put that right, and run the same "
            "command again."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            _remove(temporary)


def _summarise(survey: Survey, place: str) -> None:
    if converted := _list(survey):
        keys = _count(sum(len(item.old_keys) for item in converted), "key")
        print(f"Converted {keys} in {_count(len(converted), 'file')}, {place}.")
    else:
        copied = "" if place == "in place" else f" Copied it {place}."
        print(f"{survey.root} has no old keys and needs no conversion.{copied}")


def convert(source: Path, destination: Path) -> None:
    if not destination.parent.is_dir():
        raise PassthroughError(f"{destination.parent}: no such folder")
    with locked(destination.parent):
        if os.path.lexists(destination):
            raise PassthroughError(
                f"{destination} already exists. Name a new path, or use --in-place."
            )
        if real(destination).is_relative_to(real(source)):
            raise PassthroughError(f"{destination} is inside {source}. Name another.")
        survey = Survey(source)
        writers = {path: copier(path) for path in survey.files} | survey.conversions()
        for path in survey.special:
            raise PassthroughError(f"{path}: it is a broken link or a special file")
        with (
            _replacing(destination, "Nothing was written.") as top,
            _progress(survey, writers) as progress,
        ):

            def place(path: Path) -> Path:
                return top / path.relative_to(source)

            for folder in survey.folders:
                place(folder).mkdir()
            for path, writer in writers.items():
                write_file(place(path), writer, progress)
                survey.check_unchanged(path)
                if path in survey.files:
                    shutil.copymode(path, place(path))
            for path, target in survey.links.items():
                place(path).symlink_to(os.path.relpath(target, path.parent))
            for folder in survey.folders:
                # Private stays private, but a read-only source gives a usable copy.
                place(folder).chmod(folder.stat().st_mode & 0o7777 | 0o700)
                sync_folder(place(folder))
            if os.path.lexists(destination):
                raise PassthroughError(f"{destination} appeared during the conversion")
    _summarise(survey, f"into {destination}")


def _refuse_shared(survey: Survey, path: Path) -> None:
    """A link to a file is replaced. A link to a folder would be written through."""
    folder, named = real(path.parent), Path(os.path.abspath(path.parent))
    in_hub = any(part.startswith("models--") for part in folder.parts)
    linked = not any(part.startswith("models--") for part in named.parts)
    if in_hub and (linked or folder.name == "blobs"):
        why = "is in a model hub's cache"
    elif path != survey.root and not folder.is_relative_to(real(survey.root)):
        why = f"is reached through a link that leaves {survey.root}"
    else:
        return
    raise PassthroughError(
        f"{path} {why}. Nothing was changed. Convert a copy: migrate SRC DST"
    )


def convert_in_place(source: Path) -> None:
    with locked(source if source.is_dir() else source.parent):
        survey = Survey(source)
        writers = survey.conversions()
        for path in writers:
            _refuse_shared(survey, path)
        outcome = "Every file is whole, but some may not be converted yet."
        with _progress(survey, writers) as progress:
            for path, writer in writers.items():
                with _replacing(path, outcome) as temporary:
                    write_file(temporary, writer, progress)
                    survey.check_unchanged(path)
                    if path.exists():
                        copy_access(path, temporary)
    _summarise(survey, "in place")
