"""Check that the tests bite: remove each hunk, and mutate each new file under torch/.

    python tools/dev/mutate.py [--jobs N] [--quick] [PATTERN]

Exits 1 if a mutant passes the tests of the patch. Those in excused_mutants.txt are not
run. PATTERN is a regular expression that picks mutants by their description.
"""

import argparse
import ast
import copy
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, NamedTuple

from torch_passthrough.patching.patch import Patch


REPO = Path(__file__).resolve().parents[2]
EXCUSED = Path(__file__).with_name("excused_mutants.txt")
FLIPPED: dict[type[ast.cmpop], type[ast.cmpop]] = {
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
}
TWIN, HOOKS, PROXY, STATE, NOTICES, RULES, EITHER = (
    f"test/dynamo/test_optimized_module_{subject}.py"
    for subject in (
        "twin",
        "hooks",
        "proxy",
        "one_state",
        "notices",
        "key_rules",
        "either_spelling",
    )
)
KEYS, RANKS, EITHER_ON_RANKS = (
    f"test/distributed/checkpoint/test_{subject}.py"
    for subject in (
        "compiled_checkpoint_keys",
        "compiled_checkpoint",
        "either_spelling",
    )
)
ALL_TESTS = [NOTICES, HOOKS, STATE, KEYS, RULES, EITHER, TWIN, PROXY]
ALL_TESTS += ["test/tools/test_helpers.py", EITHER_ON_RANKS, "test/stock", RANKS]
# For each part of the patch, the tests that are about it. They run first.
OWN_TESTS = {
    "distributed": [KEYS, f"{EITHER_ON_RANKS}::TestInOneProcess"],
    "hooked_wrapper": [STATE, PROXY],
    "notices": [NOTICES],
    "_keys": [RULES, EITHER, TWIN],
    "_loading": [HOOKS, EITHER, TWIN],
    "_wrapper": [HOOKS, TWIN],
    "_proxy": [STATE, PROXY],
    "": [NOTICES, HOOKS, STATE, TWIN, PROXY],
}
Outcome = Literal["killed", "timed out", "SURVIVED"]


class Mutant(NamedTuple):
    description: str
    name: str
    text: str | None


def replacements(node: ast.AST) -> Iterator[ast.AST]:
    """Drop a statement or an operand, fix a condition, or move a boundary."""
    if (
        isinstance(node, (ast.Continue, ast.Raise, ast.AugAssign))
        or isinstance(node, ast.Expr)
        and not isinstance(node.value, ast.Constant)
        or isinstance(node, ast.Assign)
        and not isinstance(node.targets[0], ast.Name)
    ):
        yield ast.Pass()
    elif isinstance(node, (ast.If, ast.IfExp)):
        if ast.unparse(node.test) == "TYPE_CHECKING":
            return
        for value in (True, False):
            changed = copy.copy(node)
            changed.test = ast.Constant(value)
            yield changed
    elif isinstance(node, ast.BoolOp):
        for i in range(len(node.values)):
            rest = node.values[:i] + node.values[i + 1 :]
            yield rest[0] if len(rest) == 1 else ast.BoolOp(node.op, rest)
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub):
        yield node.left
    elif isinstance(node, ast.Compare) and type(node.ops[0]) in FLIPPED:
        yield ast.Compare(node.left, [FLIPPED[type(node.ops[0])]()], node.comparators)
    elif isinstance(node, ast.Constant) and isinstance(node.value, bool):
        yield ast.Constant(not node.value)


class _Swap(ast.NodeTransformer):
    def __init__(self, old: ast.AST, new: ast.AST) -> None:
        self.old, self.new = old, new

    def visit(self, node: ast.AST) -> ast.AST:
        return self.new if node is self.old else self.generic_visit(node)


def _place(tree: ast.AST, node: ast.AST) -> str:
    """The innermost function around the node. Unlike a line number, it lasts."""
    around = [
        function.name
        for function in ast.walk(tree)
        if isinstance(function, ast.FunctionDef) and node in ast.walk(function)
    ]
    return around[-1] if around else "top level"


def mutants() -> Iterator[Mutant]:
    patch = Patch.load(REPO)
    for name in patch.hunks:
        text = (REPO / f"{name}.patch").read_text()
        head, *hunks = re.split(r"^(?=@@ )", text, flags=re.M)
        for hunk in hunks:
            rest = "".join(other for other in hunks if other is not hunk)
            line = next(x for x in hunk.splitlines() if x[0] == "+")[1:].strip()
            yield Mutant(
                f"hunk {name}: {line}", f"{name}.patch", rest and head + rest or None
            )
    seen = Counter[str]()
    for name, source in patch.new_files.items():
        for i, node in enumerate(ast.walk(ast.parse(source))):
            for j, _ in enumerate(replacements(node)):
                target = list(ast.walk(tree := ast.parse(source)))[i]
                new = list(replacements(target))[j]
                before, after = (ast.unparse(n).split("\n")[0] for n in (target, new))
                title = f"code {name}, {_place(tree, target)}: {before}  ->  {after}"
                seen[title] += 1
                if seen[title] > 1:
                    title += f" ({seen[title]})"
                yield Mutant(title, name, ast.unparse(_Swap(target, new).visit(tree)))


def excused() -> list[str]:
    lines = EXCUSED.read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def run_pytest(folder: Path, tests: list[str], seconds: float) -> Outcome:
    with subprocess.Popen(
        [sys.executable, "-m", "pytest", "-xq", *tests],
        cwd=folder,
        env={**os.environ, "TORCH_PASSTHROUGH_CACHE": f"{folder}/cache"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as process:
        try:
            return "killed" if process.wait(seconds) else "SURVIVED"
        except subprocess.TimeoutExpired:  # The mutant loops for ever.
            os.killpg(process.pid, signal.SIGKILL)
            return "timed out"


def try_out(mutant: Mutant | None, quick: bool) -> Outcome:
    name = mutant.name if mutant else ""
    own = next(tests for part, tests in OWN_TESTS.items() if part in name)
    others = [test for test in ALL_TESTS if test not in own]
    with tempfile.TemporaryDirectory() as scratch:
        for folder in ("torch", "test", "tools"):
            shutil.copytree(REPO / folder, Path(scratch, folder))
        shutil.copy(REPO / "pyproject.toml", scratch)
        if mutant:
            if mutant.text is None:
                Path(scratch, name).unlink()
            else:
                Path(scratch, name).write_text(mutant.text)
        outcome = run_pytest(Path(scratch), own, 120)
        if quick or outcome != "SURVIVED":
            return outcome
        return run_pytest(Path(scratch), others, 900)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument(
        "--quick", action="store_true", help="run only the tests of the mutated file"
    )
    args = parser.parse_args()
    found = [m for m in mutants() if re.search(args.pattern, m.description)]
    left_out = excused()
    chosen = [m for m in found if m.description not in left_out]
    with ThreadPoolExecutor(args.jobs) as pool:
        results = pool.map(lambda m: try_out(m, args.quick), [None, *chosen])
        if next(results) != "SURVIVED":
            pool.shutdown(cancel_futures=True)
            sys.exit("The tests fail without any mutant.")
        survivors = 0
        for mutant, outcome in zip(chosen, results):
            survivors += outcome == "SURVIVED"
            print(f"{outcome:9} {mutant.description}", flush=True)
    print(
        f"{len(chosen) - survivors} of {len(chosen)} mutants killed, "
        f"and {len(found) - len(chosen)} more excused in {EXCUSED.name}"
    )
    return int(survivors > 0)


if __name__ == "__main__":
    sys.exit(main())
