"""Which strings in a pickled checkpoint are names, and what they become."""

import functools
import struct
from collections import defaultdict, deque
from collections.abc import Callable, Iterator

from .base import BadFile, check_merges, MAX_NESTING, merging, show, Trail
from .names import has_segment
from .pickles import encode, fingerprint, Node, Pickle
from .rules import Rename, Rule


_DEEPSPEED_NAMES = ("buffer_names", "shared_params", "sparse_tensor_module_names")
# The groups of an optimizer, and of Lightning's finetuning callbacks.
_GROUPS = {"param_groups", "internal_optimizer_metadata"}

_WRAPPER_ENTRY = b"}" + encode("version") + b"K\x01s"  # {"version": 1}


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


def _is_plain_tensor(node: Node) -> bool:
    """Most of a checkpoint's nodes are inside these, which hold no name."""
    return node.kind == "object" and node.value == "torch._utils._rebuild_tensor_v2"


def _is_scalar(node: Node) -> bool:
    if _is_plain_tensor(node):  # It is made from a storage, an offset and a shape.
        return not any(shape.items for shape in node.items[-1].items[2:3])
    return "._rebuild_" not in str(node.value)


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
    """The names that ``rule`` changes in a pickle that is stored under ``trail``."""

    def __init__(self, pickle: Pickle, rule: Rule, trail: Trail = ()) -> None:
        self.pickle, self._rule = pickle, rule
        self.renames: dict[Node, str] = {}
        self.has_module = False
        self._dicts: list[tuple[Node, Rename]] = []
        self._metadata: dict[Node, Trail] = {}
        self._spelled: dict[Node, tuple[dict[Node, str], Trail]] = {}
        self._keys: list[tuple[Trail, str]] = []
        self._module_names: list[tuple[Trail, str]] = []
        self._strings = {pickle.root: trail}
        places = list(self._walk(trail))
        for node, place, _ in places:
            self._learn(node, place)
        for node, place, values_are_names in places:
            self._rename_in(node, place, values_are_names)
        # The keys, or failing those, the entries of a hand-stripped _metadata.
        found = self._keys or self._module_names
        self.old_keys = list(dict.fromkeys(name for _, name in found))
        self.by_place: dict[Trail, list[str]] = defaultdict(list)
        for place, name in found:
            self.by_place[place].append(name)
        self.places = list(map(show, self.by_place))
        self.left = [
            (place, text)
            for node, place in self._strings.items()
            if has_segment(text := self.renames.get(node, node.value))
        ]

    @classmethod
    def of(cls, pickle: Pickle, rule: Rule, trail: Trail = ()) -> "PickledKeys":
        """``pickle`` was read with ``rule.may_change``, which misses names like "bias".

        All uses of such a string are one node, so it has to be read again.
        """
        keys = cls(pickle, rule, trail)
        if missed := {n.value for n in keys.renames if not rule.may_change(n.value)}:
            again = Pickle.parse(
                pickle.data, lambda s: s in missed or rule.may_change(s)
            )
            return cls(again, rule, trail)
        return keys

    def _walk(self, trail: Trail) -> Iterator[tuple[Node, Trail, bool]]:
        """Yield what may hold names, its place, and whether its values are names."""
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
            is_new = (node, editable, names) not in seen
            # With segments to add, each place has its own rule.
            is_due = is_new or self._rule.adds_segments
            if is_due and editable and (node.pairs or names):
                yield node, trail, names
            if not is_new:
                continue
            seen.add((node, editable, names))
            below = [(key, trail, False) for key, _ in node.pairs]
            below += [(*child, editable) for child in _below(node, trail)]
            for child, place, may_edit in below:
                if _is_plain_tensor(child) or child.kind == "persistent":
                    continue
                if child.items or child.pairs:
                    queue.append((child, place, depth + 1, may_edit))
                elif has_segment(child.value):
                    self._strings.setdefault(child, place)

    def _learn(self, node: Node, trail: Trail) -> None:
        """Show the rule what it needs to know about a dict before it names anything."""
        if metadata := node.attributes().get("_metadata"):
            self._rule.learn(trail, dict(metadata.entries()))
        if self._rule.adds_segments:
            self._rule.scalars |= {k for k, v in node.entries() if _is_scalar(v)}

    def _rename(
        self, node: Node, trail: Trail, names: list[Node], rename: Rename
    ) -> list[str]:
        """Return the names in ``node`` that change."""
        new = {name: rename(name.value) for name in names if name.kind == "str"}
        if self._rule.has_place(trail):
            earlier, place = self._spelled.setdefault(node, (new, trail))
            if earlier.keys() == new.keys() and earlier != new:
                raise BadFile(
                    f"{show(place)} and {show(trail)} are one object, which cannot be "
                    "spelled in two ways. Save a copy in one of those places"
                )
        changed = {name: text for name, text in new.items() if text != name.value}
        self.renames.update(changed)
        return [name.value for name in changed]

    def _rename_in(self, node: Node, trail: Trail, values_are_names: bool) -> None:
        keys = [key for key, _ in node.pairs]
        if keys and trail[-1:] == ("_metadata",):
            rename = self._paths(node, trail)
            if old := self._rename(node, trail, keys, rename):
                self._module_names += [(trail, name) for name in old]
                self._metadata[node] = trail
        elif keys:
            rename = self._rule.keys(trail)
            if old := self._rename(node, trail, keys, rename):
                self._keys += [(trail, name) for name in old]
                self._dicts.append((node, rename))
        if values_are_names:
            values = [*node.items, *(value for _, value in node.pairs)]
            old = self._rename(node, trail, values, self._rule.keys(trail))
            self._keys += [(trail, name) for name in old]

    def _paths(self, metadata: Node, trail: Trail) -> Rename:
        """The entry of a wrapper stays, if that is where the rule wants one."""
        rename, own = self._rule.paths(trail), self._rule.own_at(trail[:-1])
        paths = {path for path, _ in metadata.entries() if f"{path}." not in own}

        def rename_unless_done(path: str) -> str:
            wanted = {rename(path), *self._rule.wrapper_paths(trail, path)}
            is_done = len(wanted) > 1 and path in wanted and wanted <= paths
            return path if is_done else rename(path)

        return rename_unless_done

    def convert(self, storage: Callable[[Node], bytes]) -> bytes:
        """The converted pickle. Of two equal entries for a key, loading keeps one."""
        raw: dict[tuple[int, int], bytes] = defaultdict(bytes)
        contents = functools.partial(fingerprint, storage=storage)
        for node, rename in self._dicts:
            check_merges(node.entries(), contents, rename)
        for node, trail in self._metadata.items():
            renamed = [(key, entry) for key, entry in node.pairs if key in self.renames]
            for key, _ in renamed:
                for path in self._rule.wrapper_paths(trail, key.value):
                    pair = encode(path) + _WRAPPER_ENTRY + b"s" * key.is_set_alone
                    raw[key.start, key.start] += pair
            rename = self._paths(node, trail)
            for group in merging(node.entries(), rename):
                # The inner module's entry has the longest name and has to be set last.
                name, entry = max(reversed(group), key=lambda item: len(item[0]))
                if entry is not group[-1][1] and entry.memo is not None:
                    again = encode(rename(name)) + b"j" + struct.pack("<I", entry.memo)
                    raw[node.end, node.end] += again + b"s"
        return self.pickle.edited(self.renames, raw)
