# Owner(s): ["module: dynamo"]

"""Any model loads clean keys and old keys. See Note [Clean keys]."""

import copy
import gc
import os
import subprocess
import sys
import unittest

from hypothesis import given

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
    build_tree,
    CleanKeysTestCase,
    compiled,
    in_load_mode,
    LAYOUTS,
    load_by_own_recursion,
    no_warnings,
    output,
    quick,
    saved,
    saved_around_ddp,
    saved_tree,
    trees,
    with_own_child,
    wrap,
    WRAPPED,
)


OLD = "_orig_mod."
# Hooks that people wrote to do the job themselves, with the layouts that they bridge.
FIXES = {
    "add": ("eager", "root", lambda key: OLD + key),
    "add_inside": (
        "eager",
        "blocks",
        lambda key: key[:9] + OLD + key[9:] if "blocks" in key else key,
    ),
    "replace": ("nested", "eager", lambda key: key.replace(OLD, "")),
    "slice": ("root", "eager", lambda key: key[len(OLD) :]),
    "split": ("root", "eager", lambda key: key.split(OLD)[1]),
    "move": ("blocks", "root", lambda key: OLD + key.replace(OLD, "")),
}


@in_load_mode
@instantiate_parametrized_tests
class TestEitherSpelling(CleanKeysTestCase):
    @parametrize("source", LAYOUTS)
    def test_any_layout_loads_any_other(self, source):
        state = saved(source)
        self.assertEqual(any(OLD in key for key in state), source != "eager")
        for target in LAYOUTS:
            model = build(target, seed=1)
            with no_warnings():
                self.assertEqual(model.load_state_dict(state), ([], []))
            self.assertHasWeightsOf(model, seed=0)
            self.assertSameState(state, saved(source))

    @quick
    @given(trees(names=["a", "ab", "0", "module", "my_orig_mod"]))
    def test_random_trees(self, tree):
        model = build_tree(tree, "loading", seed=1)
        model.load_state_dict(saved_tree(tree, "saving"))
        self.assertSameState(model.state_dict(), saved_tree(tree, "loading"))

    @parametrize("target", LAYOUTS)
    def test_versions_arrive(self, target):
        for source in ("eager", "root", "nested"):
            state, model = saved(source), build(target, seed=1)
            for path, entry in state._metadata.items():
                if path.endswith("versioned") and "blocks.0" in path:
                    entry["version"] = 2
            model.load_state_dict(state)
            for i, factor in enumerate((100, 1)):
                expected = build().blocks[i].versioned.scale * factor
                self.assertEqual(model.blocks[i].versioned.scale, expected)

    @parametrize("source,target", [("eager", "root"), ("root", "eager")])
    def test_keys_respelled_by_hand_keep_their_versions(self, source, target):
        state, model = saved(target), build(target, seed=1)
        state._metadata = saved(source)._metadata
        model.load_state_dict(state)
        self.assertHasWeightsOf(model, seed=0)

    @parametrize("target", LAYOUTS)
    def test_keys_that_fit_nothing_are_reported_as_given(self, target):
        odd = ["x", "stem.x", f"{OLD}y", f"blocks.0.{OLD}fc.z", f"ema.{OLD}x"]
        for source in ("eager", "root", "blocks"):
            state = {**saved(source), **dict.fromkeys(odd)}
            keys = build(target).load_state_dict(state, strict=False)
            self.assertEqual((keys[0], sorted(keys[1])), ([], sorted(odd)))
        with self.assertRaisesRegex(RuntimeError, r'Unexpected key.*"stem\.x"'):
            build(target).load_state_dict(state)

    @parametrize("target", ["eager", "root"])
    def test_both_spellings(self, target):
        own, other = saved(target), saved("blocks" if target == "root" else "root", 1)
        for state in ({**own, **other}, {**other, **own}):
            model = build(target, seed=2)
            keys = model.load_state_dict(state, strict=False)
            self.assertEqual(sorted(keys.unexpected_keys), sorted(other))
            self.assertEqual(model.stem.bias, build().stem.bias)

    def test_load_leaves_no_garbage_that_holds_tensors(self):
        for source, target in (("eager", "blocks"), ("root", "eager")):
            state, model = saved(source), build(target)
            gc.collect()
            model.load_state_dict(state)
            self.assertEqual(gc.collect(), 0)

    def test_half_of_the_keys_in_each_spelling(self):
        model = compiled(nn.Linear(1, 1))
        state = {f"{OLD}weight": torch.ones(1, 1), "bias": torch.ones(1)}
        self.assertEqual(model.load_state_dict(state), ([], []))
        self.assertEqual(model.bias, torch.ones(1))
        self.assertEqual(list(state), [f"{OLD}weight", "bias"])

    @parametrize("fix", FIXES)
    @parametrize("extra", [[], ["x"]], lambda extra: "extra" if extra else "exact")
    def test_hook_that_fixes_the_keys_itself(self, fix, extra):
        source, target, rename = FIXES[fix]

        def hook(module, state, *args):
            renamed = {rename(key): value for key, value in state.items()}
            state.clear()
            state.update(renamed, **dict.fromkeys(extra))

        model = build(target, seed=1)
        model.register_load_state_dict_pre_hook(hook)
        self.assertEqual(model.load_state_dict(saved(source), False), ([], extra))
        self.assertHasWeightsOf(model, seed=0)

    @parametrize("source", ["eager", "root"])
    @parametrize("target", ["eager", "root"])
    def test_hook_for_an_earlier_format(self, source, target):
        def hook(module, state, prefix, *args):
            calls.append(1)
            state[f"{prefix}weight"] = state.pop(f"{prefix}gamma") + 1
            del state[f"{prefix}bias"]

        model, calls, prefix = nn.Linear(1, 1), [], OLD * (source == "root")
        model.register_load_state_dict_pre_hook(hook)
        model = compiled(model) if target == "root" else model
        state = {f"{prefix}gamma": torch.ones(1, 1), f"{prefix}bias": None}
        keys = model.load_state_dict({**state, f"{prefix}weight": None}, strict=False)
        self.assertEqual((model.weight.item(), len(keys[0]), calls), (2, 1, [1]))

    def test_error_of_a_hook_is_not_hidden(self):
        def hook(module, state, *args):
            seen.extend(state)
            if "weight" in state:
                state.pop("absent")

        model, seen = nn.PReLU(), []
        model.register_load_state_dict_pre_hook(hook)
        for key in ("weight", f"{OLD}weight"):
            with self.assertRaisesRegex(KeyError, "absent"):
                model.load_state_dict({key: torch.ones(1)}, strict=False)
        self.assertEqual(seen, ["weight", "weight", f"{OLD}weight"])

    def test_hook_that_adds_the_segment_runs_once(self):
        def add(module, state, *args):
            calls.append(1)
            for key in list(state):
                state[OLD + key] = state.pop(key)

        model, calls = compiled(nn.PReLU()), []
        model.register_load_state_dict_pre_hook(add)
        model.load_state_dict({"weight": torch.ones(1)})
        self.assertEqual((model.weight.item(), calls), (1, [1]))

    def test_keys_that_are_meant_for_hooks(self):
        def take(module, state, prefix, metadata, *args):
            seen.extend([state.pop(f"ema.{OLD}x"), state.pop(7), dict(metadata)])

        for source in ("root", "blocks"):
            model, seen = build("root"), []
            model.register_load_state_dict_pre_hook(take)
            state = saved(source)
            state.update({f"ema.{OLD}x": 1, 7: 2})
            model.load_state_dict(state)
            self.assertEqual(seen, [1, 2, {"version": 1}])

        model = build("nested")
        model.register_load_state_dict_post_hook(lambda _, keys: keys[1].remove("x"))
        self.assertEqual(model.load_state_dict({**saved("nested"), "x": 1}), ([], []))

    def test_old_keys_for_a_hook_of_an_eager_model(self):
        model, seen = nn.PReLU(), []
        model.register_load_state_dict_pre_hook(lambda _, state, *a: seen.extend(state))
        model.load_state_dict({"weight": torch.ones(1), f"ema.{OLD}weight": 1}, False)
        self.assertEqual(seen, ["weight", f"ema.{OLD}weight"])

    def test_own_dict_of_a_model_with_a_child_named_orig_mod(self):
        for paths in ([], ["outer"], ["outer._orig_mod", ""]):
            state = with_own_child(paths, clash=True).state_dict()
            for keys in (list(state), *([key] for key in state)):
                model, part = with_own_child(paths, True), {k: state[k] for k in keys}
                result = model.load_state_dict({**part, "x": 1}, strict=False)
                self.assertEqual(result.unexpected_keys, ["x"])
                self.assertEqual({k: model.state_dict()[k] for k in keys}, part)

    @quick
    @given(trees())
    def test_own_dict_of_random_trees(self, tree):
        model, state = build_tree(tree, "saving", seed=1), saved_tree(tree, "saving")
        model.load_state_dict(state)
        for result in (model.state_dict(), state):
            self.assertSameState(result, saved_tree(tree, "saving"))

    @parametrize("target", LAYOUTS)
    def test_compiled_ddp_loads_into_the_bare_model(self, target):
        for source in ("eager", "blocks"):
            model = build(target, seed=1)
            self.assertEqual(model.load_state_dict(saved_around_ddp(source)), ([], []))
            self.assertHasWeightsOf(model, seed=0)

    def test_child_named_module_is_not_taken_for_ddp(self):
        for wrapper in (lambda module: module, compiled):
            model = wrapper(nn.ModuleDict({"module": build(seed=1)}))
            model.load_state_dict(saved_around_ddp("blocks"))
            self.assertHasWeightsOf(model.module, seed=0)
        model = nn.Sequential(nn.ModuleDict({"module": nn.PReLU()}))
        model.load_state_dict({f"{OLD}module.0.module.weight": torch.ones(1)})
        self.assertEqual(model[0].module.weight, torch.ones(1))
        state = {f"{OLD}module.weight": torch.ones(1), f"{OLD}x": 1}
        self.assertEqual(
            nn.PReLU().load_state_dict(state, False), (["weight"], [*state])
        )

    @unittest.skipUnless(torch.distributed.is_available(), "needs torch.distributed")
    def test_activation_checkpointing(self):
        from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as ac

        def make(order, seed):
            model = build(seed=seed)
            for letter in order:
                wrap(
                    model,
                    "blocks.0",
                    compiled if letter == "c" else ac.checkpoint_wrapper,
                )
            return model

        orders = ["a", "ac", "ca"]
        for source in orders:
            for target in orders:
                model = make(target, seed=1)
                model.load_state_dict(make(source, seed=0).state_dict())
                self.assertHasWeightsOf(model, seed=0)

    @parametrize("layout", WRAPPED)
    def test_loader_with_its_own_recursion(self, layout):
        model = build(layout, seed=1)
        self.assertEqual(load_by_own_recursion(model, saved()), [])
        self.assertHasWeightsOf(model, seed=0)

    def test_own_recursion_with_keys_of_an_earlier_format(self):
        def hook(module, state, prefix, *args):
            state[f"{prefix}weight"] = state.pop(f"{prefix}gamma")

        model = compiled(nn.PReLU())
        model._orig_mod.register_load_state_dict_pre_hook(hook)
        self.assertEqual(load_by_own_recursion(model, {"gamma": torch.ones(1)}), [])
        self.assertEqual(model.weight, torch.ones(1))

    def test_modules_with_hooks_of_their_own(self):
        for make in (
            lambda: nn.LazyLinear(4),
            lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
        ):
            for wrappers in ((copy.copy, compiled), (compiled, copy.copy)):
                source, model = (wrapper(make().eval()) for wrapper in wrappers)
                expected = output(source)
                model.load_state_dict(source.state_dict())
                self.assertEqual(output(model), expected)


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


if __name__ == "__main__":
    run_tests()
