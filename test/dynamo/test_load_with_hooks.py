# Owner(s): ["module: dynamo"]

"""Each hook runs once, and finds its keys. See Note [Keys of compiled modules]."""

import os
import sys
import unittest
from collections import OrderedDict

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
    compiled,
    CompiledTestCase,
    ExtraState,
    LAYOUTS,
    load_by_own_recursion,
    saved,
    saved_around_ddp,
    with_own_child,
    wrap,
)
from mode_processes import runs_in


OLD = "_orig_mod."


@runs_in("load")
@instantiate_parametrized_tests
class TestLoadHooks(CompiledTestCase):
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

    def test_post_hook_sees_a_rejected_key_as_it_was_given(self):
        model, seen = compiled(nn.PReLU()), []
        model.register_load_state_dict_post_hook(lambda _, keys: seen.extend(keys[1]))
        model.load_state_dict({"weight": torch.ones(1), "x": 1}, strict=False)
        self.assertEqual(seen, ["x"])

    def test_error_of_a_hook_is_not_hidden(self):
        model = nn.PReLU()
        model.register_load_state_dict_pre_hook(lambda _, s, *args: s.pop("absent"))
        with self.assertRaisesRegex(KeyError, "absent"):
            model.load_state_dict({f"{OLD}weight": torch.ones(1)}, strict=False)

    @parametrize("key", ["0.weight", f"0.{OLD}weight", f"{OLD}0.weight"])
    @parametrize("edit", ["assign", "pop", "get", "write", "data", "inference"])
    def test_edit_by_clean_name_applies_once(self, key, edit):
        def hook(module, state, prefix, *args):
            calls.append(name := f"{prefix}0.weight")
            if edit == "write":
                state[name] = torch.full((1,), 2.0)
            elif name not in state.keys():
                self.fail("the name was not found")
            elif edit in ("data", "inference"):
                state[name].data.mul_(2)
            else:
                read = {"assign": state.__getitem__, "pop": state.pop, "get": state.get}
                state[name] = read[edit](name) * 2

        model, calls = nn.Sequential(nn.PReLU()), []
        model.register_load_state_dict_pre_hook(hook)
        with torch.inference_mode(edit == "inference"):
            self.assertEqual(model.load_state_dict({key: torch.ones(1)}), ([], []))
        self.assertEqual((model[0].weight.item(), len(calls)), (2, 1))

    def test_hook_that_lists_the_keys_does_not_blind_the_next(self):
        def double(module, state, *args):
            if "weight" in state:
                state["weight"] = state["weight"] * 2

        model = nn.PReLU()
        model.register_load_state_dict_pre_hook(lambda _, state, *args: list(state))
        model.register_load_state_dict_pre_hook(double)
        model.load_state_dict({f"{OLD}weight": torch.ones(1)})
        self.assertEqual(model.weight.item(), 2)

    def test_hook_that_lists_checks_and_then_renames(self):
        def hook(module, state, *args):
            for old in list(state):
                new = old.removeprefix(OLD)
                self.assertNotIn(new, state)
                state[new] = state[old]
                del state[old]

        (model := nn.PReLU()).register_load_state_dict_pre_hook(hook)
        model.load_state_dict({f"{OLD}weight": torch.ones(1)})
        self.assertEqual(model.weight.item(), 1)

    @parametrize("name", ["weight", f"{OLD}weight"])
    def test_key_that_one_hook_edits_and_the_next_drops(self, name):
        def double(module, state, *args):
            state[name] = state[name] * 2

        model = nn.PReLU(init=0)
        model.register_load_state_dict_pre_hook(double)
        model.register_load_state_dict_pre_hook(lambda _, s, *args: s.pop("weight"))
        keys = model.load_state_dict({f"{OLD}weight": torch.ones(1)}, strict=False)
        self.assertEqual((keys, model.weight.item()), ((["weight"], []), 0))

    @parametrize("prefix", ["", OLD])
    def test_extra_state_is_set_once(self, prefix):
        model, calls = ExtraState(), []
        model.set_extra_state = calls.append
        keys = model.load_state_dict({f"{prefix}_extra_state": 5, "x": 1}, strict=False)
        self.assertEqual((keys, calls), (([], ["x"]), [5]))

    @parametrize("copies", [True, False])
    def test_override_that_is_not_strict(self, copies):
        class Lenient(nn.Sequential):
            def _load_from_state_dict(self, state, prefix, metadata, strict, *args):
                given = {**state} if copies else state
                super()._load_from_state_dict(given, prefix, metadata, False, *args)
                left.append(list(state))

        def make():
            module = Lenient(nn.Linear(1, 1))
            module.register_buffer("count", torch.rand(1))
            return module

        source, model, left = make(), make(), []
        model.load_state_dict(old := compiled(source).state_dict())
        self.assertEqual((model.state_dict(), left), (source.state_dict(), [list(old)]))

    def test_override_that_reports_by_itself(self):
        class Own(nn.Sequential):
            def _load_from_state_dict(self, state, prefix, *args):
                args[3].extend(key for key in state if not key.startswith("0."))

        model, state = Own(nn.PReLU()), {f"{OLD}0.weight": torch.ones(1), f"{OLD}x": 1}
        self.assertEqual(model.load_state_dict(state, False), ([], [f"{OLD}x"]))
        self.assertEqual(model[0].weight.item(), 1)

    def test_fused_module_whose_child_was_compiled(self):
        def make():
            qconfig = torch.ao.quantization.default_qat_qconfig
            return torch.ao.nn.intrinsic.qat.ConvBn2d(1, 1, 1, qconfig=qconfig)

        source, model = wrap(make(), "bn"), make()
        nn.init.normal_(source.bn.running_mean)
        self.assertEqual(model.load_state_dict(dict(source.state_dict())), ([], []))
        self.assertEqual(model.bn.running_mean, source.bn.running_mean)

    def test_lenient_load_that_loses_an_adapter(self):
        def make(is_compiled):
            adapters = nn.ModuleDict({"default": nn.PReLU()})
            model = nn.Sequential(nn.Sequential(OrderedDict(lora_A=adapters)))
            return wrap(model, "0") if is_compiled else model

        for is_compiled, key in ((True, "0."), (False, f"0.{OLD}")):
            message = (
                f'"{key}lora_A.weight" did not load into ".*lora_A.default.weight"'
            )
            state = {f"{key}lora_A.weight": torch.ones(1)}
            with self.assertRaisesRegex(RuntimeError, message):
                make(is_compiled).load_state_dict(state, strict=False)

    def test_lenient_load_of_keys_that_are_meant_for_nothing(self):
        for key in ("head.lora_A", f"blocks.0.{OLD}fc.lora.weight", "blocks.0.fc.x"):
            for target in ("eager", "root", "blocks"):
                keys = build(target).load_state_dict({key: torch.ones(4)}, strict=False)
                self.assertEqual(keys.unexpected_keys, [key])
        for state in ({}, {"prompt": 1}, {f"{OLD}prompt": 1}, {"a.b.prompt": 1}):
            for target in ("eager", "root", "blocks"):
                keys = build(target).load_state_dict(state, strict=False)
                self.assertEqual(keys.unexpected_keys, list(state))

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
