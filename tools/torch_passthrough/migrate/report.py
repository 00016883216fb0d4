"""What ``migrate`` says about the files that it found."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from .base import Checkpoint, show
from .names import SEGMENT
from .survey import Survey


_MOST = 20


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _first(places: Sequence[str]) -> str:
    more = f" and {count(len(places) - _MOST, 'more place')}" * (len(places) > _MOST)
    return ", ".join(places[:_MOST]) + more


def describe(checkpoint: Checkpoint, noun: str) -> Iterator[str]:
    """Yield the lines about one file: what changes in it, and what is left."""
    path, keys = checkpoint.path, checkpoint.old_keys
    if keys:
        found = f"{count(len(keys), noun)}, such as {keys[0]!r}"
        yield f"{path}: {found}, in {_first(checkpoint.places)}"
    if checkpoint.note:
        yield f"{path}: {checkpoint.note}"
    for notice in checkpoint.notices:
        yield f"{path}: notice: {notice}"
    yield from describe_left(checkpoint, "is left as it is")


def _quote(text: str | bytes) -> str:
    """A long text, such as a checkpoint in bytes, is shown from its segment on."""
    data = text if isinstance(text, str) else bytes(text).decode("latin-1")
    start = data.index(SEGMENT) if SEGMENT not in data[:200] else 0
    return repr(text[start : start + 200])


def describe_left(checkpoint: Checkpoint, outcome: str) -> Iterator[str]:
    """Yield a notice for each string that is left. Those in one list share a line."""
    path, groups = checkpoint.path, defaultdict(list)
    for trail, text in checkpoint.left:
        groups[tuple(s for s in trail if not isinstance(s, int))].append((trail, text))
    for (trail, text), *others in list(groups.values())[:_MOST]:
        more = f", and {len(others):,} more like it" * bool(others)
        yield f"{path}: notice: {_quote(text)} at {show(trail)} {outcome}{more}"
    if len(groups) > _MOST:
        rest = count(len(groups) - _MOST, "more place")
        yield f"{path}: notice: so are strings at {rest}"


def describe_skipped(survey: Survey) -> Iterator[str]:
    """Yield a line for each path that was not searched or cannot be converted."""
    for path in survey.excluded:
        yield f"{path}: excluded, and left as it is"
    for path in survey.unreadable:
        yield f"{path}: it cannot be read, so the copy does not have it"
    for path in survey.uninspected:
        yield f"{path}: not inspected: it may be a checkpoint, in another format"
    for path in survey.store_objects:
        yield f"{path}: notice: it keeps its keys, since it is a store's object"
    for path in survey.named_with_segment[:_MOST]:
        yield f"{path}: notice: its name has _orig_mod, and names of files never change"
    if len(survey.named_with_segment) > _MOST:
        rest = count(len(survey.named_with_segment) - _MOST, "more name")
        yield f"{survey.root}: notice: so do {rest}"
    yield from (
        f"{path}: notice: it was removed during the run, and is skipped"
        for path in dict.fromkeys(survey.vanished)
    )
