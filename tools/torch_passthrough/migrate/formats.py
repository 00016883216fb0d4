"""Recognise a file by its content."""

import contextlib
import functools
import json
import re
import zipfile
from pathlib import Path

from .adapter_config import AdapterConfig, WEIGHTS
from .base import BadFile, check_size, Checkpoint, MAX_HEADER_BYTES, reading, Shard
from .dcp import DcpMetadata
from .json_files import Index, OtherText, parse
from .names import SEGMENT
from .other_files import has_our_name, ZIP_MAGIC
from .output import Span
from .rules import Rule
from .safetensors_file import SafetensorsFile
from .torch_file import LEGACY_MAGIC, LegacyFile, ZipFile


_LEGACY = (LEGACY_MAGIC.to_bytes(10, "little"), str(LEGACY_MAGIC).encode())


def _members(path: Path) -> list[str]:
    with contextlib.suppress(zipfile.BadZipFile, ValueError, NotImplementedError):
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    return []


def _is_torch_archive(path: Path, head: bytes) -> bool:
    """torch.save writes data.pkl first, which tells even if the file is cut short."""
    size = min(int.from_bytes(head[26:28], "little"), path.stat().st_size - 30)
    first = Span(path, 30, size).read().decode(errors="replace")
    return any(re.fullmatch(r"[^/]*/data\.pkl", n) for n in [first, *_members(path)])


def _adapter_keys(folder: Path) -> list[str]:
    """Return the keys of the adapter's weights in ``folder``, if it has any."""
    for path in (folder / name for name in WEIGHTS):
        if path.is_file() and isinstance(found := _open(path, True, Rule()), Shard):
            return found.keys()
    return []


def _is_json_lines(text: str) -> bool:
    with contextlib.suppress(ValueError):
        return isinstance(json.loads(text.partition("\n")[0]), dict)
    return False


def _text_file(
    path: Path, head: bytes, required: bool, rule: Rule
) -> Checkpoint | None:
    """Open an index or an adapter's config by any name, or a file of settings."""
    encoding, size = json.detect_encoding(head), path.stat().st_size
    is_json = head.decode(encoding, "replace").lstrip().startswith("{")
    is_settings = path.suffix.lower() in (".json", ".yaml", ".yml", ".toml")
    if required := required and path.suffix.lower() == ".json":
        check_size("JSON", size, MAX_HEADER_BYTES)
    elif size > MAX_HEADER_BYTES or not (is_json or is_settings):
        return None
    text = (data := path.read_bytes()).decode(encoding, "replace")
    if not (required or re.search(f'"weight_map"|"peft_type"|{SEGMENT}', text)):
        return None
    try:
        content = parse("content", data)
    except BadFile:
        if required:
            raise
        if _is_json_lines(text):  # It is a log.
            return None
        content = {f"line {i}": line for i, line in enumerate(text.splitlines(), 1)}
    match content:
        case {"weight_map": dict()}:
            return Index(path, content, rule)
        case {"peft_type": str()}:
            weight_keys = functools.partial(_adapter_keys, path.parent)
            return AdapterConfig(path, content, rule, weight_keys)
    return OtherText(path, content) if is_settings else None


def recognise(path: Path, required: bool, rule: Rule) -> Checkpoint | None:
    """Open a checkpoint file. Any other file gives None, unless one is ``required``."""
    if found := _open(path, required, rule):
        with reading(path):
            rule.review(found)
    return found


def _open(path: Path, required: bool, rule: Rule) -> Checkpoint | None:
    asked_for, required = required, required or has_our_name(path)
    with reading(path):
        head = Span(path, 0, min(64, path.stat().st_size)).read()
        if required and not head:
            raise BadFile("it is empty")
        if required and head.startswith(b"version https://git-lfs"):
            raise BadFile("it is a Git LFS pointer. Fetch the file: git lfs pull")
        if head.startswith(ZIP_MAGIC):
            if required or _is_torch_archive(path, head):
                return ZipFile(Span.whole(path), rule)
        elif head[:1] in (b"\x80", b"L") and any(magic in head for magic in _LEGACY):
            return LegacyFile(path, rule)
        elif head[:1] == b"\x80" and b"torch.distributed.checkpoint.metadata" in head:
            return DcpMetadata(path, rule)
        elif re.match(rb'\0(\s*\{["}\s]|\s+\{?$)', head[7:]):
            return SafetensorsFile(path, rule)
        elif found := _text_file(path, head, required, rule):
            must_hold_keys = asked_for or required and path.suffix.lower() != ".json"
            if not (must_hold_keys and isinstance(found, OtherText)):
                return found
        if required:
            raise BadFile(
                "its format is unknown, or it is truncated: it is not a torch.save "
                "file, a safetensors file or DCP metadata"
            )
    return None
