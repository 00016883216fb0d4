# Owner(s): ["module: dynamo"]

"""Overrides of state_dict and load_state_dict, and hooks on a wrapper."""

import copy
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
from clean_keys_models import CleanKeysTestCase, compiled, Versioned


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


@instantiate_parametrized_tests
class TestOverrides(CleanKeysTestCase):
    @parametrize("on_class", [True, False])
    @parametrize("hooks", [True, False])
    def test_called_with_what_the_caller_passed(self, on_class, hooks):
        calls, seen = [], []

        def record(*args, **kwargs):
            calls.append((args[on_class:], kwargs))
            return {"custom": 1}

        methods = {"state_dict": record, "load_state_dict": record}
        inner = type("Inner", (nn.Identity,), methods if on_class else {})()
        vars(inner).update({} if on_class else methods)
        model = compiled(inner)
        if hooks:
            model.register_state_dict_pre_hook(lambda m, *_: seen.append(m))
            model.register_state_dict_post_hook(lambda m, *_: seen.append(m))
            model.register_load_state_dict_pre_hook(lambda m, *_: seen.append(m))
            model.register_load_state_dict_post_hook(lambda m, *_: seen.append(m))
        self.assertEqual(model.state_dict("ema", half=True), {"custom": 1})
        other = {"_orig_mod.b": 2}
        result = model.load_state_dict("ema", weights={"_orig_mod.a": 1}, other=other)
        self.assertEqual(result, {"custom": 1})
        self.assertEqual(
            calls,
            [
                (("ema",), {"half": True}),
                (("ema",), {"weights": {"a": 1}, "other": other}),
            ],
        )
        self.assertEqual([m is model for m in seen], [True] * 4 * hooks)

    def test_state_dict_among_other_mappings(self):
        def named(model_cfg=None, state_dict=None):
            return model_cfg, state_dict

        def first(weights, strict=True, model_cfg=None):
            return model_cfg, weights

        def by_keyword(**kwargs):
            return kwargs["model_cfg"], kwargs["state_dict"]

        config, old, inner = {"_orig_mod.b": 2}, {"_orig_mod.a": 1}, nn.Identity()
        for inner.load_state_dict, args, kwargs in (
            (named, (), {"model_cfg": config, "state_dict": old}),
            (named, (config, old), {}),
            (first, (), {"model_cfg": config, "weights": old}),
            (first, (old,), {"model_cfg": config}),
            (by_keyword, (), {"model_cfg": config, "state_dict": old}),
        ):
            result = compiled(inner).load_state_dict(*args, **kwargs)
            self.assertEqual(result, (config, {"a": 1}))

    @parametrize("is_compiled", [True, False])
    def test_override_that_loads_through_a_parent(self, is_compiled):
        class Nested(nn.PReLU):
            def load_state_dict(self, state):
                parent = nn.Sequential(compiled(self) if is_compiled else self)
                keys = parent.load_state_dict({"0.x": state["x"]}, strict=False)
                return keys._replace(unexpected_keys=["x"])

        model, seen = compiled(Nested()), []
        model.register_load_state_dict_post_hook(lambda _, keys: seen.extend(keys[1]))
        model.load_state_dict({"x": 1})
        self.assertEqual(seen, ["x"])

    def test_override_gets_no_metadata_if_none_was_given(self):
        inner = nn.PReLU()
        inner.load_state_dict = lambda state: hasattr(state, "_metadata")
        model = compiled(inner)
        model.register_load_state_dict_pre_hook(lambda *args: None)
        self.assertFalse(model.load_state_dict({"weight": 1}))

    def test_override_that_copies_its_module(self):
        class Averaged(Versioned):
            def load_state_dict(self, state_dict):
                copies.append(copy.deepcopy(self))
                super(Averaged, copies[0]).load_state_dict({}, strict=False)
                return super().load_state_dict(state_dict)

        model, copies, seen = compiled(Averaged()), [], []
        model.register_load_state_dict_post_hook(lambda _, keys: seen.append(keys))
        model.load_state_dict(Versioned().state_dict())
        self.assertFalse(copies[0]._load_state_dict_post_hooks)
        self.assertEqual(seen, [([], [])])

    def test_failed_load_leaves_nothing_behind(self):
        model, seen = compiled(Versioned()), []
        model.register_load_state_dict_post_hook(lambda _, keys: seen.append(keys))
        with self.assertRaises(TypeError):
            model.load_state_dict("model.pt")
        model._orig_mod.load_state_dict(Versioned().state_dict())
        self.assertEqual(seen, [])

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

    def test_post_hook_runs_once_if_an_override_loads_twice(self):
        inner, seen = nn.Linear(1, 1), []
        load = inner.load_state_dict
        inner.load_state_dict = lambda state: [load(state), load(state)]
        model = compiled(inner)
        model.register_load_state_dict_post_hook(lambda *args: seen.append(args))
        model.load_state_dict(nn.Linear(1, 1).state_dict())
        self.assertEqual(len(seen), 1)

    def test_post_hook_gets_the_keys_of_an_override_that_loads_a_child(self):
        inner, seen = nn.Sequential(nn.Linear(1, 1)), []
        inner.load_state_dict = inner[0].load_state_dict
        model = compiled(inner)
        model.register_load_state_dict_post_hook(lambda _, keys: seen.append(keys))
        model.load_state_dict({"weight": torch.ones(1, 1)}, strict=False)
        self.assertEqual(seen, [(["bias"], [])])

    def test_post_hook_edits_the_destination_of_a_parent(self):
        inner = nn.Linear(1, 1)
        save = inner.state_dict
        inner.state_dict = lambda **kwargs: dict(save(**kwargs))
        model = nn.Sequential(compiled(inner))
        model[0].register_state_dict_post_hook(lambda _, s, *args: s.update(added=1))
        self.assertEqual(list(model.state_dict()), ["0.weight", "0.bias", "added"])


@instantiate_parametrized_tests
class TestHooksOnTheWrapper(CleanKeysTestCase):
    @everywhere
    @parametrize("keep_vars", [True, False])
    def test_save_hooks(self, where, keep_vars):
        (model, wrapper, prefix), calls = place(where), []
        for name, module in (("wrapper", wrapper), ("inner", wrapper._orig_mod)):

            def pre(m, *args, name=name, module=module):
                calls.append((name, m is module, *args))

            def post(m, state, *args, pre=pre):
                pre(m, list(state), *args)

            module.register_state_dict_pre_hook(pre)
            module.register_state_dict_post_hook(post)
        model.state_dict(**({"keep_vars": True} if keep_vars else {}))
        before = (True, prefix, keep_vars)
        after = (True, [f"{prefix}scale"], prefix, {"version": 3})
        self.assertEqual(
            calls,
            [
                ("wrapper", *before),
                ("inner", *before),
                ("inner", *after),
                ("wrapper", *after),
            ],
        )

    def test_load_post_hooks_run_from_the_inside_out(self):
        outer, middle, _ = place("nested")
        modules, calls = [middle._orig_mod, middle, outer], []
        for module in modules:
            module.register_load_state_dict_post_hook(lambda m, _: calls.append(id(m)))
        for model in (outer, nn.Sequential(outer)):
            model.load_state_dict(model.state_dict())
        self.assertEqual(calls, [id(module) for module in modules] * 2)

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
        model._orig_mod.load_state_dict = lambda state: None
        with self.assertRaisesRegex(AssertionError, "not expected to return a value"):
            model.load_state_dict(model.state_dict())

    @everywhere
    def test_methods_of_the_class_run_all_hooks(self, where):
        (_, wrapper, _), calls = place(where), []
        for name, module in (("wrapper", wrapper), ("inner", wrapper._orig_mod)):

            def record(*args, name=name):
                calls.append(name)

            module.register_state_dict_pre_hook(record)
            module.register_state_dict_post_hook(record)
            module.register_load_state_dict_pre_hook(record)
            module.register_load_state_dict_post_hook(record)
        for cls in (nn.Module, wrapper.__class__):
            state = cls.state_dict(wrapper, prefix="_orig_mod.", keep_vars=True)
            self.assertIs(state["_orig_mod.scale"], wrapper.scale)
            self.assertEqual(
                cls.load_state_dict(
                    self=wrapper,
                    **{"weights" if cls is Overriding else "state_dict": state},
                ),
                ([], []),
            )
        self.assertEqual(calls, ["wrapper", "inner", "inner", "wrapper"] * 4)

    @everywhere
    @parametrize("segment", ["", "_orig_mod."], lambda s: "old" if s else "clean")
    def test_built_in_pre_hook_runs_in_every_load(self, where, segment):
        (model, wrapper, prefix), calls = place(where), []
        (hook,) = wrapper._load_state_dict_pre_hooks.values()
        hook.hook = lambda *args, run=hook.hook: calls.append(run(*args))
        model.load_state_dict({f"{prefix}{segment}scale": torch.ones(4)})
        self.assertEqual(calls, [None])

    @everywhere
    @parametrize("assign", ["no", "keyword", "positional"])
    def test_load_hooks(self, where, assign):
        (model, wrapper, prefix), calls = place(where), []

        def pre(module, state, prefix, metadata, *args):
            calls.append(
                (module is wrapper, list(state), prefix, dict(metadata), *args)
            )

        wrapper.register_load_state_dict_pre_hook(pre)
        wrapper.register_load_state_dict_post_hook(
            lambda module, keys: calls.append((module is wrapper, keys.missing_keys))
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
