# Owner(s): ["module: dynamo"]

"""With clean keys, a name is found in either spelling."""

import argparse
import copy
import io
import os
import pickle
import random
import subprocess
import sys
import unittest
from collections import OrderedDict

import torch
from torch import nn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.utils import _pytree as pytree


sys.path.append(os.path.dirname(os.path.abspath(__file__)))
from compiled_models import build, compiled, CompiledTestCase, saved, with_own_child
from mode_processes import runs_in, with_old_keys


OLD = "_orig_mod."


def reload(value, zipped=True):
    torch.save(value, file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def tensors(*keys):
    """Each key has its position as its value."""
    return {key: torch.tensor(i) for i, key in enumerate(keys, 1)}


def old_file(layout="root"):
    return reload(with_old_keys(saved, layout))


class LazyObject:
    """It is pickled by its class alone, and any look at it fails."""

    def __reduce_ex__(self, protocol):
        return type(self), ()

    def fail(self, *args):
        raise FileNotFoundError("shard-0.bin")

    __iter__ = __len__ = __getattr__ = __getitem__ = items = values = keys = fail


class LazyList(LazyObject, list):
    pass


class LazyDict(LazyObject, dict):
    pass


@runs_in("1")
@instantiate_parametrized_tests
class TestMatching(CompiledTestCase):
    @parametrize("source", ["root", "blocks"])
    @parametrize("target", ["root", "blocks", "nested"])
    def test_filter_by_the_models_keys(self, source, target):
        old, model = old_file(source), build(target, seed=1)
        own = model.state_dict()
        list(own)
        kept = {k: v for k, v in old.items() if k in own and k in own.keys()}
        self.assertEqual(model.load_state_dict(kept, strict=False), ([], []))
        self.assertEqual(model.stem.bias, build().stem.bias)

    @parametrize("copier", [copy.copy, copy.deepcopy], lambda f: f.__name__)
    def test_models_names_in_a_file(self, copier):
        model, masks = build("blocks", seed=1), copier(old_file("blocks"))
        self.assertIn(f"blocks.0.{OLD}offset", list(masks))
        self.assertTrue(masks._metadata)
        for name, parameter in model.named_parameters():
            if name in masks:
                parameter.data.copy_(masks[name])
        self.assertEqual(list(model.parameters()), list(build().parameters()))

    def test_report_of_missing_and_unexpected_keys(self):
        old, own = old_file(), build("root").state_dict()
        self.assertEqual([key for key in old if key not in own], [])
        self.assertEqual([key for key in own if key not in old], [])
        self.assertEqual(own.keys() - old.keys(), set())
        for key in [key for key in old if "stem" in key]:
            del old[key]
        self.assertEqual([key for key in old if "stem" in key], [])

    def test_copy_into_the_entry_of_an_old_name(self):
        own = (model := build("root")).state_dict()
        self.assertTrue(f"{OLD}stem.bias" in own and f"{OLD}absent" not in own)
        own[f"{OLD}stem.bias"].fill_(7)
        self.assertEqual(model.stem.bias, torch.full((4,), 7.0))

    def test_value_that_is_written_back(self):
        model, old, own = (
            build("root", seed=1),
            old_file(),
            build("root", 2).state_dict(),
        )
        for name in model.state_dict():
            if name in old and name == "stem.bias":
                old[name] = old[name] + 1
        for key, value in old.items():
            if key in own:
                own[key] = value
        model.load_state_dict(own)
        self.assertEqual(model.stem.bias, build().stem.bias + 1)

    def test_methods(self):
        build("root")
        old = reload(tensors(f"{OLD}a", f"{OLD}b", f"{OLD}c", 4))
        self.assertEqual((old.get("a"), old.get("z", 0), old.get(5)), (1, 0, None))
        self.assertEqual(
            (old.setdefault("a", 9), old.pop("b"), old.pop("b", 0)), (1, 2, 0)
        )
        del old["c"]
        with self.assertRaises(KeyError):
            old.pop("c")
        self.assertEqual((len(old), list(reversed(old.keys()))), (2, [4, f"{OLD}a"]))
        with self.assertRaisesRegex(RuntimeError, '"a.w" could be'):
            reload(tensors(f"{OLD}a.w", f"a.{OLD}w"))["a.w"]

    @parametrize("zipped", [True, False])
    def test_dicts_at_any_depth(self, zipped):
        build("root")
        state = tensors(f"{OLD}w")
        file = {"a": state, "b": (3, [state]), "c": argparse.Namespace(model=state)}
        file["self"] = file
        file = reload(file, zipped)
        self.assertEqual(file["a"]["w"], 1)
        self.assertTrue(file["a"] is file["b"][1][0] is file["c"].model)
        self.assertTrue(type(file) is dict and file["self"] is file)

    @unittest.skipUnless(torch.distributed.is_available(), "needs torch.distributed")
    def test_part_of_a_distributed_checkpoint(self):
        from torch.distributed.checkpoint import save, state_dict_loader

        build("root")
        save({"model": tensors(f"{OLD}a", f"{OLD}b")}, checkpoint_id=self.folder)
        load = state_dict_loader._load_state_dict_from_keys
        self.assertEqual(load("model.b", checkpoint_id=self.folder)["model"]["b"], 2)

    def test_as_any_dict(self):
        build("root")
        old = reload(tensors(f"{OLD}a", 0, f"{OLD}b"))
        old.move_to_end("a")
        self.assertEqual((list(old), "0" in old), ([0, f"{OLD}b", f"{OLD}a"], False))
        self.assertIn("a", old)
        old.clear()
        old["x"] = 1
        self.assertEqual((list(old), "a" in old, old.pop("a", 0)), (["x"], False, 0))

    def test_head_that_is_dropped_after_a_report_stays_dropped(self):
        model, old = build("root", seed=1), old_file()
        self.assertEqual([key for key in model.state_dict() if key not in old], [])
        old.pop(f"{OLD}stem.bias")
        self.assertEqual(model.load_state_dict(old, False), (["stem.bias"], []))
        self.assertEqual(model.stem.bias, build(seed=1).stem.bias)

    def test_fresh_head_that_is_written_into_the_file(self):
        model, old = build("root", seed=1), old_file()
        old["stem.bias"] = model.state_dict()["stem.bias"]
        model.load_state_dict(old)
        self.assertEqual(model.stem.bias, build(seed=1).stem.bias)
        self.assertEqual(model.stem.weight, build().stem.weight)

    @parametrize("layout", ["root", "blocks"])
    def test_update_of_the_models_dict_leaves_each_key_once(self, layout):
        own, old = saved(layout, seed=1), old_file(layout)
        own.update({key: value for key, value in old.items() if key in own})
        self.assertSameState(own, saved())

    def test_old_name_under_an_own_child(self):
        own = with_own_child([""], clash=True).state_dict()
        for key in ("outer._orig_mod.fc.bias", "outer.fc.bias"):
            self.assertIs(own[OLD + key], own[key])
        self.assertEqual(list(type(own)(own)), list(copy.deepcopy(own)))
        own["outer._orig_mod.fc.bias"] = own.pop("outer._orig_mod.fc.bias")
        self.assertEqual(len(own), 6)

    def test_renaming_the_keys_of_a_model_with_an_own_child(self):
        model = with_own_child([""], clash=True)
        own = model.state_dict(prefix="module.")
        for key in reversed(list(own)):
            own[key.removeprefix("module.")] = own.pop(key)
        self.assertEqual(dict(own), dict(model.state_dict()))

    def test_dict_of_a_compiled_model_is_not_copied(self):
        model, seen = build("root"), []
        model.stem.register_state_dict_post_hook(lambda _, s, *args: seen.append(s))
        self.assertIs(model.state_dict(), seen[0])

    @parametrize("layout", ["root", "blocks"])
    def test_save_hook_of_the_model_finds_old_names(self, layout):
        model = build(layout)
        key = next(key for key in old_file(layout) if key.endswith("offset"))
        model.register_state_dict_post_hook(lambda _, s, *args: s.__delitem__(key))
        self.assertEqual(set(saved()) - set(model.state_dict()), {"blocks.0.offset"})

    def test_eager_models_dict_is_plain_whatever_happened_before(self):
        old, wrapper = old_file(), build("root")
        with self.assertRaisesRegex(TypeError, "unexpected keyword"):
            wrapper.state_dict(unknown=1)
        for own in (saved(), wrapper._orig_mod.state_dict()):
            self.assertIs(type(own), OrderedDict)
            self.assertNotIn(next(iter(old)), own)

    def test_settings_by_old_names_stay_a_plain_dict(self):
        build("root")
        file = reload({"lr": {f"{OLD}head": 0.1}, "state": {f"{OLD}w": tensors("m")}})
        self.assertIs(type(file["lr"]), dict)
        self.assertEqual(file["state"]["w"]["m"], 1)

    @parametrize("zipped", [True, False])
    @parametrize("kind", [LazyList, LazyDict, LazyObject], lambda kind: kind.__name__)
    def test_no_method_of_what_was_read_runs(self, zipped, kind):
        value = kind()
        file = reload({"a": value, f"{OLD}b": value, "c": tensors(f"{OLD}w")}, zipped)
        self.assertIs(type(file["a"]), kind)


@runs_in("1")
class TestCodeThatKnowsTheSegment(CompiledTestCase):
    def setUp(self):
        super().setUp()
        self.model, self.old = build("root", seed=1), old_file()

    def test_rename_in_place(self):
        popped, copied = old_file(), old_file()
        for old in list(self.old):
            popped[old.removeprefix(OLD)] = popped.pop(old)
            copied[old.removeprefix(OLD)] = copied[old]
            del copied[old]
        for state in (popped, copied):
            self.assertEqual(list(state.items()), list(saved().items()))

    def test_rename_unless_the_name_is_there(self):
        for old in list(self.old):
            if (new := old.removeprefix(OLD)) not in self.old:
                self.old[new] = self.old.pop(old)
        self.model.load_state_dict(self.old)
        self.assertHasWeightsOf(self.model, seed=0)

    def test_add_the_segment_to_a_models_dict(self):
        state = self.model.state_dict()
        for key in (keys := list(state)):
            state[OLD + key] = state.pop(key)
        self.assertEqual(list(state), [OLD + key for key in keys])

    def test_try_one_spelling_and_then_the_other(self):
        for file in (self.old, reload(saved())):
            for name, value in saved().items():
                self.assertEqual(file[name if name in file else OLD + name], value)

    def test_ask_a_file_for_its_spelling(self):
        for layout in ("eager", "root", "blocks"):
            self.assertEqual(
                f"{OLD}blocks.0.offset" in old_file(layout), layout == "root"
            )

    def test_program_that_compiles_nothing(self):
        torch.save(self.old, path := f"{self.folder}/old.pt")
        script = (
            "import sys, torch; own = torch.nn.PReLU().state_dict;"
            "print(type(own()).__name__, '_orig_mod.weight' in own());"
            "print('stem.bias' in torch.load(sys.argv[1]), '_orig_mod.weight' in own())"
        )
        result = subprocess.check_output(
            [sys.executable, "-c", script, path], text=True
        )
        self.assertEqual(result.split(), ["OrderedDict", "False", "False", "False"])


@runs_in("1")
@instantiate_parametrized_tests
class TestUsesOfTheDict(CompiledTestCase):
    def states(self):
        own = compiled(nn.Linear(2, 2)).state_dict()
        return own, reload({OLD + key: value for key, value in own.items()})

    def test_pickle_has_a_plain_dict(self):
        for state in self.states():
            self.assertNotIn(b"_compiled", data := pickle.dumps(state))
            clone = pickle.loads(data)
            self.assertEqual((clone, vars(clone)), (state, vars(state)))

    def test_dict_of_the_same_type(self):
        for state in self.states():
            expected = [*state, "rule"]
            self.assertEqual(list(type(state)(**state, rule=1)), expected)
            self.assertEqual(list(type(state).fromkeys(expected)), expected)
            self.assertEqual(list(state | {"rule": 1}), expected)

    def test_pytree_is_that_of_a_plain_dict(self):
        for state in self.states():
            plain = OrderedDict(state)
            self.assertTrue(
                pytree.tree_structure(state) == pytree.tree_structure(plain)
            )
            self.assertEqual(
                pytree.tree_map(torch.add, state, plain),
                pytree.tree_map(lambda t: t * 2, plain),
            )

    @parametrize("use", ["compile", "graph_break", "export", "grad"])
    def test_input_of_a_traced_function(self, use):
        class Total(nn.Module):
            def forward(self, state):
                total = sum(value.sum() for _, value in state.items())
                total += sum(state[key].sum() for key in state.keys())
                return total + sum(state[key].sum() for key in state)

        for state in self.states():
            expected = Total()(state)
            if use == "grad":
                _, actual = torch.func.grad_and_value(Total())(state)
            elif use != "export":
                actual = compiled(Total(), fullgraph=use == "compile")(state)
            else:
                program = torch.export.export(Total(), (state,), strict=False)
                torch.export.save(program, io.BytesIO())
                actual = program.module()(OrderedDict(state))
            self.assertEqual(actual, expected)

    def test_traced_function_finds_the_other_spelling(self):
        total = compiled(lambda s, name: s[name] + 1 if name in s else torch.zeros(2))
        for state, name in zip(self.states(), (f"{OLD}bias", "bias")):
            self.assertEqual(total(state, name), state[name] + 1)

    def test_functional_call_in_a_full_graph(self):
        layer, x = nn.Linear(2, 2), torch.ones(2)
        call = compiled(lambda *a: torch.func.functional_call(*a), fullgraph=True)
        state = self.states()[0]
        self.assertEqual(call(layer, state, x), x @ state["weight"].T + state["bias"])


class NaiveDict:
    """The rules of the manual, as a list of pairs."""

    def __init__(self, entries, is_file):
        self.entries, self.is_file = list(entries.items()), is_file
        self.read_with = list(entries)

    def keys(self):
        return [key for key, _ in self.entries]

    def partner(self, name):
        if self.is_file:
            old_keys = [k for k in self.read_with if k.replace(OLD, "") == name]
            keys = [] if name in self.read_with else old_keys
        else:
            keys = [] if name in self.keys() else [name.replace(OLD, "")]
        return [key for key in keys if key in self.keys()]

    def get(self, name):
        keys = [name] if name in self.keys() else self.partner(name)
        return dict(self.entries)[keys[0]] if keys else None

    def __setitem__(self, name, value):
        keys = self.partner(name)
        keys += [name] if self.is_file or not keys else []
        self.entries = list(
            {**dict(self.entries), **dict.fromkeys(keys, value)}.items()
        )

    def pop(self, name, default):
        value, keys = self.get(name), [name, *self.partner(name)]
        self.entries = [entry for entry in self.entries if entry[0] not in keys]
        return value

    def setdefault(self, name, value):
        if self.get(name) is None:
            self[name] = value
        return self.get(name)

    def clear(self):
        self.entries = []


NAMES = [f"{a}{i}.{b}weight" for i in range(3) for a in ("", OLD) for b in ("", OLD)]
READS = [
    list,
    repr,
    copy.copy,
    pickle.dumps,
    lambda state: list(state.items()),
    lambda state: [name in state.keys() for name in NAMES],
    lambda state: [state.get(name) for name in NAMES],
    lambda state: list(nn.Linear(1, 1).named_parameters()),
    lambda state: compiled(nn.PReLU()).state_dict(),
    lambda state: nn.Identity().load_state_dict(dict.fromkeys(state, 1), False),
]


@runs_in("1")
class TestRandomOperations(CompiledTestCase):
    def test_answers_follow_the_rule_whatever_is_read_in_between(self):
        model = nn.Sequential(nn.PReLU(), compiled(nn.PReLU()))
        for seed in range(100):
            rng = random.Random(seed)
            keys = [f"{OLD}0.weight", rng.choice(NAMES[4:8])]
            states = [reload(tensors(*keys)), model.state_dict()]
            pairs = [(state, NaiveDict(state, state is states[0])) for state in states]
            for _ in range(20):
                state, naive = rng.choice(pairs)
                name, value = rng.choice(NAMES), torch.rand(1)
                method, *args = rng.choices(
                    [
                        ("__setitem__", name, value),
                        ("pop", name, None),
                        ("setdefault", name, value),
                        ("clear",),
                    ],
                    [6, 4, 2, 0.3],
                )[0]
                self.assertIs(
                    getattr(state, method)(*args), getattr(naive, method)(*args)
                )
                rng.choice(READS)(rng.choice(states))
                self.assertListEqual(list(state), naive.keys(), f"seed {seed}")
                for name in NAMES:
                    self.assertIs(state.get(name), naive.get(name), f"seed {seed}")


if __name__ == "__main__":
    run_tests()
