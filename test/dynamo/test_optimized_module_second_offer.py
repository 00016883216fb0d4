# Owner(s): ["module: dynamo"]

"""Keys that a module does not simply reject. See Note [Either spelling]."""

import os
import sys
import unittest

import torch
from torch import nn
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
    LAYOUTS,
    load_by_own_recursion,
    saved,
    saved_around_ddp,
    with_own_child,
    wrap,
)
from clean_keys_processes import in_load_mode


OLD = "_orig_mod."


@in_load_mode
@instantiate_parametrized_tests
class TestSecondOffer(CleanKeysTestCase):
    def test_own_dict_of_a_model_with_a_child_named_orig_mod(self):
        for paths in ([], ["outer"], ["outer._orig_mod", ""]):
            state = with_own_child(paths, clash=True).state_dict()
            for keys in (list(state), *([key] for key in state)):
                model, part = with_own_child(paths, True), {k: state[k] for k in keys}
                result = model.load_state_dict({**part, "x": 1}, strict=False)
                self.assertEqual(result.unexpected_keys, ["x"])
                self.assertEqual({k: model.state_dict()[k] for k in keys}, part)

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

    @parametrize("source", ["eager", "root"])
    @parametrize("target", ["eager", "root"])
    def test_hook_for_an_earlier_format(self, source, target):
        def hook(module, state, prefix, *args):
            state[f"{prefix}weight"] = state.pop(f"{prefix}gamma") + 1
            calls.append(1)
            del state[f"{prefix}bias"]

        model, calls, prefix = nn.Linear(1, 1), [], OLD * (source == "root")
        model.register_load_state_dict_pre_hook(hook)
        model = compiled(model) if target == "root" else model
        state = {f"{prefix}gamma": torch.ones(1, 1), f"{prefix}bias": None}
        keys = model.load_state_dict({**state, f"{prefix}weight": None}, strict=False)
        self.assertEqual((model.weight.item(), len(keys[0]), calls), (2, 1, [1]))

    @parametrize("source", ["eager", "root", "blocks", "nested", "ddp"])
    @parametrize("target", ["eager", "root", "blocks"])
    def test_hook_above_that_needs_the_models_spelling(self, source, target):
        def hook(module, state, prefix, *args):
            key = prefix + ("blocks.0." + OLD * (target == "blocks")) + "offset"
            state[key] = state[key] + 1

        model = build(target, seed=1)
        getattr(model, "_orig_mod", model).register_load_state_dict_pre_hook(hook)
        state = saved_around_ddp("blocks") if source == "ddp" else saved(source)
        extra = f"ema.{OLD}x"
        self.assertEqual(
            model.load_state_dict({**state, extra: 1}, False), ([], [extra])
        )
        self.assertEqual(model.blocks[0].offset, build().blocks[0].offset + 1)

    def test_hook_of_a_wrapper_that_needs_its_segment(self):
        def hook(module, state, *args):
            state[f"{OLD}weight"] = state.pop(f"{OLD}gamma")

        (model := compiled(nn.PReLU())).register_load_state_dict_pre_hook(hook)
        model.load_state_dict({"gamma": torch.ones(1)})
        self.assertEqual(model.weight, torch.ones(1))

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
        self.assertEqual(seen, ["weight", f"{OLD}weight", "weight"])

    def test_change_in_place_is_never_made_twice(self):
        def double(module, state, *args):
            for value in state.values():
                value.mul_(2)

        model = nn.Sequential(nn.PReLU())
        model.register_load_state_dict_pre_hook(double)
        model.load_state_dict({f"0.{OLD}weight": torch.ones(1)})
        self.assertEqual(model[0].weight.item(), 2)
        with self.assertRaisesRegex(
            RuntimeError, 'changed "_orig_mod.0.weight" in place'
        ):
            model.load_state_dict({f"{OLD}0.weight": torch.full((1,), 5.0)})
        self.assertEqual(model[0].weight.item(), 2)

    def test_own_tensors_and_inference_tensors_are_no_change_in_place(self):
        state = (model := nn.BatchNorm1d(1)).state_dict()
        with torch.inference_mode():
            state[f"{OLD}bias"] = state.pop("bias") + 1
        model.load_state_dict(state)
        self.assertEqual(model.bias, torch.ones(1))

    @parametrize("kind", ["Linear", "LSTM", "GRUCell"])
    def test_quantized_modules(self, kind):
        def make(seed, paths):
            torch.manual_seed(seed)
            model = nn.Sequential(getattr(nn, kind)(4, 4))
            model = torch.ao.quantization.quantize_dynamic(model)
            for path in paths:
                model = wrap(model, path)
            return model

        x = torch.ones(1, 2, 4) if kind == "LSTM" else torch.ones(2, 4)
        for source in ([], ["0"], ["0", ""]):
            for target in ([], ["0"], [""]):
                model = make(1, target)
                model.load_state_dict(make(0, source).state_dict())
                with torch.compiler.set_stance("force_eager"):
                    self.assertEqual(model(x), make(0, [])(x))

    @unittest.skipUnless(torch.distributed.is_available(), "needs torch.distributed")
    def test_key_under_checkpointing_is_reported_as_given(self):
        from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as ac

        model = compiled(wrap(build("blocks"), "blocks.0", ac.checkpoint_wrapper))
        keys = model.load_state_dict({**saved(), "blocks.0.x": 1}, strict=False)
        self.assertEqual(keys, ([], ["blocks.0.x"]))

    @parametrize("source", ["blocks", "nested"])
    def test_own_recursion_drops_the_segments_of_other_wrappers(self, source):
        model = build("root", seed=1)
        self.assertEqual(load_by_own_recursion(model, saved(source)), [])
        self.assertHasWeightsOf(model, seed=0)


if __name__ == "__main__":
    run_tests()
