"""Recognise a file by its content."""

import contextlib
import json
import re
import zipfile
from pathlib import Path

from .base import BadFile, check_size, Checkpoint, MAX_HEADER_BYTES, reading
from .dcp import DcpMetadata
from .json_files import AdapterConfig, Index, OtherText, parse
from .output import Span
from .rules import Rule
from .safetensors_file import SafetensorsFile
from .torch_file import LEGACY_MAGIC, LegacyFile, ZipFile


# A damaged file has no content to go by, so its name says whether it is one of ours.
_OUR_NAME = re.compile(
    r".*\.(safetensors|pt|pth|ckpt)|(.*pytorch_model.*|adapter_model|model|optimizer)\.bin"
    r"|(__\d+)?\.metadata|.*\.(safetensors|bin)\.index\..*json|adapter_config\.json",
    re.IGNORECASE | re.DOTALL,
)
_OTHER_CHECKPOINT = re.compile(
    r".*\.(pkl|pickle|dill|joblib|npz|pt2|nemo|mar|onnx|gguf|h5|msgpack|tar|tgz)"
    r"|.*(\.(pt|pth|bin|safetensors|pkl|tar)|ckpt|checkpoint|model|weights)"
    r"\.(gz|bz2|xz|zst|lz4|7z|zip)",
    re.IGNORECASE | re.DOTALL,
)
# gzip, bzip2, xz, zstd, lz4, 7z and zlib
_COMPRESSED = re.compile(
    rb'\x1f\x8b|BZh|\xfd7zXZ|\(\xb5/\xfd|\x04"M\x18|7z\xbc|x[\x9c\xda\x01]'
)
_TEXT = {".csv", ".json", ".jsonl", ".log", ".txt"}
_LEGACY = (LEGACY_MAGIC.to_bytes(10, "little"), str(LEGACY_MAGIC).encode())


def has_our_name(path: Path) -> bool:
    return bool(_OUR_NAME.fullmatch(path.name))


def _members(path: Path) -> list[str]:
    with contextlib.suppress(zipfile.BadZipFile, ValueError, NotImplementedError):
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()
    return []


def _has_segment_in_bytes(path: Path) -> bool:
    end = b""
    for chunk in Span.whole(path).chunks():
        if b"_orig_mod" in (data := end + chunk):
            return True
        end = data[-8:]
    return False


def may_hold_old_names(path: Path) -> bool:
    """For a file in no format of ours. Plain text, such as a log, is no checkpoint."""
    head = Span(path, 0, min(4096, path.stat().st_size)).read()
    if head.startswith(b"PK\3\4"):
        names = [path.name, *_members(path)]
        return any(
            has_our_name(Path(n)) or _OTHER_CHECKPOINT.fullmatch(n) for n in names
        )
    if _COMPRESSED.match(head):
        return _TEXT.isdisjoint(path.suffixes)
    if head[:1] != b"\x80" and _OTHER_CHECKPOINT.fullmatch(path.name):
        return True  # Unlike a pickle, it may encode its names.
    return (head[:1] == b"\x80" or b"\0" in head) and _has_segment_in_bytes(path)


def _is_torch_archive(path: Path, head: bytes) -> bool:
    """torch.save writes data.pkl first, which tells even if the file is cut short."""
    size = min(int.from_bytes(head[26:28], "little"), path.stat().st_size - 30)
    first = Span(path, 30, size).read().decode(errors="replace")
    return any(re.fullmatch(r"[^/]*/data\.pkl", n) for n in [first, *_members(path)])


def _text_file(
    path: Path, head: bytes, required: bool, rule: Rule
) -> Checkpoint | None:
    encoding, size = json.detect_encoding(head), path.stat().st_size
    is_json = head.decode(encoding, "replace").lstrip().startswith("{")
    is_settings = path.suffix.lower() in (".json", ".yaml", ".yml", ".toml")
    if required := required and path.suffix.lower() == ".json":
        check_size("JSON", size, MAX_HEADER_BYTES)
    elif size > MAX_HEADER_BYTES or not (is_json or is_settings):
        return None
    text = (data := path.read_bytes()).decode(encoding, "replace")
    if not (required or re.search('"weight_map"|"peft_type"|_orig_mod', text)):
        return None
    try:
        content = parse("content", data)
    except BadFile:
        if required:
            raise
        content = {f"line {i}": line for i, line in enumerate(text.splitlines(), 1)}
    match content:
        case {"weight_map": dict()}:
            return Index(path, content, rule)
        case {"peft_type": str()}:
            return AdapterConfig(path, content, rule)
    return OtherText(path, content)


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
        if head.startswith(b"PK\3\4"):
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
