# Owner(s): ["module: dynamo"]

"""Clean keys do not change what is compiled. See Note [Hooks of a wrapper]."""

import copy
import functools
import gc
import os
import pickle
import random
import sys
import types
import unittest
import weakref
from collections import OrderedDict

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.utils.checkpoint import checkpoint


sys.path.append(os.path.dirname(os.path.abspath(__file__)))
from compiled_models import compiled, CompiledTestCase, Recorder
from mode_processes import runs_in, with_old_keys


X = torch.arange(8.0).reshape(2, 4) / 8


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(x).tanh()

    def forward_fused(self, x):
        return self.fc(x) * 3


class OwnCall(Net):
    factor = 2

    def __call__(self, x):
        return super().__call__(x) * type(self).factor


KINDS = {
    "user": Net,
    "torch": lambda: nn.Linear(4, 4),
    "own_call": OwnCall,
    "lazy": lambda: nn.LazyLinear(4),
}


def sine_of_input(module, args):
    return args[0].sin()


def cosine_of_output(module, args, output):
    return output.cos()


def hook_wrapper(wrapper, hook):
    """Give the wrapper no hook, one that does nothing, or one that removes itself."""
    if hook == "idle":
        wrapper.register_forward_hook(lambda *args: None)
    elif hook == "pre_once":
        handle = wrapper.register_forward_pre_hook(lambda *args: handle.remove())
    elif hook == "once":
        handle = wrapper.register_forward_hook(lambda *args: handle.remove())
    return wrapper


with_any_hook = parametrize("hook", ["none", "idle", "pre_once", "once"])


def set_weights(model):
    for parameter in model.parameters():
        nn.init.normal_(parameter)


@runs_in("1")
@instantiate_parametrized_tests
class TestWhatIsCompiled(CompiledTestCase):
    @with_any_hook
    def test_forward_runs_the_modules_hooks(self, hook):
        net = nn.utils.weight_norm(nn.Linear(4, 4))
        wrapper = hook_wrapper(compiled(net), hook)
        wrapper(X)
        set_weights(net)
        self.assertEqual(wrapper.forward(X), net(X))

    @with_any_hook
    def test_forward_of_a_lazy_module(self, hook):
        wrapper = hook_wrapper(compiled(net := nn.LazyLinear(2)), hook)
        self.assertEqual(wrapper.forward(X), net(X))

    @with_any_hook
    @parametrize("kind", ["user", "torch"])
    def test_earlier_hook_is_compiled(self, hook, kind):
        (net := KINDS[kind]()).register_forward_pre_hook(sine_of_input)
        expected, backend = net(X), Recorder()
        wrapper = hook_wrapper(torch.compile(net, backend=backend), hook)
        self.assertEqual([wrapper(X), wrapper(X)], [expected] * 2)
        self.assertEqual(sum(graph.count("sin") for graph in backend.graphs), 1)

    @with_any_hook
    def test_earlier_hook_is_in_the_top_frame(self, hook):
        (net := Net()).register_forward_pre_hook(sine_of_input)
        with torch._dynamo.config.patch(wrap_top_frame=True):
            wrapper = torch.compile(net, backend=(backend := Recorder()))
        hook_wrapper(wrapper, hook)
        self.assertEqual(wrapper(X), wrapper(X))
        self.assertEqual(backend.graphs, [["sin", "linear", "tanh"]])

    @with_any_hook
    def test_own_call_is_compiled_with_a_global_hook(self, hook):
        net, backend = OwnCall(), Recorder()
        wrapper = torch.compile(net, backend=backend, fullgraph=True)
        hook_wrapper(wrapper, hook)
        with nn.modules.module.register_module_forward_hook(lambda *args: None):
            self.assertEqual(wrapper(X), net(X))
        self.assertEqual(backend.graphs, [["linear", "tanh", "mul"]])

    @parametrize("hook", ["none", "idle"])
    def test_forward_is_a_compiled_function(self, hook):
        net, first, second = Net(), Recorder(), Recorder()
        forward = hook_wrapper(torch.compile(net, backend=first), hook).forward
        self.assertEqual(forward._torchdynamo_orig_callable(X), net(X))
        self.assertEqual(torch.compiler.disable(forward)(X), net(X))
        self.assertEqual(torch.compile(forward, backend=second)(X), net(X))
        self.assertEqual((first.runs, second.runs), (0, 1))
        self.assertEqual(torch._dynamo.explain(forward)(X).graph_count, 1)
        graph, _ = torch._dynamo.export(compiled(layer := nn.Tanh()).forward)(X)
        self.assertEqual(graph(X), layer(X))

    @unittest.skipUnless(torch.distributed.is_available(), "needs torch.distributed")
    @with_any_hook
    def test_composable_checkpoint(self, hook):
        from torch.distributed import _composable

        twin = copy.deepcopy(net := Net())
        wrapper = hook_wrapper(torch.compile(net, backend="aot_eager"), hook)
        for model in (_composable.checkpoint(wrapper), twin):
            model(X).sum().backward()
        self.assertEqual(net.fc.weight.grad, twin.fc.weight.grad)

    @parametrize("use_reentrant", [True, False])
    def test_recomputation_skips_the_wrappers_hooks(self, use_reentrant):
        class Checkpointed(Net):
            def __call__(self, x):
                return checkpoint(super().__call__, x, use_reentrant=use_reentrant)

        wrapper = torch.compiler.disable(net := Checkpointed())
        wrapper.register_forward_pre_hook(sine_of_input)
        x = X.clone().requires_grad_()
        (expected,) = torch.autograd.grad(net.forward(x.sin()).sum(), net.fc.weight)
        wrapper(x).sum().backward()
        self.assertEqual(net.fc.weight.grad, expected)


def doubled(self, x):
    return self.fc(x) * 2


def doubled_earlier(self, x):
    return self.earlier_forward(x) * 2


@runs_in("1")
@instantiate_parametrized_tests
class TestAssignedForward(CompiledTestCase):
    @with_any_hook
    def test_it_stays_on_the_wrapper_and_is_not_traced(self, hook):
        net, backend = Net(), Recorder()
        expected = net(X)
        wrapper = hook_wrapper(torch.compile(net, backend=backend), hook)
        wrapper.forward = lambda x: net(x) * 2
        self.assertEqual((wrapper(X), net(X)), (expected * 2, expected))
        self.assertEqual(backend.runs, 0)
        del wrapper.forward
        self.assertEqual((wrapper(X), backend.runs), (expected, 1))

    @with_any_hook
    @parametrize("copier", [copy.deepcopy, AveragedModel], lambda f: f.__name__)
    def test_copy_computes_with_its_own_weights(self, hook, copier):
        wrapper = hook_wrapper(compiled(net := Net()), hook)
        wrapper.forward = torch.autocast("cpu", enabled=False)(wrapper.forward)
        expected = wrapper(X)
        clone = copier(wrapper)
        set_weights(net)
        self.assertEqual(clone(X), expected)

    def test_weights_are_freed_with_the_wrapper(self):
        wrapper = compiled(Net())
        wrapper.forward = torch.autocast("cpu")(wrapper.forward)
        weight = weakref.ref(wrapper.fc.weight)
        gc.disable()
        self.addCleanup(gc.enable)
        del wrapper
        self.assertIsNone(weight())

    @parametrize("copier", [copy.copy, copy.deepcopy], lambda f: f.__name__)
    @parametrize("method", [doubled, doubled_earlier], lambda f: f.__name__)
    def test_copy_binds_a_method_to_the_copy(self, copier, method):
        models = compiled(net := Net()), copy.deepcopy(net)
        for model in models:
            model.earlier_forward = model.forward
            model.forward = types.MethodType(method, model)
        clone, twin = copier(models[0]), models[1]
        net._modules = {"fc": nn.Linear(4, 4)}
        self.assertIs(clone.forward.__self__, clone)
        self.assertEqual(clone(X), twin(X))

    def test_pickle_keeps_another_method_of_the_module(self):
        wrapper = compiled(net := Net())
        wrapper.forward = wrapper.forward_fused
        self.assertEqual(pickle.loads(pickle.dumps(wrapper))(X), net.forward_fused(X))

    @parametrize("method", [doubled, doubled_earlier], lambda f: f.__name__)
    def test_modules_hooks_run_once_around_a_method(self, method):
        wrapper = compiled(net := nn.Sequential(OrderedDict(fc=nn.Linear(4, 4))))
        net.register_forward_pre_hook(sine_of_input)
        wrapper.earlier_forward = wrapper.forward
        wrapper.forward = types.MethodType(method, wrapper)
        net.register_forward_hook(cosine_of_output)
        self.assertEqual(wrapper(X), (net.fc(X.sin()) * 2).cos())

    def test_compiled_parent_does_not_skip_it(self):
        block = compiled(nn.Tanh())
        parent = compiled(lambda x: block(x + 1) * 3)
        self.assertEqual(parent(X), (X + 1).tanh() * 3)
        block.forward = torch.sin
        self.assertEqual(parent(X), (X + 1).sin() * 3)
        del block.forward
        self.assertEqual(parent(X), (X + 1).tanh() * 3)


def random_run(seed):
    """Build a compiled module at random, and return what its calls did."""
    torch._dynamo.reset()
    torch.manual_seed(seed)
    rng, backend = random.Random(seed), Recorder()
    net = rng.choice(list(KINDS.values()))()

    def add_hooks(module):
        handles = []
        for _ in range(rng.randrange(3)):
            prepend = rng.random() < 0.3
            if rng.random() < 0.5:
                register, hook = module.register_forward_pre_hook, sine_of_input
            else:
                register, hook = module.register_forward_hook, cosine_of_output
            handles.append(register(hook, prepend=prepend))
        return handles

    add_hooks(net)
    wrapper = torch.compile(net, backend=backend)
    add_hooks(net)
    first_hook = rng.choice(["none", "idle", "pre_once", "once"])
    handles = add_hooks(hook_wrapper(wrapper, first_hook))
    # A wrapper's very first hook may cost one recompile, so it is not added later.
    has_had_hook = first_hook != "none" or bool(handles)
    results = []
    for _ in range(3):
        x = X.clone().requires_grad_()
        output = wrapper(x)
        gradients = torch.autograd.grad(output.sum(), [x, *net.parameters()])
        results.append((output.detach(), gradients))
        step = rng.randrange(3)
        if step == 0 and handles:
            handles.pop().remove()
        elif step == 1 and has_had_hook:
            handles += add_hooks(wrapper)
        else:
            wrapper.forward = functools.partial(lambda f, x: f(x) + 1, wrapper.forward)
    return results, backend.graphs


def random_runs(count):
    return [random_run(seed) for seed in range(count)]


@runs_in("1")
class TestRandomCalls(CompiledTestCase):
    def test_outputs_gradients_and_graphs_are_those_with_old_keys(self):
        for seed, expected in enumerate(with_old_keys(random_runs, 40)):
            self.assertEqual(random_run(seed), expected, f"seed {seed}", atol=0, rtol=0)


if __name__ == "__main__":
    run_tests()
