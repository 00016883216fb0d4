"""Tells the objects of a content-addressed store, such as DVC's or a model hub's.

Other files, repositories and users depend on such an object staying as it is.
"""

import re
from pathlib import Path

from .output import Span


# Stores put the first digits into a folder's name, or the algorithm in front. Not all
# of them use a digest that can be checked here, so the shape of the name decides.
_BARE_DIGEST = re.compile(r"(sha\d+[-:])?[0-9a-f]{30,128}(\.dir)?")
_GIT_ANNEX = re.compile(r"[A-Z0-9_]+(-[a-zA-Z]\d+)*--[0-9a-f]{32,128}(\.\w+)*")
# A run's id has this shape too, so the content decides.
_WITH_SUFFIX = re.compile(r"([0-9a-f]+)\..+")
_ALGORITHMS = {32: "md5", 40: "sha1", 64: "sha256", 128: "sha512"}


def is_store_object(path: Path) -> bool:
    """Whether the name of this file, or of this link, is the digest of its content."""
    if _BARE_DIGEST.fullmatch(path.name) or _GIT_ANNEX.fullmatch(path.name):
        return path.is_file()
    match = _WITH_SUFFIX.fullmatch(path.name)
    if not match or len(match[1]) not in _ALGORITHMS or not path.is_file():
        return False
    return Span.whole(path).digest(_ALGORITHMS[len(match[1])]).hex() == match[1]
