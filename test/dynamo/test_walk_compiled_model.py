# Owner(s): ["module: dynamo"]

"""Code that walks or edits a compiled model finds its eager twin."""

import copy
import os
import pickle
import sys
import unittest
from collections.abc import Iterable

import torch
from torch import nn
from torch._dynamo import OptimizedModule
from torch._dynamo.testing import CompileCounter
from torch.func import functional_call
from torch.nn.utils import parametrizations, prune
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


sys.path.append(os.path.dirname(os.path.abspath(__file__)))
from compiled_models import (
    Block,
    build,
    compiled,
    CompiledTestCase,
    old_names,
    saved,
    twice,
    wrap,
    WRAPPED,
)
from mode_processes import runs_in


X = torch.arange(8.0).reshape(2, 4)
PLACES = {"root": [""], "blocks": ["blocks.0", "blocks.1"], "leaf": ["blocks.0.fc"]}
everywhere = parametrize("place", PLACES)


class CallCounter:
    """A backend that counts how often compiled code runs."""

    calls = 0

    def __call__(self, graph, inputs):
        def run(*args):
            CallCounter.calls += 1
            return graph(*args)

        return run


def with_twin(place):
    model = build()
    for path in PLACES[place]:
        model = wrap(model, path, lambda m: torch.compile(m, backend=CallCounter()))
    return model, build()


@runs_in("1")
@instantiate_parametrized_tests
class TestEditsByName(CompiledTestCase):
    def assertIsCompiledTwin(self, model, twin):
        before = CallCounter.calls
        self.assertEqual(model(X), twin(X))
        self.assertGreater(CallCounter.calls, before)
        self.assertEqual(list(model.state_dict()), list(twin.state_dict()))

    @everywhere
    @parametrize("in_compiled_root", [False, True])
    def test_forward_hook_on_each_name(self, place, in_compiled_root):
        model, twin = with_twin(place)
        for module in (model, twin):
            for name, _ in module.named_modules():
                module.get_submodule(name).register_forward_hook(lambda *a: a[2] + 1)
        if in_compiled_root:
            outer, twin = CompileCounter(), nn.Sequential(twin)
            model = torch.compile(nn.Sequential(model), backend=outer, fullgraph=True)
            self.assertEqual((model(X), outer.frame_count), (twin(X), 1))
        else:
            self.assertIsCompiledTwin(model, twin)

    @parametrize("kind", ["forward_pre", "full_backward", "full_backward_pre"])
    @parametrize("in_compiled_root", [False, True])
    def test_other_hooks(self, kind, in_compiled_root):
        (model, _), calls = with_twin("blocks"), []
        getattr(model.blocks[1], f"register_{kind}_hook")(lambda *a: calls.append(1))
        (compiled(model) if in_compiled_root else model)(X).sum().backward()
        self.assertEqual(calls, [1])

    def test_forward_replaced_inside_a_compiled_root(self):
        model, twin = with_twin("blocks")
        for block in (model.blocks[0], twin.blocks[0]):
            block.forward = lambda x, forward=block.forward: forward(x) + 1
        self.assertIsCompiledTwin(torch.compile(model, backend=CallCounter()), twin)

    @everywhere
    @parametrize("edit", ["prune", "weight_norm", "spectral_norm", "parametrize"])
    def test_reparametrizing(self, place, edit):
        apply, remove = {
            "prune": (lambda m, n: prune.l1_unstructured(m, n, 0.5), prune.remove),
            "weight_norm": (nn.utils.weight_norm, nn.utils.remove_weight_norm),
            "spectral_norm": (nn.utils.spectral_norm, nn.utils.remove_spectral_norm),
            "parametrize": (
                parametrizations.weight_norm,
                nn.utils.parametrize.remove_parametrizations,
            ),
        }[edit]
        models = with_twin(place)
        for step in (apply, remove):
            for model in models:
                torch.manual_seed(0)
                step(model.eval().get_submodule("blocks.0.fc"), "weight")
                with torch.no_grad():
                    for parameter in model.blocks[0].fc.parameters():
                        parameter.add_(1)
            if edit in ("spectral_norm", "parametrize"):  # The others cannot be copied.
                self.assertIsCompiledTwin(*copy.deepcopy(models))
            self.assertIsCompiledTwin(*models)

    @everywhere
    def test_writing_members(self, place):
        models = with_twin(place)
        for model in models:
            torch.manual_seed(1)
            block = model.get_submodule("blocks.0")
            block._modules["extra"] = nn.Tanh()
            block.fc._parameters["bias"] = nn.Parameter(torch.rand(4))
            block._buffers = {**block._buffers, "offset": torch.rand(4)}
            model.register_buffer("count", torch.rand(1))
            model.register_buffer("hidden", torch.rand(1), persistent=False)
            model.register_parameter("gain", nn.Parameter(torch.rand(1)))
            model.add_module("head", nn.Linear(4, 2))
        self.assertIsCompiledTwin(*models)

    @everywhere
    @parametrize("how", ["deepcopy", "pickle"])
    def test_copies_are_compiled_and_separate(self, place, how):
        model, twin = with_twin(place)
        if how == "pickle":
            model = build(place)  # Only a backend's name can be pickled.
            clone = pickle.loads(pickle.dumps(model))
        else:
            clone = copy.deepcopy(model)
            self.assertIsCompiledTwin(clone, twin)
        self.assertEqual(
            *([type(m) for m in root.modules()] for root in (clone, model))
        )
        self.assertHasWeightsOf(clone, seed=0)
        clone.load_state_dict(saved(seed=1))
        self.assertHasWeightsOf(clone, seed=1)
        self.assertHasWeightsOf(model, seed=0)

    @unittest.skipUnless(torch.distributed.is_available(), "needs torch.distributed")
    @everywhere
    def test_activation_checkpointing_wraps_each_block_once(self, place):
        from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as ac

        models = with_twin(place)
        for model in models:
            ac.apply_activation_checkpointing(model, check_fn=Block.__instancecheck__)
        self.assertEqual(*([name for name, _ in m.named_modules()] for m in models))
        self.assertIsCompiledTwin(*models)
        model = compiled(ac.checkpoint_wrapper(nn.Linear(1, 1)))
        self.assertEqual(list(dict(model.named_parameters())), ["weight", "bias"])

    @unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
    @everywhere
    def test_data_parallel(self, place):
        model, twin = (module.cuda() for module in with_twin(place))
        (replica,) = nn.parallel.replicate(model, [0])
        for parallel in (replica, nn.DataParallel(model), model):
            self.assertEqual(parallel(X.cuda()), twin(X.cuda()))


@runs_in("1")
class TestProxy(CompiledTestCase):
    def test_class_and_equality(self):
        inner = Block()
        for model in (compiled(inner), twice(inner), torch.compiler.disable(inner)):
            self.assertIs(type(model), OptimizedModule)
            self.assertIsInstance(model, Block)
            self.assertNotIsInstance(model, Iterable)
            self.assertTrue(model == inner and inner == model and model != Block())
            self.assertEqual({inner: 1}[model], 1)
            self.assertIs(next(model.modules()), model)
        self.assertNotIsInstance(OptimizedModule.__new__(OptimizedModule), Block)

    def test_subclass_of_the_wrapper(self):
        model = compiled(nn.PReLU())
        model.__class__ = subclass = type("Subclass", (type(model),), {})
        self.assertEqual((type(model), type(model._orig_mod)), (subclass, nn.PReLU))

    def test_repr(self):
        model = compiled(nn.PReLU())
        self.assertEqual(
            repr(model), "OptimizedModule(\n  (_orig_mod): PReLU(num_parameters=1)\n)"
        )
        self.assertEqual(model.extra_repr(), "num_parameters=1")

    def test_containers(self):
        layers = [nn.ReLU(), nn.PReLU(), nn.Tanh()]
        model = compiled(nn.Sequential(*layers))
        self.assertIs(model[1], layers[1])
        model[2] = layers[2] = nn.Sigmoid()
        del model[0]
        self.assertTrue(list(model) == list(model.children()) == layers[1:])
        self.assertEqual(list(model._modules), ["0", "1"])
        self.assertEqual((len(model), list(model.state_dict())), (2, ["0.weight"]))
        self.assertTrue(model and compiled(nn.ReLU()))
        self.assertFalse(compiled(nn.Sequential()))
        self.assertTrue(layers[1] in model and layers[0] not in model)
        with self.assertRaises(IndexError):
            compiled(nn.Sequential())[0]

    def test_dicts(self):
        for inner in (nn.ModuleDict({"a": nn.ReLU()}), nn.ParameterDict({"a": X})):
            model = compiled(inner)
            self.assertTrue("a" in model and "b" not in model)
            with self.assertRaisesRegex(TypeError, "Iterate over its `_orig_mod`"):
                list(model)
        for key in ("b", 1, torch.zeros(2)):
            with self.assertRaises(KeyError):
                compiled(nn.ModuleDict())[key]
        with self.assertRaisesRegex(TypeError, "not subscriptable"):
            compiled(nn.ReLU())[0]

    def test_module_without_a_hash(self):
        inner = type("Equal", (nn.ReLU,), {"__eq__": lambda a, b: a is b})()
        model = compiled(inner)
        self.assertEqual({model: 1}[compiled(inner)], 1)

    def test_module_with_a_hash_of_its_own(self):
        inner = type("Hashed", (nn.ReLU,), {"__hash__": lambda self: 7})()
        self.assertEqual({inner: 1}[compiled(inner)], 1)

    def test_attributes(self):
        model = compiled(nn.PReLU())
        model.training, model.note, model.train = False, 1, None
        self.assertEqual((model._orig_mod.training, model._orig_mod.note), (False, 1))
        del model.note, model.train
        self.assertFalse(hasattr(model._orig_mod, "note"))
        self.assertIs(model.train(), model)
        model._parameters = {}
        self.assertEqual(list(model._orig_mod.parameters()), [])

    def test_assigning_the_module(self):
        model, other = compiled(nn.PReLU()), nn.Sequential(nn.Linear(1, 1))
        model._orig_mod = other
        self.assertEqual(list(model.state_dict()), ["0.weight", "0.bias"])
        self.assertIs(vars(model)["_modules"], other._modules)
        self.assertEqual(list(other._modules), ["0"])

    def test_overrides_run_and_chained_calls_keep_the_wrapper(self):
        calls = []

        def recorded(name):
            def method(self, *args, **kwargs):
                calls.append(name)
                return getattr(Block, name)(self, *args, **kwargs)

            return method

        names = ["apply", "_apply", "train", "named_parameters", "named_buffers"]
        model = compiled(type("Inner", (Block,), {n: recorded(n) for n in names})())
        self.assertIs(model.apply(id).double().eval(), model)
        self.assertEqual(
            (model.fc.bias.dtype, model.fc.training), (torch.double, False)
        )
        self.assertEqual((len([*model.parameters()]), len([*model.buffers()])), (3, 2))
        self.assertEqual(calls, names)

    def test_savers_with_their_own_recursion(self):
        model, state = compiled(Block().extra), {}
        model.set_extra_state(5)
        model._save_to_state_dict(state, "a.", False)
        self.assertEqual((model.get_extra_state(), state), (5, {"a._extra_state": 5}))
        model = compiled(nn.BatchNorm1d(1))
        model._orig_mod._save_to_state_dict = lambda state, *args: state.clear()
        model._save_to_state_dict(state, "", False)
        self.assertEqual((model._version, state), (2, {}))

    def test_replica_leaves_the_original_whole(self):
        model = compiled(nn.Linear(4, 4))
        model.register_forward_hook(lambda *args: args[2] + 1)
        replica = model._replicate_for_data_parallel()
        replica.weight, replica.bias = torch.eye(4), torch.zeros(4)
        self.assertIs(type(replica), OptimizedModule)
        self.assertEqual(replica(X), X + 1)
        self.assertEqual(list(model.state_dict()), ["weight", "bias"])

    def test_deep_copy_has_hooks_of_its_own(self):
        model, seen = compiled(nn.PReLU()), []
        model.register_load_state_dict_pre_hook(lambda m, *args: seen.append(m))
        clone = copy.deepcopy(model)
        clone.load_state_dict(model.state_dict())
        self.assertIs(seen[0], clone._orig_mod)

    def test_walks_and_loads_do_not_recompile(self):
        counter, model, source = CompileCounter(), build(seed=1), build()
        for block, source_block in zip(model.blocks, source.blocks):
            block.extra.shift = source_block.extra.shift  # Dynamo guards on a float.
        model = torch.compile(wrap(model, "blocks.0"), backend=counter, fullgraph=True)
        model(X)
        repr(model.apply(id).train().to("cpu")), list(model.named_modules())
        model.load_state_dict(source.state_dict())
        self.assertEqual(model(X), source(X))
        self.assertEqual(counter.frame_count, 1)


@runs_in("1")
@instantiate_parametrized_tests
class TestNames(CompiledTestCase):
    @parametrize("layout", WRAPPED)
    def test_getters_take_either_spelling(self, layout):
        model = build(layout)
        for old, tensor in old_names(model).items():
            is_parameter = isinstance(tensor, nn.Parameter)
            getter = model.get_parameter if is_parameter else model.get_buffer
            for name in (old, old.replace("_orig_mod.", "")):
                self.assertIs(getter(name), tensor)
                path, _, member = name.rpartition(".")
                self.assertIs(getattr(model.get_submodule(path), member), tensor)
        with self.assertRaisesRegex(AttributeError, "`bias` is not a buffer"):
            model.get_buffer("stem.bias")

    @parametrize("layout", ["root", "blocks", "leaf"])
    def test_walking_parameters_in_a_full_graph(self, layout):
        model = build(layout)

        def total(x):
            return x + sum(p.sum() for p in model.parameters())

        x = torch.ones(())
        self.assertEqual(compiled(total, fullgraph=True)(x), total(x))

    def test_functional_call_in_a_full_graph(self):
        model, twin = nn.Sequential(compiled(nn.Linear(4, 4))), nn.Linear(4, 4)
        values, x = dict(twin.named_parameters(prefix="0")), torch.ones(4)
        call = compiled(lambda: functional_call(model, values, x), fullgraph=True)
        self.assertEqual(call(), twin(x))

    @parametrize("path", ["", "0"], lambda path: "child" if path else "root")
    @parametrize("strict", [True, False])
    def test_export(self, path, strict):
        class Shifted(nn.Linear):
            def forward(self, x):
                return super().forward(x) + self.shift

        twin = nn.Sequential(Shifted(4, 4))
        twin[0].shift = torch.ones(4)
        model = wrap(copy.deepcopy(twin), path)
        program = torch.export.export(model, (X,), strict=strict)
        self.assertEqual(list(program.state_dict), ["0.weight", "0.bias"])
        self.assertEqual(list(program.constants), ["0.shift"])
        self.assertEqual(program.module()(X), twin(X))


if __name__ == "__main__":
    run_tests()
