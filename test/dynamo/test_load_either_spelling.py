# Owner(s): ["module: dynamo"]

"""Any model loads clean keys and old keys. See Note [Keys of compiled modules]."""

import copy
import os
import sys
import unittest

from hypothesis import given

import torch
from torch import nn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


sys.path.append(os.path.dirname(os.path.abspath(__file__)))
from compiled_models import (
    build,
    build_tree,
    compiled,
    CompiledTestCase,
    LAYOUTS,
    load_by_own_recursion,
    no_warnings,
    output,
    quick,
    saved,
    saved_tree,
    trees,
    wrap,
    WRAPPED,
)
from mode_processes import runs_in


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


@runs_in("load")
@instantiate_parametrized_tests
class TestEitherSpelling(CompiledTestCase):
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

    def test_checkpoint_is_freed_after_the_load(self):
        for source, target in (("eager", "blocks"), ("root", "eager")):
            self.assertLoadKeepsNothing(build(target), saved(source))

    def test_buffer_of_the_wrapper_itself(self):
        for inner, keys in ((nn.Identity(), []), (nn.PReLU(), ["weight"])):
            (model := compiled(inner)).register_buffer("count", torch.zeros(1))
            model.load_state_dict(dict.fromkeys(["count", *keys], torch.ones(1)))
            self.assertEqual(model.state_dict()["count"], torch.ones(1))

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

    def test_hook_that_renames_and_converts(self):
        def hook(module, state, *args):
            for key in list(state):
                state[key.replace("gamma", "weight")] = state.pop(key) * 2

        model = nn.PReLU()
        model.register_load_state_dict_pre_hook(hook)
        model.load_state_dict({f"{OLD}gamma": torch.ones(1)})
        self.assertEqual(model.weight.item(), 2)

    def test_key_that_a_hook_takes_is_not_touched(self):
        def hook(module, state, *args):
            if f"{OLD}a.weight" in state:
                state["b.weight"] = state.pop(f"{OLD}a.weight")

        model = nn.ModuleDict({name: nn.PReLU(init=0) for name in "abc"})
        model.register_load_state_dict_pre_hook(hook)
        state = {f"{OLD}{name}.weight": torch.ones(1) for name in "ac"}
        self.assertEqual(model.load_state_dict(state, False), (["a.weight"], []))
        self.assertEqual([p.item() for p in model.parameters()], [0, 1, 1])

    @parametrize("extra", ["config", "trainer", "forward"])
    def test_own_dict_with_one_more_key(self, extra):
        class Inner(nn.PReLU):
            config = 1
            trainer = property(lambda self: 1 / 0)

        model, seen = compiled(inner := Inner()), []
        inner.register_load_state_dict_pre_hook(lambda _, s, *args: seen.extend(s))
        keys = model.load_state_dict({**model.state_dict(), extra: 1}, strict=False)
        self.assertEqual((keys, seen), (([], [extra]), [f"{OLD}weight"]))

    @parametrize("source,target", [("eager", "root"), ("root", "eager")])
    def test_assign_is_not_left_in_another_paths_metadata(self, source, target):
        state, model = saved(source), build(target, seed=1)
        model.load_state_dict(state, assign=True)
        self.assertTrue(model.stem.bias.is_set_to(list(state.values())[1]))
        changed = [p for p, v in state._metadata.items() if len(v) > 1]
        self.assertEqual(changed, [""])

    def test_hook_that_adds_the_segment_runs_once(self):
        def add(module, state, *args):
            calls.append(1)
            for key in list(state):
                state[OLD + key] = state.pop(key)

        model, calls = compiled(nn.PReLU()), []
        model.register_load_state_dict_pre_hook(add)
        model.load_state_dict({"weight": torch.ones(1)})
        self.assertEqual((model.weight.item(), calls), (1, [1]))
        self.assertEqual(load_by_own_recursion(model, {"weight": torch.ones(1)}), [])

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

    @quick
    @given(trees())
    def test_own_dict_of_random_trees(self, tree):
        model, state = build_tree(tree, "saving", seed=1), saved_tree(tree, "saving")
        model.load_state_dict(state)
        for result in (model.state_dict(), state):
            self.assertSameState(result, saved_tree(tree, "saving"))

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


if __name__ == "__main__":
    run_tests()
