"""The JSON files of a model folder that name weights, such as an index of shards."""

import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from .base import (
    BadFile,
    check_merges,
    Checkpoint,
    conflict,
    merging,
    reading,
    Shard,
    show,
    Trail,
)
from .names import clean, has_segment
from .output import Content
from .rules import Rule


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    for key, value in pairs:
        if result[key] is not value and result[key] != value:
            raise conflict(repr(key), repr(key))
    return result


def parse(what: str, data: bytes | str) -> Any:
    try:  # Given bytes, json finds the encoding and skips a BOM.
        return json.loads(data, object_pairs_hook=_unique)
    except ValueError as error:
        raise BadFile(f"its {what} is truncated or not valid JSON ({error})") from None


def strings_in(value: Any, trail: Trail = ()) -> Iterator[tuple[Trail, str]]:
    """Yield each string, with its place or that of its dict."""
    if isinstance(value, str):
        yield trail, value
    elif isinstance(value, (dict, list)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from strings_in(key, trail)
            yield from strings_in(item, (*trail, key))


def segments_in(value: Any) -> list[tuple[Trail, str]]:
    return [(trail, text) for trail, text in strings_in(value) if has_segment(text)]


def renamed_ties(
    metadata: Mapping[str, Any], names: Collection[str], rule: Rule
) -> dict[str, Any]:
    """Tied weights are stored once. Metadata maps each dropped name to the kept one."""
    rename, other = rule.keys(()), rule.other_keys(("metadata",))
    result = {}
    for key, value in metadata.items():
        if isinstance(value, str) and value in names:
            result[rename(key)] = rename(value)
        else:
            result[other(key)] = value
    return result


def changed_ties(
    metadata: Mapping[str, Any], names: Collection[str], rule: Rule
) -> list[str]:
    items = metadata.items()
    return [k for k, v in items if k not in renamed_ties({k: v}, names, rule)]


def check_ties(metadata: Mapping[str, Any], names: Collection[str], rule: Rule) -> None:
    """Refuse two spellings of a tied name, unless they are tied to the same one."""

    def contents(value: Any) -> Any:
        return clean(value) if isinstance(value, str) and value in names else value

    check_merges(metadata.items(), contents, rule.keys(()))


def dumped(content: Any, path: Path) -> Content:
    """Return the JSON that is to replace ``path``, in another size than that has."""
    data = json.dumps(content, indent=2).encode() + b"\n"
    return [data, b"\n"] if len(data) == path.stat().st_size else [data]


class Index(Checkpoint):
    """The file that says which shard holds which key."""

    def __init__(self, path: Path, content: dict[str, Any], rule: Rule) -> None:
        self.path, self._content, self._rule = path, content, rule
        self._map: dict[str, str] = content["weight_map"]
        if not all(isinstance(n, str) and "\0" not in n for n in self._map.values()):
            raise BadFile("its weight_map does not map keys to file names")
        metadata = content.get("metadata")
        self._metadata = metadata if isinstance(metadata, dict) else {}
        self.old_keys, self.places = [], []
        self._rename = rule.keys(())
        for field, old in (
            ("weight_map", [key for key in self._map if self._rename(key) != key]),
            ("metadata", changed_ties(self._metadata, self._map, rule)),
        ):
            if old:
                self.old_keys += old
                self.places += [show((field,))]
        self.shard_names = list(dict.fromkeys(self._map.values()))
        self.left = segments_in(self._converted())

    def _converted(self) -> dict[str, Any]:
        content = dict(self._content)
        content["weight_map"] = {self._rename(k): name for k, name in self._map.items()}
        if self._metadata:
            content["metadata"] = renamed_ties(self._metadata, self._map, self._rule)
        return content

    def check_shards(self, shards: list[Shard]) -> None:
        """Refuse keys that would merge across shards with different contents."""
        keys: list[tuple[str, Shard]] = []
        for shard in shards:
            with reading(shard.path):
                keys += [(key, shard) for key in shard.keys()]
        for (key, shard), *others in merging(keys, self._rename):
            for other_key, other in others:
                if other.contents(other_key) != shard.contents(key):
                    raise conflict(
                        f"{key!r} in {shard.path.name}",
                        f"{other_key!r} in {other.path.name}",
                    )

    def convert(self) -> dict[Path, Content]:
        check_ties(self._metadata, self._map, self._rule)
        return {self.path: dumped(self._converted(), self.path)}


class OtherText(Checkpoint):
    """A file that is left as it is, and is only searched for the segment."""

    def __init__(self, path: Path, content: Any) -> None:
        self.path, self.old_keys, self.left = path, [], segments_in(content)

    def convert(self) -> dict[Path, Content]:
        return {}
