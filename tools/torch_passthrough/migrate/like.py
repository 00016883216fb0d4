"""The rule of ``migrate --like OLD``: spell names as OLD does, place by place."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import PassthroughError
from .base import BadFile, Checkpoint, show, Trail
from .json_files import Index
from .names import clean, clean_pattern, has_segment, own_children, readings, SEGMENT
from .report import describe_left, describe_skipped
from .rules import NAME, Rename, Rule
from .survey import Survey


NOUN = "differently spelled key"
# These wrap a module too. They are in the paths of _metadata, but not in keys.
_LEVELS = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")
Names = dict[Trail, set[str]]
# For the modules that an adapter selects, the fields of its config that do so.
Selections = dict[frozenset[str], Mapping[str, Any]]


def _clean_place(place: Trail) -> Trail:
    return tuple(clean(step) if isinstance(step, str) else step for step in place)


def _clean_word(word: str) -> str:
    return clean(f"{word}.")[:-1] or word


def _as_prefix(path: str) -> str:
    return f"{path}." if path else ""


class _Spelling:
    """How the names in one place are spelled."""

    def __init__(self, names: Collection[str], modules: Collection[str] = ()) -> None:
        self._names = {*names, *modules}
        self.own = own_children({prefix[:-1] for prefix in modules})
        self._kept = {clean(prefix, self.own) for prefix in self.own}
        self.known: dict[str, set[str]] = defaultdict(set)
        """For each clean name, its spellings."""
        for name in names:
            self.known[self.clean(name)].add(name)
        # The file to convert shows how a name was read, or that a child lost its name.
        others = {reading: {name} for name in names for reading in readings(name)}
        self.known = others | self.known
        self.wrappers: dict[tuple[str, ...], int] = {}
        """For the path of each module that has wrappers, their number."""
        self.words: dict[tuple[str, ...], str] = {}
        """For a path whose last word has the segment inside it, that word."""
        self.has_paths = bool(modules)
        self.inside = {
            self.clean(prefix).removesuffix(f"{level}.")
            for prefix in modules
            for level in _LEVELS
            if prefix.endswith(f"{level}.{SEGMENT}.")
        }
        for name in self._names:
            if SEGMENT in name:
                self._add(name)

    def _add(self, name: str) -> None:
        """Note the wrappers on the path to ``name``."""
        path: tuple[str, ...] = ()
        count, prefix = 0, ""
        for word in name.split(".")[:-1]:
            prefix += f"{word}."
            if word == SEGMENT and prefix not in self.own:
                count += 1
                self.wrappers[path] = max(count, self.wrappers.get(path, 0))
            elif word not in _LEVELS:
                path, count = (*path, _clean_word(word)), 0
                if path[-1] != word:
                    self.words[path] = word

    def clean(self, name: str) -> str:
        return clean(name, self.own if name in self._names else self._kept)

    def with_wrappers(
        self, name: str, is_inside: Callable[[str], bool] = lambda _: False
    ) -> str:
        """Spell a clean name. ``is_inside``: are a prefix's wrappers below _LEVELS?"""
        path: tuple[str, ...] = ()
        count, prefix, result = self.wrappers.get(path, 0), "", list[str]()
        for word in name.split("."):
            if not is_inside(prefix):
                result, count = result + [SEGMENT] * count, 0
            prefix += f"{word}."
            if word not in _LEVELS:
                path = (*path, word)
                count, word = self.wrappers.get(path, 0), self.words.get(path, word)
            result.append(word)
        return ".".join(result)

    def spell(self, name: str, otherwise: str) -> str:
        """Return OLD's spelling of ``name``, or ``otherwise`` if OLD lacks it."""
        first, *others = sorted(self.known.get(self.clean(name), [otherwise]))
        if others:
            raise BadFile(
                f"cannot tell whether {name!r} is to be {first!r} or {others[0]!r}, "
                "since --like names both. Name one file for it"
            )
        return first


class _Recorder(Rule):
    """Reads a file of OLD as if to clean it, and notes every name."""

    adds_segments = True

    def __init__(self) -> None:
        super().__init__()
        self.names: Names = defaultdict(set)
        self.selections: Selections = {}
        self.patterns: list[tuple[Trail, str]] = []

    def _note(self, place: Trail, name: str) -> str:
        dict_place = place[:-1] if place[-1:] == ("_metadata",) else place
        self.names[_clean_place(place)].add(name)
        return clean(name, self.own_at(dict_place))

    def has_seen_segment(self) -> bool:
        names = (name for place in self.names.values() for name in place)
        return bool(self.selections or self.patterns or any(map(has_segment, names)))

    def keys(self, place: Trail) -> Rename:
        return functools.partial(self._note, place)

    other_keys = keys

    def paths(self, place: Trail) -> Rename:
        return lambda path: self._note(place, _as_prefix(path))[:-1]

    def settings(self, place: Trail) -> Rename:
        def note(text: str) -> str:
            if NAME.fullmatch(text) or text == SEGMENT:
                self._note(place, f"{text}.")
            elif clean_pattern(text) != text:
                self.patterns.append((place, text))
            return clean_pattern(text)

        return note

    def selection(
        self, fields: Mapping[str, Any], modules: frozenset[str]
    ) -> Mapping[str, Any]:
        new_fields = super().selection(fields, modules)
        if new_fields:
            self.selections[modules] = fields
        return new_fields

    def review(self, found: Checkpoint) -> None:
        self.drop_own_children(found)
        names = set().union(*self.names.values())
        left = [item for item in found.left if item[1] not in names]
        found.left = list(dict.fromkeys([*left, *self.patterns]))


class _Like(Rule):
    """For one file. It notes what the file shares with OLD."""

    noun = NOUN
    adds_segments = True

    def __init__(
        self, old: Path, places: dict[Trail, _Spelling], selections: Selections
    ) -> None:
        super().__init__()
        self._old, self._places, self._selections = old, places, selections
        self._paths: set[str] = set()
        self._wrapped = {p: s for p, s in places.items() if s.wrappers or s.words}
        self._shared: set[Trail] = set()
        self._has_names = False
        self._unplaced: dict[Trail, str] = {}

    def learn(self, place: Trail, paths: Collection[str]) -> None:
        super().learn(place, paths)
        self._paths.update(paths)

    def _spelling_of_dict(self, metadata_place: Trail) -> _Spelling | None:
        """Return the spelling of the dict whose ``_metadata`` is at this place."""
        return self._places.get(_clean_place(metadata_place)[:-1])

    def has_place(self, place: Trail) -> bool:
        return _clean_place(place) in self._places

    def keys(self, place: Trail) -> Rename:
        place = _clean_place(place)
        spelling = self._places.get(place)

        def rename(name: str) -> str:
            self._has_names = True
            if spelling is None:
                if "." in name and any(name in s.known for s in self._wrapped.values()):
                    self._unplaced.setdefault(place, name)
                return name
            known = "".join(spelling.known.get(spelling.clean(name), ()))
            # Keys such as "step" and "_metadata" are in the files of any model.
            if "." in known or (known and not self._wrapped):
                self._shared.add(place)
            is_top = "." not in name and name != "_extra_state"
            if is_top and name in self.scalars:
                return spelling.spell(name, name)
            return spelling.spell(name, spelling.with_wrappers(spelling.clean(name)))

        return rename

    def other_keys(self, place: Trail) -> Rename:
        spelling = self._places.get(_clean_place(place), _Spelling(()))
        return lambda name: spelling.spell(name, name)

    def paths(self, place: Trail) -> Rename:
        if (spelling := self._spelling_of_dict(place)) is None:
            return lambda path: path

        def is_inside(prefix: str) -> bool:
            # Without paths in OLD, take it for checkpoint_wrapper(compile(block)).
            is_assumed = prefix + _LEVELS[0] in self._paths and not spelling.has_paths
            return is_assumed or prefix in spelling.inside

        def rename(path: str) -> str:
            # One path can be a wrapper's module in OLD, and an own child in this file.
            prefix = clean(_as_prefix(path), self.own_at(place[:-1]))
            return spelling.with_wrappers(prefix, is_inside)[:-1]

        return rename

    def wrapper_paths(self, place: Trail, path: str) -> list[str]:
        words, paths = self.paths(place)(path).split("."), []
        spelling = self._spelling_of_dict(place)
        own = spelling.own if spelling else ()
        while words[-1:] == [SEGMENT] and ".".join([*words, ""]) not in own:
            words.pop()
            paths.append(".".join(words))
        return paths[::-1]

    def settings(self, place: Trail) -> Rename:
        rename = self.other_keys(place)
        return lambda text: rename(f"{text}.")[:-1]

    def selection(
        self, fields: Mapping[str, Any], modules: frozenset[str]
    ) -> Mapping[str, Any]:
        """Take the fields of OLD's adapter, if that is on the same modules."""
        if self._selections and modules not in self._selections:
            self._unplaced[("target_modules",)] = str(fields["target_modules"])
        return self._selections.get(modules, {})

    def parts(self, parts: Sequence[str]) -> list[str]:
        words, result = self.keys(())(".".join(parts)).split("."), []
        for part in parts:
            # A part ends at its last word, so a segment goes with the name after it.
            end = 0
            cleaned = list(map(_clean_word, words))
            for word in clean(part).split("."):
                end = cleaned.index(word, end) + 1 if word in cleaned[end:] else end
            result.append(".".join(words[:end]) if end else part)
            del words[:end]
        return result

    def review(self, found: Checkpoint) -> None:
        weights = [p for p in self._wrapped if p[-1:] != ("_metadata",)]
        if self._has_names and self._shared.isdisjoint(weights or self._places):
            raise BadFile(f"it shares no key with {self._old}")
        found.left, found.is_partial = (), found.is_partial or bool(self._unplaced)
        found.notices = [
            f"{name!r} at {show(place)} is left as it is, since {self._old} has no "
            "names in that place"
            for place, name in list(self._unplaced.items())[:20]
        ]


def _path_ends(path: Path) -> Iterator[tuple[str, ...]]:
    """From the best match to the worst. Numbers count steps, ranks or shards."""
    for start in range(len(path.parts)):
        yield path.parts[start:]
        yield tuple(re.sub(r"\d+", "/", part) for part in path.parts[start:])
    yield ()


class Example:
    """The names in each file of OLD."""

    def __init__(self, old: Path) -> None:
        self.old = old
        self.notices: list[str] = []
        """About what has the segment in OLD, and is not restored."""
        self._names: dict[Path, Names] = defaultdict(lambda: defaultdict(set))
        self._by_end: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        self._places: dict[tuple[Path, ...], dict[Trail, _Spelling]] = {}
        recorders: dict[Path, _Recorder] = defaultdict(_Recorder)
        survey = Survey(old, rule_for=recorders.__getitem__)
        for path in survey.searched():
            if (found := survey.inspect(path)) is None:
                continue
            self.notices += describe_left(found, "is not restored")
            # A shard has only some of the keys that its index has.
            sets = survey.shard_sets(found) if isinstance(found, Index) else []
            for file in [path, *(shard for shards in sets for shard in shards)]:
                for place, names in recorders[path].names.items():
                    self._names[file][place] |= names
        self.is_partial = any(recorder.patterns for recorder in recorders.values())
        if not survey.inspected:
            raise PassthroughError(f"{old}: it has no checkpoint to take names from")
        if not any(recorder.has_seen_segment() for recorder in recorders.values()):
            raise PassthroughError(
                f"{old}: it has no old key, so it cannot show where they go. Save one "
                "checkpoint of the compiled model in mode `load`, and name that: "
                "torch-passthrough run --mode load -- COMMAND"
            )
        self._selections: Selections = {}
        for recorder in recorders.values():
            self._selections |= recorder.selections
        self.notices += describe_skipped(survey)
        for path in (path for path in self._names if path.is_relative_to(old)):
            for end in set(_path_ends(path.relative_to(old))):
                self._by_end[end].append(path)

    def rule_for(self, path: Path) -> Rule:
        """Go by the files of OLD whose paths end most like this one's, or by all."""
        matches = filter(None, map(self._by_end.get, _path_ends(path)))
        files = tuple(next(matches, ()))
        if files not in self._places:
            names: Names = defaultdict(set)
            for file in files:
                for place, found in self._names[file].items():
                    names[place] |= found
            self._places[files] = {
                place: _Spelling(found, names.get((*place, "_metadata"), ()))
                for place, found in names.items()
            }
        return _Like(self.old, self._places[files], self._selections)
