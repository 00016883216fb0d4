import importlib.util

import pytest


LIBRARIES = [
    "accelerate",
    "datasets",
    "deepspeed",
    "diffusers",
    "dill",
    "lightning",
    "peft",
    "tensordict",
    "torchao",
    "transformers",
]
MISSING = [name for name in LIBRARIES if importlib.util.find_spec(name) is None]


class Skipped(pytest.File):
    def collect(self):
        pytest.skip(f"needs the ecosystem extra, for {', '.join(MISSING)}")


def pytest_pycollect_makemodule(module_path, parent):
    return Skipped.from_parent(parent, path=module_path) if MISSING else None


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    """Past its limit of recompilations, Dynamo would run a test's model eagerly."""
    import torch

    torch._dynamo.reset()


@pytest.fixture(params=["root", "blocks"])
def layout(request):
    return request.param
