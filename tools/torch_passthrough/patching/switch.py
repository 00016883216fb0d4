"""What TORCH_COMPILE_CLEAN_KEYS means to a torch, told without importing it."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from ..errors import PassthroughError
from ..files import read_if_present


VARIABLE = "TORCH_COMPILE_CLEAN_KEYS"
MODULE = "torch.nn._compiled.mode"
FILE = "torch/nn/_compiled/mode.py"
MEANINGS = {
    "0": "off",
    "load": "load: saves old keys, and loads either spelling",
    "1": "on",
}
_DEFAULT = re.compile(rf'({VARIABLE}"\) or ")(\w+)'.encode())


def check_mode(mode: str) -> None:
    if mode not in MEANINGS:
        raise PassthroughError(f'the mode must be "0", "load" or "1", got {mode!r}')


def default_in(source: bytes | None) -> str | None:
    """The mode that this source has when the variable is not set."""
    found = _DEFAULT.search(source or b"")
    return found[2].decode() if found else None


def with_default(source: bytes, mode: str) -> bytes:
    return _DEFAULT.sub(lambda found: found[1] + mode.encode(), source, count=1)


class Switch(NamedTuple):
    """The modes that a torch has."""

    values: list[str]
    """The first commits of the upstream series do not have "1"."""
    default: str

    @classmethod
    def of(cls, root: Path) -> "Switch | None":
        """The switch of the torch under ``root``, or None if that does not have it."""
        module = read_if_present(root / "torch/nn/modules/module.py") or b""
        source = read_if_present(root / FILE) or b""
        values = re.search(rb"^if MODE not in (.*):", source, re.M)
        if MODULE.encode() in module and values and (default := default_in(source)):
            return cls(re.findall(r'"(\w+)"', values[1].decode()), default)
        return None

    def mode(self) -> str:
        return os.environ.get(VARIABLE) or self.default

    def describe(self) -> str:
        value = os.environ.get(VARIABLE)
        setting = f"{VARIABLE}={value}" if value else f"{VARIABLE} is not set"
        if self.mode() in self.values:
            return f"{MEANINGS[self.mode()]} ({setting})"
        *others, last = self.values
        return f"invalid: it must be {', '.join(others)} or {last} ({setting})"
