# Owner(s): ["module: dynamo"]

"""With clean keys, a wrapper and its module have one set of hooks."""

import copy
import functools
import os
import pickle
import random
import sys
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from torch import nn
from torch._dynamo import OptimizedModule
from torch._dynamo.testing import CompileCounter, CompileCounterWithBackend
from torch.nn.utils import prune
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.testing._internal.inductor_utils import HAS_CPU


sys.path.append(os.path.dirname(os.path.abspath(__file__)))
from compiled_models import compiled, CompiledTestCase, twice, wrap
from mode_processes import runs_in


X = torch.arange(8.0).reshape(2, 4) / 8
EDITS = {
    "prune": lambda m: prune.l1_unstructured(m, "weight", 0.5),
    "weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
}


def pair(wrapper=compiled):
    """A model with a compiled layer, and its eager twin."""
    twin = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    return wrap(copy.deepcopy(twin), "0", wrapper), twin


def linears(model):
    return [module for module in model.modules() if isinstance(module, nn.Linear)]


def pickled(model):
    return pickle.loads(pickle.dumps(model))


def losses(model):
    optimizer, result = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(3):
        result.append((model(X) - 1).square().mean())
        result[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return result


def add_one(module, args, output):
    return output + 1


def shifted(forward, x):
    return forward(x) + 1


class OwnCall(nn.Linear):
    def __call__(self, x):
        return super().__call__(x) * 3


@runs_in("1")
@instantiate_parametrized_tests
class TestHooks(CompiledTestCase):
    @parametrize("edit", EDITS)
    @parametrize("copier", [pickled, copy.deepcopy], lambda f: f.__name__)
    def test_copy_trains_as_the_twin(self, edit, copier):
        models = pair()
        for model in models:
            torch.manual_seed(0)
            for layer in linears(model):
                EDITS[edit](layer)
                layer.weight = layer.weight.detach()  # Or else it cannot be copied.
        model, twin = map(copier, models)
        self.assertIs(type(model[0]), OptimizedModule)
        self.assertEqual(losses(model), losses(twin))

    @parametrize("on_wrapper", [True, False])
    def test_prune_on_one_and_remove_on_the_other(self, on_wrapper):
        wrapper = compiled(layer := nn.Linear(4, 4))
        EDITS["prune"](wrapper if on_wrapper else layer)
        self.assertTrue(prune.is_pruned(wrapper) and prune.is_pruned(layer))
        prune.remove(layer if on_wrapper else wrapper, "weight")
        self.assertEqual(sorted(wrapper.state_dict()), ["bias", "weight"])

    @parametrize(
        "kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"]
    )
    @parametrize("cls", [nn.Linear, OwnCall], lambda cls: cls.__name__)
    def test_hook_of_the_wrapper_runs_once_and_outside(self, kind, cls):
        def hook(module, *args):
            calls.append((id(module), torch.compiler.is_compiling()))

        counter, layer, calls = CompileCounter(), cls(4, 4), []
        wrapper = torch.compile(layer, backend=counter, fullgraph=True)
        x, expected = X.clone().requires_grad_(), layer(X)
        with getattr(wrapper, f"register_{kind}_hook")(hook):
            for module in (wrapper, layer):
                (result := module(x)).sum().backward()
                self.assertEqual(result, expected)
        wrapper(x).sum().backward()
        self.assertEqual(calls, [(id(wrapper), False), (id(layer), False)])
        self.assertEqual(counter.frame_count, 1)

    @parametrize(
        "kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"]
    )
    @parametrize("cls", [nn.Linear, OwnCall], lambda cls: cls.__name__)
    def test_each_hook_runs_once_beside_those_of_the_wrapper(self, kind, cls):
        def counting(name):
            return lambda module, *args: calls.append(name)

        wrapper, calls = compiled(layer := cls(4, 4)), []
        getattr(wrapper, f"register_{kind}_hook")(counting("wrapper"))
        getattr(layer, f"register_{kind}_hook")(counting("module"))
        register = getattr(nn.modules.module, f"register_module_{kind}_hook")
        with register(counting("global")), warnings.catch_warnings():
            warnings.filterwarnings("error", ".*global hooks")
            for call in (wrapper, wrapper.forward, layer, twice(layer)):
                calls.clear()
                call(X.clone().requires_grad_()).sum().backward()
                self.assertEqual(sorted(calls), ["global", "module", "wrapper"])

    def test_hooks_that_are_always_called(self):
        def fail(x):
            raise KeyError("failed")

        (layer := nn.Tanh()).forward = fail
        wrapper, calls = torch.compiler.disable(layer), []
        for module in (wrapper, layer):
            module.register_forward_hook(
                lambda m, *args: calls.append(type(m).__name__), always_call=True
            )
        register = nn.modules.module.register_module_forward_hook
        with register(lambda *args: calls.append("global"), always_call=True):
            with self.assertRaisesRegex(KeyError, "failed"):
                wrapper(X)
        self.assertEqual(calls, ["global", "Tanh", "OptimizedModule"])

    @parametrize("kind", ["backward", "full_backward"])
    def test_global_backward_hook_runs_once(self, kind):
        wrapper, calls = torch.compiler.disable(nn.Tanh()), []
        getattr(wrapper, f"register_{kind}_hook")(lambda *args: calls.append("wrapper"))
        register = getattr(nn.modules.module, f"register_module_{kind}_hook")
        with mock.patch.object(
            nn.modules.module, "_global_is_full_backward_hook", None
        ):
            with register(lambda *args: calls.append("global")):
                wrapper(X.clone().requires_grad_()).sum().backward()
        self.assertEqual(sorted(calls), ["global", "wrapper"])

    def test_other_thread_runs_all_hooks_meanwhile(self):
        def call_elsewhere(module, args):
            if module is wrapper:
                with ThreadPoolExecutor() as pool:
                    results.append(pool.submit(layer, X).result())

        wrapper, results = compiled(layer := nn.Tanh()), []
        wrapper.register_forward_pre_hook(call_elsewhere)
        wrapper.register_forward_hook(add_one)
        self.assertEqual([wrapper(X), *results], [X.tanh() + 1] * 2)

    def test_pruned_wrapper_is_up_to_date_however_it_is_called(self):
        wrapper = EDITS["prune"](compiled(layer := nn.Linear(4, 4)))
        for call in (wrapper, wrapper.forward, layer, compiled(nn.Sequential(wrapper))):
            nn.init.normal_(layer.weight_orig)
            weight = layer.weight_orig * layer.weight_mask
            self.assertEqual(call(X), X @ weight.T + layer.bias)

    def test_equal_layers_with_one_hook_on_different_sides(self):
        inside, outside = nn.Tanh(), compiled(nn.Tanh())
        for module in (inside, outside):
            module.register_forward_hook(add_one)
        for wrapper in (compiled(inside), outside, compiled(inside)):
            self.assertEqual(wrapper(X), X.tanh() + 1)

    @parametrize("kind", ["forward", "forward_pre", "full_backward"])
    @parametrize("cls", [nn.Linear, OwnCall], lambda cls: cls.__name__)
    def test_blocks_with_hooks_share_a_graph(self, kind, cls):
        counter = CompileCounter()
        blocks = [torch.compile(cls(4, 4), backend=counter) for _ in range(20)]
        for block in blocks:
            getattr(block, f"register_{kind}_hook")(lambda *args: None)
        nn.Sequential(*blocks)(X.clone().requires_grad_()).sum().backward()
        self.assertEqual(counter.frame_count, 1)

    def test_hook_that_is_registered_in_traced_code(self):
        def call(block):
            with block.register_forward_pre_hook(scale_input):
                return block(X)

        block, twin = compiled(nn.Tanh()), nn.Tanh()
        for module in (block, twin):
            module.register_forward_hook(add_one)
        self.assertEqual(compiled(call)(block), call(twin))
        self.assertEqual(block(X), twin(X))

    def test_own_call_without_hooks_is_compiled_whole(self):
        wrapper = torch.compile(
            layer := OwnCall(4, 4), backend=(counter := CompileCounter())
        )
        self.assertEqual((wrapper(X), counter.op_count), (layer(X), 2))

    @parametrize("backend", ["eager", "inductor"])
    def test_one_graph_and_no_recompile(self, backend):
        if backend == "inductor" and not HAS_CPU:
            self.skipTest("needs a C++ compiler")
        counter, (inner, twin) = CompileCounterWithBackend(backend), pair()
        model = torch.compile(inner, backend=counter, fullgraph=True)
        for module in (model, twin):
            module[0].register_forward_hook(add_one)
        with torch.no_grad():
            for _ in range(2):
                self.assertEqual(model(X), twin(X))
                for module in (model, twin):
                    module.register_forward_hook(add_one)
        self.assertEqual(counter.frame_count, 1)

    def test_hooks_of_a_disabled_module_are_not_compiled(self):
        def hook(module, args):
            calls.append((type(module), torch.compiler.is_compiling()))
            return args[0] + 1

        layer, calls = torch.compiler.disable(nn.ReLU()), []
        layer._orig_mod.register_forward_pre_hook(hook)
        self.assertEqual(compiled(lambda x: layer(x * 2))(X), X * 2 + 1)
        self.assertEqual(calls, [(nn.ReLU, False)])

    def test_export_traces_the_hooks_of_the_root(self):
        (layer := nn.Tanh()).register_forward_hook(add_one)
        graph, _ = torch._dynamo.export(layer)(X)
        self.assertEqual(graph(X), layer(X))

    def test_export_of_a_lazy_module(self):
        graph, _ = torch._dynamo.export(layer := nn.LazyLinear(2))(X)
        self.assertEqual(graph(X), layer(X))

    def test_traced_code_that_holds_the_module_and_its_wrapper(self):
        wrapper = compiled(layer := nn.Linear(4, 4))
        call = compiled(lambda: layer(X) + wrapper(X), fullgraph=True)
        self.assertEqual(call(), layer(X) * 2)

    def test_equal_layers_share_a_graph(self):
        counter = CompileCounter()
        for _ in range(10):
            wrapper = torch.compile(layer := nn.Linear(4, 4), backend=counter)
            self.assertEqual(wrapper(X), layer(X))
        self.assertEqual(counter.frame_count, 1)

    def test_graph_break_in_one_of_torchs_modules_leaves_others_compiled(self):
        counter, breaks = (
            CompileCounter(),
            nn.Sequential(torch.compiler.disable(nn.ReLU())),
        )
        for module in (breaks, nn.Linear(4, 4)):
            torch.compile(module, backend=counter)(X)
        self.assertEqual(counter.frame_count, 1)


@runs_in("1")
class TestReplacedMethods(CompiledTestCase):
    def test_forward_that_is_assigned_to_the_module_is_compiled(self):
        counter = CompileCounter()
        model, twin = pair(
            functools.partial(torch.compile, backend=counter, fullgraph=True)
        )
        for layer in (model[0]._orig_mod, twin[0]):

            @functools.wraps(layer.forward)
            def forward(x, earlier=layer.forward):
                return earlier(x) + 1

            layer.forward = forward
        self.assertEqual(
            (model(X), counter.frame_count, counter.op_count), (twin(X), 1, 2)
        )
        self.assertEqual(compiled(model, fullgraph=True)(X), twin(X))

    def test_later_backend_compiles_a_replaced_forward(self):
        first, second = CompileCounter(), CompileCounter()
        wrapper = torch.compile(nn.Tanh(), backend=first)
        wrapper.forward = functools.partial(shifted, wrapper.forward)
        self.assertEqual(torch.compile(wrapper, backend=second)(X), X.tanh() + 1)
        self.assertEqual((first.frame_count, second.frame_count), (0, 1))

    def test_putting_forward_back_does_not_recompile(self):
        wrapper = torch.compile(nn.Tanh(), backend=(counter := CompileCounter()))
        for _ in range(3):
            earlier, wrapper.forward = wrapper.forward, torch.sin
            wrapper.forward = earlier
            self.assertEqual((wrapper(X), counter.frame_count), (X.tanh(), 1))

    def test_calls_stay_with_the_module_that_was_compiled(self):
        wrapper = compiled(outer := nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
        wrapper._orig_mod = outer[0]
        expected = outer(X) + 1
        self.assertEqual(wrapper.forward(X), outer(X))
        wrapper.register_forward_hook(add_one)
        self.assertEqual(wrapper(X), expected)
        self.assertEqual(list(wrapper.state_dict()), ["weight", "bias"])

    def test_value_with_the_name_of_a_method(self):
        wrapper = compiled(nn.Tanh())
        for name in ("type", "half", "cuda", "apply", "compile", "dump_patches"):
            for value in ("x", False, None, int):
                setattr(wrapper, name, value)
                self.assertIs(getattr(wrapper, name), value)
                self.assertIs(getattr(wrapper._orig_mod, name), value)

    def test_replacement_that_calls_the_method_of_its_type(self):
        wrapper = compiled(nn.Dropout())
        wrapper.train = types.MethodType(lambda m, mode: type(m).train(m), wrapper)
        self.assertTrue(wrapper.eval().training)

    def test_copy_of_a_bound_replacement(self):
        def extra_repr(self):
            return str(self.p)

        wrapper = compiled(nn.Dropout())
        wrapper.extra_repr = types.MethodType(extra_repr, wrapper)
        for original in (wrapper, wrapper._orig_mod):
            (clone := copy.deepcopy(original)).p = 0.25
            self.assertEqual(
                (clone.extra_repr(), wrapper.extra_repr()), ("0.25", "0.5")
            )


class Layer(nn.Linear):
    def shifted_forward(self, x):
        return nn.Linear.forward(self, x) + 1


class Block(Layer):
    scale = 1

    def forward(self, x):
        return super().forward(x).tanh() * self.scale


def scale_input(module, args):
    return args[0] * 0.5


def scale_gradient(module, inputs, outputs):
    return (inputs[0] * 2,)


def take_step(model, rng):
    """Change some modules of a walk, or copy the model."""
    step = rng.randrange(9)
    if step == 0:
        return rng.choice([pickled, copy.deepcopy])(model)
    for module in [m for m in linears(model) if rng.random() < 0.7]:
        if step == 1:
            module.register_forward_hook(add_one)
        elif step == 2:
            module.register_forward_pre_hook(scale_input)
        elif step == 3:
            module.register_full_backward_hook(scale_gradient)
        elif step == 4 and module._forward_hooks:
            module._forward_hooks.popitem()
        elif step == 5 and prune.is_pruned(module):
            prune.remove(module, "weight")
        elif step in (5, 6):
            prune.l1_unstructured(module, "weight", 0.3)
        elif step == 7:
            module.forward = module.shifted_forward
        else:
            module.scale = 2
    return model


@runs_in("1")
class TestRandomWalks(CompiledTestCase):
    def results(self, seed, paths):
        torch.manual_seed(seed)
        rng, model = random.Random(seed), nn.Sequential(Block(4, 4), Layer(4, 4))
        for path in paths:
            model = wrap(model, path)
        for _ in range(8):
            model = take_step(model, rng)
            for module in linears(model):
                if prune.is_pruned(module):  # Or else it cannot be copied.
                    module.weight = module.weight.detach()
        (result := model(x := X.clone().requires_grad_())).sum().backward()
        self.assertEqual(
            sum(type(m) is OptimizedModule for m in model.modules()), len(paths)
        )
        return result, x.grad, {n: p.grad for n, p in model.named_parameters()}

    def test_outputs_and_gradients_are_the_twins(self):
        for seed in range(24):
            torch._dynamo.reset()
            paths = [["0"], ["1"], ["0", "1"], ["0", ""]][seed % 4]
            self.assertEqual(self.results(seed, paths), self.results(seed, []))


if __name__ == "__main__":
    run_tests()
