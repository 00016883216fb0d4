"""Edit the patch as ordinary files, and regenerate the hunks from them.

    python tools/dev/hunks.py edit TREE [torch/FILE.py ...]
    python tools/dev/hunks.py regenerate TREE [--fit DIR ...]
    python tools/dev/hunks.py check DIR ...

DIR and --base are folders that contain an unpatched torch/.
"""

import argparse
import difflib
import sys
from collections.abc import Sequence
from pathlib import Path

from torch_passthrough.errors import PassthroughError
from torch_passthrough.files import read_if_present
from torch_passthrough.patching.patch import (
    apply_hunks,
    find,
    Hunk,
    OPTIONAL,
    Patch,
    split_lines,
)
from torch_passthrough.patching.tree import installed_root, Tree


REPO = Path(__file__).resolve().parents[2]
# Lines quoted above and below a change, in order of preference.
CONTEXTS = [(0, 0), (0, 1), (1, 0), (0, 2), (2, 0), (1, 1)]


def shift_to_known(
    old: list[str], place: int, added: list[str], known: Sequence[Hunk]
) -> int:
    """How far to move an insertion so that it is a known hunk with the same result.

    One that begins or ends with the line beside it can stand on either side of it.
    """
    result = old[:place] + added + old[place:]
    for hunk in known:
        for start in find(old, hunk.before):
            end = start + len(hunk.before)
            if old[:start] + list(hunk.after) + old[end:] != result:
                continue
            if hunk.after[: len(hunk.before)] == hunk.before:
                return end - place
            if hunk.after[-len(hunk.before) :] == hunk.before:
                return start - place
    return 0


def make_diff(
    name: str,
    stocks: Sequence[list[str]],
    edited: list[str],
    known: Sequence[Hunk] = (),
) -> str:
    """Diff ``stocks[0]`` against ``edited``, with hunks that fit every stock file."""
    old, out, taken = stocks[0], [f"--- a/{name}", f"+++ b/{name}"], 0
    matcher = difflib.SequenceMatcher(None, old, edited, autojunk=False)
    anchors = {hunk.before for hunk in known}
    optional = {hunk.before for hunk in known if hunk.optional}
    for hunk in known:  # This version of torch cannot regenerate what it lacks.
        if hunk.optional and not find(old, hunk.before):
            out.append(f"@@ -1,{len(hunk.before)} +1,{len(hunk.after)} @@ {OPTIONAL}")
            out += [f"-{line}" for line in hunk.before]
            out += [f"+{line}" for line in hunk.after]
    for tag, i, end, j, new_end in matcher.get_opcodes():
        if tag == "equal":
            continue
        if tag == "insert":
            shift = shift_to_known(old, i, edited[j:new_end], known)
            i, end, j, new_end = (index + shift for index in (i, end, j, new_end))
        options = [
            (up, down, quote)
            for up, down in CONTEXTS
            if i - up >= taken
            and any(quote := tuple(old[i - up : end + down]))
            and (
                quote in optional
                or all(len(find(stock, quote)) == 1 for stock in stocks)
            )
        ]
        if not options:
            raise PassthroughError(
                f"{name}:{j + 1}: no two lines around this change are unique in every "
                "torch given. Move it next to a line that is."
            )
        # An anchor already in use was chosen to fit versions that may not be here.
        up, down, quote = min(options, key=lambda option: option[2] not in anchors)
        size = up + new_end - j + down
        out.append(f"@@ -{i - up + 1},{len(quote)} +{j - up + 1},{size} @@")
        if quote in optional:
            out[-1] += f" {OPTIONAL}"
        out += [f" {line}" for line in old[i - up : i]]
        out += [f"-{line}" for line in old[i:end]]
        out += [f"+{line}" for line in edited[j:new_end]]
        out += [f" {line}" for line in old[end : end + down]]
        taken = end + down
    return "\n".join(out) + "\n"


def stock_file(tree: Tree, name: str) -> bytes | None:
    if name in tree.current:
        return tree.stock(name)
    return read_if_present(tree.root / name)


def edit(folder: Path, base: Tree, extra: list[str]) -> None:
    if (folder / "torch").exists():
        raise PassthroughError(f"{folder} already has a torch/. Name a new folder.")
    files = {name: stock_file(base, name) for name in extra}
    for name, content in {**files, **base.patch.render(base.stock)}.items():
        if content is None:
            raise PassthroughError(f"{base.root} has no {name}")
        if name not in base.patch.new_files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
            print(folder / name)


def regenerate(folder: Path, base: Tree, others: list[Tree], repo: Path) -> None:
    if not (folder / "torch").is_dir():
        raise PassthroughError(f"{folder} has no torch/. Make it with `edit`.")
    diffs: dict[str, str | None] = {}
    for path in sorted((folder / "torch").rglob("*.py")):
        name, content = path.relative_to(folder).as_posix(), path.read_bytes()
        if (stock := stock_file(base, name)) is None:
            continue  # New files are edited in the repository itself.
        diffs[name] = None
        known = base.patch.hunks.get(name, [])
        # If all its hunks are for other versions, the file is as it was.
        if content != stock or (known and apply_hunks(name, stock, known) == stock):
            stocks = [split_lines(stock_file(t, name) or b"") for t in [base, *others]]
            diffs[name] = make_diff(name, stocks, split_lines(content), known)
    for name, diff in diffs.items():
        target = repo / f"{name}.patch"
        if diff is None:
            target.unlink(missing_ok=True)
        elif diff.encode() != read_if_present(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(diff.encode())
            print(f"wrote {target}")


def check(tree: Tree) -> None:
    for name, hunks in tree.patch.hunks.items():
        compile(apply_hunks(name, tree.stock(name) or b"", hunks), name, "exec")
    print(f"fits torch {tree.version}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["edit", "regenerate", "check"])
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--base", type=Path, help="default: the installed torch")
    parser.add_argument("--fit", type=Path, nargs="*", default=[], metavar="DIR")
    parser.add_argument("--repo", type=Path, default=REPO, help=argparse.SUPPRESS)
    args = parser.parse_args()
    try:
        patch = Patch.load(args.repo)
        if args.action == "check":
            for path in args.paths:
                check(Tree(path, patch))
            return
        base = Tree(args.base or installed_root(), patch)
        if args.action == "edit":
            edit(args.paths[0], base, [path.as_posix() for path in args.paths[1:]])
        else:
            others = [Tree(path, patch) for path in args.fit]
            regenerate(args.paths[0], base, others, args.repo)
    except PassthroughError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
