"""Which torch a Python would import if there were no overlay.

This file needs only the standard library, since other environments run it: as a
script that prints the answer, and inside an overlay as ``torch._own_torch``.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import PathFinder


MARKER = "overlay-of"
"""A file at the top of an overlay, holding the path of the tree that it mirrors."""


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


def say_if_foreign() -> None:
    """An overlay reaches every child process, also those of other environments."""
    overlay = os.path.dirname(os.path.dirname(__file__))
    with open(os.path.join(overlay, MARKER), "rb") as marker:
        source = os.fsdecode(marker.read())
    own = own_root()
    if own is None or os.path.realpath(own) != os.path.realpath(source):
        instead = f"and not its own in {own}" if own else "as it has none of its own"
        print(
            f"torch-passthrough: notice: {sys.executable} is using the torch in "
            f"{source}, through an overlay on PYTHONPATH, {instead}. To give it its "
            f"own, start it with: torch-passthrough run -- {sys.executable} ...",
            file=sys.stderr,
        )


if __name__ == "__main__":
    sys.stdout.buffer.write(os.fsencode(own_root() or ""))
