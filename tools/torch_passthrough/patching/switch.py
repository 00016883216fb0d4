"""What TORCH_COMPILE_CLEAN_KEYS means to a torch, told without importing it."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from torch_passthrough.files import read_if_present


VARIABLE = "TORCH_COMPILE_CLEAN_KEYS"
MEANINGS = {
    "0": "off",
    "load": "load: saves old keys, and loads either spelling",
    "1": "on",
}


class Switch(NamedTuple):
    """Earlier releases and commits of the series have other values and defaults."""

    values: list[str]
    default: str

    @classmethod
    def of(cls, root: Path) -> "Switch | None":
        """The switch of the torch under ``root``, or None if that has none."""
        module = read_if_present(root / "torch/nn/modules/module.py") or b""
        if not re.search(rb"^from torch\.nn\._(loading|clean_keys) ", module, re.M):
            return None
        source = (read_if_present(root / "torch/nn/_clean_keys.py") or b"").decode()
        found = re.search(rf'{VARIABLE}"\) or "(\w+)"\s+if \w+ not in (.*):', source)
        return cls(re.findall(r'"(\w+)"', found[2]), found[1]) if found else None

    def mode(self) -> str:
        return os.environ.get(VARIABLE) or self.default

    def describe(self) -> str:
        value = os.environ.get(VARIABLE)
        setting = f"{VARIABLE}={value}" if value else f"{VARIABLE} is not set"
        if self.mode() in self.values:
            return f"{MEANINGS[self.mode()]} ({setting})"
        *others, last = self.values
        return f"invalid: it must be {', '.join(others)} or {last} ({setting})"
