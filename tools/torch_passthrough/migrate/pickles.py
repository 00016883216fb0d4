"""Read a pickle as a graph of inert nodes, and edit it opcode by opcode.

Nothing is imported or called. A string that is used twice is stored once, so each
use gets a node of its own, and one use can change while the other stays.
"""

import contextlib
import hashlib
import io
import pickletools
import re
import struct
import warnings
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from .base import BadFile, check_size, MAX_NESTING, MAX_PICKLE_BYTES
from .names import has_segment


Matters = Callable[[str], bool]
_GETATTR = ("builtins.getattr", "__builtin__.getattr")


@dataclass(eq=False, slots=True)
class Node:
    kind: str  # str, value, global, sequence, dict, object, persistent or summary.
    value: Any = None
    start: int = 0
    """With ``end``, the opcode that pushed a str or a value, or last filled a dict."""
    end: int = 0
    items: Any = ()  # A sequence's elements, or what an object is made from.
    pairs: Any = ()
    state: "Node | None" = None
    uses: "list[Node] | None" = None  # For a str that the memo repeats, all its nodes.
    memo: int | None = None
    is_set_alone: bool = False  # For a key that SETITEM took, and not SETITEMS.
    count: int = 1  # How many of a sequence's elements this stands for.

    def entries(self) -> "Iterator[tuple[str, Node]]":
        return ((key.value, value) for key, value in self.pairs if key.kind == "str")

    def attributes(self) -> "dict[str, Node]":
        return dict(self.state.entries()) if self.state else {}

    def children(self) -> "list[Node]":
        pairs = [part for pair in self.pairs for part in pair]
        return [*self.items, *pairs, *([self.state] if self.state else [])]


def fingerprint(root: Node, storage: Callable[[Node], bytes]) -> bytes:
    """A digest of a value, which takes in tensor data through ``storage``."""
    known: dict[Node, bytes] = {}

    def visit(node: Node) -> bytes:
        if node.kind in ("str", "value"):
            return b"%a," % node.value
        if node not in known:
            known[node] = b"cycle %d" % len(known)
            head = b"%a" % ((node.kind, node.value, len(node.items), len(node.pairs)),)
            if node.kind == "persistent" and len(node.items) > 2:
                parts = [visit(node.items[1]), storage(node)]
            else:
                parts = list(map(visit, node.children()))
            known[node] = hashlib.sha256(b"".join([head, *parts])).digest()
        return known[node]

    digest = visit(root)
    known.clear()  # `visit` refers to itself, so the nodes would wait for a collection.
    return digest


def _summary(nodes: list[Node], matters: Matters) -> Node | None:
    """One node for a long run of plain data, with no tensor and no name in it."""
    if len(nodes) < 64:
        return None
    pending, seen = list(nodes), set()
    for node in pending:
        if node.kind == "persistent" or (node.kind == "str" and matters(node.value)):
            return None
        if node.kind == "value" and has_segment(node.value):
            return None
        if node.kind not in ("str", "value") and node not in seen:
            seen.add(node)
            pending += node.children()
    digest = fingerprint(Node("sequence", items=nodes), lambda _: b"")
    return Node("summary", digest, count=len(nodes))


_KINDS = {
    opcode.name: opcode.stack_after[0].name
    for opcode in pickletools.opcodes
    if not opcode.stack_before and len(opcode.stack_after) == 1
}
_GETS = {"BINGET", "LONG_BINGET", "GET"}
_CONSTANTS = {"NEWTRUE": True, "NEWFALSE": False}
_MARKED = {"TUPLE", "LIST", "FROZENSET", "DICT", "OBJ", "INST", "POP_MARK"}
_MARKED |= {"APPENDS", "ADDITEMS", "SETITEMS"}
_TAKES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2, "POP": 1}
_TAKES |= {"REDUCE": 2, "NEWOBJ": 2, "NEWOBJ_EX": 3, "BUILD": 1}
_TAKES |= {"BINPERSID": 1, "STACK_GLOBAL": 2}


def encode(value: str | int) -> bytes:
    """The opcode that pushes ``value``."""
    if isinstance(value, int):
        return b"\x8a\x08" + struct.pack("<q", value)
    data = value.encode(errors="surrogatepass")
    return b"X" + struct.pack("<I", len(data)) + data


@dataclass
class Pickle:
    data: bytes
    root: Node
    globals: set[str]
    persistent: list[Node]
    frames: list[tuple[int, int]] = field(repr=False)

    @classmethod
    def read(cls, stream: Any, matters: Matters | None = None) -> "Pickle":
        """Read one pickle from ``stream``, and leave the stream just after it.

        With ``matters``, plain data such as a history of losses takes no memory, and
        only the strings that it picks can be edited.
        """
        origin = stream.tell()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Bad escapes in damaged text opcodes.
                machine = _Machine(_recalled(stream) if matters else None, matters)
                stream.seek(origin)
                for opcode, argument, position in pickletools.genops(stream):
                    start, end = (position or 0) - origin, stream.tell() - origin
                    machine.step(opcode.name, argument, start, end)
            (root,) = machine.stack
        except (ValueError, LookupError, AttributeError, OverflowError) as error:
            reason = str(error)[:100]
            raise BadFile(f"its pickle is truncated or damaged ({reason})") from None
        stream.seek(origin)
        data = stream.read(end)
        return cls(data, root, machine.globals, machine.persistent, machine.frames)

    @classmethod
    def parse(cls, data: bytes, matters: Matters | None = None) -> "Pickle":
        return cls.read(io.BytesIO(data), matters)

    def edited(
        self,
        values: Mapping[Node, str | int],
        raw: Mapping[tuple[int, int], bytes] | None = None,
    ) -> bytes:
        """The pickle with new ``values`` for some nodes, and ``raw`` byte ranges."""
        # Frames are optional, and their lengths would be wrong.
        edits = {**dict.fromkeys(self.frames, b""), **(raw or {})}
        size = len(self.data)
        for node in values:
            if (node.start, node.end) not in edits:
                for use in node.uses or [node]:
                    code = encode(values.get(use, use.value))
                    edits[use.start, use.end] = code
                    size += len(code)
                    check_size("converted pickle", size, 2 * MAX_PICKLE_BYTES)
        parts, position = [], 0
        for (start, end), code in sorted(edits.items()):
            parts += [self.data[position:start], code]
            position = end
        return b"".join([*parts, self.data[position:]])


def _recalled(stream: Any) -> set[int]:
    """The memo entries that a pickle may read again. It writes one for most values."""
    if isinstance(stream, io.BytesIO):  # Bytes that only look like this do no harm.
        found = re.finditer(rb"(?s)(?=j(....)|g(\d{1,10})\n)", stream.getvalue())
        gets = (int(m[2]) if m[2] else int.from_bytes(m[1], "little") for m in found)
        return {*range(256), *gets}
    indexes: set[Any] = set()
    with contextlib.suppress(ValueError):  # The next pass finds the first fault.
        for opcode, argument, _ in pickletools.genops(stream):
            if opcode.name in _GETS:
                indexes.add(argument)
    return indexes


class _Machine:
    """The unpickler's stack and memo, over nodes."""

    def __init__(
        self, recalled: Container[int] | None, matters: Matters | None
    ) -> None:
        self.recalled, self.matters, self.memo_size = recalled, matters, 0
        self.stack: list[Node] = []
        self.marked: list[list[Node]] = []
        self.memo: dict[int, Node] = {}
        self.globals: set[str] = set()
        self.persistent: list[Node] = []
        self.frames: list[tuple[int, int]] = []

    def step(self, name: str, argument: Any, start: int, end: int) -> None:
        stack = self.stack
        if name in ("BINPUT", "LONG_BINPUT", "MEMOIZE", "PUT"):
            index = stack[-1].memo = self.memo_size if argument is None else argument
            self.memo_size += 1
            if self.recalled is None or index in self.recalled:
                self.memo[index] = stack[-1]
        elif name in _GETS:
            stack.append(self._repeat(self.memo[argument], start, end))
        elif name == "MARK":
            if len(self.marked) >= MAX_NESTING:
                raise BadFile(f"its nesting is over the limit of {MAX_NESTING:,}")
            self.marked.append(stack)
            self.stack = []
        elif name in _MARKED:
            self.stack = self.marked.pop()
            self._consume(name, self._prune(name, stack), argument, end)
        elif name == "POP" and not stack:
            self.stack = self.marked.pop()
        elif count := _TAKES.get(name):
            self._consume(name, [stack.pop() for _ in range(count)][::-1], None, end)
        elif name == "GLOBAL":
            stack.append(self._global(argument.replace(" ", ".")))
        elif name in _KINDS:
            kind = _KINDS[name]
            if kind == "dict":
                stack.append(Node("dict", pairs=[]))
            elif kind in ("list", "tuple", "set"):
                stack.append(Node("sequence", kind, items=[]))
            else:
                kind = "str" if kind == "str" else "value"
                stack.append(Node(kind, _CONSTANTS.get(name, argument), start, end))
        elif name == "DUP":
            stack.append(self._repeat(stack[-1], start, end))
        elif name == "FRAME":
            self.frames.append((start, end))

    def _repeat(self, node: Node, start: int, end: int) -> Node:
        if node.kind != "str" or (self.matters and not self.matters(node.value)):
            return node
        node.uses = node.uses or [node]
        node.uses.append(use := Node("str", node.value, start, end, uses=node.uses))
        return use

    def _prune(self, name: str, taken: list[Node]) -> list[Node]:
        """Pickle fills lists and dicts in runs of 1,000, so little is held at once."""
        if self.matters is None:
            return taken
        if name in ("APPENDS", "ADDITEMS"):
            return [summary] if (summary := _summary(taken, self.matters)) else taken
        # A key that is a string may be the clean spelling of another, so it stays.
        if name == "SETITEMS" and all(key.kind != "str" for key in taken[::2]):
            if summary := _summary(taken, self.matters):
                return [summary, summary]
        return taken

    def _global(self, name: str) -> Node:
        if name not in _GETATTR:  # Only its calls count.
            self.globals.add(name)
        return Node("global", name)

    def _call(self, taken: list[Node]) -> Node:
        maker = taken[0].value if taken[0].kind == "global" else None
        if maker in _GETATTR:  # Python 3.11.2 pickles the member of an enum so.
            match [(n.kind, n.value) for part in taken[1:] for n in part.items]:
                case [("global", owner), ("str", member)]:
                    self.globals.add(f"{owner}.{member}")
                case _:
                    self.globals.add(maker)
        return Node("object", maker, items=taken, pairs=[])

    def _consume(self, name: str, taken: list[Node], argument: Any, end: int) -> None:
        stack = self.stack
        if name in ("SETITEM", "SETITEMS", "DICT"):
            if name == "DICT":
                stack.append(Node("dict", pairs=[]))
            if stack[-1].kind not in ("dict", "object"):
                raise ValueError(f"{name} on a {stack[-1].kind}")
            stack[-1].pairs.extend(zip(taken[::2], taken[1::2], strict=True))
            stack[-1].end = end
            if name == "SETITEM":
                taken[0].is_set_alone = True
        elif name in ("APPEND", "APPENDS", "ADDITEMS"):
            stack[-1].items.extend(taken)
        elif name == "BUILD":
            if stack[-1].kind != "object":
                raise ValueError(f"BUILD on a {stack[-1].kind}")
            stack[-1].state = taken[0]
        elif name in ("REDUCE", "NEWOBJ", "NEWOBJ_EX", "OBJ", "INST"):
            if name == "INST":
                taken.insert(0, self._global(argument.replace(" ", ".")))
            stack.append(self._call(taken))
        elif name == "BINPERSID":
            stack.append(Node("persistent", items=taken[0].items))
            self.persistent.append(stack[-1])
        elif name == "STACK_GLOBAL":
            stack.append(self._global(f"{taken[0].value}.{taken[1].value}"))
        elif not name.startswith("POP"):
            stack.append(Node("sequence", name.rstrip("123").lower(), items=taken))
