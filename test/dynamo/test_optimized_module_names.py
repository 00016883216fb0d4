# Owner(s): ["module: dynamo"]

import os
import sys

import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils._named_member_accessor import NamedMemberAccessor
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


sys.path.append(os.path.dirname(os.path.abspath(__file__)))
from clean_keys_models import build, CleanKeysTestCase, compiled, output, WRAPPED


def old_names(module, prefix=""):
    """Map the old name of every parameter and buffer to the tensor."""
    tensors = {**module._parameters, **module._buffers}
    names = {prefix + name: t for name, t in tensors.items() if t is not None}
    for name, child in module._modules.items():
        names.update(old_names(child, f"{prefix}{name}."))
    return names


@instantiate_parametrized_tests
class TestNames(CleanKeysTestCase):
    def setUp(self):
        super().setUp()
        torch._dynamo.reset()

    @parametrize("layout", WRAPPED)
    def test_names_are_the_twins(self, layout):
        model, twin = build(layout), build()
        for options in ({}, {"prefix": "m", "remove_duplicate": False}):
            for method in ("named_parameters", "named_buffers"):
                self.assertEqual(
                    list(getattr(model, method)(**options)),
                    list(getattr(twin, method)(**options)),
                )
            self.assertEqual(
                [(k, type(m)) for k, m in dict(model.named_modules(**options)).items()],
                [(k, type(m)) for k, m in twin.named_modules(**options)],
            )

    def test_wrapper_comes_before_its_module(self):
        def listing(model, **options):
            modules = model.named_modules(**options)
            return " ".join(f"{name}:{type(m).__name__}" for name, m in modules)

        shared = compiled(nn.ReLU())
        model = compiled(nn.Sequential(shared, shared))
        self.assertExpectedInline(
            listing(model), """:OptimizedModule :Sequential 0:OptimizedModule 0:ReLU"""
        )
        self.assertExpectedInline(
            listing(model, remove_duplicate=False),
            """:OptimizedModule :Sequential 0:OptimizedModule 0:ReLU 1:OptimizedModule 1:ReLU""",
        )
        self.assertEqual([name for name, _ in model.named_children()], ["_orig_mod"])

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

    @parametrize("layout", WRAPPED)
    @parametrize("spelling", ["clean", "old"])
    def test_functional_call(self, layout, spelling):
        model, x = build(layout, seed=1), torch.ones(2, 4)
        source = old_names(build(layout if spelling == "old" else "eager"))
        # The head's weight is tied to the stem's, and has to follow it.
        values = {k: v.detach() for k, v in source.items() if "head" not in k}
        twin_values = {k.replace("_orig_mod.", ""): v for k, v in values.items()}
        expected = functional_call(build(seed=1), twin_values, x, strict=True)
        with torch.compiler.set_stance("force_eager"):
            self.assertEqual(functional_call(model, values, x, strict=True), expected)
            with self.assertRaisesRegex(RuntimeError, "Missing key.*'head.weight'"):
                functional_call(model, values, x, tie_weights=False, strict=True)
        self.assertHasWeightsOf(model, seed=1)

    @parametrize("name", ["count", "_orig_mod.count"])
    def test_functional_call_writes_back(self, name):
        class Counter(nn.Module):
            def forward(self):
                self.count = self.count + 1

        model, values = Counter(), {name: torch.tensor(5)}
        model.register_buffer("count", torch.tensor(0))
        functional_call(compiled(model), values, ())
        self.assertEqual((values, model.count), ({name: 6}, 0))

    def test_accessor_sets_a_plain_tensor(self):
        model, value = compiled(nn.Linear(1, 1)), torch.ones(1)
        NamedMemberAccessor(model).set_tensor("bias", value)
        self.assertIs(model._orig_mod._parameters["bias"], value)

    @parametrize("layout", ["root", "blocks", "leaf", "subclass"])
    def test_walking_parameters_in_a_full_graph(self, layout):
        model = build("blocks" if layout == "subclass" else layout)
        if layout == "subclass":  # As fully_shard does.
            model.blocks[0].__class__ = type("Sub", (type(model.blocks[0]),), {})

        def total(x):
            return x + sum(p.sum() for p in model.parameters())

        x = torch.ones(())
        self.assertEqual(compiled(total, fullgraph=True)(x), total(x))

    def test_functional_call_in_a_full_graph(self):
        model, twin = nn.Sequential(compiled(nn.Linear(4, 4))), nn.Linear(4, 4)
        values, x = dict(twin.named_parameters(prefix="0")), torch.ones(4)
        call = compiled(lambda: functional_call(model, values, x), fullgraph=True)
        self.assertEqual(call(), twin(x))

    @parametrize("layout", ["root", "blocks"])
    @parametrize("strict", [True, False])
    def test_export(self, layout, strict):
        if not strict and torch.__version__ < "2.8":
            self.skipTest("non-strict export cannot trace a wrapper yet")
        model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4)))
        keys, expected = list(model.state_dict()), output(model)
        if layout == "root":
            model = compiled(model)
        else:
            model[1] = compiled(model[1])
        program = torch.export.export(model, (torch.ones(2, 4),), strict=strict)
        self.assertEqual(list(program.state_dict), keys)
        self.assertEqual(output(program.module()), expected)


if __name__ == "__main__":
    run_tests()
