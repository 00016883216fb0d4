# Owner(s): ["module: dynamo"]

"""Old keys are never skipped in silence."""

import argparse
import io
import os
import sys
import unittest
from collections import deque, OrderedDict
from unittest import mock

import torch
from torch import nn
from torch.nn import _old_key_notices
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


sys.path.append(os.path.dirname(os.path.abspath(__file__)))
from clean_keys_models import (
    build,
    CleanKeysTestCase,
    compiled,
    no_warnings,
    saved,
    wrap,
)
from clean_keys_processes import with_old_keys


LOG = _old_key_notices.log
OLD = {"blocks.0._orig_mod.fc.bias": torch.ones(4)}
# What a library hands over, when it could not match old keys to the model.
UNFIT = {"blocks.0._orig_mod.fc.lora.weight": torch.ones(4)}


def reload(value, zipped=True):
    torch.save(value, file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@instantiate_parametrized_tests
class TestTorchLoad(CleanKeysTestCase):
    def setUp(self):
        super().setUp()
        patcher = mock.patch.object(_old_key_notices, "_has_noticed_file", False)
        patcher.start()
        self.addCleanup(patcher.stop)

    @parametrize("zipped", [True, False])
    @parametrize("depth", ["top", "dict", "tuple", "object"])
    def test_old_keys_are_noticed_once(self, zipped, depth):
        value = {
            "top": OLD,
            "dict": {1: 2, "run": {"model": OLD}},
            "tuple": (3, [OLD]),
            "object": argparse.Namespace(model=OLD),
        }[depth]
        with no_warnings(), self.assertLogs(LOG, "WARNING") as logs:
            reload(value, zipped)
            reload(value, zipped)
        (message,) = logs.output
        self.assertRegex(message, "blocks.0._orig_mod.fc.bias.*will skip them")

    @parametrize("zipped", [True, False])
    def test_other_files_get_no_notice(self, zipped):
        module = build("blocks")
        module.shadow = OLD
        cycle = ["_orig_mod.a", {"my_orig_mod.a": 1, "a._orig_mod": 2}]
        cycle.append(cycle)
        with self.assertNoLogs(LOG):
            for value in (saved(), module, {"model": module}, cycle):
                reload(value, zipped)
        with self.assertLogs(LOG):
            reload(OLD, zipped)

    @parametrize("zipped", [True, False])
    @parametrize("kind", [list, tuple, deque, dict], lambda kind: kind.__name__)
    @parametrize("order", [1, -1])
    def test_old_keys_at_either_end_of_plain_data(self, zipped, kind, order):
        items = [{"_orig_mod.a": 1}, *range(1000)][::order]
        with self.assertLogs(LOG):
            reload(dict(enumerate(items)) if kind is dict else kind(items), zipped)

    def test_old_key_in_the_middle_of_a_long_state_dict(self):
        keys = [f"{i}._orig_mod.w" if i == 500 else f"{i}.w" for i in range(1000)]
        with self.assertLogs(LOG):
            reload(dict.fromkeys(keys))

    def test_search_runs_no_code_of_what_was_read(self):
        def fail(*args):
            raise AssertionError("the search ran this")

        names = ("iter", "reversed", "getitem", "len", "getattribute", "getattr")
        members = {f"__{name}__": fail for name in names}
        members.update(values=fail, keys=fail, items=fail, __dict__=property(fail))
        for base in (dict, OrderedDict, list, tuple, deque):
            value = type("Odd", (base,), members)(
                {"a": OLD} if issubclass(base, dict) else [OLD]
            )
            with self.assertLogs(LOG):
                _old_key_notices._has_noticed_file = False
                _old_key_notices.notice_old_keys([type("Odd", (), members)(), value])


@instantiate_parametrized_tests
class TestLoadThatLostEverything(CleanKeysTestCase):
    def test_message(self):
        with self.assertRaises(RuntimeError) as caught:
            build("blocks").load_state_dict(UNFIT, strict=False)
        self.assertRegex(
            str(caught.exception),
            'None of the 1 keys with "_orig_mod." loaded, such as "blocks.0._orig_mod.'
            'fc.lora.weight", .* Convert the file .* TORCH_COMPILE_CLEAN_KEYS=load.$',
        )

    @parametrize("layout", ["root", "blocks", "nested", "disabled"])
    def test_raises_if_the_keys_name_a_wrapper(self, layout):
        old = with_old_keys(saved, layout)
        state = {f"{key}_x": value for key, value in old.items() if "_orig_mod" in key}
        with self.assertRaisesRegex(RuntimeError, "None of the .* keys"):
            build(layout).load_state_dict(state, strict=False)
        with self.assertRaisesRegex(RuntimeError, "Missing key"):
            build(layout).load_state_dict(state)

    def test_clean_keys_that_load_are_no_excuse(self):
        state = {**UNFIT, "stem.bias": torch.ones(4)}
        with self.assertRaisesRegex(RuntimeError, "None of the 1 keys"):
            build("blocks").load_state_dict(state, strict=False)

    def test_override_that_returns_nothing(self):
        class Quiet(nn.PReLU):
            def load_state_dict(self, state_dict):
                super().load_state_dict(state_dict, strict=False)

        with self.assertRaisesRegex(RuntimeError, "None of the 1 keys"):
            compiled(Quiet()).load_state_dict({"_orig_mod.x": torch.ones(1)})

    def test_override_that_reads_a_file_itself(self):
        class Reading(nn.PReLU):
            def load_state_dict(self, path):
                return super().load_state_dict(torch.load(path), strict=False)

        torch.save({"_orig_mod.weight": torch.ones(1), "x": 1}, f"{self.folder}/a.pt")
        model = compiled(Reading())
        self.assertEqual(model.load_state_dict(f"{self.folder}/a.pt"), ([], ["x"]))
        self.assertEqual(model.weight, torch.ones(1))

    @unittest.skipUnless(torch.distributed.is_available(), "needs torch.distributed")
    def test_under_activation_checkpointing(self):
        from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as ac

        model = wrap(build("blocks"), "blocks", ac.checkpoint_wrapper)
        with self.assertRaisesRegex(RuntimeError, "None of the 1 keys"):
            model.load_state_dict(UNFIT, strict=False)

    @parametrize("layout", ["eager", "root", "leaf", "blocks"])
    def test_notice_if_no_such_wrapper_lacks_weights(self, layout):
        state = {**saved(), **UNFIT} if layout == "blocks" else UNFIT
        with no_warnings(), self.assertLogs(LOG, "WARNING") as logs:
            keys = build(layout).load_state_dict(state, strict=False)
        self.assertEqual(keys.unexpected_keys, ["blocks.0.fc.lora.weight"])
        (message,) = logs.output
        self.assertIn("blocks.0._orig_mod.fc.lora.weight", message)

    def test_partial_loads_go_on(self):
        model = build("blocks")
        with self.assertNoLogs(LOG):
            for state in ({**OLD, **UNFIT}, {"x": 1}, {"my_orig_mod.x": 1}, {}):
                model.load_state_dict(state, strict=False)
        self.assertEqual(model.blocks[0].fc.bias, torch.ones(4))


if __name__ == "__main__":
    run_tests()
