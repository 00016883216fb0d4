# Owner(s): ["module: dynamo"]

import copy
import io
import os
import subprocess
import sys
import unittest
import warnings
from collections import OrderedDict

import torch
from torch import nn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    IS_WINDOWS,
    parametrize,
    run_tests,
)


sys.path.append(os.path.dirname(os.path.abspath(__file__)))
from clean_keys_models import (
    build,
    CleanKeysTestCase,
    compiled,
    LAYOUTS,
    no_warnings,
    saved,
    with_own_child,
    wrap,
    WRAPPED,
)
from clean_keys_processes import Processes, stock


def pickled(layout):
    torch.save(build(layout), buffer := io.BytesIO())
    return buffer.getvalue()


def saved_with_own_child(paths, clash):
    return with_own_child(paths, clash).state_dict()


def load_by_own_recursion(model, given):
    """What diffusers, DeepSpeed and others do in place of load_state_dict."""
    state, missing, unexpected, errors = copy.copy(given), [], [], []

    def visit(module, prefix):
        metadata = getattr(given, "_metadata", {}).get(prefix[:-1], {})
        args = (metadata, True, missing, unexpected, errors)
        module._load_from_state_dict(state, prefix, *args)
        for name, child in module._modules.items():
            visit(child, f"{prefix}{name}.")

    visit(model, "")
    return missing + unexpected + errors


def behaviour():
    """What the switch has to restore."""
    result = []
    for layout in LAYOUTS:
        model = build(layout)
        result += [list(saved(layout)), list(saved(layout)._metadata.items())]
        result.append([name for name, _ in model.named_modules()])
        for source in LAYOUTS:
            result.append(list(model.load_state_dict(saved(source), strict=False)))
    model, state = build(), saved("root")
    model.register_load_state_dict_pre_hook(
        lambda _, given, *args: result.append(given._metadata is state._metadata)
    )
    model.load_state_dict(state, strict=False)
    try:
        torch.func.functional_call(build(), {"_orig_mod.stem.bias": torch.ones(4)})
    except (AttributeError, TypeError) as error:
        result.append(str(error))
    return result


needs_processes = unittest.skipIf(IS_WINDOWS, "needs POSIX pipes")


@needs_processes
@instantiate_parametrized_tests
class TestOldCheckpoints(CleanKeysTestCase):
    @parametrize("source", WRAPPED)
    @parametrize("target", LAYOUTS)
    def test_load(self, source, target):
        old, model = stock().run(saved, source), build(target, seed=1)
        self.assertTrue(any("_orig_mod." in key for key in old))
        before = copy.deepcopy(old)
        with no_warnings():
            self.assertEqual(model.load_state_dict(old), ([], []))
        self.assertHasWeightsOf(model, seed=0)
        self.assertSameState(old, before)

    @parametrize("source", WRAPPED)
    def test_keys_stripped_by_hand_keep_their_versions(self, source):
        old, model = stock().run(saved, source), build(seed=1)
        state = OrderedDict((k.replace("_orig_mod.", ""), v) for k, v in old.items())
        state._metadata = dict(reversed(old._metadata.items()))
        model.load_state_dict(state)
        self.assertHasWeightsOf(model, seed=0)

    def test_assign_copies_nothing(self):
        old, model = stock().run(saved, "root"), build("blocks")
        model.load_state_dict(old, assign=True)
        self.assertTrue(model.stem.bias.is_set_to(old["_orig_mod.stem.bias"]))

    def test_pickled_module(self):
        data = stock().run(pickled, "blocks")
        model = torch.load(io.BytesIO(data), weights_only=False)
        self.assertSameState(model.state_dict(), saved())

    @parametrize("clash", [True, False])
    @parametrize(
        "paths",
        [[], [""], ["outer"], ["outer._orig_mod"], ["outer._orig_mod", "outer", ""]],
        name_fn=lambda paths: "_".join(p.replace(".", "") or "root" for p in paths),
    )
    def test_own_child_named_orig_mod(self, paths, clash):
        old = stock().run(saved_with_own_child, paths, clash)
        for target in ([], paths):
            model = with_own_child(target, clash)
            with no_warnings():
                model.load_state_dict(old)
            self.assertEqual(list(model.state_dict().values()), list(old.values()))
            self.assertIn("outer._orig_mod.fc.weight", model.state_dict())

    @parametrize("layout", WRAPPED)
    @parametrize("spelling", ["clean", "old"])
    def test_loader_with_its_own_recursion(self, layout, spelling):
        state = saved() if spelling == "clean" else stock().run(saved, layout)
        model = build(layout, seed=1)
        self.assertEqual(load_by_own_recursion(model, state), [])
        self.assertHasWeightsOf(model, seed=0)


@instantiate_parametrized_tests
class TestKeyRules(CleanKeysTestCase):
    @parametrize(
        "name",
        ["my_orig_mod", "_orig_mod2", "__orig_mod", "a\0b"],
        lambda name: name.replace("\0", "_null_"),
    )
    def test_only_whole_segments_are_dropped(self, name):
        model = nn.ModuleDict({name: nn.Linear(1, 1, bias=False)})
        for key in (f"{name}.weight", f"_orig_mod.{name}._orig_mod.weight"):
            model.load_state_dict({key: (value := torch.rand(1, 1))})
            self.assertEqual(model[name].weight, value)

    def test_parameter_named_orig_mod(self):
        model = nn.ParameterDict({"_orig_mod": nn.Parameter(torch.zeros(1))})
        model.load_state_dict({"_orig_mod._orig_mod": torch.ones(1)})
        self.assertEqual(model["_orig_mod"], torch.ones(1))

    def test_own_child_in_a_partial_or_mixed_dict(self):
        model, value = with_own_child([], clash=True), torch.ones(1)
        model.load_state_dict({"outer._orig_mod.fc.bias": value}, strict=False)
        self.assertEqual(model.outer._orig_mod.fc.bias, value)
        self.assertNotEqual(model.outer.fc.bias, value)
        model = with_own_child([], clash=False)
        state = {"outer.other.weight": value[None], "outer._orig_mod.other.bias": value}
        self.assertEqual(model.load_state_dict(state, strict=False).unexpected_keys, [])
        self.assertEqual(model.outer.other.bias, value)

    @unittest.skipIf(not torch.distributed.is_available(), "needs torch.distributed")
    def test_own_child_under_activation_checkpointing(self):
        from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as ac

        source, model = with_own_child([], False), with_own_child([], False)
        wrap(model, "outer", ac.checkpoint_wrapper)
        compiled(model).load_state_dict(source.state_dict())
        self.assertEqual(list(model.parameters()), list(source.parameters()))

    def test_own_child_in_a_loader_with_its_own_recursion(self):
        source, model = with_own_child([], True), with_own_child(["outer"], True)
        self.assertEqual(load_by_own_recursion(model, dict(source.state_dict())), [])
        self.assertEqual(list(model.parameters()), list(source.parameters()))

    def test_hook_may_take_keys_that_are_not_strings(self):
        model, seen = nn.Linear(1, 1, bias=False), []
        model.register_module("absent", None)
        model.register_load_state_dict_pre_hook(lambda _, s, *a: seen.append(s.pop(7)))
        model.load_state_dict({7: "seven", "_orig_mod.weight": torch.ones(1, 1)})
        self.assertEqual((seen, model.weight.item()), (["seven"], 1))

    @parametrize("old_is_later", [True, False])
    @parametrize("layout", ["eager", "root", "leaf"])
    def test_later_spelling_wins(self, layout, old_is_later):
        old = {f"_orig_mod.{k}": v for k, v in saved(seed=1).items() if "bias" in k}
        state = {**saved(), **old} if old_is_later else {**old, **saved()}
        model = build(layout, seed=2)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model.load_state_dict(state)
        self.assertEqual(model.stem.bias, saved(seed=int(old_is_later))["stem.bias"])
        self.assertEqual([w.filename for w in caught], [__file__])
        if old_is_later:
            self.assertExpectedInline(
                str(caught[0].message),
                """state_dict has different values for "stem.bias" and "_orig_mod.stem.bias", two spellings of one key. Of each such pair, the later entry is loaded.""",
            )

    def test_two_spellings_of_the_same_value(self):
        model = nn.Linear(1, 1, bias=False)
        tensor, parameter = torch.ones(1, 1), nn.Parameter(torch.ones(1, 1))
        with no_warnings():
            for a, b in ((tensor, tensor.clone()), (parameter, parameter)):
                model.load_state_dict({"weight": a, "_orig_mod.weight": b})
        for other in (tensor.to("meta"), tensor.to_sparse(), None):
            with self.assertWarnsRegex(UserWarning, "two spellings"):
                model.load_state_dict({"weight": other, "_orig_mod.weight": tensor})


class TestSwitch(CleanKeysTestCase):
    def python(self, code, value):
        env = {**os.environ, "TORCH_COMPILE_CLEAN_KEYS": value}
        command = [sys.executable, "-c", code]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    @needs_processes
    def test_off_is_stock(self):
        off = Processes(1, {**os.environ, "TORCH_COMPILE_CLEAN_KEYS": "0"})
        self.addCleanup(off.cleanup.close)
        expected = stock().run(behaviour)
        self.assertEqual(off.run(behaviour), expected)
        self.assertTrue(behaviour() != expected)

    def test_bad_value(self):
        self.assertExpectedInline(
            self.python("import torch", "true").stderr.splitlines()[-1],
            """ValueError: TORCH_COMPILE_CLEAN_KEYS must be 0 or 1, got 'true'""",
        )

    def test_old_keys_load_without_dynamo(self):
        code = (
            "import sys, torch; m = torch.nn.PReLU();"
            "m.load_state_dict({'_orig_mod.weight': torch.ones(1)});"
            "print(m.weight.item(), 'torch._dynamo' in sys.modules)"
        )
        self.assertEqual(self.python(code, "1").stdout.strip(), "1.0 False")


if __name__ == "__main__":
    run_tests()
