"""The ``.metadata`` of a ``dcp.save`` directory, and the objects that it points to.

Data files are never rewritten. Objects that hold names go to one new file, and
replacing ``.metadata`` then switches to it in a single step.
"""

import functools
import io
import itertools
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from .base import (
    BadFile,
    check_merges,
    check_size,
    Checkpoint,
    MAX_PICKLE_BYTES,
    reading,
    Trail,
    truncated,
)
from .names import has_segment, SEGMENT
from .output import Content, Span
from .pickled_keys import holds_names
from .pickles import fingerprint, Node, Pickle
from .rules import Rule
from .torch_file import ZipFile


# Anything else comes from a plug-in, which may keep names where we do not look.
_ALLOWED = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata|filesystem)\.\w+(\.[A-Z_]+)?"
    r"|torch\.(Size|serialization\._get_layout|bool|(b?float|q?u?int|complex|bits)\w+)"
    r"|pathlib\.(_local\.)?\w*Path|collections\.OrderedDict"
)


@dataclass(frozen=True)
class _Item:
    """One entry of ``storage_data``: a chunk of a tensor, or a pickled object."""

    fqn: Node
    index: dict[str, Node]
    info: dict[str, Node]
    span: Span


def _path_classes(fields: dict[str, Node]) -> set[str]:
    """DCP stores ``checkpoint_id`` as it was given, which may be any kind of path."""
    meta = fields.get("storage_meta", Node("value")).attributes()
    pending = [meta["checkpoint_id"]] if "checkpoint_id" in meta else []
    seen = set(pending)
    for node in pending:
        pending += (new := set(node.children()) - seen)
        seen |= new
    names = (node.value for node in pending if node.kind == "global")
    built_in = {*sys.stdlib_module_names, "__builtin__"} - {"__main__"}
    return {name for name in names if name.partition(".")[0] not in built_in}


def _may_be_old(key: str, old_keys: list[str]) -> bool:
    """Whether an optimizer's list that cannot be read may have old names in it."""
    # "params" has numbers, unless the optimizer's state is kept by name too.
    state = key.partition("param_groups.")[0] + "state."
    return any(old.startswith(state) or not key.endswith("params") for old in old_keys)


class DcpMetadata(Checkpoint):
    left: list[tuple[Trail, str | bytes]]

    def __init__(self, path: Path, rule: Rule) -> None:
        self.path, self._rule = path, rule
        check_size("pickle", path.stat().st_size, MAX_PICKLE_BYTES)
        self._pickle = Pickle.parse(path.read_bytes())
        fields = self._pickle.root.attributes()
        for name in sorted(self._pickle.globals - _path_classes(fields)):
            if not _ALLOWED.fullmatch(name):
                raise BadFile(f"it refers to {name[:100]}, which DCP does not write")
        if not {"state_dict_metadata", "storage_data"} <= fields.keys():
            raise BadFile("it is not the metadata of a dcp.save directory")
        self._entries = fields["state_dict_metadata"]
        self._paths = fields.get("planner_data", Node("value"))
        self._items = [self._item(*pair) for pair in fields["storage_data"].pairs]
        self.data_files = self._check_data_files()
        # A dict that really has the key "_orig_mod" keeps it, as in a torch.save file.
        rename = rule.keys(())
        self._names = {key: rename(key) for key, _ in self._entries.entries()}
        for key, parts in self._paths.entries():
            if any(SEGMENT in str(part.value).split(".")[-1] for part in parts.items):
                self._names[key] = ".".join(self._new_parts(parts))
        old = [key for key, name in self._names.items() if name != key]
        self.left = [((), name) for name in self._names.values() if has_segment(name)]
        self._objects = self._objects_with_old_keys(old)
        self.places = ["the names of its entries"] * bool(old)
        self.places += [p for file in self._objects.values() for p in file.places]
        inside = [key for file in self._objects.values() for key in file.old_keys]
        self.old_keys = old + list(dict.fromkeys(inside))

    def _new_parts(self, parts: Node) -> list[str]:
        return self._rule.parts([str(part.value) for part in parts.items])

    def _item(self, key: Node, value: Node) -> _Item:
        index, info = key.attributes(), value.attributes()
        match {name: node.value for name, node in {**index, **info}.items()}:
            case {
                "fqn": str(),
                "relative_path": str(name),
                "offset": int(start),
                "length": int(size),
            } if min(start, size) >= 0 and "\0" not in name:
                span = Span(self.path.parent / name, start, size)
                return _Item(index["fqn"], index, info, span)
        raise BadFile("its storage_data is damaged, or not FileSystemWriter's")

    def _check_data_files(self) -> list[Path]:
        ends: dict[Path, int] = defaultdict(int)
        for span in (item.span for item in self._items):
            ends[span.path] = max(ends[span.path], span.start + span.size)
        for path, end in ends.items():
            if not path.is_file():
                raise BadFile(f"the shard {path} is missing")
            with reading(path):
                if (size := path.stat().st_size) < end:
                    raise truncated(size, end)
        return list(ends)

    def _objects_with_old_keys(self, old: list[str]) -> dict[int, ZipFile]:
        pickled = {
            key
            for key, entry in self._entries.entries()
            if str(entry.value).endswith(".BytesStorageMetadata")
        }
        found = {}
        for i, item in enumerate(self._items):
            if (key := item.fqn.value) not in pickled:
                continue
            if item.info.get("transform_descriptors", Node("value")).items:
                if holds_names((key,)) and _may_be_old(key, old):
                    raise BadFile(f"{key!r} is compressed or encoded by an extension")
                self.note = "objects that an extension encoded were not inspected"
                self.is_partial = True
                continue
            with reading(item.span.path):
                file = ZipFile(item.span, self._rule, (key,))
            self.left += file.left
            if file.old_keys:
                found[i] = file
        return found

    @functools.cached_property
    def _chunks(self) -> dict[str, list[_Item]]:
        chunks = defaultdict(list)
        for item in self._items:
            chunks[item.fqn.value].append(item)
        return chunks

    def _contents(self, entry: tuple[str, Node]) -> object:
        def value(node: Node | None) -> bytes:
            return fingerprint(node, lambda _: b"") if node else b""

        return value(entry[1]), sorted(
            (value(chunk.index.get("offset")), chunk.span.digest())
            for chunk in self._chunks[entry[0]]
        )

    def convert(self) -> dict[Path, Content]:
        entries = [(entry[0], entry) for entry in self._entries.entries()]
        check_merges(entries, self._contents, self._names.__getitem__)
        nodes = [key for key, _ in [*self._entries.pairs, *self._paths.pairs]]
        values: dict[Node, str | int] = {
            node: name
            for node in nodes + [item.fqn for item in self._items]
            if node.kind == "str"
            and (name := self._names.get(node.value, node.value)) != node.value
        }
        for _, parts in self._paths.pairs:
            pairs = zip(parts.items, self._new_parts(parts))
            values |= {p: new for p, new in pairs if p.kind == "str" and new != p.value}
        # An earlier conversion's file is in use until .metadata is replaced.
        stem, used = self.path.name.removesuffix(".metadata"), set(self.data_files)
        names = (f"{stem}__migrated{n or ''}.distcp" for n in itertools.count())
        name = next(n for n in names if self.path.with_name(n) not in used)
        objects = io.BytesIO()
        for i, file in self._objects.items():
            info, start = self._items[i].info, objects.tell()
            with reading(file.path):
                objects.writelines(file.convert()[file.path])
            values[info["relative_path"]] = name
            values[info["offset"]] = start
            values[info["length"]] = objects.tell() - start
        files = {self.path.with_name(name): objects.getvalue()} if self._objects else {}
        metadata = self._pickle.edited(values)
        is_same_size = len(metadata) == self.path.stat().st_size
        files[self.path] = metadata + b"\0" * is_same_size  # It is never read.
        return {path: [data] for path, data in files.items()}
