"""Which torch a Python would import if there were no overlay.

This file needs only the standard library, since other environments run it: as a
script that prints the answer, and inside an overlay as ``torch._own_torch``.
"""

from __future__ import annotations

import contextlib
import os
import sys
from importlib.machinery import PathFinder


MARKER = "overlay-of"
"""A file at the top of an overlay, holding the path of the tree that it mirrors."""
VERSION_COPY = "torch/overlay-of-version"
"""What torch/version.py held when the overlay was built."""


def own_root() -> str | None:
    path = [p for p in sys.path if not os.path.exists(os.path.join(p, MARKER))]
    # An editable install of torch adds a finder.
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    for finder in sorted(finders, key=lambda finder: finder is not PathFinder):
        spec = finder.find_spec("torch", path if finder is PathFinder else None)
        if spec is not None and spec.origin:
            root = os.path.dirname(os.path.dirname(os.path.abspath(spec.origin)))
            if not os.path.exists(os.path.join(root, MARKER)):
                return root
    return None


def _read(folder: str, name: str) -> bytes | None:
    with contextlib.suppress(OSError), open(os.path.join(folder, name), "rb") as file:
        return file.read()
    return None


def check_overlay() -> None:
    """An overlay reaches every child process, also later ones and foreign ones."""
    overlay = os.path.dirname(os.path.dirname(__file__))
    source = os.fsdecode(_read(overlay, MARKER) or b"")
    version = _read(overlay, VERSION_COPY)
    if version != _read(source, "torch/version.py"):
        raise ImportError(
            f"The torch in {source} was replaced after this overlay was built, so this "
            "process would get a mix of two versions. End `torch-passthrough run`, or "
            "the program that called activate(), and start it again."
        )
    own = own_root()
    if own is not None and _read(own, "torch/version.py") != version:
        raise ImportError(
            f"{sys.executable} has its own torch in {own}, but PYTHONPATH has an "
            f"overlay of another version, from {source}. Start it with: "
            f"torch-passthrough run -- {sys.executable} ..."
        )


if __name__ == "__main__":
    sys.stdout.buffer.write(os.fsencode(own_root() or ""))
