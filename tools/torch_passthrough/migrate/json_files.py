"""The JSON files of a model folder that name weights: an index, a PEFT config."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch_passthrough.migrate.base import (
    BadFile,
    check_merges,
    Checkpoint,
    clean,
    clean_module_name,
    conflict,
    merging,
    reading,
    Shard,
)
from torch_passthrough.migrate.output import literal, Writer


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    for key, value in pairs:
        if result[key] is not value and result[key] != value:
            raise conflict(repr(key), repr(key))
    return result


def parse(what: str, data: bytes) -> Any:
    try:  # Given bytes, json finds the encoding and skips a BOM.
        return json.loads(data, object_pairs_hook=_unique)
    except ValueError as error:
        raise BadFile(f"its {what} is truncated or not valid JSON ({error})") from None


def clean_ties(metadata: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Tied weights are stored once. Metadata maps each dropped name to the kept one."""

    def value_of(value: Any) -> Any:
        return clean(value) if isinstance(value, str) and value in names else value

    check_merges(metadata.items(), value_of)
    return {clean(key): value_of(value) for key, value in metadata.items()}


def _writer(content: Any) -> Writer:
    return literal(json.dumps(content, indent=2).encode() + b"\n")


class Index(Checkpoint):
    def __init__(self, path: Path, content: dict[str, Any]) -> None:
        self.path, self._content = path, content
        self._map: dict[str, str] = content["weight_map"]
        if not all(
            isinstance(name, str) and "\0" not in name for name in self._map.values()
        ):
            raise BadFile("its weight_map does not map keys to file names")
        metadata = content.get("metadata")
        self._metadata = metadata if isinstance(metadata, dict) else {}
        self.old_keys = [k for k in [*self._map, *self._metadata] if clean(k) != k]
        self.shards = [path.parent / name for name in dict.fromkeys(self._map.values())]
        for shard in self.shards:
            if not shard.is_file():
                raise BadFile(f"the shard {shard} is missing")

    def check_shards(self, shards: list[Shard]) -> None:
        """Refuse keys that would merge across shards with different contents."""
        keys: list[tuple[str, Shard]] = []
        for shard in shards:
            with reading(shard.path):
                keys += [(key, shard) for key in shard.keys()]
        for (key, shard), *others in merging(keys):
            for other_key, other in others:
                if other.contents(other_key) != shard.contents(key):
                    raise conflict(
                        f"{key!r} in {shard.path.name}",
                        f"{other_key!r} in {other.path.name}",
                    )

    def convert(self) -> dict[Path, Writer]:
        content = dict(self._content)
        content["weight_map"] = {clean(key): name for key, name in self._map.items()}
        if self._metadata:
            content["metadata"] = clean_ties(self._metadata, self._map)
        return {self.path: _writer(content)}


class AdapterConfig(Checkpoint):
    """PEFT stores full module names when, say, "all-linear" chose the targets."""

    _LISTS = (
        "target_modules",
        "exclude_modules",
        "modules_to_save",
        "target_parameters",
    )
    _TABLES = ("rank_pattern", "alpha_pattern")

    def __init__(self, path: Path, content: dict[str, Any]) -> None:
        self.path, self._content = path, content
        self._fields = {
            field: names
            for field in self._LISTS + self._TABLES
            if isinstance(names := content.get(field), (list, dict))
            and all(isinstance(name, str) for name in names)
        }
        names = [name for field in self._fields.values() for name in field]
        self.old_keys = [name for name in names if self._clean(name) != name]

    @staticmethod
    def _clean(name: str) -> str:
        return clean_module_name(name) or name

    def convert(self) -> dict[Path, Writer]:
        content = dict(self._content)
        for field, names in self._fields.items():
            if isinstance(names, dict):
                check_merges(names.items(), lambda value: value, self._clean)
                content[field] = {self._clean(k): value for k, value in names.items()}
            else:
                content[field] = [self._clean(name) for name in names]
        return {self.path: _writer(content)}
