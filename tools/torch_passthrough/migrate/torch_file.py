"""Files written by ``torch.save``, in the zip format and the one before it."""

import abc
import functools
import itertools
import mmap
from pathlib import Path

from .archive import read_records, Record, write_records
from .base import BadFile, MAX_PICKLE_BYTES, Shard, Trail, truncated
from .names import has_segment
from .output import Content, Span
from .pickled_keys import PickledKeys
from .pickles import fingerprint, Node, Pickle
from .rules import Rule


LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ALIGNMENT = 64
_MODULE_NOTE = (
    "needs no conversion: it holds a whole module, where _orig_mod is a real attribute"
)
_ELEMENT_SIZES = {
    f"{name}Storage": size
    for size, names in {
        1: "Untyped Byte Char Bool QInt8 QUInt8 QUInt4x2 QUInt2x4",
        2: "Half BFloat16 Short",
        4: "Float Int QInt32",
        8: "Double Long ComplexFloat",
        16: "ComplexDouble",
    }.items()
    for name in names.split()
}


class _TorchFile(Shard):
    _keys: PickledKeys

    @abc.abstractmethod
    def _storage(self, key: str) -> Span | None: ...

    def _digest(self, node: Node) -> bytes:
        key = str(node.items[2].value)
        return span.digest() if (span := self._storage(key)) else ascii(key).encode()

    def _scan(self) -> None:
        keys = self._keys
        self.old_keys, self.places, self.left = keys.old_keys, keys.places, keys.left
        if keys.has_module and not keys.old_keys:
            self.note = _MODULE_NOTE

    def old_keys_by_place(self) -> list[list[str]]:
        return list(self._keys.by_place.values()) if self.old_keys else []

    @functools.cached_property
    def _entries(self) -> dict[str, Node]:
        return dict(self._keys.pickle.root.entries())

    def keys(self) -> list[str]:
        return list(self._entries)

    def contents(self, key: str) -> object:
        return fingerprint(self._entries[key], self._digest)


class ZipFile(_TorchFile):
    def __init__(self, span: Span, rule: Rule, trail: Trail = ()) -> None:
        self.path, self.old_keys, self._rule, self._trail = span.path, [], rule, trail
        self._listing = read_records(span)
        self._records = {r.name.partition("/")[2]: r for r in self._listing}
        if "data.pkl" not in self._records:
            raise BadFile("it is a zip archive, but has no data.pkl")
        if "constants.pkl" in self._records:
            self.note = f"{_MODULE_NOTE} (TorchScript)"
            return
        data = self._records["data.pkl"].read()
        if rule.adds_segments or has_segment(data) or b"OptimizedModule" in data:
            self._scan()

    @functools.cached_property
    def _keys(self) -> PickledKeys:  # type: ignore[override]
        pickle = Pickle.parse(self._records["data.pkl"].read(), self._rule.may_change)
        return PickledKeys.of(pickle, self._rule, self._trail)

    def _storage(self, key: str) -> Span | None:
        record = self._records.get(f"data/{key}")
        if record is None or not isinstance(record.stored, Span):
            raise BadFile(f"it is damaged: the record data/{key} is missing")
        return record.stored

    def _alignment(self) -> int:
        if (record := self._records.get(".storage_alignment")) is None:
            return _ALIGNMENT
        text = record.read()
        if not (text.isdigit() and len(text) < 6 and 0 < int(text) <= 1 << 16):
            raise BadFile(f"its storage alignment, {text[:20]!r}, is not supported")
        return int(text)

    def convert(self) -> dict[Path, Content]:
        old = self._records["data.pkl"]
        data, alignment = self._keys.convert(self._digest), self._alignment()
        if abs(len(data) - old.size) < alignment:
            # Padding could make up for the change. No reader goes past a pickle's end.
            data = data.ljust(old.size + alignment, b"\0")
        new = Record.of(old.name, data)
        records = [new if record is old else record for record in self._listing]
        return {self.path: write_records(records, alignment)}


class LegacyFile(_TorchFile):
    """Five pickles (magic, version, system, object, storage keys), then storages."""

    def __init__(self, path: Path, rule: Rule) -> None:
        self.path, size = path, path.stat().st_size
        length = min(size, MAX_PICKLE_BYTES)
        with (
            open(path, "rb") as file,
            mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ) as view,
        ):
            try:
                head = [Pickle.read(view) for _ in range(3)]
                main, order = Pickle.read(view, rule.may_change), Pickle.read(view)
            except BadFile:
                if view.tell() < MAX_PICKLE_BYTES:
                    raise
                why = f"its pickle is over the limit of {length:,} bytes"
                raise BadFile(why) from None
            position = view.tell()
        self._head = b"".join(pickle.data for pickle in head)
        end = len(self._head) + len(main.data)
        self._tail = Span(path, end, size - end)
        self._keys = PickledKeys.of(main, rule)
        sizes = dict(map(_storage_size, filter(_is_storage, main.persistent)))
        self._storages: dict[str, Span] = {}
        for key in (str(node.value) for node in order.root.items):
            if key not in sizes:
                raise BadFile(f"it is damaged: nothing uses the storage {key[:40]!r}")
            self._storages[key] = Span(path, position + 8, sizes[key])
            position += 8 + sizes[key]
        if position > size:
            raise truncated(size, position)
        self._scan()
        if position < size:
            self.is_partial = True
            self.note = (
                f"notice: the {size - position:,} bytes after its first object, such "
                "as a second torch.save, are not inspected and are left as they are"
            )

    def _storage(self, key: str) -> Span | None:
        return self._storages.get(key)

    def convert(self) -> dict[Path, Content]:
        data = self._keys.convert(self._digest)
        if len(data) == len(self._keys.pickle.data):
            data = b"\x80\x02" + data  # A pickle may state its protocol twice.
        return {self.path: itertools.chain([self._head, data], self._tail.chunks())}


def _is_storage(node: Node) -> bool:
    return len(node.items) == 6 and node.items[0].value == "storage"


def _storage_size(node: Node) -> tuple[str, int]:
    _, kind, key, _, count, _ = (item.value for item in node.items)
    size = _ELEMENT_SIZES.get(str(kind).rpartition(".")[2])
    if size is None or not (isinstance(count, int) and 0 <= count < 1 << 63):
        raise BadFile(f"it has a storage of unknown type or size ({str(kind)[:40]})")
    return str(key), size * count
