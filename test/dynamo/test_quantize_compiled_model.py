# Owner(s): ["module: dynamo"]

"""Quantization, fusion and sparsifiers treat a compiled layer as its module."""

import copy
import os
import pickle
import sys

import torch
from torch import nn
from torch.ao import quantization
from torch.ao.ns import _numeric_suite
from torch.ao.pruning import WeightNormSparsifier
from torch.ao.pruning._experimental.data_sparsifier import quantization_utils
from torch.ao.quantization import _correct_bias, _equalize, DeQuantStub, QuantStub
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


sys.path.append(os.path.dirname(os.path.abspath(__file__)))
from compiled_models import build, compiled, CompiledTestCase, output, Recorder, wrap
from mode_processes import runs_in


OLD = "_orig_mod."
X = torch.arange(16.0).reshape(1, 1, 4, 4) / 16


def net(wrapper):
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1), nn.ReLU(), nn.Linear(4, 4)]
    layers = [QuantStub(), *layers, nn.Sigmoid(), nn.Linear(4, 4), DeQuantStub()]
    return nn.Sequential(*map(wrapper, layers)).eval()


def dynamic(model):
    return quantization.quantize_dynamic(model, {nn.Linear})


def fused(model):
    return quantization.fuse_modules(model, [["1", "2", "3"]])


def static(model):
    model.qconfig = quantization.default_qconfig
    (model := quantization.prepare(model))(X)
    return quantization.convert(model)


def aware(model):
    model.qconfig = quantization.default_qat_qconfig
    model = quantization.fuse_modules_qat(model.train(), [["1", "2", "3"]])
    return quantization.prepare_qat(model)


def sparse(model):
    (sparsifier := WeightNormSparsifier()).prepare(model, None)
    sparsifier.step()
    return model


def equalized(model):
    return _equalize.equalize(model, [["4", "6"]])


def shadowed(model):
    _numeric_suite.prepare_model_with_stubs(
        model, result := dynamic(model), {nn.Linear}, _numeric_suite.ShadowLogger
    )
    return result


def parametrized(model):
    nn.utils.parametrizations.weight_norm(model[4])
    return sparse(model)


CHANGES = [
    dynamic,
    fused,
    static,
    aware,
    sparse,
    equalized,
    shadowed,
    parametrized,
]


def kinds(model):
    return [(name, m.__class__.__name__) for name, m in model.named_modules()]


@runs_in("1")
@instantiate_parametrized_tests
class TestQuantization(CompiledTestCase):
    @parametrize("change", CHANGES, lambda change: change.__name__)
    def test_result_is_the_twins(self, change):
        with torch.compiler.set_stance("force_eager"):
            model, twin = change(net(compiled)), change(net(lambda module: module))
            self.assertEqual(kinds(model), kinds(twin))
            self.assertEqual(model(X), twin(X), atol=0, rtol=0)

    def test_bias_correction(self):
        def corrected_bias(wrapper):
            model = net(lambda module: module)
            result = static(copy.deepcopy(model))
            result[4] = wrapper(layer := result[4])
            before = layer.bias().clone()
            with torch.compiler.set_stance("force_eager"):
                _correct_bias.bias_correction(
                    model, result, [(X, None)], neval_batches=1
                )
            self.assertFalse(layer.bias().equal(before))
            return layer.bias()

        self.assertEqual(
            corrected_bias(compiled), corrected_bias(lambda module: module)
        )

    def test_class_that_is_not_to_be_traced(self):
        model = nn.Sequential(compiled(nn.Tanh()))
        model.qconfig = quantization.default_qconfig
        options = {"non_traceable_module_class": [nn.Tanh]}
        quantization.propagate_qconfig_(model, prepare_custom_config_dict=options)
        self.assertFalse(hasattr(model[0], "qconfig"))

    def test_data_sparsifier_finds_a_compiled_embedding(self):
        model = nn.Sequential(compiled(nn.Embedding(2, 2)))
        found = quantization_utils._fetch_all_embeddings(model)
        self.assertEqual([name for name, _ in found], ["0"])

    @parametrize(
        "paths", [[""], ["blocks.0", "blocks.1"]], lambda paths: str(len(paths))
    )
    def test_parent_of_a_quantized_layer_stays_compiled(self, paths):
        def quantize(model):
            names = {name for name, _ in model.named_modules() if name.endswith("fc")}
            return quantization.quantize_dynamic(model, names)

        model, backend = build(), Recorder()
        for path in paths:
            model = wrap(model, path, lambda m: torch.compile(m, backend=backend))
        model, twin = quantize(model), quantize(build())
        self.assertEqual(kinds(model), kinds(twin))
        self.assertEqual(model(X[0, 0]), twin(X[0, 0]))
        self.assertGreater(backend.runs, 0)

    def test_compiled_layer_is_found_by_its_class(self):
        models = build("leaf"), build()
        model, twin = (quantization.quantize_dynamic(m, {nn.Linear}) for m in models)
        self.assertIs(type(model.stem), type(twin.stem))
        self.assertEqual(output(model), output(twin))

    def test_observers_survive_a_pickle(self):
        models = net(compiled), net(lambda module: module)
        for model in models:
            model.qconfig = quantization.default_qconfig
            quantization.prepare(model, inplace=True)
            for module in model.modules():
                vars(module).pop("qconfig", None)  # It holds local functions.
        model, twin = (pickle.loads(pickle.dumps(model)) for model in models)
        self.assertEqual((model(X), model.state_dict()), (twin(X), twin.state_dict()))
        self.assertTrue(model[4].activation_post_process.max_val.isfinite())

    def test_old_state_of_observers(self):
        source, model = (nn.Sequential(nn.Sequential(nn.Linear(1, 1))) for _ in "ab")
        for module in (source, model):
            module.qconfig = quantization.default_qconfig
            quantization.prepare(module, inplace=True)
        source(torch.rand(3, 1))
        state = quantization.get_observer_state_dict(source)
        old = {f"0.{OLD}{key[2:]}": value for key, value in state.items()}
        quantization.load_observer_state_dict(wrap(model, "0"), old)
        self.assertEqual(quantization.get_observer_state_dict(model), state)

    def test_old_names_of_layers(self):
        names = {f"{OLD}blocks.0.fc", f"{OLD}stem"}
        model = quantization.quantize_dynamic(build("root"), names)
        for layer in (model.blocks[0].fc, model.stem):
            self.assertIsInstance(layer, torch.ao.nn.quantized.dynamic.Linear)


if __name__ == "__main__":
    run_tests()
