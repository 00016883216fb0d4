import shutil
import sys

import hunks
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tool_helpers import REPO, snapshot, spawn

from torch_passthrough import PassthroughError
from torch_passthrough.patching.patch import apply_hunks, Hunk, parse_hunks, Patch


INSERT = Hunk(("b",), ("new", "b"))


def test_a_hunk_is_placed_by_its_text_and_keeps_line_ends():
    assert apply_hunks("f", b"a\nb\n", [INSERT]) == b"a\nnew\nb\n"
    assert apply_hunks("f", b"x\r\na\r\nb", [INSERT]) == b"x\r\na\r\nnew\r\nb"


@pytest.mark.parametrize(
    ("content", "edits", "message"),
    [
        (b"a\n b\n", [INSERT], "found it 0 times"),
        (b"b\nb\n", [INSERT], "found it 2 times"),
        (b"new\nb\n", [INSERT], "already there"),
        (b"a\nb\n", [INSERT, Hunk(("a", "b"), ("c",))], "overlap"),
    ],
)
def test_a_hunk_fits_exactly_once_or_not_at_all(content, edits, message):
    with pytest.raises(PassthroughError, match=f"does not fit f: .*{message}"):
        apply_hunks("f", content, edits)


@pytest.mark.parametrize("encode", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_patch_files_as_editors_save_them(tmp_path, encode, newline):
    path = tmp_path / "f.py.patch"
    text = "--- a/f\n+++ b/f\n@@ -9,1 +9,2 @@\n+new\n b\n"
    path.write_text(text, encoding=encode, newline=newline)
    assert parse_hunks(path) == [INSERT]


@pytest.mark.parametrize("text", ["", "--- a/f\n+++ b/f\n@@ -1,5 +1,5 @@\n a\n"])
def test_damaged_patch_file(tmp_path, text):
    (tmp_path / "f.py.patch").write_text(text)
    with pytest.raises(PassthroughError, match="f.py.patch"):
        parse_hunks(tmp_path / "f.py.patch")


@settings(max_examples=50, derandomize=True, database=None, deadline=None)
@given(
    st.dictionaries(
        st.integers(0, 5), st.tuples(st.integers(0, 2), st.integers(1, 2)), min_size=1
    )
)
def test_a_diff_applies_to_give_the_edited_file(tmp_path_factory, changes):
    old = [f"line {i}" for i in range(30)]
    new = list(old)
    for place, (removed, added) in sorted(changes.items(), reverse=True):
        new[place * 5 : place * 5 + removed] = [
            f"new {place} {i}" for i in range(added)
        ]
    path = tmp_path_factory.mktemp("diff") / "f.py.patch"
    path.write_text(hunks.make_diff("f", [old], new))
    patched = apply_hunks("f", "\n".join(old).encode(), parse_hunks(path))
    assert patched.decode().split("\n") == new


def test_anchor_fits_every_version():
    diff = hunks.make_diff("f", [["a", "b"], ["a", "B"]], ["a", "new", "b"])
    assert diff.endswith(" a\n+new\n")
    with pytest.raises(PassthroughError, match="Move it"):
        hunks.make_diff("f", [["a", "b"], ["A", "B"]], ["a", "new", "b"])


@pytest.mark.parametrize("longer_above", [True, False])
@pytest.mark.parametrize(
    "known", [Hunk(("a",), ("a", "", "new")), Hunk(("b",), ("new", "", "b"))]
)
def test_an_insertion_at_a_blank_line_keeps_its_anchor(tmp_path, known, longer_above):
    # difflib gives the blank line to the longer side.
    old = ["x", "a", "", "b"] if longer_above else ["a", "", "b", "x"]
    edited = apply_hunks("f", "\n".join(old).encode(), [known]).decode().split("\n")
    path = tmp_path / "f.py.patch"
    path.write_text(hunks.make_diff("f", [old], edited, [known]))
    assert parse_hunks(path) == [known]


def test_edit_and_regenerate(site, tmp_path):
    repo, tree = tmp_path / "repo", tmp_path / "tree"
    shutil.copytree(REPO / "torch", repo / "torch")

    def tool(*words):
        command = [sys.executable, REPO / "tools/dev/hunks.py"]
        result = spawn(*words, "--base", site, "--repo", repo, command=command)
        assert result.returncode == 0, result.stderr

    (site / "torch/other.py").write_text("a = 1\n")
    tool("edit", tree, "torch/other.py")
    tool("regenerate", tree)
    assert Patch.load(repo) == Patch.load(REPO)
    (tree / "torch/other.py").write_text("a = 2\n")
    shutil.copy(site / "torch/nn/utils/stateless.py", tree / "torch/nn/utils")
    tool("regenerate", tree)
    assert Patch.load(repo).hunks["torch/other.py"] == [Hunk(("a = 1",), ("a = 2",))]
    assert "torch/nn/utils/stateless.py.patch" not in snapshot(repo)


def test_edits_to_pytorchs_files_quote_little():
    edits = [hunk for group in Patch.load(REPO).hunks.values() for hunk in group]
    assert max(sum(map(bool, hunk.before)) for hunk in edits) <= 2


def test_optional_hunk(tmp_path):
    (path := tmp_path / "f.py.patch").write_text(
        "--- a/f\n+++ b/f\n@@ -1 +1 @@ optional\n-b\n+c\n"
    )
    assert apply_hunks("f", b"a\nb\n", parse_hunks(path)) == b"a\nc\n"
    assert apply_hunks("f", b"a\n", parse_hunks(path)) == b"a\n"
    assert "@@ optional" in hunks.make_diff(
        "f", [["b"], ["a"]], ["c"], parse_hunks(path)
    )
