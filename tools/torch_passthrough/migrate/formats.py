"""Recognise a file by its content."""

import codecs
import re
from pathlib import Path

from torch_passthrough.migrate.base import (
    BadFile,
    check_size,
    Checkpoint,
    MAX_HEADER_BYTES,
    reading,
)
from torch_passthrough.migrate.dcp import DcpMetadata
from torch_passthrough.migrate.json_files import AdapterConfig, Index, parse
from torch_passthrough.migrate.output import Span
from torch_passthrough.migrate.safetensors_file import SafetensorsFile
from torch_passthrough.migrate.torch_file import LEGACY_MAGIC, LegacyFile, ZipFile


# A damaged file has no content to go by, so its name says whether it is one of ours.
_WEIGHTS_NAME = re.compile(
    r".*\.(safetensors|pt|pth|ckpt)|(.*pytorch_model.*|adapter_model|model|optimizer)\.bin"
    r"|(__\d+)?\.metadata",
    re.IGNORECASE | re.DOTALL,
)
_INDEX_NAME = re.compile(r".*\.(safetensors|bin)\.index\..*json", re.IGNORECASE)
_LEGACY = (LEGACY_MAGIC.to_bytes(10, "little"), str(LEGACY_MAGIC).encode())


def _head(path: Path) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read(64)


def _first_record(path: Path, head: bytes) -> bytes:
    with open(path, "rb", buffering=0) as file:
        file.seek(30)
        return file.read(int.from_bytes(head[26:28], "little"))


def _mentions(path: Path, words: list[bytes]) -> bool:
    tail = b""
    for chunk in Span.whole(path).chunks():
        tail = tail[-32:] + chunk
        if any(word in tail for word in words):
            return True
    return False


def _json_file(path: Path, head: bytes) -> Checkpoint | None:
    size, named = path.stat().st_size, _INDEX_NAME.fullmatch(path.name)
    if named:
        check_size("JSON", size, MAX_HEADER_BYTES)
    else:
        wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = head.decode("utf-16" if wide else "utf-8-sig", errors="replace")
        if size > MAX_HEADER_BYTES or not text.lstrip().startswith("{"):
            return None
        if not (wide or _mentions(path, [b'"weight_map"', b'"peft_type"'])):
            return None
    try:
        content = parse("content", path.read_bytes())
    except BadFile:
        if named:
            raise
        return None
    match content:
        case {"weight_map": dict()}:
            return Index(path, content)
        case {"peft_type": str()}:
            return AdapterConfig(path, content)
    return None


def is_dcp_metadata(path: Path) -> bool:
    head = _head(path)
    return head[:1] == b"\x80" and b"torch.distributed.checkpoint.metadata" in head


def recognise(path: Path, required: bool) -> Checkpoint | None:
    """Open a checkpoint file. Any other file gives None, unless one is ``required``."""
    required = required or bool(_WEIGHTS_NAME.fullmatch(path.name))
    with reading(path):
        head = _head(path)
        if required or _INDEX_NAME.fullmatch(path.name):
            if not head:
                raise BadFile("it is empty")
            if head.startswith(b"version https://git-lfs"):
                raise BadFile("it is a Git LFS pointer. Fetch the file: git lfs pull")
        if head.startswith(b"PK\3\4"):
            if required or _first_record(path, head).endswith(b"/data.pkl"):
                return ZipFile(Span.whole(path))
        elif head[:1] in (b"\x80", b"L") and any(magic in head for magic in _LEGACY):
            return LegacyFile(path)
        elif is_dcp_metadata(path):
            return DcpMetadata(path)
        elif re.match(rb'\0\{["}\s]', head[7:]):
            return SafetensorsFile(path)
        elif found := _json_file(path, head):
            return found
        elif required:
            raise BadFile(
                "its format is unknown, or it is truncated: it is not a torch.save "
                "file, a safetensors file or DCP metadata"
            )
    return None
