# Owner(s): ["module: dynamo"]

import os
import sys
import unittest

from hypothesis import given, HealthCheck, settings
from hypothesis import strategies as st

import torch
from torch import nn
from torch.testing._internal.common_utils import IS_WINDOWS, run_tests


sys.path.append(os.path.dirname(os.path.abspath(__file__)))
from clean_keys_models import (
    CleanKeysTestCase,
    compiled,
    ExtraState,
    no_warnings,
    twice,
    Versioned,
)
from clean_keys_processes import stock


LEAVES = {
    "linear": lambda: nn.Linear(1, 1),
    "norm": lambda: nn.BatchNorm1d(1),
    "versioned": Versioned,
    "extra": ExtraState,
    "empty": nn.Identity,
}
WRAPPERS = {
    "none": lambda module: module,
    "compile": compiled,
    "disable": torch.compiler.disable,
    "twice": twice,
}


def nodes(children):
    """A leaf's kind, and the wrappers that it gets when saving and when loading."""
    wrappers = st.sampled_from(list(WRAPPERS))
    return st.tuples(st.sampled_from(list(LEAVES)), wrappers, wrappers, children)


def trees():
    names = st.sampled_from(["a", "ab", "0", "module", "my_orig_mod", "_orig_mod"])
    return st.recursive(
        nodes(st.just({})),
        lambda child: nodes(st.dictionaries(names, child, min_size=1, max_size=3)),
        max_leaves=6,
    )


def is_ambiguous(tree, is_own_child=False):
    """Old keys cannot tell a wrapper from one own _orig_mod inside another."""
    children = tree[3]
    return (is_own_child and "_orig_mod" in children) or any(
        is_ambiguous(child, name == "_orig_mod") for name, child in children.items()
    )


def make(tree, side, log):
    kind, saving, loading, children = tree
    module = LEAVES[kind]()
    for name, child in children.items():
        module.add_module(name, make(child, side, log))

    def record(module, *args):
        args = [
            list(a) if hasattr(a, "keys") and "version" not in a else a for a in args
        ]
        log.append(f"{type(module).__name__}{args}")

    module.register_state_dict_pre_hook(record)
    module.register_state_dict_post_hook(record)
    module.register_load_state_dict_pre_hook(record)
    module.register_load_state_dict_post_hook(record)
    return WRAPPERS[{"saving": saving, "loading": loading}.get(side, "none")](module)


def build(tree, side, seed, log=None):
    torch.manual_seed(seed)
    model = make(tree, side, [] if log is None else log)
    for tensor in [*model.parameters(), *model.buffers()]:
        tensor.detach().copy_(torch.randint(1, 10**6, ()))
    return model


def saved(tree, side):
    return build(tree, side, seed=0).state_dict()


def outcome(tree, side, state, strict):
    model = build(tree, side, 1, log := [])
    try:
        result = repr(model.load_state_dict(state, strict=strict))
    except RuntimeError as error:
        result = str(error)
    return result, log, model.state_dict()


quick = settings(
    max_examples=100,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


class TestAgainstTheEagerTwin(CleanKeysTestCase):
    @quick
    @given(trees())
    def test_saving(self, tree):
        model, twin = (
            build(tree, "saving", 0, log := []),
            build(tree, "", 0, twin_log := []),
        )
        self.assertSameState(model.state_dict(), twin.state_dict())
        self.assertEqual(log, twin_log)
        self.assertEqual(list(model.named_parameters()), list(twin.named_parameters()))
        self.assertEqual(list(model.named_buffers()), list(twin.named_buffers()))

    @quick
    @given(trees(), st.booleans(), st.data())
    def test_loading(self, tree, strict, data):
        state = saved(tree, "saving")
        for key in list(state):
            damage = data.draw(st.sampled_from([None] * 5 + ["drop", "rename", "size"]))
            if damage == "size":
                state[key] = torch.ones(3)
            elif damage:
                value = state.pop(key)
                state.update({f"{key}_x": value} if damage == "rename" else {})
        *actual, weights = outcome(tree, "loading", state, strict)
        *expected, twin_weights = outcome(tree, "", state, strict)
        self.assertEqual(actual, expected)
        self.assertSameState(weights, twin_weights)

    @unittest.skipIf(IS_WINDOWS, "needs POSIX pipes")
    @quick
    @given(trees().filter(lambda tree: not is_ambiguous(tree)))
    def test_loading_old_keys(self, tree):
        old = stock().run(saved, tree, "saving")
        with no_warnings():
            *actual, weights = outcome(tree, "loading", old, True)
        *expected, _ = outcome(tree, "", saved(tree, ""), True)
        self.assertSameState(weights, saved(tree, ""))
        self.assertEqual(actual, expected)


if __name__ == "__main__":
    run_tests()
