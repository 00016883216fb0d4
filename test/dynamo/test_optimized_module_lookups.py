# Owner(s): ["module: dynamo"]

"""With clean keys, a name is found in either spelling."""

import argparse
import copy
import io
import operator
import os
import pickle
import subprocess
import sys
from collections import OrderedDict

import torch
from torch import nn
from torch.ao import quantization
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)
from torch.utils import _pytree as pytree


sys.path.append(os.path.dirname(os.path.abspath(__file__)))
from compiled_models import build, compiled, CompiledTestCase, saved, wrap
from mode_processes import runs_in, with_old_keys


OLD = "_orig_mod."


def reload(value, zipped=True):
    torch.save(value, file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def old_file(layout="root"):
    return reload(with_old_keys(saved, layout))


@runs_in("1")
@instantiate_parametrized_tests
class TestMatching(CompiledTestCase):
    @parametrize("source", ["root", "blocks"])
    @parametrize("target", ["eager", "root"])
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
        old = reload({f"{OLD}a": 1, f"{OLD}b": 2, f"{OLD}c": 3, 4: 4})
        self.assertEqual((old.get("a"), old.get("z", 0), old.get(5)), (1, 0, None))
        self.assertEqual(
            (old.setdefault("a", 9), old.pop("b"), old.pop("b", 0)), (1, 2, 0)
        )
        del old["c"]
        with self.assertRaises(KeyError):
            old.pop("c")
        self.assertEqual((len(old), list(reversed(old.keys()))), (2, [4, f"{OLD}a"]))
        with self.assertRaisesRegex(RuntimeError, '"a.w" could be'):
            reload({f"{OLD}a.w": 1, f"a.{OLD}w": 2})["a.w"]

    @parametrize("zipped", [True, False])
    def test_dicts_at_any_depth(self, zipped):
        build("root")
        state = {f"{OLD}w": 1}
        file = {"a": state, "b": (3, [state]), "c": argparse.Namespace(model=state)}
        file["self"] = file
        file = reload(file, zipped)
        self.assertEqual(file["a"]["w"], 1)
        self.assertTrue(file["a"] is file["b"][1][0] is file["c"].model)
        self.assertTrue(type(file) is dict and file["self"] is file)

    def test_observers(self):
        source, model = (nn.Sequential(nn.Sequential(nn.Linear(1, 1))) for _ in "ab")
        for module in (source, model):
            module.qconfig = quantization.default_qconfig
            quantization.prepare(module, inplace=True)
        source(torch.rand(3, 1))
        state = quantization.get_observer_state_dict(source)
        old = {f"0.{OLD}{key[2:]}": value for key, value in state.items()}
        quantization.load_observer_state_dict(wrap(model, "0"), old)
        self.assertEqual(quantization.get_observer_state_dict(model), state)

    def test_names_for_quantization(self):
        names = {f"{OLD}blocks.0.fc", f"{OLD}stem"}
        model = quantization.quantize_dynamic(build("root"), names)
        for layer in (model.blocks[0].fc, model.stem):
            self.assertIsInstance(layer, torch.ao.nn.quantized.dynamic.Linear)


@runs_in("1")
class TestCodeThatKnowsTheSegment(CompiledTestCase):
    def setUp(self):
        super().setUp()
        self.model, self.old = build("root", seed=1), old_file()

    def test_list_check_and_rename(self):
        for old in list(self.old):
            self.assertNotIn(new := old.removeprefix(OLD), self.old)
            self.old[new] = self.old.pop(old)
        self.assertEqual(list(self.old.items()), list(saved().items()))

    def test_copy_unless_there_and_delete(self):
        for remove in (operator.delitem, lambda state, key: state.pop(key)):
            state, expected = old_file(), list(saved().items())
            for new, _ in expected:
                if new not in state:
                    state[new] = state[OLD + new]
            for new, _ in expected:
                remove(state, OLD + new)
            self.assertEqual(list(state.items()), expected)

    def test_add_the_segment_to_a_models_dict(self):
        state = self.model.state_dict()
        for key in (keys := list(state)):
            if OLD + key not in state:
                state[OLD + key] = state[key]
            del state[key]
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
        self.assertEqual(result.split(), ["OrderedDict", "False", "False", "True"])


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


if __name__ == "__main__":
    run_tests()
