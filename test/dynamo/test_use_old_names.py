# Owner(s): ["module: dynamo"]

"""With clean keys, functions that take the name of a tensor take an old one too."""

import copy
import os
import sys

import torch
from torch import nn
from torch.func import functional_call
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
    old_names,
    with_own_child,
    WRAPPED,
)
from mode_processes import runs_in, with_old_keys


def optimizer_state(layout):
    return torch.optim.SGD(build(layout).named_parameters()).state_dict()


@runs_in("1")
@instantiate_parametrized_tests
class TestOldNames(CompiledTestCase):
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

    @parametrize("named", [True, False])
    def test_param_names_of_an_optimizer(self, named):
        old, model = with_old_keys(optimizer_state, "blocks"), build("root")
        parameters = model.named_parameters() if named else model.parameters()
        optimizer = torch.optim.SGD(parameters)
        optimizer.load_state_dict(old)
        self.assertEqual(optimizer.state_dict(), optimizer_state("eager"))
        self.assertIn(
            "blocks.0._orig_mod.fc.bias", old["param_groups"][0]["param_names"]
        )

    def test_optimizer_without_names_gets_none(self):
        optimizer = torch.optim.SGD(build("root").parameters())
        optimizer.load_state_dict(optimizer.state_dict())
        self.assertNotIn("param_names", optimizer.param_groups[0])

    def test_param_names_under_a_own_child(self):
        optimizer = torch.optim.SGD(with_own_child([], True).named_parameters())
        before = copy.deepcopy(optimizer.state_dict())
        optimizer.load_state_dict(before)
        self.assertEqual(optimizer.state_dict(), before)


if __name__ == "__main__":
    run_tests()
