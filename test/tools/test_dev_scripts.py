"""What CI can check of the contributors' scripts that are too slow for it to run."""

import re

import upstream_suite
from tool_helpers import REPO


def test_paths_in_scripts_and_docs_exist():
    patterns = ("*.py", "*.md", "docs/*.md", "tools/dev/*.py", "tools/benchmarks/*.py")
    files = [path for pattern in patterns for path in REPO.glob(pattern)]
    files.remove(REPO / "CHANGELOG.md")  # It names what was removed.
    text = "\n".join(path.read_text() for path in files)
    named = set(re.findall(r"\b(?:tools|test|examples)/[\w/]+\.(?:py|toml|txt)", text))
    assert "tools/dev/hunks.py" in named
    ours = named - set(upstream_suite.TESTS)
    assert [name for name in ours if not (REPO / name).exists()] == []


def test_newly_failing_upstream_tests_come_with_their_cause(tmp_path):
    def run(**bodies):
        tests = [f"def test_{name}():\n    {body}\n" for name, body in bodies.items()]
        (tmp_path / "test_one.py").write_text("\n".join(["import pytest", *tests]))
        return upstream_suite.outcomes(tmp_path, "test_one.py", "")

    before = run(same="pass", old="1 / 0", new="pass", skips="pass", gone="pass")
    after = run(same="pass", old="1 / 0", new="{}['key']", skips="pytest.skip('why')")
    assert upstream_suite.newly_failing(before, after) == [
        "test_one.test_new (failure: KeyError: 'key')",
        "test_one.test_skips (skipped: why)",
        "test_one.test_gone (did not run)",
    ]
    idle = run(idle="__import__('logging').warning('no subprocesses were spawned')")
    assert idle == {"test_one.test_idle": "skipped: it started no rank"}
