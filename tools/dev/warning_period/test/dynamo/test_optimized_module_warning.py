# Owner(s): ["module: dynamo"]

import os
import subprocess
import sys

from torch.testing._internal.common_utils import run_tests, TestCase


SCRIPT = """
import torch, warnings
model = torch.compile(torch.nn.PReLU(), backend="eager")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    model._orig_mod.state_dict()
    print(len(caught), end=" ")
    model.state_dict()
    print(*model.state_dict(), *[warning.category.__name__ for warning in caught])
"""


class TestWarningPeriod(TestCase):
    def output_with(self, **switch):
        env = dict(os.environ)
        env.pop("TORCH_COMPILE_CLEAN_KEYS", None)
        command = [sys.executable, "-c", SCRIPT]
        return subprocess.check_output(command, env={**env, **switch}, text=True)

    def test_warns_once(self):
        self.assertEqual(self.output_with(), "0 _orig_mod.weight FutureWarning\n")

    def test_silent_once_the_user_has_chosen(self):
        off = self.output_with(TORCH_COMPILE_CLEAN_KEYS="load")
        on = self.output_with(TORCH_COMPILE_CLEAN_KEYS="1")
        self.assertEqual((off, on), ("0 _orig_mod.weight\n", "0 weight\n"))


if __name__ == "__main__":
    run_tests()
