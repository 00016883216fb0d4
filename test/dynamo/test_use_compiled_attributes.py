# Owner(s): ["module: dynamo"]

"""A wrapper has its module's attributes and methods, and looks like it."""

import copy
import inspect
import os
import sys
from collections import OrderedDict
from unittest import mock

import torch
import torch.utils.checkpoint
from torch import nn
from torch._dynamo import OptimizedModule
from torch._dynamo.testing import CompileCounter
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


sys.path.append(os.path.dirname(os.path.abspath(__file__)))
from compiled_models import compiled, CompiledTestCase, twice
from mode_processes import runs_in


X = torch.arange(8.0).reshape(2, 4)
METHODS = sorted(
    name
    for name, value in vars(nn.Module).items()
    if inspect.isfunction(value) and name[0] != "_" and name != "forward"
)


class Scaled(nn.Module):
    def forward(self, x, factor=2):
        return x * factor


@runs_in("1")
@instantiate_parametrized_tests
class TestAttributes(CompiledTestCase):
    def test_vars(self):
        inner = nn.Dropout()
        for model in (compiled(inner), twice(inner), torch.compiler.disable(inner)):
            self.assertIs(vars(model), vars(inner))
            self.assertIn("_orig_mod", dir(model))
        self.assertFalse({"_orig_mod", "dynamo_ctx", "forward"} & vars(inner).keys())
        model.__dict__ = {**vars(model), "p": 0.25}
        self.assertEqual(inner.p, 0.25)

    def test_shallow_copy_has_attributes_of_its_own(self):
        model = torch.compile(nn.PReLU(), backend=(counter := CompileCounter()))
        model.register_forward_hook(lambda *args: args[2] + 1)
        weight, clone = model.weight, copy.copy(model)
        self.assertIs(clone.weight, weight)
        clone.__dict__ = {**vars(model), "_parameters": {"weight": weight * 4}}
        self.assertIs(model.weight, weight)
        self.assertEqual((clone(-X), counter.frame_count), (1 - X, 1))

    def test_note_of_the_original_in_vars(self):
        inner = Scaled()
        model = compiled(inner)
        vars(model)["_orig_mod"] = inner
        self.assertIs(model._orig_mod, inner)
        self.assertEqual(model(X), X * 2)

    def test_modules_that_share_their_attributes_go_on_sharing(self):
        first, second = nn.Dropout(), nn.Dropout()
        second.__dict__ = first.__dict__
        compiled(first).eval()
        self.assertFalse(second.training)

    def test_export_keeps_eval_mode_of_a_module_with_two_names(self):
        class Block(nn.Module):
            def drop(self, x):
                return nn.functional.dropout(x, 0.5, self.training)

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.block = compiled(Block())
                self.a = self.b = nn.Identity()

            def forward(self, x):
                return self.block.drop(self.b(self.a(x)))

        program = torch.export.export(Net().eval(), (X,), strict=False)
        self.assertEqual(program.module()(X), X)

    def test_export_leaves_no_fake_tensor_behind(self):
        class Caching(nn.Module):
            table = None

            def forward(self, x):
                if self.table is None:
                    self.table = torch.ones(4)
                return x + self.table

        model = compiled(Caching())
        model.table = None
        torch.export.export(model, (X,), strict=False)
        self.assertIs(type(model(X)), torch.Tensor)

    @parametrize("has_own_forward", [False, True])
    def test_patching_forward_for_a_while(self, has_own_forward):
        model = torch.compile(Scaled(), backend=(counter := CompileCounter()))
        if has_own_forward:
            model._orig_mod.forward = lambda x: x + x
        with mock.patch.object(model, "forward", return_value=1):
            self.assertEqual(model(X), 1)
        self.assertEqual((model(X), counter.frame_count), (X * 2, 1))

    def test_patching_forward_through_vars(self):
        model = compiled(Scaled())
        forward = vars(model).get("forward") or type(model).forward.__get__(model)
        vars(model)["forward"] = lambda x: forward(x) + 1
        self.assertEqual(model(X), X * 2 + 1)


@runs_in("1")
@instantiate_parametrized_tests
class TestMethods(CompiledTestCase):
    @parametrize("name", METHODS)
    def test_override_runs(self, name):
        calls = []

        def override(self, *args, **kwargs):
            calls.append((self is inner, args, kwargs))
            return []

        inner = type("Inner", (nn.Module,), {name: override})()
        for model in (compiled(inner), twice(inner)):
            calls.clear()
            result = getattr(model, name)(1, a=2)
            if not isinstance(result, nn.Module):
                self.assertEqual(list(result), [])
            self.assertEqual(calls, [(True, (1,), {"a": 2})])

    def test_chained_call_of_an_override(self):
        class Inner(nn.PReLU):
            def half(self):
                return self

            def eval(self):
                pass

            def double(self):
                return copy.deepcopy(self).to(torch.double)

        model = compiled(Inner())
        self.assertIs(model.half().eval(), model)
        other = model.double()
        self.assertIs(type(other), OptimizedModule)
        self.assertEqual(
            [other.weight.dtype, model.weight.dtype], [torch.double, X.dtype]
        )

    def test_override_of_a_walk_keeps_the_wrapper(self):
        class Merged(nn.PReLU):
            def named_modules(self, memo=None, prefix="", remove_duplicate=True):
                yield from [(prefix, self), (f"{prefix}.hidden", hidden)]

            def modules(self):
                return [self, hidden]

        hidden, model = nn.PReLU(), compiled(Merged())
        parent = nn.Sequential(model)
        self.assertEqual(
            list(dict(parent.named_parameters())), ["0.weight", "0.hidden.weight"]
        )
        for found in (model.modules(), list(parent.modules())[1:]):
            self.assertEqual([id(module) for module in found], [id(model), id(hidden)])

    def test_method_that_is_set_on_the_wrapper(self):
        model = compiled(nn.Dropout())
        model.train = lambda mode=True: model
        self.assertTrue(model.eval().training)

    def test_method_that_is_wrapped_and_then_removed_through_vars(self):
        model, calls = compiled(nn.PReLU()), []
        model.to = lambda *args, to=model.to: calls.append(args) or to(*args)
        self.assertIs(model.to(torch.double), model)
        vars(model).pop("to")
        self.assertEqual(model.weight.dtype, torch.double)
        self.assertIs(type(model).to(model, torch.float), model)
        self.assertEqual(
            (model.to(torch.half).weight.dtype, len(calls)), (torch.half, 1)
        )

    def test_method_that_is_set_on_the_module(self):
        inner = nn.PReLU()
        inner.extra_repr = lambda: "set"
        self.assertEqual(compiled(inner).extra_repr(), "set")

    def test_signatures(self):
        model = compiled(Scaled())
        for name in ("forward", *METHODS):
            self.assertEqual(
                *(inspect.signature(getattr(m, name)) for m in (model, Scaled()))
            )
        lazy = compiled(nn.LazyLinear(1))
        self.assertEqual(list(inspect.signature(lazy.forward).parameters), ["input"])
        self.assertEqual(lazy(X).shape, (2, 1))
        inner = nn.Module()
        inner.forward = torch.tanh  # It has no signature.
        self.assertEqual(compiled(inner)(X), X.tanh())


@runs_in("1")
class TestCompilingAgain(CompiledTestCase):
    def test_later_settings_count(self):
        inner, first, second = Scaled(), CompileCounter(), CompileCounter()
        for earlier in (
            torch.compile(inner, backend=first),
            torch.compiler.disable(inner),
        ):
            model = torch.compile(earlier, backend=second)
            self.assertIs(type(model), OptimizedModule)
            self.assertIs(model._orig_mod, inner)
            self.assertEqual(
                (model(X), first.frame_count, second.frame_count), (X * 2, 0, 1)
            )


@runs_in("1")
@instantiate_parametrized_tests
class TestInsideCompiledCode(CompiledTestCase):
    @parametrize("with_kwargs", [False, True])
    @parametrize("changes", [False, True])
    def test_forward_hooks_are_traced(self, with_kwargs, changes):
        def before(module, args, *kwargs):
            if changes:
                return ((args[0] + 1,), {"factor": 5}) if kwargs else args[0] + 1

        def after(module, args, *rest):
            if changes:
                return rest[-1] + args[0] * len(rest) * module.training

        block, twin = compiled(Scaled()), Scaled()
        for module in (block, twin):
            module.register_forward_pre_hook(lambda _, args: (args[0] * 2,))
            module.register_forward_pre_hook(before, with_kwargs=with_kwargs)
            module.register_forward_hook(after, with_kwargs=with_kwargs)

        def call(module):
            return module(X, factor=3) + module.__call__(X) + module.forward(X)

        self.assertEqual(compiled(call, fullgraph=True)(block), call(twin))

    @parametrize("use", ["set", "iterate", "callable", "vmap", "hasattr", "checkpoint"])
    def test_hook_changes_nothing_but_the_call(self, use):
        def call(block):
            if use == "set":
                block.note = 3
                return block(X) * block.note
            if use == "iterate":
                return [layer(X) for layer in block], len(block)
            if use == "callable":
                return X * callable(block)
            if use == "hasattr":
                return X * hasattr(block, "training") + hasattr(block, "absent")
            if use == "checkpoint":
                return torch.utils.checkpoint.checkpoint(block, X, use_reentrant=False)
            return torch.vmap(block)(X)

        block, twin = compiled(nn.Sequential(Scaled())), nn.Sequential(Scaled())
        for module in (block, twin):
            module.register_forward_hook(lambda *args: args[2] + 1)
        self.assertEqual(compiled(call, fullgraph=True)(block), call(twin))
        self.assertEqual(vars(block).get("note"), vars(twin).get("note"))

    def test_indexing_does_not_call(self):
        block = compiled(nn.Sequential(Scaled()))
        block.register_forward_hook(lambda *args: args[2] + 1)
        self.assertEqual(compiled(lambda x: block[0](x) * len(block))(X), X * 2)

    def test_hook_does_not_change_a_direct_call_of_forward(self):
        plain, hooked = compiled(Scaled()), compiled(Scaled())
        for block in (plain, hooked):
            block._orig_mod.register_forward_hook(lambda *args: args[2] + 10)
        hooked.register_forward_hook(lambda *args: args[2] + 1)
        call = compiled(lambda: (hooked.forward(X), plain.forward(X)), fullgraph=True)
        self.assertEqual(*call())

    def test_pre_hook_alone(self):
        block = compiled(Scaled())
        block.register_forward_pre_hook(lambda _, args: args[0] + 1)
        self.assertEqual(compiled(lambda: block(X), fullgraph=True)(), (X + 1) * 2)

    def test_graph_break_in_a_hook(self):
        def hook(module, args, output):
            torch._dynamo.graph_break()
            return output + 1

        block = compiled(Scaled())
        block.register_forward_hook(hook)
        self.assertEqual(compiled(lambda x: block(x + 1) * 2)(X), ((X + 1) * 2 + 1) * 2)

    def test_attribute_that_the_call_changes(self):
        class Counting(nn.Module):
            count = 0

            def forward(self, x):
                self.count += 1
                return x

        block = compiled(Counting())
        block.register_forward_hook(lambda *args: args[2] + 1)
        call = compiled(lambda x: block(block(x)) * block.count, fullgraph=True)
        self.assertEqual((call(X), block.count), ((X + 2) * 2, 2))

    def test_aot_compiled_wrapper_is_traced(self):
        from torch._dynamo.aot_compile import ModelInput

        with torch._dynamo.config.patch(enable_aot_compile=True):
            block = compiled(Scaled(), fullgraph=True)
            block._aot_compile([ModelInput((X,), {}, [])])
            loaded = compiled(Scaled(), fullgraph=True)
            loaded._load_aot_compiled_module(block._save_aot_compiled_module())
        call = compiled(lambda module: module(X) + 1, fullgraph=True)
        self.assertEqual([call(block), call(loaded)], [X * 2 + 1] * 2)

    def test_module_with_a_child_named_orig_mod(self):
        counter = CompileCounter()
        block = compiled(nn.Sequential(OrderedDict(_orig_mod=Scaled())))
        call = torch.compile(lambda x: block(x) + 1, backend=counter, fullgraph=True)
        self.assertEqual([call(X), call(X)], [X * 2 + 1] * 2)
        self.assertEqual(counter.frame_count, 1)


if __name__ == "__main__":
    run_tests()
