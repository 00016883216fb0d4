"""What TORCH_COMPILE_CLEAN_KEYS means to a torch, told without importing it."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from torch_passthrough.errors import PassthroughError
from torch_passthrough.files import read_if_present


VARIABLE = "TORCH_COMPILE_CLEAN_KEYS"
FILE = "torch/nn/_clean_keys.py"
MEANINGS = {
    "0": "off",
    "load": "load: saves old keys, and loads either spelling",
    "1": "on",
}
_DEFAULT = re.compile(rf'({VARIABLE}"(?:\) or|,) ")(\w+)'.encode())


def check_mode(mode: str) -> None:
    if mode not in MEANINGS:
        raise PassthroughError(f'the mode must be "0", "load" or "1", got {mode!r}')


def default_in(source: bytes | None) -> str | None:
    """The mode that this content of ``FILE`` has when the variable is not set."""
    found = _DEFAULT.search(source or b"")
    return found[2].decode() if found else None


def with_default(source: bytes, mode: str) -> bytes:
    return _DEFAULT.sub(lambda found: found[1] + mode.encode(), source, count=1)


class Switch(NamedTuple):
    """Earlier releases and commits of the series have other values and defaults."""

    values: list[str]
    """Empty at the first commits of the series, which have no variable."""
    default: str

    @classmethod
    def of(cls, root: Path) -> "Switch | None":
        """The switch of the torch under ``root``, or None if that is not patched."""
        module = read_if_present(root / "torch/nn/modules/module.py") or b""
        if re.search(
            rb"^from torch\.nn\._(either_spelling|second_offer) ", module, re.M
        ):
            return cls([], "load")
        if not re.search(rb"^from torch\.nn\._(loading|clean_keys) ", module, re.M):
            return None
        source = read_if_present(root / FILE) or b""
        values = re.search(rb"^if \w+ not in (.*):", source, re.M)
        if not (values and (default := default_in(source))):
            return None
        return cls(re.findall(r'"(\w+)"', values[1].decode()), default)

    def mode(self) -> str:
        return (os.environ.get(VARIABLE) if self.values else None) or self.default

    def is_valid(self) -> bool:
        return self.mode() in (self.default, *self.values)

    def describe(self) -> str:
        if not self.values:
            return f"{MEANINGS[self.default]} (this torch has no {VARIABLE})"
        value = os.environ.get(VARIABLE)
        setting = f"{VARIABLE}={value}" if value else f"{VARIABLE} is not set"
        if self.is_valid():
            return f"{MEANINGS[self.mode()]} ({setting})"
        *others, last = self.values
        return f"invalid: it must be {', '.join(others)} or {last} ({setting})"
