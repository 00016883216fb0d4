"""Whether a file in no format of ours may be a checkpoint with old names."""

import re
import zipfile
from pathlib import Path
from typing import IO

from .names import SEGMENT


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
_LOGS_AND_CODE = {".csv", ".ipynb", ".json", ".jsonl", ".log", ".py", ".pyc", ".txt"}
# The first record of TensorBoard's events, and the header of Weights & Biases' logs.
_BINARY_LOG = re.compile(rb".{12,40}brain\.Event:|:W&B", re.DOTALL)
ZIP_MAGIC = b"PK\3\4"
_MAX_DEPTH = 3  # Of zip archives inside each other.


def has_our_name(path: Path) -> bool:
    return bool(_OUR_NAME.fullmatch(path.name))


def _has_segment_in_bytes(head: bytes, rest: IO[bytes]) -> bool:
    """Search a file whose ``head`` is read. Going back is slow inside an archive."""
    data = head
    while SEGMENT.encode() not in data:
        if not (chunk := rest.read(1 << 20)):
            return False
        data = data[-len(SEGMENT) :] + chunk
    return True


def _archive_may_hold_old_names(file: IO[bytes], depth: int) -> bool:
    """Judge each member as a file. What cannot be opened may hold anything."""
    try:
        with zipfile.ZipFile(file) as archive:
            for info in archive.infolist():
                if info.is_dir():
                    continue
                with archive.open(info) as member:
                    name = Path(info.filename)
                    if has_our_name(name) or _may_hold(name, member, depth + 1):
                        return True
    except Exception:  # Each way to compress or encrypt a member has its own error.
        return True
    return False


def _may_hold(name: Path, file: IO[bytes], depth: int) -> bool:
    head = file.read(4096)
    is_pickle = head.startswith(b"\x80")
    if not is_pickle and _OTHER_CHECKPOINT.fullmatch(name.name):
        return True  # Unlike a pickle, it may encode its names.
    if head.startswith(ZIP_MAGIC):
        # Without compression, as in torch.save, the names are there to be seen.
        if depth and head[8:10] == b"\0\0":
            return _has_segment_in_bytes(head, file)
        return depth >= _MAX_DEPTH or _archive_may_hold_old_names(file, depth)
    if not is_pickle and not _LOGS_AND_CODE.isdisjoint(name.suffixes):
        return False
    if _COMPRESSED.match(head):
        return True
    is_binary = is_pickle or b"\0" in head
    if not is_binary or _BINARY_LOG.match(head):
        return False
    return _has_segment_in_bytes(head, file)


def may_hold_old_names(path: Path) -> bool:
    """Look at the file, and into it if it is a zip. Logs and code do not count."""
    with open(path, "rb") as file:
        return _may_hold(path, file, 0)
