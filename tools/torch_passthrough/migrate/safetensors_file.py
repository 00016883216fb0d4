"""safetensors: eight bytes of length, a JSON header, then the data."""

import contextlib
import itertools
import json
import struct
from pathlib import Path
from typing import Any

from .base import BadFile, check_merges, check_size, MAX_HEADER_BYTES, Shard, truncated
from .json_files import changed_ties, check_ties, parse, renamed_ties, segments_in
from .output import Content, Span
from .rules import Rule


_SHARDING = "DCP_SHARDING_INFO"
_NAME_LIST = "tensor_names"


class SafetensorsFile(Shard):
    def __init__(self, path: Path, rule: Rule) -> None:
        self.path, size = path, path.stat().st_size
        self._rule, self._rename = rule, rule.keys(())
        if size < 8:
            raise truncated(size, 8)
        (length,) = struct.unpack("<Q", Span(path, 0, 8).read())
        check_size("header", length, MAX_HEADER_BYTES)
        if 8 + length > size:
            raise truncated(size, 8 + length)
        header = parse("header", Span(path, 8, length).read())
        if not isinstance(header, dict):
            raise BadFile("its header is not a JSON object")
        self._has_metadata = header.get("__metadata__") is not None
        self._metadata = metadata = header.pop("__metadata__", None) or {}
        if not isinstance(metadata, dict):
            raise BadFile("its __metadata__ is not a JSON object")
        self._tensors: dict[str, Any] = header
        self._spans = {name: self._span(name, 8 + length) for name in header}
        self._check_layout(8 + length, size)
        rule.scalars |= {name for name in header if not header[name].get("shape")}
        names = [name for name in header if self._rename(name) != name]
        listed = [*self._sharding(), *self._listed_names()]
        ties = changed_ties(metadata, header, rule)
        ties += [key for key in listed if self._rename(key) != key]
        self.old_keys = list(dict.fromkeys(names + ties))
        self.places = ["the tensor names"] * bool(names) + ["the metadata"] * bool(ties)
        new_names = dict.fromkeys(map(self._rename, header))
        self.left = segments_in({"__metadata__": self._new_metadata(), **new_names})

    def _check_layout(self, end: int, size: int) -> None:
        for name in self._in_file_order():
            if self._spans[name].start != end:
                raise BadFile(f"it is damaged: {name!r} is not where the last one ends")
            end += self._spans[name].size
        if end > size:
            raise truncated(size, end)
        if end < size:
            raise BadFile(f"it is damaged: {size - end:,} bytes follow its tensors")

    def _sharding(self) -> dict[str, Any]:
        """dcp.HuggingFaceStorageWriter keeps each tensor's offsets under its name."""
        text = self._metadata.get(_SHARDING)
        sharding = parse(_SHARDING, text) if isinstance(text, str) else None
        return sharding if isinstance(sharding, dict) else {}

    def _listed_names(self) -> list[str]:
        """torchao lists the names of its tensor subclasses, each stored in parts."""
        with contextlib.suppress(TypeError, ValueError):
            names = json.loads(self._metadata.get(_NAME_LIST, ""))
            if isinstance(names, list) and all(isinstance(n, str) for n in names):
                return names
        return []

    def _new_metadata(self) -> dict[str, Any]:
        metadata = renamed_ties(self._metadata, self._tensors, self._rule)
        if sharding := self._sharding():
            offsets = {self._rename(name): value for name, value in sharding.items()}
            metadata[_SHARDING] = json.dumps(offsets)
        if any(self._rename(name) != name for name in self._listed_names()):
            names = dict.fromkeys(map(self._rename, self._listed_names()))
            metadata[_NAME_LIST] = json.dumps(list(names))
        return metadata

    def _span(self, name: str, data_start: int) -> Span:
        match self._tensors[name]:
            case {"data_offsets": [int(start), int(end)]} if start <= end:
                return Span(self.path, data_start + start, end - start)
        raise BadFile(f"its header has no valid data_offsets for {name!r}")

    def _in_file_order(self) -> list[str]:
        spans = self._spans
        return sorted(spans, key=lambda name: (spans[name].start, spans[name].size))

    def keys(self) -> list[str]:
        ties = self._metadata.items()
        tied = [n for n, kept in ties if isinstance(kept, str) and kept in self._spans]
        return [*self._tensors, *tied]

    def contents(self, key: str) -> object:
        name = key if key in self._tensors else self._metadata[key]
        entry = self._tensors[name]
        return entry.get("dtype"), entry.get("shape"), self._spans[name].digest()

    def convert(self) -> dict[Path, Content]:
        check_merges([(k, k) for k in self.keys()], self.contents, self._rename)
        check_ties(self._metadata, self._tensors, self._rule)
        check_ties(self._sharding(), (), self._rule)
        # The format allows no gaps, so data closes up over a merged duplicate.
        kept = {self._rename(name): name for name in self._tensors}
        if "__metadata__" in kept:
            raise BadFile(f"{kept['__metadata__']!r} would become a reserved name")
        offsets, position = {}, 0
        spans: list[Span] = []
        for name in self._in_file_order():
            if kept[self._rename(name)] == name:
                span = self._spans[name]
                offsets[name] = [position, position := position + span.size]
                if spans and spans[-1].start + spans[-1].size == span.start:
                    last = spans.pop()
                    span = Span(self.path, last.start, last.size + span.size)
                spans.append(span)
        header = {"__metadata__": self._new_metadata()} if self._has_metadata else {}
        for key, name in kept.items():
            header[key] = {**self._tensors[name], "data_offsets": offsets[name]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        if 8 + len(text) + position == self.path.stat().st_size:
            text += b" " * 8
        check_size("converted header", len(text), MAX_HEADER_BYTES)
        data = itertools.chain.from_iterable(span.chunks() for span in spans)
        return {self.path: itertools.chain([struct.pack("<Q", len(text)), text], data)}
