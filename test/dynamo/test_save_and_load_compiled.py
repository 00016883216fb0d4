# Owner(s): ["module: dynamo"]

"""A model with wrappers saves and loads as its eager twin, the same model without."""

import copy
import os
import sys
import unittest
from collections import OrderedDict

from hypothesis import given
from hypothesis import strategies as st

import torch
from torch import nn
from torch.nn.utils._named_member_accessor import NamedMemberAccessor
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
    is_ambiguous,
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
from mode_processes import runs_in, with_old_keys


@runs_in("1")
@instantiate_parametrized_tests
class TestCleanKeys(CompiledTestCase):
    @parametrize("layout", WRAPPED)
    def test_round_trip(self, layout):
        self.assertSameState(saved(layout), saved())
        for source, target in ((layout, "eager"), ("eager", layout), (layout, layout)):
            model = build(target, seed=1)
            self.assertEqual(model.load_state_dict(saved(source)), ([], []))
            self.assertHasWeightsOf(model, seed=0)

    @parametrize("layout", WRAPPED)
    def test_destination_prefix_and_keep_vars(self, layout):
        model, destination = build(layout), OrderedDict(step=1)
        state = model.state_dict(destination=destination, prefix="m.", keep_vars=True)
        twin = build().state_dict(destination=OrderedDict(step=1), prefix="m.")
        self.assertIs(state, destination)
        self.assertSameState(state, twin)
        self.assertIs(state["m.stem.bias"], model.stem.bias)
        with self.assertWarnsRegex(FutureWarning, "Positional args"):
            self.assertSameState(model.state_dict({"step": 1}, "m."), twin)

    @parametrize("layout", WRAPPED)
    def test_incompatible_keys(self, layout):
        state = saved()
        state["blocks.0.bogus"] = state.pop("blocks.0.fc.bias")
        model = build(layout, seed=1)
        self.assertEqual(
            model.load_state_dict(state, strict=False),
            (["blocks.0.fc.bias"], ["blocks.0.bogus"]),
        )
        self.assertEqual(model.stem.bias, state["stem.bias"])
        state["stem.bias"] = torch.ones(1)
        with self.assertRaises(RuntimeError) as caught:
            model.load_state_dict(state)
        self.assertExpectedInline(
            " ".join(str(caught.exception).split()),
            """Error(s) in loading state_dict for Net: Missing key(s) in state_dict: "blocks.0.fc.bias". Unexpected key(s) in state_dict: "blocks.0.bogus". size mismatch for stem.bias: copying a param with shape torch.Size([1]) from checkpoint, the shape in current model is torch.Size([4]).""",
        )
        with self.assertRaisesRegex(TypeError, "Expected state_dict to be dict-like"):
            model.load_state_dict("model.pt")

    @parametrize("layout", WRAPPED)
    def test_earlier_version_is_converted(self, layout):
        state, model = saved(), build(layout, seed=1)
        state._metadata["blocks.0.versioned"]["version"] = 2
        model.load_state_dict(state)
        for i, factor in enumerate((100, 1)):
            expected = state[f"blocks.{i}.versioned.scale"] * factor
            self.assertEqual(model.blocks[i].versioned.scale, expected)

    @parametrize("layout", WRAPPED)
    def test_assign_to_meta_copies_nothing(self, layout):
        state, model = saved(), build(layout, seed=1).to("meta")
        model.load_state_dict(state, assign=True)
        for key, value in model.state_dict().items():
            if isinstance(value, torch.Tensor):
                self.assertEqual(value.data_ptr(), state[key].data_ptr())

    @parametrize("layout", WRAPPED)
    def test_swap_tensors(self, layout):
        future, model = torch.__future__, build(layout, seed=1)
        setting = future.get_swap_module_params_on_conversion()
        self.addCleanup(future.set_swap_module_params_on_conversion, setting)
        future.set_swap_module_params_on_conversion(True)
        bias, state = model.stem.bias, saved()
        model.load_state_dict(state, assign=True)
        self.assertIs(model.stem.bias, bias)
        self.assertEqual(bias.data_ptr(), state["stem.bias"].data_ptr())
        self.assertHasWeightsOf(model, seed=0)

    @parametrize("layout", WRAPPED)
    def test_tied_weights_stay_tied(self, layout):
        state, model = saved(layout), build(layout, seed=1)
        self.assertTrue(state["head.weight"].is_set_to(state["stem.weight"]))
        model.load_state_dict(saved())
        self.assertIs(model.head.weight, model.stem.weight)
        self.assertEqual(model.head.weight, state["stem.weight"])

    @parametrize("kind", ["lazy", "quantized", "parametrized"])
    @parametrize("at_root", [True, False])
    def test_special_modules(self, kind, at_root):
        def make(seed, wrapper):
            torch.manual_seed(seed)
            layer = nn.LazyLinear(4) if kind == "lazy" and seed else nn.Linear(4, 4)
            if kind == "quantized":
                layer.qconfig = torch.ao.quantization.default_dynamic_qconfig
                layer = torch.ao.nn.quantized.dynamic.Linear.from_float(layer)
            elif kind == "parametrized":
                layer = nn.utils.parametrizations.weight_norm(layer)
            return wrapper(layer) if at_root else nn.Sequential(wrapper(layer))

        twin, model = make(0, lambda module: module), make(1, compiled)
        model.load_state_dict(twin.state_dict())
        self.assertSameState(model.state_dict(), twin.state_dict())
        self.assertEqual(output(model), output(twin))


def saved_with_own_child(paths, clash):
    return with_own_child(paths, clash).state_dict()


@runs_in("1")
@instantiate_parametrized_tests
class TestOldCheckpoints(CompiledTestCase):
    @parametrize("source", WRAPPED)
    @parametrize("target", LAYOUTS)
    def test_load(self, source, target):
        old, model = with_old_keys(saved, source), build(target, seed=1)
        self.assertTrue(any("_orig_mod." in key for key in old))
        before = copy.deepcopy(old)
        with no_warnings():
            self.assertEqual(model.load_state_dict(old), ([], []))
        self.assertHasWeightsOf(model, seed=0)
        self.assertSameState(old, before)

    @parametrize("source", WRAPPED)
    def test_keys_stripped_by_hand_keep_their_versions(self, source):
        old, model = with_old_keys(saved, source), build(seed=1)
        state = OrderedDict((k.replace("_orig_mod.", ""), v) for k, v in old.items())
        state._metadata = dict(reversed(old._metadata.items()))
        model.load_state_dict(state)
        self.assertHasWeightsOf(model, seed=0)

    @parametrize("target", LAYOUTS)
    def test_compiled_ddp_loads_into_the_bare_model(self, target):
        old, model = with_old_keys(saved_around_ddp, "blocks"), build(target, seed=1)
        self.assertEqual(model.load_state_dict(old), ([], []))
        self.assertHasWeightsOf(model, seed=0)

    def test_checkpoint_is_freed_after_the_load(self):
        old = copy.deepcopy(with_old_keys(saved, "root"))
        self.assertLoadKeepsNothing(build("blocks"), old)

    def test_assign_copies_nothing(self):
        old, model = with_old_keys(saved, "root"), build("blocks")
        model.load_state_dict(old, assign=True)
        self.assertTrue(model.stem.bias.is_set_to(old["_orig_mod.stem.bias"]))

    def test_pickled_module(self):
        model = with_old_keys(build, "blocks")
        self.assertSameState(model.state_dict(), saved())

    @parametrize("clash", [True, False])
    @parametrize(
        "paths",
        [[], [""], ["outer"], ["outer._orig_mod"], ["outer._orig_mod", "outer", ""]],
        name_fn=lambda paths: "_".join(p.replace(".", "") or "root" for p in paths),
    )
    def test_own_child_named_orig_mod(self, paths, clash):
        old = with_old_keys(saved_with_own_child, paths, clash)
        for target in ([], paths):
            model = with_own_child(target, clash)
            with no_warnings():
                model.load_state_dict(old)
            self.assertEqual(list(model.state_dict().values()), list(old.values()))
            self.assertIn("outer._orig_mod.fc.weight", model.state_dict())

    @parametrize("layout", WRAPPED)
    @parametrize("spelling", ["clean", "old"])
    def test_loader_with_its_own_recursion(self, layout, spelling):
        state = saved() if spelling == "clean" else with_old_keys(saved, layout)
        model = build(layout, seed=1)
        self.assertEqual(load_by_own_recursion(model, state), [])
        self.assertHasWeightsOf(model, seed=0)

    def test_parameter_named_orig_mod(self):
        model = nn.ParameterDict({"_orig_mod": nn.Parameter(torch.zeros(1))})
        model.load_state_dict({"_orig_mod._orig_mod": torch.ones(1)})
        self.assertEqual(model["_orig_mod"], torch.ones(1))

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


@runs_in("1")
@instantiate_parametrized_tests
class TestBothSpellings(CompiledTestCase):
    @parametrize("layout", ["eager", "root", "leaf"])
    def test_models_own_tensor_gives_way_to_a_later_key(self, layout):
        old, model = with_old_keys(saved, "root"), build(layout, seed=1)
        with self.assertRaisesRegex(RuntimeError, "two spellings"):
            model.load_state_dict({**old, **model.state_dict()})
        self.assertHasWeightsOf(model, seed=1)
        state = OrderedDict({**model.state_dict(), **old})
        state._metadata = old._metadata
        with no_warnings():
            model.load_state_dict(state)
        self.assertHasWeightsOf(model, seed=0)

    @parametrize("layout", ["eager", "root", "leaf"])
    @parametrize("strict", [True, False])
    def test_different_values_raise_before_any_write(self, layout, strict):
        model, state = build(layout, seed=1), saved()
        state["blocks.1._orig_mod.offset"] = torch.ones(4)
        message = '"blocks.1.offset" and "blocks.1._orig_mod.offset" .* different'
        with self.assertRaisesRegex(RuntimeError, message):
            model.load_state_dict(state, strict=strict)
        self.assertHasWeightsOf(model, seed=1)

    def test_what_counts_as_the_same_value(self):
        def load(a, b):
            return nn.Identity().load_state_dict({"w": a, "_orig_mod.w": b}, False)

        weight, opaque = torch.tensor([1, torch.nan]), object()
        meta = weight.to("meta")
        for pair in (
            (weight, weight.clone()),
            (meta, meta.detach()),
            ({"step": 1.5}, {"step": 1.5}),
            ("ab", "a" + chr(98)),
            (opaque, opaque),
        ):
            self.assertEqual(load(*pair).unexpected_keys, ["w"])
        for other in (weight + 1e-6, meta, weight.to_sparse(), None, "a"):
            with self.assertRaisesRegex(RuntimeError, "two spellings"):
                load(other, weight)

    def test_loader_with_its_own_recursion(self):
        state = {"weight": torch.zeros(1), "_orig_mod.weight": torch.ones(1)}
        with self.assertRaisesRegex(RuntimeError, "two spellings"):
            load_by_own_recursion(compiled(nn.PReLU()), state)


def outcome(tree, side, state, strict):
    model = build_tree(tree, side, 1, log := [])
    try:
        result = repr(model.load_state_dict(state, strict=strict))
    except RuntimeError as error:
        result = str(error)
    return result, log, model.state_dict()


def members(module):
    children = [name for name, _ in module.named_children()]
    tables = (module._modules, module._parameters, module._buffers)
    return module.__class__, children, [list(table) for table in tables]


@runs_in("1")
class TestRandomTrees(CompiledTestCase):
    @quick
    @given(trees())
    def test_saving(self, tree):
        model, twin = (
            build_tree(tree, "saving", 0, log := []),
            build_tree(tree, "", 0, twin_log := []),
        )
        self.assertSameState(model.state_dict(), twin.state_dict())
        self.assertEqual(log, twin_log)

    @quick
    @given(trees(), st.booleans())
    def test_one_tree_and_one_set_of_names(self, tree, remove_duplicate):
        model, twin = build_tree(tree, "saving", 0), build_tree(tree, "", 0)
        options = {"prefix": "m", "remove_duplicate": remove_duplicate}
        for method in ("named_parameters", "named_buffers"):
            self.assertEqual(
                list(getattr(model, method)(**options)),
                list(getattr(twin, method)(**options)),
            )
        modules = list(model.named_modules(remove_duplicate=remove_duplicate))
        self.assertEqual(
            [(name, members(module)) for name, module in modules],
            [(name, members(module)) for name, module in twin.named_modules()],
        )
        for name, module in modules:
            self.assertIs(model.get_submodule(name), module)
        for name, parameter in model.named_parameters():
            self.assertIs(model.get_parameter(name), parameter)
            self.assertIs(NamedMemberAccessor(model).get_tensor(name), parameter)

    @quick
    @given(trees(), st.booleans(), st.data())
    def test_loading(self, tree, strict, data):
        state = saved_tree(tree, "saving")
        for key in list(state):
            damage = data.draw(st.sampled_from([None] * 5 + ["drop", "rename", "size"]))
            if damage == "size":
                state[key] = torch.ones(3)
            elif damage:
                value = state.pop(key)
                state.update({f"{key}_x": value} if damage == "rename" else {})
        *actual, weights = outcome(tree, "loading", state, strict)
        *expected, twin_weights = outcome(tree, "", state, strict)
        self.assertEqual(actual, expected)
        self.assertSameState(weights, twin_weights)

    @quick
    @given(trees().filter(lambda tree: not is_ambiguous(tree)))
    def test_loading_old_keys(self, tree):
        old = with_old_keys(saved_tree, tree, "saving")
        with no_warnings():
            *actual, weights = outcome(tree, "loading", old, True)
        *expected, _ = outcome(tree, "", saved_tree(tree, ""), True)
        self.assertSameState(weights, saved_tree(tree, ""))
        self.assertEqual(actual, expected)


if __name__ == "__main__":
    run_tests()
