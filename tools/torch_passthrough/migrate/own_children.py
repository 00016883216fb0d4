"""Where a model's author called a child ``_orig_mod``. That name has to stay."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from .base import MAX_HEADER_BYTES


_OLD = "_orig_mod."


def _places(names: Collection[str]) -> set[str]:
    """Each prefix that is followed by the segment."""
    found = set()
    for name in names:
        start = f".{name}".find(f".{_OLD}")
        while start >= 0:
            found.add(name[:start])
            start = f".{name}".find(f".{_OLD}", start + 1)
    return found


def own_children(keys: Collection[str], paths: Collection[str] = ()) -> set[str]:
    """The prefixes, such as ``"a._orig_mod."``, whose parent is no wrapper.

    A wrapper has nothing but its module. ``paths`` are those of ``_metadata``.
    """
    modules = {f"{path}." for path in paths}
    places, known = _places(modules or keys), set(keys)
    beside = defaultdict(list)
    for name in (*known, *modules) if places else ():
        for end in [0, *(i + 1 for i, c in enumerate(name) if c == ".")]:
            rest = name[end:]
            if name[:end] in places and rest.strip(".") and not rest.startswith(_OLD):
                beside[name[:end]].append(rest)

    def shows_child(place: str, rest: str) -> bool:
        if place + rest in modules:
            return True
        if place + _OLD + rest in known or _OLD in rest:  # Two spellings are mixed.
            return False
        # Scripts put entries of their own, such as a step count, beside the weights.
        return "." not in rest and bool(place) if modules else "." in place + rest

    return {p + _OLD for p in beside if any(shows_child(p, r) for r in beside[p])}


def of_shards(folder: Path) -> dict[str, set[str]]:
    """By the name of each shard, what its index shows. A shard may show too little."""
    found: dict[str, set[str]] = {}
    for path in folder.iterdir():
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            if ".index." in path.name and path.stat().st_size <= MAX_HEADER_BYTES:
                shards = dict(json.loads(path.read_bytes())["weight_map"])
                found |= dict.fromkeys(shards.values(), own_children(shards))
    return found
