"""The zip container of ``torch.save``.

``zipfile`` lists the records but cannot write them: torch computes where each tensor
lies from the layout of its own writer, and reads wrong bytes from any other. That
writer needs each record in memory, so this file writes the same layout as a stream.
"""

import io
import itertools
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from .base import BadFile, check_size, MAX_PICKLE_BYTES
from .output import Span


_MAX32 = 0xFFFFFFFF
_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_UTF8, _DESCRIPTOR = 0x800, 0x8
_DAMAGE = (zipfile.BadZipFile, struct.error, ValueError, NotImplementedError, OSError)


@dataclass(frozen=True)
class Record:
    name: str
    stored: Span | bytes
    size: int
    crc: int  # 0 in a file that was saved with CRCs off.
    method: int = zipfile.ZIP_STORED

    @classmethod
    def of(cls, name: str, data: bytes) -> "Record":
        return cls(name, data, len(data), zlib.crc32(data))

    def read(self) -> bytes:
        check_size(f"record {self.name}", self.size, MAX_PICKLE_BYTES)
        data = self.stored if isinstance(self.stored, bytes) else self.stored.read()
        if self.method != zipfile.ZIP_STORED:
            try:
                data = zlib.decompressobj(-15).decompress(data, self.size + 1)
            except zlib.error:
                data = b""
        if len(data) != self.size or self.crc not in (0, zlib.crc32(data)):
            raise BadFile(f"it is damaged: the record {self.name} fails its checksum")
        return data


class _Window(io.RawIOBase):
    """A span as a file. A DCP data file is many archives, end to end."""

    def __init__(self, file: BinaryIO, span: Span) -> None:
        self._file, self._span, self._position = file, span, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._span.size)[whence]
        if position < 0:
            raise OSError("negative position")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(self._span.size - self._position, 0)
        self._file.seek(self._span.start + min(self._position, self._span.size))
        data = self._file.read(left if size < 0 else min(size, left))
        self._position += len(data)
        return data


def read_records(span: Span) -> list[Record]:
    """List the records of the archive in ``span``, without reading their data."""
    records = []
    with open(span.path, "rb", buffering=0) as file:
        window: Any = _Window(file, span)
        try:
            listing = zipfile.ZipFile(window).infolist()
            if min((info.header_offset for info in listing), default=0):
                raise BadFile("it holds several archives, like a DCP data file")
            window.seek(-22, 2)
            if window.read(4) != b"PK\5\6":
                raise BadFile("other bytes follow the end of its zip archive")
            for info in listing:
                window.seek(info.header_offset)
                magic, *_, name_size, extra_size = _LOCAL.unpack(window.read(30))
                start = info.header_offset + 30 + name_size + extra_size
                stored = info.compress_type == zipfile.ZIP_STORED
                if (
                    magic != b"PK\3\4"
                    or start + info.compress_size > span.size
                    or (stored and info.compress_size != info.file_size)
                ):
                    raise ValueError(f"bad record {info.filename}")
                data = Span(span.path, span.start + start, info.compress_size)
                size, method = info.file_size, info.compress_type
                records.append(Record(info.filename, data, size, info.CRC, method))
        except _DAMAGE as error:
            raise BadFile(f"its zip archive is truncated or damaged: {error}") from None
    return records


def _zip64(size: int, stored_size: int, offset: int) -> bytes:
    fields = [size, stored_size] if max(size, stored_size) >= _MAX32 else []
    fields += [offset] if offset >= _MAX32 else []
    if not fields:
        return b""
    return struct.pack(f"<2H{len(fields)}Q", 1, 8 * len(fields), *fields)


def _frame(record: Record, offset: int, alignment: int) -> tuple[bytes, bytes, bytes]:
    """What goes before a record's data, after it, and into the central directory."""
    data, name = record.stored, record.name.encode()
    stored_size = len(data) if isinstance(data, bytes) else data.size
    zip64 = _zip64(record.size, stored_size, offset)
    padding = -(offset + _LOCAL.size + len(name) + len(zip64) + 4) % alignment
    extra = zip64 + b"FB" + struct.pack("<H", padding) + b"Z" * padding
    if len(extra) > 0xFFFF:
        raise BadFile(f"its storage alignment, {alignment}, does not fit a zip header")
    common = (_UTF8 | (_DESCRIPTOR if stored_size else 0), record.method, 0, 0)
    header = _LOCAL.pack(b"PK\3\4", 0, *common, 0, 0, 0, len(name), len(extra))
    sizes, layout = (stored_size, record.size), "<4sI2Q" if zip64 else "<4sI2I"
    after = struct.pack(layout, b"PK\7\x08", record.crc, *sizes) if stored_size else b""
    if max(sizes) >= _MAX32:
        sizes = (_MAX32, _MAX32)
    place = (len(name), len(zip64), 0, 0, 0, 0, min(offset, _MAX32))
    entry = _CENTRAL.pack(b"PK\1\2", 0, 0, *common, record.crc, *sizes, *place)
    return header + name + extra, after, entry + name + zip64


def write_records(records: Sequence[Record], alignment: int) -> Iterator[bytes]:
    directory, start = bytearray(), 0
    for record in records:
        before, after, entry = _frame(record, start, alignment)
        directory += entry
        data = record.stored
        chunks = [data] if isinstance(data, bytes) else data.chunks()
        for chunk in itertools.chain([before], chunks, [after]):
            start += len(chunk)
            yield chunk
    count, size = len(records), len(directory)
    yield bytes(directory)
    end64 = (b"PK\6\6", 44, 0x031E, 45, 0, 0, count, count, size, start)
    yield struct.pack("<4sQ2H2I4Q", *end64)
    yield struct.pack("<4sIQI", b"PK\6\7", 0, start + size, 1)
    count, size, start = min(count, 0xFFFF), min(size, _MAX32), min(start, _MAX32)
    yield struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, count, count, size, start, 0)
