# Owner(s): ["module: dynamo"]

"""The switch, and hooks that were written for old keys. See Note [Clean keys]."""

import os
import subprocess
import sys

import torch
from torch import nn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)


sys.path.append(os.path.dirname(os.path.abspath(__file__)))
from clean_keys_models import (
    build,
    CleanKeysTestCase,
    compiled,
    saved,
)
from clean_keys_processes import with_old_keys


OLD = "_orig_mod."


class TestSwitch(TestCase):
    def run_with(self, value):
        code = (
            "import sys, torch; model = torch.nn.PReLU();"
            "print(model.load_state_dict({'_orig_mod.weight': model.weight}, False)[0]);"
            "sys.exit('torch._dynamo' in sys.modules)"
        )
        env = {**os.environ, "TORCH_COMPILE_CLEAN_KEYS": value}
        command = [sys.executable, "-c", code]
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        return (result.stderr if result.returncode else result.stdout).splitlines()[-1]

    def test_on_by_default_and_without_dynamo(self):
        self.assertEqual(self.run_with(""), "[]")

    def test_off(self):
        self.assertEqual(self.run_with("0"), "['weight']")

    def test_bad_value(self):
        self.assertRegex(
            self.run_with("true"), "ValueError.* be 0.* load.*, got 'true'"
        )


def hook_that_renames(rename):
    def hook(module, state, prefix, *args):
        renamed = {rename(key[len(prefix) :]): value for key, value in state.items()}
        state.clear()
        state.update({prefix + k: v for k, v in renamed.items() if k is not None})

    return hook


CUTS = {
    "slice": lambda key: key[len(OLD) :],
    "split": lambda key: key.split(OLD, 1)[1],
    "filter": lambda key: key[len(OLD) :] if key.startswith(OLD) else None,
}


@instantiate_parametrized_tests
class TestHooksForOldKeys(CleanKeysTestCase):
    @parametrize("cut", CUTS)
    @parametrize("source", ["root", "blocks"])
    def test_hook_that_cuts_the_segment_blindly(self, cut, source):
        model, calls = build(seed=1), []
        hooked = model if source == "root" else model.blocks[0]
        hooked.register_load_state_dict_pre_hook(hook_that_renames(CUTS[cut]))
        model.blocks[0].fc.register_load_state_dict_pre_hook(lambda *a: calls.append(1))
        model.register_load_state_dict_post_hook(lambda _, k: calls.append([*k[0]]))
        self.assertEqual(model.load_state_dict(with_old_keys(saved, source)), ([], []))
        self.assertHasWeightsOf(model, seed=0)
        self.assertEqual(calls, [1, []])

    def test_inner_segments_are_cleaned_after_the_cut(self):
        model = nn.Sequential(nn.PReLU())
        model.register_load_state_dict_pre_hook(hook_that_renames(CUTS["slice"]))
        model.load_state_dict({f"{OLD}0.{OLD}weight": torch.ones(1)})
        self.assertEqual(model[0].weight, torch.ones(1))

    @parametrize("target", ["eager", "compiled"])
    def test_hook_that_means_to_drop_the_keys(self, target):
        head = nn.PReLU(init=0)
        model = nn.Sequential(head if target == "eager" else compiled(head))
        model[0].register_load_state_dict_pre_hook(
            lambda _, state, *args: state.pop("0.weight", None)
        )
        keys = model.load_state_dict({f"0.{OLD}weight": torch.ones(1)}, strict=False)
        self.assertEqual((keys, head.weight.item()), ((["0.weight"], []), 0))

    def test_error_of_a_hook_is_not_hidden(self):
        model = nn.Sequential(nn.PReLU())
        model.register_load_state_dict_pre_hook(
            lambda _, state, *args: "0.weight" in state and state.pop("absent")
        )
        for key in (f"{OLD}0.weight", f"0.{OLD}weight"):
            with self.assertRaisesRegex(KeyError, "absent"):
                model.load_state_dict({key: torch.ones(1)}, strict=False)

    def test_override_that_uses_up_its_keys_runs_once(self):
        class Settings(nn.Module):
            def _load_from_state_dict(self, state, prefix, *args):
                self.value = state.pop(f"{prefix}value", None)

        (model := Settings()).load_state_dict({f"{OLD}value": 1})
        self.assertEqual(model.value, 1)

    @parametrize("target", ["eager", "root", "blocks"])
    def test_assign_is_not_left_in_the_metadata_of_old_keys(self, target):
        state = with_old_keys(saved, "nested")
        build(target).load_state_dict(state, assign=True)
        self.assertEqual(state._metadata, with_old_keys(saved, "nested")._metadata)


if __name__ == "__main__":
    run_tests()
