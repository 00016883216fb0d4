"""Which strings in a pickled checkpoint are names, and what they become."""

import struct
from collections import deque
from collections.abc import Callable, Iterator

from torch_passthrough.migrate.base import (
    BadFile,
    check_merges,
    clean,
    clean_module_name,
    has_segment,
    MAX_NESTING,
    merging,
    show,
    Trail,
)
from torch_passthrough.migrate.pickles import encode, fingerprint, Node, Pickle


_DEEPSPEED_NAMES = ("buffer_names", "shared_params", "sparse_tensor_module_names")
# The groups of an optimizer, and of Lightning's finetuning callbacks.
_GROUPS = {"param_groups", "internal_optimizer_metadata"}


def holds_names(trail: Trail) -> bool:
    """Whether a known tool keeps names of parameters as values under ``trail``."""
    keys = [step for step in trail if isinstance(step, str)]
    segments = ".".join(keys[-2:]).split(".")  # DCP joins keys with dots.
    if segments[-1] in ("params", "param_names"):
        return not _GROUPS.isdisjoint(segments)
    return bool(trail) and trail[0] in _DEEPSPEED_NAMES


def _is_module(node: Node) -> bool:
    wrapper = str(node.value).endswith(".OptimizedModule")
    return wrapper or {"_modules", "_parameters"} <= node.attributes().keys()


def _below(node: Node, trail: Trail) -> Iterator[tuple[Node, Trail]]:
    index = 0
    for item in node.items:
        yield item, (*trail, index) if node.kind == "sequence" else trail
        index += item.count
    for key, value in node.pairs:
        yield value, (*trail, key.value)
    if node.state:
        yield node.state, trail


class PickledKeys:
    """The old keys in a pickle that is stored under the keys ``trail``."""

    def __init__(self, pickle: Pickle, trail: Trail = ()) -> None:
        self.pickle = pickle
        self.renames: dict[Node, str] = {}
        self.has_module = False
        self._dicts: list[Node] = []
        self._metadata: list[Node] = []
        self._keys: list[tuple[Trail, str]] = []
        self._module_names: list[tuple[Trail, str]] = []
        self._strings = {pickle.root: trail}
        self._walk(trail)
        # The keys, or failing those, the entries of a hand-stripped _metadata.
        found = self._keys or self._module_names
        self.old_keys = list(dict.fromkeys(name for _, name in found))
        self.places = [show(place) for place in dict.fromkeys(t for t, _ in found)]
        self.left = [
            (place, text)
            for node, place in self._strings.items()
            if has_segment(text := self.renames.get(node, node.value))
        ]

    def _walk(self, trail: Trail) -> None:
        seen, queue = set(), deque([(self.pickle.root, trail, 0, True)])
        while queue:
            node, trail, depth, editable = queue.popleft()
            if depth > MAX_NESTING:
                raise BadFile(f"its nesting is over the limit of {MAX_NESTING:,}")
            if node.kind == "object" and _is_module(node):
                self.has_module = True  # In here, _orig_mod is a real attribute.
                editable = False
            # One list can be both a plain value and an optimizer's names.
            names = editable and holds_names(trail)
            if (node, editable, names) in seen:
                continue
            seen.add((node, editable, names))
            if editable:
                self._rename_in(node, trail, names)
            below = [(key, trail, False) for key, _ in node.pairs]
            below += [(*child, editable) for child in _below(node, trail)]
            for child, place, may_edit in below:
                if child.items or child.pairs:
                    queue.append((child, place, depth + 1, may_edit))
                elif has_segment(child.value):
                    self._strings.setdefault(child, place)

    def _rename_in(self, node: Node, trail: Trail, values_are_names: bool) -> None:
        def rename(
            nodes: list[Node],
            rule: Callable[[str], str],
            found: list[tuple[Trail, str]],
        ) -> bool:
            old = [n for n in nodes if n.kind == "str" and rule(n.value) != n.value]
            self.renames.update((n, rule(n.value)) for n in old)
            found += [(trail, n.value) for n in old]
            return bool(old)

        keys = [key for key, _ in node.pairs]
        if trail[-1:] == ("_metadata",):
            if rename(keys, clean_module_name, self._module_names):
                self._metadata.append(node)
        elif rename(keys, clean, self._keys):
            self._dicts.append(node)
        if values_are_names:
            rename(
                [*node.items, *(value for _, value in node.pairs)], clean, self._keys
            )

    def convert(self, storage: Callable[[Node], bytes]) -> bytes:
        """The converted pickle. Of two equal entries for a key, loading keeps one."""
        raw: dict[tuple[int, int], bytes] = {}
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
