"""The version matrix. It downloads many gigabytes, so .ci/run leaves it out."""

import re
from pathlib import Path

import nox


nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_existing_virtualenvs = True
nox.options.sessions = ["fit", "tests", "series"]

RELEASES = [f"2.{minor}" for minor in range(6, 17)]
RUN = [("3.10", "2.6"), ("3.11", "2.13"), ("3.12", "2.16")]


@nox.session(python="3.11")
def fit(session: nox.Session) -> None:
    """Check that the hunks fit every supported minor release."""
    session.install("-e", ".")
    for release in RELEASES:
        folder = Path(session.cache_dir, f"torch-{release}")
        if not (folder / "torch/__init__.py").exists():
            session.install("--no-deps", "--target", str(folder), f"torch=={release}.*")
        session.run("python", "tools/dev/hunks.py", "check", str(folder))


@nox.session
@nox.parametrize(("python", "torch"), RUN, ids=[torch for _, torch in RUN])
def tests(session: nox.Session, torch: str) -> None:
    """Run the slow tests too. The libraries are tested with CI's torch."""
    extras = "test,ecosystem" if torch == "2.13" else "test"
    session.install(f"torch=={torch}.*", "-e", f".[{extras}]", "pip")
    if torch == "2.13":
        session.install("--no-deps", "timm>=1,<2")
        session.install("dvc>=3,<4")
    env = {"PYTORCH_TEST_WITH_SLOW": "1"}
    session.run(
        "pytest", "-q", "-n", "2", "--dist", "loadfile", *session.posargs, env=env
    )


@nox.session(python="3.11")
def series(session: nox.Session) -> None:
    """Run every exported test after each commit of the upstream series."""
    session.install("torch==2.16.*", "-e", ".[test]")
    test = "test/tools/test_export.py::test_series"
    session.run("pytest", "-qs", test, env={"SERIES_TESTS": "test"})


@nox.session(python="3.11")
def upstream(session: nox.Session) -> None:
    """Run PyTorch's own tests and ruff on the series: nox -s upstream -- CHECKOUT"""
    if len(session.posargs) != 1:
        session.error("name a PyTorch checkout: nox -s upstream -- CHECKOUT")
    checkout = Path(session.invoked_from, session.posargs[0])
    version = (checkout / "version.txt").read_text().partition("a")[0].strip()
    ruff = re.findall(r"ruff==[\d.]+", (checkout / ".lintrunner.toml").read_text())
    session.install(f"torch=={version}", "-e", ".[test]", "optree", *ruff[:1])
    session.run("python", "tools/dev/upstream_suite.py", str(checkout))
