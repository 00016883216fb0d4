# Owner(s): ["module: dynamo"]

"""With clean keys, hooks and lenient loads that meet old keys."""

import os
import random
import sys

import torch
from torch import nn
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
    renaming_hook,
    saved,
    WRAPPERS,
)
from mode_processes import runs_in, with_old_keys


OLD = "_orig_mod."
CUTS = {
    "slice": lambda key: key[len(OLD) :],
    "split": lambda key: key.split(OLD, 1)[1],
    "filter": lambda key: key[len(OLD) :] if key.startswith(OLD) else None,
}


@runs_in("1")
@instantiate_parametrized_tests
class TestHooks(CompiledTestCase):
    @parametrize("cut", CUTS)
    @parametrize("source", ["root", "blocks"])
    @parametrize("strict", [True, False])
    def test_hook_that_insists_on_the_segment(self, cut, source, strict):
        model = build(seed=1)
        hooked = model if source == "root" else model.blocks[0]
        hooked.register_load_state_dict_pre_hook(renaming_hook(CUTS[cut]))
        with self.assertRaisesRegex(RuntimeError, "Remove the hook"):
            model.load_state_dict(with_old_keys(saved, source), strict=strict)
        self.assertSameState(
            model.blocks.state_dict(), build(seed=1).blocks.state_dict()
        )

    @parametrize("cut", [*CUTS, "number"])
    def test_hook_that_cuts_a_new_checkpoint(self, cut):
        model, rename = build("root", seed=1), CUTS.get(cut, lambda key: key[10:])
        model.register_load_state_dict_pre_hook(renaming_hook(rename))
        with self.assertRaisesRegex(RuntimeError, "Remove the hook"):
            model.load_state_dict(saved(), strict=False)

    @parametrize("source", ["eager", "root", "blocks"])
    @parametrize("target", ["eager", "root"])
    def test_hooks_that_allow_for_either_spelling(self, source, target):
        for rename in (lambda n: n.removeprefix(OLD), lambda n: OLD + n):
            model = build(target, seed=1)
            model.register_load_state_dict_pre_hook(renaming_hook(rename))
            model.load_state_dict(with_old_keys(saved, source))
            self.assertHasWeightsOf(model, seed=0)

    @parametrize("how", ["pop", "copy", "check", "assign"])
    @parametrize("above", ["", OLD])
    def test_lookup_of_an_old_key_that_was_given(self, how, above):
        def hook(module, state, prefix, *args):
            old, new = f"{prefix}{OLD}weight", f"{prefix}weight"
            self.assertNotIn(f"{prefix}{OLD}{OLD}weight", state)
            if how == "assign":
                state[old] = state[old] * 2
            elif how == "pop":
                state[new] = state.pop(old) * 2
            elif how == "copy" or old in state:
                state[new] = state[old] * 2
                del state[old]

        model = nn.Sequential(nn.PReLU())
        model[0].register_load_state_dict_pre_hook(hook)
        model.load_state_dict({f"{above}0.{OLD}weight": torch.ones(1)})
        self.assertEqual(model[0].weight.item(), 2)

    @parametrize("lists", [True, False])
    def test_override_that_loads_its_buffer_itself(self, lists):
        class Counter(nn.Module):
            def _load_from_state_dict(self, state, prefix, metadata, strict, *args):
                key = next(iter(state)) if lists else f"{prefix}count"
                self.count.fill_(state.pop(key, 0))
                super()._load_from_state_dict(state, prefix, metadata, False, *args)

        (model := Counter()).register_buffer("count", torch.tensor(1))
        model.load_state_dict({f"{OLD}count": torch.tensor(5)})
        self.assertEqual(model.count, 5)

    @parametrize("target", ["eager", "compiled"])
    def test_hook_that_means_to_drop_the_keys(self, target):
        head = nn.PReLU(init=0)
        model = nn.Sequential(head if target == "eager" else compiled(head))
        model[0].register_load_state_dict_pre_hook(
            lambda _, state, *args: state.pop("0.weight", None)
        )
        keys = model.load_state_dict({f"0.{OLD}weight": torch.ones(1)}, strict=False)
        self.assertEqual((keys, head.weight.item()), ((["0.weight"], []), 0))

    def test_error_of_a_hook_is_not_hidden(self):
        model = nn.Sequential(nn.PReLU())
        model.register_load_state_dict_pre_hook(
            lambda _, state, *args: "0.weight" in state and state.pop("absent")
        )
        for key in (f"{OLD}0.weight", f"0.{OLD}weight"):
            with self.assertRaisesRegex(KeyError, "absent"):
                model.load_state_dict({key: torch.ones(1)}, strict=False)

    def test_override_that_uses_up_its_keys_runs_once(self):
        class Settings(nn.Module):
            def _load_from_state_dict(self, state, prefix, *args):
                self.value = state.pop(f"{prefix}value", None)

        (model := Settings()).load_state_dict({f"{OLD}value": 1})
        self.assertEqual(model.value, 1)

    @parametrize("target", ["eager", "root", "blocks"])
    def test_assign_is_not_left_in_the_metadata_of_old_keys(self, target):
        state = with_old_keys(saved, "nested")
        build(target).load_state_dict(state, assign=True)
        self.assertEqual(state._metadata, with_old_keys(saved, "nested")._metadata)


def edit(kind, log):
    """A hook that knows nothing of the segment."""

    def hook(module, state, prefix, metadata, *args):
        name = f"{prefix}weight"
        if kind == "scale" and name in state:
            state[name] = state[name] * 2
        elif kind == "in place":
            for value in state.values():
                value.mul_(3)
        elif kind == "drop":
            state.pop(name, None)
        elif kind == "write":
            state[name] = torch.ones(1)
        elif kind == "rename":
            renaming_hook(lambda n: n.replace("a.", "b."))(module, state, prefix)
        log.append((hook, prefix, list(state), dict(metadata)))

    return hook


def draw(seed, side, log, depth=0):
    rng, module = random.Random(seed), nn.PReLU(init=random.random())
    for name in rng.sample("abc", rng.randrange(4 - depth)):
        module.add_module(name, draw(rng.random(), side, log, depth + 1))
    kinds = ["scale", "in place", "drop", "write", "rename"]
    for kind in rng.sample(kinds, rng.randrange(3)):
        module.register_load_state_dict_pre_hook(edit(kind, log))
    return WRAPPERS[rng.choices(list(WRAPPERS), k=2)[side]](module)


def drawn_states(count):
    random.seed(0)
    return [draw(seed, 0, []).state_dict() for seed in range(count)]


@runs_in("1")
class TestRandomHooks(CompiledTestCase):
    def outcome(self, seed, state):
        random.seed(seed)
        model = draw(seed, 1, log := [])
        keys = model.load_state_dict(state, strict=False)
        self.assertEqual(len({call[0] for call in log}), len(log))
        weights = [(key, value.item()) for key, value in model.state_dict().items()]
        return list(keys), weights, [call[1:] for call in log]

    def test_old_dict_loads_as_its_clean_copy(self):
        pairs = zip(with_old_keys(drawn_states, 100), drawn_states(100))
        for seed, (old, clean) in enumerate(pairs):
            self.assertTupleEqual(self.outcome(seed, old), self.outcome(seed, clean))


# What a library hands over, when it could not match old keys to the model.
UNFIT = {"blocks.0._orig_mod.fc.lora.weight": torch.ones(4)}


@runs_in("1")
@instantiate_parametrized_tests
class TestLenientLoad(CompiledTestCase):
    @parametrize("layout", ["eager", "root", "blocks"])
    def test_load_that_fills_nothing(self, layout):
        message = r'"blocks.0._orig_mod.fc.lora.weight" .* did not load.* Convert it'
        with self.assertRaisesRegex(RuntimeError, message):
            build(layout).load_state_dict(UNFIT, strict=False)

    def test_override_that_returns_nothing(self):
        class Quiet(nn.Sequential):
            def load_state_dict(self, state_dict):
                super().load_state_dict(state_dict, strict=False)

        with self.assertRaisesRegex(RuntimeError, "did not load"):
            compiled(Quiet(nn.PReLU())).load_state_dict({f"{OLD}0.x": torch.ones(1)})

    @parametrize("others", [{}, {"head.weight": torch.ones(1)}], lambda o: str(len(o)))
    @parametrize("key", ["lora_0__orig_mod_fc.weight", f"fc.{OLD}lora_A.weight"])
    def test_adapter_that_is_lost(self, key, others):
        layer = nn.ModuleDict({"lora_A": nn.ModuleDict({"default": nn.PReLU()})})
        model = nn.ModuleDict(
            {"lora_0_fc": nn.PReLU(), "fc": layer, "head": nn.PReLU()}
        )
        with self.assertRaisesRegex(RuntimeError, "did not load"):
            model.load_state_dict({key: torch.ones(1), **others}, strict=False)

    @parametrize("layout", ["eager", "root", "blocks"])
    def test_loads_that_skip_keys_on_purpose(self, layout):
        model = build(layout)
        for state in ({}, {"prompt": 1}, {f"{OLD}prompt": 1}, {"my_orig_mod.x": 1}):
            keys = model.load_state_dict(state, strict=False)
            self.assertEqual(len(keys.unexpected_keys), len(state))
        model.load_state_dict({**UNFIT, "stem.bias": torch.ones(4)}, strict=False)
        self.assertEqual(model.stem.bias, torch.ones(4))


if __name__ == "__main__":
    run_tests()
