# Owner(s): ["module: dynamo"]

"""With clean keys, hooks and lenient loads that meet old keys."""

import itertools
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
    "partition": lambda key: key.partition(".")[2],
    "filter": lambda key: key[len(OLD) :] if key.startswith(OLD) else None,
}


class KeepsItsPrefix(nn.Sequential):
    wanted = OLD

    def _load_from_state_dict(self, state, *args):
        for key in [key for key in state if not key.startswith(self.wanted)]:
            del state[key]
        super()._load_from_state_dict(state, *args)


def drop_keys(module, state, prefix, *args):
    """Leaves the head as it is, whether or not its keys have _orig_mod. in them."""
    for key in list(state):
        del state[key]


@runs_in("1")
@instantiate_parametrized_tests
class TestHooks(CompiledTestCase):
    @parametrize("cut", CUTS)
    @parametrize("source,target", [("root", "eager"), ("eager", "root")])
    @parametrize("strict", [True, False])
    def test_hook_that_insists_on_the_segment(self, cut, source, target, strict):
        model = build(target, seed=1)
        model.register_load_state_dict_pre_hook(renaming_hook(CUTS[cut]))
        with self.assertRaisesRegex(
            RuntimeError, 'Net .*"stem.weight".*Remove the hook'
        ):
            model.load_state_dict(with_old_keys(saved, source), strict=strict)
        self.assertHasWeightsOf(model, seed=1)

    @parametrize("cut", ["slice", "partition"])
    @parametrize("source,target", [("blocks", "eager"), ("eager", "blocks")])
    def test_hook_of_a_block_that_cuts(self, cut, source, target):
        model = build(target, seed=1)
        model.blocks[1].register_load_state_dict_pre_hook(renaming_hook(CUTS[cut]))
        message = 'Block at "blocks.1" cut the start off "blocks.1.'
        with self.assertRaisesRegex(RuntimeError, message):
            model.load_state_dict(with_old_keys(saved, source), strict=False)

    def test_override_that_keeps_keys_by_a_prefix(self):
        model = KeepsItsPrefix(nn.PReLU())
        with self.assertRaisesRegex(RuntimeError, 'KeepsItsPrefix removed "0.weight"'):
            model.load_state_dict({f"{OLD}0.weight": torch.ones(1)}, strict=False)

    def test_eager_model_with_clean_keys_is_never_checked(self):
        compiled(nn.PReLU())
        for hook in (drop_keys, *map(renaming_hook, CUTS.values())):
            (model := build()).register_load_state_dict_pre_hook(hook)
            keys = model.load_state_dict(saved(), strict=False)
            self.assertEqual(keys.missing_keys, list(saved()))

    def test_override_that_keeps_the_keys_from_its_base_class(self):
        class Bare(nn.Sequential):
            def _load_from_state_dict(self, state, *args):
                super()._load_from_state_dict({}, *args)

        (model := Bare(nn.PReLU())).load_state_dict({f"{OLD}0.weight": torch.ones(1)})
        self.assertEqual(model[0].weight.item(), 1)

    @parametrize(
        "source,target",
        [("eager", "root"), *itertools.product(["root", "blocks"], ["eager", "root"])],
    )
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

        model = nn.Sequential(Counter(), nn.PReLU())
        model[0].register_buffer("count", torch.tensor(1))
        model.load_state_dict(
            {f"{OLD}0.count": torch.tensor(5), f"{OLD}1.weight": torch.ones(1)}
        )
        self.assertEqual(model[0].count, 5)

    def test_hook_that_splits_a_key_reads_it_as_it_was_given(self):
        def hook(module, state, *args):
            state["0.weight"] = state[f"{OLD}0.weight"][:1]
            state["1.weight"] = state[f"{OLD}0.weight"][1:]
            del state[f"{OLD}0.weight"]

        model = nn.Sequential(nn.PReLU(), nn.PReLU())
        model.register_load_state_dict_pre_hook(hook)
        model.load_state_dict({f"{OLD}0.weight": torch.tensor([1.0, 2.0])})
        self.assertEqual([layer.weight.item() for layer in model], [1, 2])

    @parametrize("target", ["eager", "compiled"])
    @parametrize("segment", ["", OLD])
    def test_hook_that_drops_the_head(self, target, segment):
        body, head = nn.PReLU(init=0), nn.PReLU(init=0)
        model = nn.Sequential(body, head if target == "eager" else compiled(head))
        model[1].register_load_state_dict_pre_hook(drop_keys)
        state = {"0.weight": torch.ones(1), f"1.{segment}weight": torch.ones(1)}
        self.assertEqual(model.load_state_dict(state, False), (["1.weight"], []))
        self.assertEqual((body.weight.item(), head.weight.item()), (1, 0))

    def test_head_that_one_hook_edits_and_the_next_drops_by_its_old_name(self):
        def cast(module, state, *args):
            state.update({key: value.double() for key, value in state.items()})

        model = nn.Sequential(nn.PReLU(init=0), nn.PReLU(init=0))
        model.register_load_state_dict_pre_hook(cast)
        model.register_load_state_dict_pre_hook(
            lambda _, s, *a: s.pop(f"{OLD}1.weight")
        )
        state = {f"{OLD}{i}.weight": torch.ones(1) for i in (0, 1)}
        model.load_state_dict(state, strict=False)
        self.assertEqual([layer.weight.item() for layer in model], [1, 0])

    @parametrize("kind", [AssertionError, IndexError, ValueError], lambda k: k.__name__)
    def test_error_that_mentions_the_segment_arrives_as_it_is(self, kind):
        def hook(*args):
            raise kind("No _orig_mod. here")

        (model := compiled(nn.PReLU())).register_load_state_dict_pre_hook(hook)
        with self.assertRaisesRegex(kind, "^No _orig_mod. here$"):
            model.load_state_dict({f"{OLD}weight": torch.ones(1)})

    def test_hook_can_change_the_version_of_a_child(self):
        def hook(module, state, *args):
            state._metadata["blocks.0.versioned"]["version"] = 2

        (model := build(seed=1)).register_load_state_dict_pre_hook(hook)
        model.load_state_dict(with_old_keys(saved, "blocks"))
        scale = build().blocks[0].versioned.scale
        self.assertEqual(model.blocks[0].versioned.scale, scale * 100)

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
    other = nn.PReLU()
    models = [{"drawn": draw(seed, 0, []), "other": other} for seed in range(count)]
    return [nn.ModuleDict(model).state_dict() for model in models]


@runs_in("1")
class TestRandomHooks(CompiledTestCase):
    def outcome(self, seed, state):
        random.seed(seed)
        model = draw(seed, 1, log := [])
        # With a weight of its own beside it, no hook can drop all of the model's.
        model = nn.ModuleDict({"drawn": model, "other": nn.PReLU()})
        keys = model.load_state_dict(state, strict=False)
        self.assertEqual(len({call[0] for call in log}), len(log))
        weights = [(key, value.item()) for key, value in model.state_dict().items()]
        return list(keys), weights, [call[1:] for call in log]

    def test_old_dict_loads_as_its_clean_copy(self):
        pairs = zip(with_old_keys(drawn_states, 100), drawn_states(100))
        for seed, (old, clean) in enumerate(pairs):
            self.assertTupleEqual(self.outcome(seed, old), self.outcome(seed, clean))


def with_adapter():
    layer = nn.Module()
    layer.lora_A = nn.ModuleDict({"default": nn.PReLU()})
    layer.lora_B = nn.ParameterDict({"default": nn.Parameter(torch.zeros(1))})
    return nn.ModuleDict({"lora_0_fc": nn.PReLU(), "fc": layer, "head": nn.PReLU()})


# What a library hands over when it could not match old keys, and where each belongs.
UNMATCHED = {
    "lora_0__orig_mod_fc.weight": "lora_0_fc.weight",
    "lora_0_fc__orig_mod.weight": "lora_0_fc.weight",
    f"fc.{OLD}lora_A.weight": "fc.lora_A.default.weight",
    f"fc.{OLD}lora_B": "fc.lora_B.default",
}


@runs_in("1")
@instantiate_parametrized_tests
class TestLenientLoad(CompiledTestCase):
    @parametrize("others", [{}, {"head.weight": torch.ones(1)}], lambda o: str(len(o)))
    @parametrize("key", UNMATCHED)
    def test_adapter_that_is_lost(self, key, others):
        message = f'"{key}" did not load into "{UNMATCHED[key]}".* Convert it'
        for model in (with_adapter(), compiled(with_adapter())):
            with self.assertRaisesRegex(RuntimeError, message):
                model.load_state_dict({key: torch.ones(1), **others}, strict=False)

    def test_override_that_returns_nothing(self):
        class Quiet(nn.Sequential):
            def load_state_dict(self, state_dict):
                super().load_state_dict(state_dict, strict=False)

        state = {f"{OLD}0.fc.lora_B": torch.ones(1)}
        with self.assertRaisesRegex(RuntimeError, "did not load"):
            compiled(Quiet(with_adapter())).load_state_dict(state)

    @parametrize("layout", ["eager", "root", "blocks"])
    def test_loads_that_skip_keys_on_purpose(self, layout):
        model = build(layout)
        for key in ("prompt", f"{OLD}prompt", "my_orig_mod.x", f"blocks.0.{OLD}fc.x"):
            keys = model.load_state_dict({key: 1}, strict=False)
            self.assertEqual(
                keys.unexpected_keys, [key.replace(f".{OLD}", ".").removeprefix(OLD)]
            )

    @parametrize("source", ["root", "blocks"])
    @parametrize("container", ["Sequential", "ModuleDict"])
    def test_new_head_that_is_one_level_deeper(self, source, container):
        model, head = build("root", seed=1), nn.Linear(4, 4)
        if container == "Sequential":
            model.head = nn.Sequential(nn.Dropout(), head)
        else:
            model.head = nn.ModuleDict({"task": head})
        keys = model.load_state_dict(with_old_keys(saved, source), strict=False)
        self.assertEqual(keys.unexpected_keys, ["head.weight"])
        self.assertEqual(model.stem.bias, build().stem.bias)

    def test_new_head_in_place_of_the_only_compiled_part(self):
        model = nn.Sequential(nn.PReLU(), nn.Sequential(nn.Dropout(), nn.PReLU()))
        state = {"0.weight": torch.ones(1), f"1.{OLD}weight": torch.ones(1)}
        keys = model.load_state_dict(state, strict=False)
        self.assertEqual(keys, (["1.1.weight"], ["1.weight"]))


if __name__ == "__main__":
    run_tests()
