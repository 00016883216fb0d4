"""Write the change as a `git am` series for a PyTorch checkout.

    python tools/export_upstream.py CHECKOUT OUTPUT

The series applies to the checkout's HEAD and is authored by its git user. The
checkout is only read.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from torch_passthrough.errors import PassthroughError
from torch_passthrough.patch import Patch


REPO = Path(__file__).resolve().parents[1]
UPSTREAM_TESTS = ("test/dynamo", "test/distributed")
SWITCH_FILE = "torch/nn/_clean_keys.py"
DEFAULT = 'os.environ.get("TORCH_COMPILE_CLEAN_KEYS", "{}")'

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

MESSAGES = (
    """\
Let torch.compile(module) save and load like the module (opt-in)

OptimizedModule puts "_orig_mod." into state_dict keys, so compiled and eager
models cannot load each other's checkpoints, and with strict=False they silently
load nothing.

With TORCH_COMPILE_CLEAN_KEYS=1, the wrapper adds nothing to keys or names. Keys
that have the segment still load, with their _metadata, also under DDP, FSDP and
distributed checkpointing. See Note [Clean keys]. The default is unchanged.

A language model wrote this change.
""",
    """\
Make clean state_dict keys the default for torch.compile(module)

BC-breaking: state_dict() keys and the names from named_parameters(),
named_buffers() and named_modules() lose "_orig_mod.". Existing checkpoints still
load. TORCH_COMPILE_CLEAN_KEYS=0 restores the earlier behaviour.

A language model wrote this change.
""",
)


def git(folder: Path, *words: str, env: dict[str, str] | None = None) -> bytes:
    result = subprocess.run(["git", "-C", folder, *words], capture_output=True, env=env)
    if result.returncode:
        reason = result.stderr.decode(errors="replace").strip()
        raise PassthroughError(f"git {words[0]} failed in {folder}: {reason}")
    return result.stdout


def opt_in(name: str, content: bytes) -> bytes:
    """The file as it is in the first commit."""
    text = content.decode()
    if name == SWITCH_FILE:
        if text.count(DEFAULT.format(1)) != 1:
            raise PassthroughError(f"cannot find the switch's default in {name}")
        text = text.replace(DEFAULT.format(1), DEFAULT.format(0))
    elif Path(name).name.startswith("test_"):
        owner, _, rest = text.partition("\n\n")
        rest = re.sub(r"^import (os|sys|unittest)\n", "", rest, flags=re.M)
        text = f"{owner}\n\n{OPT_IN}{rest.lstrip()}"
    return text.encode()


def export(checkout: Path, output: Path) -> list[str]:
    if output.exists() and any(output.iterdir()):
        raise PassthroughError(f"{output} is not empty. Name a new folder.")
    patch = Patch.load(REPO)
    tracked = set(git(checkout, "ls-tree", "-rz", "--name-only", "HEAD").split(b"\0"))
    base = {
        name: git(checkout, "show", f"HEAD:./{name}")
        for name in patch.hunks
        if name.encode() in tracked
    }
    final = patch.render(base.get)
    for folder in UPSTREAM_TESTS:
        for path in sorted((REPO / folder).rglob("*.py")):
            final[path.relative_to(REPO).as_posix()] = path.read_bytes()
    for name in final:
        if name not in base and name.encode() in tracked:
            raise PassthroughError(f"{checkout} already has {name}")
    first = {name: opt_in(name, content) for name, content in final.items()}

    # The user's hooks, signing and format settings have no place in this repository.
    env = {k: v for k, v in os.environ.items() if not k.startswith("GIT_")}
    env.update(GIT_CONFIG_GLOBAL=os.devnull, GIT_CONFIG_NOSYSTEM="1")
    author = git(checkout, "var", "GIT_AUTHOR_IDENT").decode()
    user, _, address = author.partition(">")[0].partition(" <")
    for role in ("AUTHOR", "COMMITTER"):
        env.update({f"GIT_{role}_NAME": user, f"GIT_{role}_EMAIL": address})
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        git(work, "init", env=env)
        for files, message in zip((base, first, final), ("Base", *MESSAGES)):
            for name, content in files.items():
                (work / name).parent.mkdir(parents=True, exist_ok=True)
                (work / name).write_bytes(content)
            git(work, "add", "--all", env=env)
            git(work, "commit", "--message", message, env=env)
        written = git(work, "format-patch", "-2", "-o", str(output.absolute()), env=env)
    return written.decode().splitlines()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkout", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    try:
        print(*export(args.checkout, args.output), sep="\n")
    except (PassthroughError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
