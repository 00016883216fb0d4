import importlib.util

import pytest


LIBRARIES = ["accelerate", "diffusers", "lightning", "peft", "transformers"]
MISSING = [name for name in LIBRARIES if importlib.util.find_spec(name) is None]


class Skipped(pytest.File):
    def collect(self):
        pytest.skip(f"needs the ecosystem extra, for {', '.join(MISSING)}")


def pytest_pycollect_makemodule(module_path, parent):
    return Skipped.from_parent(parent, path=module_path) if MISSING else None


@pytest.fixture(autouse=True)
def without_tracing():
    """Wrappers decide the keys, and tracing would take most of the time."""
    import torch

    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture(params=["root", "blocks"])
def layout(request):
    return request.param
