# Owner(s): ["module: dynamo"]

"""TORCH_COMPILE_CLEAN_KEYS selects the mode."""

import os
import subprocess
import sys

from torch.testing._internal.common_utils import run_tests, TestCase


SCRIPT = """
import sys, torch
model = torch.nn.PReLU()
missing, _ = model.load_state_dict({"_orig_mod.weight": model.weight}, strict=False)
needs_dynamo = "torch._dynamo" in sys.modules
print(missing, needs_dynamo, *torch.compiler.disable(model).state_dict())
"""


class TestModes(TestCase):
    def run_with(self, value):
        env = {**os.environ, "TORCH_COMPILE_CLEAN_KEYS": value}
        command = [sys.executable, "-c", SCRIPT]
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        return (result.stderr if result.returncode else result.stdout).splitlines()[-1]

    def test_off(self):
        self.assertEqual(self.run_with("0"), "['weight'] False _orig_mod.weight")

    def test_load(self):
        self.assertEqual(self.run_with("load"), "[] False _orig_mod.weight")

    def test_clean_keys(self):
        self.assertEqual(self.run_with("1"), "[] False weight")

    def test_bad_value(self):
        self.assertRegex(self.run_with("true"), "ValueError.* 0, load or 1, got 'true'")


if __name__ == "__main__":
    run_tests()
