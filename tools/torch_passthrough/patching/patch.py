"""The patch: new files, and hunks that are placed by their text alone."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from unidiff.errors import UnidiffParseError
from unidiff.patch import PatchSet

from ..errors import PassthroughError


SUPPORTED = ((2, 6), (2, 16))
OPTIONAL = "optional"
"""After a hunk's line numbers, this lets it be left out where its lines are absent."""


def data_root() -> Path:
    """The folder with our ``torch/`` and ``docs/``: in the wheel, or the checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "_data" if (package / "_data").is_dir() else package.parents[1]


def find(lines: Sequence[str], block: Sequence[str]) -> list[int]:
    """Every index at which ``block`` stands in ``lines``."""
    first, wanted = block[0], list(block)
    return [
        i
        for i, line in enumerate(lines)
        if line == first and list(lines[i : i + len(wanted)]) == wanted
    ]


def split_lines(content: bytes) -> list[str]:
    return content.decode(errors="surrogateescape").replace("\r\n", "\n").split("\n")


class Hunk(NamedTuple):  # Importing dataclasses would slow `run`.
    before: tuple[str, ...]
    after: tuple[str, ...]
    optional: bool = False
    """It edits code that only some versions of torch have."""


def parse_hunks(path: Path) -> list[Hunk]:
    try:
        files = PatchSet(path.read_text(encoding="utf-8-sig"))
    except (UnidiffParseError, UnicodeError) as error:
        raise PassthroughError(f"{path} is not a unified diff: {error}") from None
    hunks = [
        Hunk(
            tuple(line.value.removesuffix("\n") for line in hunk.source_lines()),
            tuple(line.value.removesuffix("\n") for line in hunk.target_lines()),
            hunk.section_header.strip() == OPTIONAL,
        )
        for file in files
        for hunk in file
    ]
    if not hunks or not all(hunk.before for hunk in hunks):
        raise PassthroughError(f"{path} needs hunks that quote a line to locate them")
    return sorted(hunks)  # Their text places them, so their order means nothing.


def misfit(name: str, why: str) -> PassthroughError:
    low, high = (f"{major}.{minor}" for major, minor in SUPPORTED)
    return PassthroughError(
        f"the patch does not fit {name}: {why}. Nothing was changed. "
        f"Use an unmodified torch {low} to {high}, or a newer torch-passthrough."
    )


def apply_hunks(name: str, content: bytes, hunks: Sequence[Hunk]) -> bytes:
    """Return ``content`` with every hunk applied where it matches exactly once."""
    lines = split_lines(content)
    placed = []
    for hunk in hunks:
        places = find(lines, hunk.before)
        quote = repr(" ".join(line.strip() for line in hunk.before))
        if hunk.optional and not places:
            continue
        if len(places) != 1:
            raise misfit(name, f"expected {quote} once, found it {len(places)} times")
        if len(hunk.after) > len(hunk.before) and find(lines, hunk.after):
            raise misfit(name, f"the change at {quote} is already there")
        placed.append((places[0], hunk))
    limit = len(lines)
    for start, hunk in sorted(placed, key=lambda item: -item[0]):
        if start + len(hunk.before) > limit:
            raise misfit(name, f"two hunks overlap at line {limit + 1}")
        lines[start : start + len(hunk.before)] = hunk.after
        limit = start
    newline = "\r\n" if b"\r\n" in content else "\n"
    return newline.join(lines).encode(errors="surrogateescape")


class Patch(NamedTuple):
    """Both mappings are keyed by upstream path, such as ``torch/nn/x.py``."""

    new_files: dict[str, bytes]
    hunks: dict[str, list[Hunk]]

    @classmethod
    def load(cls, root: Path | None = None) -> "Patch":
        root = root or data_root()
        paths = {
            path.relative_to(root).as_posix(): path
            for path in sorted((root / "torch").rglob("*.py*"))
        }
        patch = cls(
            {n: path.read_bytes() for n, path in paths.items() if n.endswith(".py")},
            {
                name.removesuffix(".patch"): parse_hunks(path)
                for name, path in paths.items()
                if name.endswith(".py.patch")
            },
        )
        if not patch.hunks:
            raise PassthroughError(f"{root} has no patch. Reinstall torch-passthrough.")
        return patch

    @property
    def names(self) -> list[str]:
        return [*self.new_files, *self.hunks]

    def render(self, stock: Callable[[str], bytes | None]) -> dict[str, bytes]:
        """The content of every file that the patch adds or edits."""
        files = dict(self.new_files)
        for name, hunks in self.hunks.items():
            if (content := stock(name)) is None:
                raise misfit(name, "the file is missing")
            files[name] = apply_hunks(name, content, hunks)
        return files

    def is_in(self, name: str, content: bytes | None) -> bool:
        """Whether ``content`` already has this patch's change to the file ``name``."""
        if content is None:
            return False
        lines = split_lines(content)
        return all(
            find(lines, hunk.after) or (hunk.optional and not find(lines, hunk.before))
            for hunk in self.hunks.get(name, ())
        )
