"""Read a pickle as a graph of inert nodes, and edit it opcode by opcode.

Nothing is imported or called. A string that is used twice is stored once, so each
use gets a node of its own, and one use can change while the other stays.
"""

import io
import pickletools
import struct
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch_passthrough.migrate.base import (
    BadFile,
    check_size,
    MAX_NESTING,
    MAX_PICKLE_BYTES,
)


@dataclass(eq=False, slots=True)
class Node:
    kind: str
    """str, value, global, sequence, dict, object or persistent."""
    value: Any = None
    start: int = 0
    """With ``end``, the opcode that pushed a str or a value, or last filled a dict."""
    end: int = 0
    items: Any = ()
    """A sequence's elements, or what an object is made from."""
    pairs: Any = ()
    state: "Node | None" = None
    uses: "list[Node] | None" = None
    """For a str that the memo repeats, all of its nodes."""
    memo: int | None = None

    def entries(self) -> "Iterator[tuple[str, Node]]":
        return ((key.value, value) for key, value in self.pairs if key.kind == "str")

    def attributes(self) -> "dict[str, Node]":
        return dict(self.state.entries()) if self.state else {}


_KINDS = {
    opcode.name: opcode.stack_after[0].name
    for opcode in pickletools.opcodes
    if not opcode.stack_before and len(opcode.stack_after) == 1
}
_CONSTANTS = {"NEWTRUE": True, "NEWFALSE": False}
_MARKED = {"TUPLE", "LIST", "FROZENSET", "DICT", "OBJ", "INST", "POP_MARK"}
_MARKED |= {"APPENDS", "ADDITEMS", "SETITEMS"}
_TAKES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2, "POP": 1}
_TAKES |= {"REDUCE": 2, "NEWOBJ": 2, "NEWOBJ_EX": 3, "BUILD": 1}
_TAKES |= {"BINPERSID": 1, "STACK_GLOBAL": 2}


def _repeat(node: Node, start: int, end: int) -> Node:
    if node.kind != "str":
        return node
    node.uses = node.uses or [node]
    node.uses.append(use := Node("str", node.value, start, end, uses=node.uses))
    return use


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
    def read(cls, stream: Any) -> "Pickle":
        """Read one pickle from ``stream``, and leave the stream just after it."""
        origin, machine = stream.tell(), _Machine()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Bad escapes in damaged text opcodes.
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
    def parse(cls, data: bytes) -> "Pickle":
        return cls.read(io.BytesIO(data))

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
                    edits[use.start, use.end] = code = encode(
                        values.get(use, use.value)
                    )
                    size += len(code)
                    check_size("converted pickle", size, 2 * MAX_PICKLE_BYTES)
        parts, position = [], 0
        for (start, end), code in sorted(edits.items()):
            parts += [self.data[position:start], code]
            position = end
        return b"".join([*parts, self.data[position:]])


class _Machine:
    """The unpickler's stack and memo, over nodes."""

    def __init__(self) -> None:
        self.stack: list[Node] = []
        self.marked: list[list[Node]] = []
        self.memo: dict[int, Node] = {}
        self.globals: set[str] = set()
        self.persistent: list[Node] = []
        self.frames: list[tuple[int, int]] = []

    def step(self, name: str, argument: Any, start: int, end: int) -> None:
        stack = self.stack
        if name in ("BINPUT", "LONG_BINPUT", "MEMOIZE", "PUT"):
            index = len(self.memo) if argument is None else argument
            self.memo[index], stack[-1].memo = stack[-1], index
        elif name in ("BINGET", "LONG_BINGET", "GET"):
            stack.append(_repeat(self.memo[argument], start, end))
        elif name == "MARK":
            if len(self.marked) >= MAX_NESTING:
                raise BadFile(f"its nesting is over the limit of {MAX_NESTING:,}")
            self.marked.append(stack)
            self.stack = []
        elif name in _MARKED:
            self.stack = self.marked.pop()
            self._consume(name, stack, argument, end)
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
                value = _CONSTANTS.get(name, argument)
                stack.append(
                    Node("str" if kind == "str" else "value", value, start, end)
                )
        elif name == "DUP":
            stack.append(_repeat(stack[-1], start, end))
        elif name == "FRAME":
            self.frames.append((start, end))

    def _global(self, name: str) -> Node:
        self.globals.add(name)
        return Node("global", name)

    def _consume(self, name: str, taken: list[Node], argument: Any, end: int) -> None:
        stack = self.stack
        if name in ("SETITEM", "SETITEMS", "DICT"):
            if name == "DICT":
                stack.append(Node("dict", pairs=[]))
            if stack[-1].kind not in ("dict", "object"):
                raise ValueError(f"{name} on a {stack[-1].kind}")
            stack[-1].pairs.extend(zip(taken[::2], taken[1::2], strict=True))
            stack[-1].end = end
        elif name in ("APPEND", "APPENDS", "ADDITEMS"):
            stack[-1].items.extend(taken)
        elif name == "BUILD":
            if stack[-1].kind != "object":
                raise ValueError(f"BUILD on a {stack[-1].kind}")
            stack[-1].state = taken[0]
        elif name in ("REDUCE", "NEWOBJ", "NEWOBJ_EX", "OBJ", "INST"):
            if name == "INST":
                taken.insert(0, self._global(argument.replace(" ", ".")))
            maker = taken[0].value if taken[0].kind == "global" else None
            stack.append(Node("object", maker, items=taken, pairs=[]))
        elif name == "BINPERSID":
            stack.append(Node("persistent", items=taken[0].items))
            self.persistent.append(stack[-1])
        elif name == "STACK_GLOBAL":
            stack.append(self._global(f"{taken[0].value}.{taken[1].value}"))
        elif not name.startswith("POP"):
            stack.append(Node("sequence", name.rstrip("123").lower(), items=taken))
