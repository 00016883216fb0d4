"""Which strings in a pickled checkpoint are names, and what they become."""

import hashlib
import struct
from collections import deque
from collections.abc import Callable, Sequence

from torch_passthrough.migrate.base import (
    BadFile,
    check_merges,
    clean,
    clean_module_name,
    MAX_NESTING,
    merging,
)
from torch_passthrough.migrate.pickles import encode, Node, Pickle


def holds_parameter_names(trail: Sequence[str]) -> bool:
    """Whether the keys in ``trail`` lead to an optimizer's list of names."""
    segments = ".".join(trail).split(".")
    return segments[-1] in ("params", "param_names") and "param_groups" in segments


def _is_module(node: Node) -> bool:
    wrapper = str(node.value).endswith(".OptimizedModule")
    return wrapper or {"_modules", "_parameters"} <= node.attributes().keys()


class PickledKeys:
    """The old keys in a pickle that is stored under the keys ``trail``."""

    def __init__(self, pickle: Pickle, trail: tuple[str, ...] = ()) -> None:
        self.pickle = pickle
        self.renames: dict[Node, str] = {}
        self.has_module = False
        self._dicts: list[Node] = []
        self._metadata: list[Node] = []
        self._keys: list[str] = []
        self._module_names: list[str] = []
        seen, queue = set(), deque([(pickle.root, trail, 0)])
        while queue:
            node, trail, depth = queue.popleft()
            if depth > MAX_NESTING:
                raise BadFile(f"its nesting is over the limit of {MAX_NESTING:,}")
            # One list can be both a plain value and an optimizer's names.
            if node.kind == "sequence" and holds_parameter_names(trail):
                self._rename(node.items, clean, self._keys)
            if node not in seen:
                seen.add(node)
                queue.extend(
                    (child, keys[-2:], depth + 1)
                    for child, keys in self._visit(node, trail)
                    if child.items or child.pairs
                )

    @property
    def old_keys(self) -> list[str]:
        """The keys, or failing those, the entries of a hand-stripped ``_metadata``."""
        return list(dict.fromkeys(self._keys or self._module_names))

    def _rename(
        self, nodes: Sequence[Node], rename: Callable[[str], str], found: list[str]
    ) -> bool:
        before = len(found)
        for node in nodes:
            if node.kind == "str" and (name := rename(node.value)) != node.value:
                self.renames[node] = name
                found.append(node.value)
        return len(found) > before

    def _visit(
        self, node: Node, trail: tuple[str, ...]
    ) -> list[tuple[Node, tuple[str, ...]]]:
        if node.kind == "object" and _is_module(node):
            self.has_module = True  # In here, _orig_mod is a real attribute.
            return []
        keys = [key for key, _ in node.pairs]
        if trail[-1:] == ("_metadata",):
            if self._rename(keys, clean_module_name, self._module_names):
                self._metadata.append(node)
        elif self._rename(keys, clean, self._keys):
            self._dicts.append(node)
        below = [(item, trail) for item in node.items]
        below += [(node.state, ())] if node.state else []
        return below + [
            (value, (*trail, key.value if key.kind == "str" else ""))
            for key, value in node.pairs
        ]

    def convert(
        self,
        storage: Callable[[Node], bytes],
        raw: dict[tuple[int, int], bytes] | None = None,
    ) -> bytes:
        """The converted pickle. Of two equal entries for a key, loading keeps one."""
        raw = dict(raw or {})
        for node in self._dicts:
            check_merges(node.entries(), lambda value: fingerprint(value, storage))
        for node in self._metadata:
            for group in merging(node.entries(), clean_module_name):
                # The inner module's entry has the longest name and has to be set last.
                name, entry = max(reversed(group), key=lambda item: len(item[0]))
                if entry is not group[-1][1] and entry.memo is not None:
                    again = encode(clean_module_name(name))
                    again += b"j" + struct.pack("<I", entry.memo) + b"s"
                    place = (node.end, node.end)
                    raw[place] = raw.get(place, b"") + again
        return self.pickle.edited(self.renames, raw)


def fingerprint(root: Node, storage: Callable[[Node], bytes]) -> bytes:
    """A digest of a value, which takes in tensor data through ``storage``."""
    known: dict[Node, bytes] = {}

    def visit(node: Node) -> bytes:
        if node not in known:
            known[node] = b"cycle %d" % len(known)
            children = [*node.items, *(part for pair in node.pairs for part in pair)]
            if node.kind == "persistent" and len(children) > 2:
                parts = [visit(children[1]), storage(node)]
            else:
                children += [node.state] if node.state else []
                parts = list(map(visit, children))
            head = ascii((node.kind, node.value, len(node.items), len(node.pairs)))
            known[node] = hashlib.sha256(b"".join([head.encode(), *parts])).digest()
        return known[node]

    return visit(root)
