# Owner(s): ["module: dynamo"]

"""Overrides of state_dict and load_state_dict, and hooks for saving and loading."""

import os
import sys
from collections import OrderedDict
from collections.abc import Mapping

import torch
from torch import nn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


sys.path.append(os.path.dirname(os.path.abspath(__file__)))
from compiled_models import compiled, CompiledTestCase, Versioned
from mode_processes import runs_in


class Overriding(Versioned):
    def state_dict(self, *args, **kwargs):
        return super().state_dict(*args, **kwargs)

    def load_state_dict(self, weights, strict=True, assign=False):
        return super().load_state_dict(dict(weights), strict, assign)


def place(where):
    """Return a model, the wrapper in it and the prefix of the wrapper's keys."""
    wrapper = compiled(Overriding() if where == "override" else Versioned())
    if where == "child":
        return nn.Sequential(wrapper), wrapper, "0."
    if where == "nested":
        return type(wrapper)(wrapper, wrapper.dynamo_ctx), wrapper, ""
    return wrapper, wrapper, ""


everywhere = parametrize("where", ["root", "override", "child", "nested"])


@runs_in("1")
@instantiate_parametrized_tests
class TestOverrides(CompiledTestCase):
    def test_called_with_what_the_caller_passed(self):
        def record(self, *args, **kwargs):
            return args, kwargs

        methods = {"state_dict": record, "load_state_dict": record}
        model = compiled(type("Inner", (nn.Identity,), methods)())
        self.assertEqual(model.state_dict("ema", half=True), (("ema",), {"half": True}))
        other = {"_orig_mod_stripped": 2}
        self.assertEqual(
            model.load_state_dict("ema", weights={"_orig_mod.a": 1}, other=other),
            (("ema",), {"weights": {"a": 1}, "other": other}),
        )

    def test_replacement_that_calls_what_it_replaced(self):
        model = compiled(nn.PReLU())
        model.state_dict = lambda save=model.state_dict: {**save(), "step": 1}
        for module in (model, model._orig_mod):
            self.assertEqual(list(module.state_dict()), ["weight", "step"])

    def test_each_mapping_with_old_keys_is_cleaned(self):
        def named(self, model_cfg=None, state_dict=None):
            return model_cfg, state_dict

        def first(self, weights, strict=True, model_cfg=None):
            return model_cfg, weights

        def by_keyword(self, **kwargs):
            return kwargs["model_cfg"], kwargs["state_dict"]

        def second(self, options, weights):
            return options, weights

        config, old = {"lr": 2}, {"_orig_mod.a": 1}
        for load, args, kwargs in (
            (named, (), {"model_cfg": config, "state_dict": old}),
            (named, (config, old), {}),
            (second, (config, old), {}),
            (first, (), {"model_cfg": config, "weights": old}),
            (first, (old,), {"model_cfg": config}),
            (by_keyword, (), {"model_cfg": config, "state_dict": old}),
        ):
            inner = type("Inner", (nn.Identity,), {"load_state_dict": load})()
            result = compiled(inner).load_state_dict(*args, **kwargs)
            self.assertIs(result[0], config)
            self.assertEqual(result[1], {"a": 1})
        self.assertEqual(
            compiled(inner).load_state_dict(model_cfg=old, state_dict=old),
            ({"a": 1}, {"a": 1}),
        )

    def test_override_gets_no_metadata_if_none_was_given(self):
        inner = nn.PReLU()
        inner.load_state_dict = lambda state: hasattr(state, "_metadata")
        model = compiled(inner)
        model.register_load_state_dict_pre_hook(lambda *args: None)
        self.assertFalse(model.load_state_dict({"weight": 1}))

    def test_result_is_returned_as_it_is(self):
        inner = nn.Identity()
        inner.state_dict = lambda destination: {"filtered": 1}
        self.assertEqual(compiled(inner).state_dict(destination={}), {"filtered": 1})

    def test_clean_dict_is_passed_on_as_it_is(self):
        inner, state = nn.Identity(), {"a": 1}
        inner.load_state_dict = lambda given: given
        self.assertIs(compiled(inner).load_state_dict(state), state)

    def test_mapping_is_read_only_through_keys_and_items(self):
        class Strict(Mapping):
            """Some mappings iterate over something else than their keys."""

            __iter__ = __len__ = values = None

            def __init__(self, content):
                self.keys, self.items = content.keys, content.items
                self.content = content

            def __getitem__(self, key):
                return self.content[key]

        for key in ("weight", "_orig_mod.weight"):
            for model in (nn.PReLU(), compiled(nn.PReLU())):
                state = Strict({key: torch.ones(1), "x": 1})
                self.assertEqual(model.load_state_dict(state, False), ([], ["x"]))
                self.assertEqual(model.weight, torch.ones(1))

    def test_post_hook_edits_the_destination_of_a_parent(self):
        inner = nn.Linear(1, 1)
        save = inner.state_dict
        inner.state_dict = lambda **kwargs: dict(save(**kwargs))
        model = nn.Sequential(compiled(inner))
        model[0].register_state_dict_post_hook(lambda _, s, *args: s.update(added=1))
        self.assertEqual(list(model.state_dict()), ["0.weight", "0.bias", "added"])


@runs_in("1")
@instantiate_parametrized_tests
class TestHooksOnTheWrapper(CompiledTestCase):
    def test_save_pre_hook_on_its_own(self):
        model = compiled(Versioned())
        model.register_state_dict_pre_hook(lambda m, *args: nn.init.ones_(m.scale))
        self.assertEqual(model.state_dict(), {"scale": torch.ones(4)})

    def test_save_hook_with_positional_arguments_and_no_metadata(self):
        model, calls = compiled(Versioned()), []
        model.register_state_dict_pre_hook(lambda _, *args: calls.append(args))
        model.register_state_dict_post_hook(lambda _, s, *args: calls.append(args))
        with self.assertWarnsRegex(FutureWarning, "Positional args"):
            self.assertEqual(list(model.state_dict({}, "p.", True)), ["p.scale"])
        self.assertEqual(calls, [("p.", True), ("p.", {"version": 3})])

    @everywhere
    def test_save_hook_can_write_metadata(self, where):
        model, wrapper, prefix = place(where)
        wrapper.register_state_dict_post_hook(lambda *args: args[3].update(note=1))
        entry = model.state_dict()._metadata[prefix[:-1]]
        self.assertEqual(entry, {"version": 3, "note": 1})

    def test_what_hooks_return(self):
        model = compiled(Versioned())
        with model._register_state_dict_hook(lambda _, s, *args: {"keys": list(s)}):
            self.assertEqual(model.state_dict(), {"keys": ["scale"]})
        with model.register_state_dict_post_hook(lambda *args: {}):
            with self.assertRaisesRegex(RuntimeError, "post-hook must return None"):
                model.state_dict()
        model.register_load_state_dict_post_hook(lambda *args: 1)
        with self.assertRaisesRegex(AssertionError, "expected to return new values"):
            model.load_state_dict(model.state_dict())

    @everywhere
    def test_each_hook_runs_once_and_gets_the_module(self, where):
        (model, wrapper, _), calls = place(where), []
        for kind in ("state_dict", "load_state_dict"):
            for time in ("pre", "post"):
                register = getattr(wrapper, f"register_{kind}_{time}_hook")
                register(lambda module, *args: calls.append(id(module)))
        for module in (model, wrapper._orig_mod):
            module.load_state_dict(module.state_dict())
        self.assertEqual(calls, [id(wrapper._orig_mod)] * 8)

    @everywhere
    @parametrize("assign", ["no", "keyword", "positional"])
    def test_load_hooks(self, where, assign):
        (model, wrapper, prefix), calls = place(where), []

        def pre(module, state, prefix, metadata, *args):
            calls.append(
                (
                    module is wrapper._orig_mod,
                    list(state),
                    prefix,
                    dict(metadata),
                    *args,
                )
            )

        wrapper.register_load_state_dict_pre_hook(pre)
        wrapper.register_load_state_dict_post_hook(
            lambda module, keys: calls.append(
                (module is wrapper._orig_mod, keys.missing_keys)
            )
        )
        state = OrderedDict({f"{prefix}_orig_mod.scale": torch.ones(4)})
        state._metadata = {f"{prefix}_orig_mod": {"version": 3}}
        metadata = {"version": 3, "assign_to_params_buffers": True}
        if assign == "no":
            model.load_state_dict(state, True)
            del metadata["assign_to_params_buffers"]
        elif assign == "keyword":
            model.load_state_dict(state, assign=True)
        else:
            model.load_state_dict(state, True, True)
        if where == "override":
            del metadata["version"]
        first = (True, [f"{prefix}scale"], prefix, metadata, True, [], [], [])
        self.assertEqual(calls, [first, (True, [])])
        # This override drops _metadata, as it would on the eager twin.
        self.assertEqual(wrapper.scale[0].item(), 100 if where == "override" else 1)

    @parametrize("where", ["root", "child", "nested", "parent"])
    def test_pre_hook_may_add_the_prefix(self, where):
        model, wrapper, prefix = place("child" if where == "parent" else where)

        def add_prefix(module, state, *args):
            state[f"{prefix}_orig_mod.scale"] = state.pop(f"{prefix}scale")

        hooked = model if where == "parent" else wrapper
        hooked.register_load_state_dict_pre_hook(add_prefix)
        state = Versioned().state_dict(prefix=prefix)
        model.load_state_dict(state)
        self.assertEqual(wrapper.scale, state[f"{prefix}scale"])
        self.assertEqual(list(state), [f"{prefix}scale"])

    @everywhere
    def test_post_hook_may_excuse_keys(self, where):
        model, wrapper, prefix = place(where)
        with self.assertRaisesRegex(RuntimeError, f'Missing key.*"{prefix}scale"'):
            model.load_state_dict({})
        wrapper.register_load_state_dict_post_hook(lambda _, keys: keys[0].clear())
        self.assertEqual(model.load_state_dict({}), ([], []))

    @everywhere
    def test_pre_hook_may_report(self, where):
        model, wrapper, prefix = place(where)

        def report(*args):
            args[5].append("lost")
            args[6].append("found")

        wrapper.register_load_state_dict_pre_hook(report)
        self.assertEqual(
            model.load_state_dict({f"{prefix}x": 1}, strict=False),
            (["lost", f"{prefix}scale"], ["found", f"{prefix}x"]),
        )
        wrapper.register_load_state_dict_pre_hook(lambda *args: args[7].append("Bad"))
        message = r"loading state_dict for (Versioned|Overriding|Sequential):\n\tBad"
        with self.assertRaisesRegex(RuntimeError, message):
            model.load_state_dict({}, strict=False)


if __name__ == "__main__":
    run_tests()
