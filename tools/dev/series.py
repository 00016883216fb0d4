"""The commits of the upstream series: what each says, and what its files hold."""

import fnmatch
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from torch_passthrough.errors import PassthroughError
from torch_passthrough.patching.patch import Patch


Files = Mapping[str, bytes]

WARNING_PERIOD = Path(__file__).with_name("warning_period")
SWITCH_FILE = "torch/nn/_clean_keys.py"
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

# While clean keys are opt-in, each test file has to opt in before torch is imported.
OPT_IN = """\
import os
import sys
import unittest


# Child processes that write old checkpoints import this file with the switch at 0.
if "TORCH_COMPILE_CLEAN_KEYS" not in os.environ:
    if "torch" in sys.modules:
        raise unittest.SkipTest("needs TORCH_COMPILE_CLEAN_KEYS=1")
    os.environ["TORCH_COMPILE_CLEAN_KEYS"] = "1"

"""


class Idea(NamedTuple):
    message: str
    files: list[str]
    """Patterns for the files that it adds or edits."""
    calls: str | None = None
    """In the files of earlier commits, the lines with this name wait for this one."""


IDEAS = [
    Idea(
        """\
Add the rules that turn "_orig_mod." keys into clean ones

OptimizedModule puts "_orig_mod." into state_dict keys, so compiled and eager
models cannot load each other's checkpoints, and with strict=False they silently
load nothing. Earlier fixes were backed out because old checkpoints stopped
loading, so this series starts with how to read those. See Note [Clean keys].

Nothing calls the rules yet. TORCH_COMPILE_CLEAN_KEYS=1 will switch them on.
""",
        [SWITCH_FILE, "test/*_key_rules.py"],
    ),
    Idea(
        """\
Let torch.compile(module) stand in for the module (opt-in)

With TORCH_COMPILE_CLEAN_KEYS=1, OptimizedModule's state_dict and load_state_dict
delegate to the original module, and old keys load into any model. Code joins
keys with the names of parameters and children, so the wrapper also stops adding
a level to the tree. See Note [A wrapper stands in for its module].
""",
        [
            "torch/_*",
            "torch/nn/_module_proxy.py",
            "torch/nn/_wrapper.py",
            "torch/nn/*/*",
            "torch/optim/*",
            "test/dynamo/clean_keys_models.py",
            *(f"test/*_{s}.py" for s in ("hooks", "proxy", "state_dict", "twin")),
        ],
    ),
    Idea(
        """\
Read old keys in distributed checkpoints

Directories from dcp.save, and optimizer state that is kept by name, have the
"_orig_mod." segment on disk. Load plans now fall back to that spelling, and the
state_dict API and FSDP take names in either.
""",
        ["torch/distributed/*", "test/distributed/*"],
    ),
    Idea(
        """\
Say so when old keys may be skipped

Code that compares a checkpoint's keys with a model's, before torch sees them,
now skips old keys. torch.load logs a notice once, and a non-strict load raises
if it lost every old key that was meant for one of the model's wrappers.
""",
        ["torch/nn/_old_key_notices.py", "torch/serialization.py", "test/*_notices.py"],
        calls="check_old_keys_loaded",
    ),
]
WARN = """\
Warn that a compiled model's state_dict keys will change

This starts the warning period. The warning comes once a process, and not at all
if TORCH_COMPILE_CLEAN_KEYS is set, to either value.
"""
FLIP = """\
Make clean state_dict keys the default for torch.compile(module)

To land after the warning period: two releases and 180 days.

BC-breaking: state_dict() keys and the names of parameters, buffers and modules
lose "_orig_mod.". Existing checkpoints still load. TORCH_COMPILE_CLEAN_KEYS=0
restores the earlier behavior.
"""


def _opted_in(name: str, content: bytes) -> bytes:
    """The file as it is before the default flips."""
    text = content.decode()
    if name == SWITCH_FILE:
        if text.count(DEFAULT.format(1)) != 1:
            raise PassthroughError(f"cannot find the switch's default in {name}")
        text = text.replace(DEFAULT.format(1), DEFAULT.format(0))
    elif Path(name).name.startswith("test_"):
        start = text.index("\nimport ") + 1
        rest = re.sub(r"^import (os|sys|unittest)\n", "", text[start:], flags=re.M)
        text = f"{text[:start]}{OPT_IN}{rest.lstrip()}"
    return text.encode()


def _without(content: bytes, names: list[str]) -> bytes:
    lines = content.splitlines(keepends=True)
    return b"".join(x for x in lines if not any(n.encode() in x for n in names))


def commits(base: Files, final: Files) -> Iterator[tuple[str, Files]]:
    """Yield each message with all files as that commit leaves them."""
    added: list[str] = []
    for i, idea in enumerate(IDEAS):
        added += [name for glob in idea.files for name in fnmatch.filter(final, glob)]
        waiting = [later.calls for later in IDEAS[i + 1 :] if later.calls]
        files = {n: _without(_opted_in(n, final[n]), waiting) for n in added}
        yield idea.message, {**base, **files}
    for name in final.keys() - files.keys():
        raise PassthroughError(f"{name} belongs to no commit. Add it in {__file__}.")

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
