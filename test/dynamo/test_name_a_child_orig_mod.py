# Owner(s): ["module: dynamo"]

"""Which segments of a key are a wrapper's. See Note [Keys of compiled modules]."""

import os
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

import torch
from torch import nn
from torch.nn._compiled.names.cleaning import clean_names
from torch.nn._compiled.names.keys import strip
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)


sys.path.append(os.path.dirname(os.path.abspath(__file__)))
from compiled_models import (
    build_tree,
    CompiledTestCase,
    ExtraState,
    is_ambiguous,
    quick,
    saved_tree,
    trees,
)
from mode_processes import runs_in


def with_own_child():
    """A model whose author called a child _orig_mod. Both have a module `fc`."""
    child = nn.ModuleDict({"fc": nn.PReLU(), "inner": nn.PReLU()})
    model = nn.ModuleDict({"_orig_mod": child, "fc": nn.PReLU(), "outer": nn.PReLU()})
    model.add_module("absent", None)
    model.add_module("_fsdp_wrapped_module", None)
    model.register_buffer("count", torch.ones(1))
    return model


@instantiate_parametrized_tests
class TestCleanNames(TestCase):
    @settings(derandomize=True, database=None, deadline=None)
    @given(
        st.lists(
            st.sampled_from(["_orig_mod", "my_orig_mod", "_orig_mod2", "a\0", ""]),
            min_size=1,
        )
    )
    def test_only_whole_segments_are_dropped(self, parts):
        kept = [part for part in parts[:-1] if part != "_orig_mod"] + parts[-1:]
        self.assertEqual(strip(".".join(parts)), ".".join(kept))
        self.assertEqual(clean_names(nn.PReLU(), [".".join(parts)]), [".".join(kept)])

    @parametrize("on_model", [0, 1, 2])
    @parametrize("on_child", [0, 1])
    def test_own_child(self, on_model, on_child):
        model = with_own_child()
        clean = list(model.state_dict())
        old = [
            "_orig_mod." * (on_model + on_child * key.startswith("_orig_mod.")) + key
            for key in clean
        ]
        self.assertEqual(clean_names(model, old), clean)

    @parametrize(
        "names,expected",
        [
            (["_orig_mod.fc.weight"], ["_orig_mod.fc.weight"]),
            (["_orig_mod.outer.weight"], ["outer.weight"]),
            (["_orig_mod.count"], ["count"]),
            (["_orig_mod.absent.x"], ["_orig_mod.absent.x"]),
            (["absent._orig_mod.x"], ["absent.x"]),
            (["count", "_orig_mod.outer.weight"], ["count", "outer.weight"]),
            (["count", "_orig_mod.inner.weight"], ["count", "_orig_mod.inner.weight"]),
        ],
        lambda names, expected: "_".join(names).replace(".", "_"),
    )
    def test_own_child_in_a_partial_or_mixed_dict(self, names, expected):
        self.assertEqual(clean_names(with_own_child(), names), expected)

    def test_own_child_of_a_module_with_extra_state(self):
        model = ExtraState()
        model._orig_mod = nn.PReLU()
        self.assertEqual(
            clean_names(model, ["_orig_mod._extra_state"]), ["_extra_state"]
        )
        self.assertEqual(clean_names(model, ["_orig_mod.x"]), ["_orig_mod.x"])

    def test_own_child_beside_a_module_that_only_looks_compiled(self):
        model = with_own_child()
        model.fc.dynamo_ctx = None
        self.assertEqual(clean_names(model, ["fc._orig_mod.x"]), ["fc.x"])

    def test_only_keys_under_ddp_lose_its_level(self):
        names = clean_names(nn.PReLU(), ["_orig_mod.module.weight", "step"])
        self.assertEqual(names, ["weight", "step"])

    def test_own_child_inside_a_level_that_keys_omit(self):
        model = nn.ModuleDict({"_checkpoint_wrapped_module": with_own_child()})
        for keys in (list(model.state_dict()), list(with_own_child().state_dict())):
            self.assertEqual(clean_names(model, keys), keys)

    @parametrize("make", [nn.PReLU, with_own_child], lambda make: make.__name__)
    def test_model_that_holds_itself(self, make):
        model = make()
        model.me = model
        self.assertEqual(clean_names(model, ["me._orig_mod.me.x"]), ["me.me.x"])
        self.assertEqual(clean_names(model, ["a._orig_mod.x"]), ["a.x"])


@runs_in("load")
class TestOwnChildInLoadMode(CompiledTestCase):
    def test_segment_of_a_wrapper_where_the_model_has_a_own_child(self):
        model = with_own_child()
        model.load_state_dict({"_orig_mod.outer.weight": torch.ones(1)}, strict=False)
        self.assertEqual(model.outer.weight, torch.ones(1))

    @quick
    @given(trees().filter(lambda tree: not is_ambiguous(tree)))
    def test_random_trees(self, tree):
        model = build_tree(tree, "loading", seed=1)
        model.load_state_dict(saved_tree(tree, "saving"))
        self.assertSameState(model.state_dict(), saved_tree(tree, "loading"))


if __name__ == "__main__":
    run_tests()
