"""Marks that several folders of tests use."""

import pytest


def slow(value):
    """A parameter whose case runs only with PYTORCH_TEST_WITH_SLOW=1, as under nox."""
    return pytest.param(value, marks=pytest.mark.slow)
