"""What the files hold at each commit of the upstream series."""

import fnmatch
import re
from collections.abc import Iterator, Mapping

from series_steps import OPT_IN, READERS, Step

from torch_passthrough.errors import PassthroughError
from torch_passthrough.patching import switch


Files = Mapping[str, bytes]

# Blank lines and comments, a line, what is indented under that, and blank lines.
STATEMENT = r"(\n*)\n(?: *# .*\n)*(( *)(?=\S).*(?:{}).*)(?:\n+\3 .*)*(?P<gap>\n+)"
SHIM = r"(\n*)\n( *)# Shim, before ([\d.]+)\n(.*(?:\n+\2 .*)*)(\n+)"
# Clean keys are opt-in upstream, so their tests opt in before torch is imported.
OPT_IN_HEADER = """\
import os
import sys
import unittest


# Child processes that write old checkpoints import this file with the switch at 0.
if "TORCH_COMPILE_CLEAN_KEYS" not in os.environ:
    if "torch" in sys.modules:
        raise unittest.SkipTest("needs TORCH_COMPILE_CLEAN_KEYS=1")
    os.environ["TORCH_COMPILE_CLEAN_KEYS"] = "1"

"""


def _without_statements(text: str, pattern: str, stock: str = "") -> str:
    start = 0
    while found := re.compile(STATEMENT.format(pattern)).search(text, start):
        if f"\n{found[2]}\n" in stock:
            start = found.end(2)
        else:
            is_first = text[: found.start()].endswith(":")
            gap = "\n" if is_first else max(found[1] + "\n", found["gap"])
            text, start = (
                text[: found.start()] + gap + text[found.end() :],
                found.start(),
            )
    return text


def _for_upstream(text: str, version: str) -> str:
    """Keep a shim only for a tree that cannot do without it."""

    def numbers(version: str) -> list[int]:
        return [int(n) for n in re.findall(r"\d+", version)[:2]] or [999]

    def resolve(shim: re.Match[str]) -> str:
        if numbers(version) < numbers(shim[3]):
            return f"{shim[1]}\n{shim[4]}{shim[5]}"
        return max(shim[1] + "\n", shim[5])

    # PyTorch does not have the converter that the notices name.
    return _without_statements(re.sub(SHIM, resolve, text), r"_CONVERT \+=")


def _opted_in(text: str) -> str:
    start = text.index("\nimport ") + 1
    rest = re.sub(r"^import (os|sys|unittest)\n", "", text[start:], flags=re.M)
    return f"{text[:start]}{OPT_IN_HEADER}{rest.lstrip()}"


def _added_by(step: Step, files: Mapping[str, str]) -> set[str]:
    return {n for glob in step.files.split() for n in fnmatch.filter(files, glob)}


def _before(step: Step, files: Mapping[str, str], base: Files) -> dict[str, str]:
    added = _added_by(step, files)
    result = {name: text for name, text in files.items() if name not in added}
    for name, text, before in step.edits:
        pattern = ".*?".join(map(re.escape, text.split("…")))
        parts = re.split(pattern, result[name], flags=re.DOTALL)
        if len(parts) != 2:
            raise PassthroughError(f"{name} has {text!r} {len(parts) - 1} times")
        result[name] = before.join(parts)
    for name in result if step.lines else ():
        stock = base.get(name, b"").decode()
        result[name] = _without_statements(result[name], step.lines, stock)
    return result


def commits(base: Files, final: Files, version: str) -> Iterator[tuple[str, Files]]:
    """Yield each message with all files as that commit leaves them."""
    files = {name: _for_upstream(final[name].decode(), version) for name in final}
    files[switch.FILE] = switch.with_default(final[switch.FILE], "load").decode()
    for step in OPT_IN:
        for name in fnmatch.filter(_added_by(step, files), "test/*/test_*"):
            files[name] = _opted_in(files[name])

    stages = []
    for step in reversed(READERS + OPT_IN):
        stages.append((step.message, {**base, **{n: files[n].encode() for n in files}}))
        files = _before(step, files, base)
    for name in files:
        raise PassthroughError(f"{name} belongs to no commit. Add it to a step.")
    return reversed(stages)
