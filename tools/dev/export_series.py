"""Write the change as a `git am` series for a PyTorch checkout.

    python tools/dev/export_series.py CHECKOUT OUTPUT

The series applies to the checkout's HEAD and is authored by its git user. The
checkout is only read.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import series

from torch_passthrough.errors import PassthroughError
from torch_passthrough.patching.patch import Patch


REPO = Path(__file__).resolve().parents[2]
UPSTREAM_TESTS = ("test/dynamo", "test/distributed")
DISCLOSURE = "A language model wrote this change."


def git(folder: Path, *words: str, env: dict[str, str] | None = None) -> bytes:
    result = subprocess.run(["git", "-C", folder, *words], capture_output=True, env=env)
    if result.returncode:
        reason = result.stderr.decode(errors="replace").strip()
        raise PassthroughError(f"git {words[0]} failed in {folder}: {reason}")
    return result.stdout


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
    patch.render(base.get)  # Refuse a tree that it does not fit.
    tests = {
        path.relative_to(REPO).as_posix(): path.read_bytes()
        for folder in UPSTREAM_TESTS
        for path in (REPO / folder).rglob("*.py")
    }
    for name in [*patch.new_files, *tests]:
        if name.encode() in tracked:
            raise PassthroughError(f"{checkout} already has {name}")
    commits = list(series.commits(base, patch, tests))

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
        for message, files in [("Base", base), *commits]:
            git(work, "rm", "-r", "--cached", "--ignore-unmatch", ".", env=env)
            for name, content in files.items():
                (work / name).parent.mkdir(parents=True, exist_ok=True)
                (work / name).write_bytes(content)
            git(work, "add", "--", *files, env=env)
            git(work, "commit", "--message", f"{message}\n\n{DISCLOSURE}", env=env)
        words = [f"-{len(commits)}", "-o", str(output.absolute())]
        written = git(work, "format-patch", *words, env=env)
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
