"""What the files hold at each commit of the upstream series."""

import fnmatch
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from series_steps import Edit, FLIP, KEYS, NOT_UPSTREAM, OPT_IN, READERS, WARN

from torch_passthrough.errors import PassthroughError
from torch_passthrough.patching.patch import Patch


Files = Mapping[str, bytes]

WARNING_PERIOD = Path(__file__).with_name("warning_period")
DEFAULT = 'os.environ.get("TORCH_COMPILE_CLEAN_KEYS") or "{}"'
# These build a compiled model's names from the eager one's. Not every tree has all.
SPELL_OLD_NAMES = [
    f"test/inductor/test_{name}.py"
    for name in (
        "decompose_mem_bound_mm",
        "group_batch_fusion",
        "quantization",
        "split_cat_fx_aten_passes",
    )
]

# While clean keys are opt-in, their tests have to opt in before torch is imported.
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


def _undone(files: Files, edits: list[Edit]) -> dict[str, bytes]:
    result = dict(files)
    for name, text, before in edits:
        pattern = ".*?".join(map(re.escape, text.split("…")))
        parts = re.split(pattern, result[name].decode(), flags=re.DOTALL)
        if len(parts) != 2:
            raise PassthroughError(
                f"{name} has {text!r} {len(parts) - 1} times, and not once. Update "
                "tools/dev/series_steps.py."
            )
        result[name] = before.join(parts).encode()
    return result


def _opted_in(content: bytes) -> bytes:
    text = content.decode()
    start = text.index("\nimport ") + 1
    rest = re.sub(r"^import (os|sys|unittest)\n", "", text[start:], flags=re.M)
    return f"{text[:start]}{OPT_IN_HEADER}{rest.lstrip()}".encode()


def _matching(files: Files, patterns: list[str]) -> list[str]:
    return [name for pattern in patterns for name in fnmatch.filter(files, pattern)]


def commits(base: Files, final: Files) -> Iterator[tuple[str, Files]]:
    """Yield each message with all files as that commit leaves them."""
    final = _undone(final, NOT_UPSTREAM)
    files = _undone(final, [(KEYS, DEFAULT.format("1"), DEFAULT.format("load"))])
    for step in OPT_IN[1:]:
        for name in fnmatch.filter(_matching(final, step.files), "test/*"):
            files[name] = _opted_in(final[name])

    # Going backwards, each step takes its part out of the files.
    earlier, stages = dict(files), []
    for step in reversed(READERS + OPT_IN):
        stages.append((step.message, {**base, **earlier}))
        earlier = _undone(earlier, step.edits)
        for name in _matching(earlier, step.files):
            del earlier[name]
    for name in earlier:
        raise PassthroughError(f"{name} belongs to no commit. Add it to a step.")
    yield from reversed(stages)

    warning = Patch.load(WARNING_PERIOD).render(files.get)
    for path in WARNING_PERIOD.glob("test/*/*.py"):
        warning[path.relative_to(WARNING_PERIOD).as_posix()] = path.read_bytes()
    yield WARN, {**base, **files, **warning}

    updated = {
        name: base[name].replace(b'"_orig_mod." + ', b"")
        for name in SPELL_OLD_NAMES
        if name in base
    }
    yield FLIP, {**base, **final, **updated}
