# Owner(s): ["module: dynamo"]

"""Code that goes by a module's exact class treats a proxy as its module."""

import torch
from torch import nn
from torch.ao import quantization
from torch.ao.ns import _numeric_suite
from torch.ao.pruning import WeightNormSparsifier
from torch.ao.quantization import _equalize, DeQuantStub, QuantStub
from torch.nn._compiled.proxy import ModuleProxy
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)


X = torch.arange(16.0).reshape(1, 1, 4, 4) / 16


class Proxy(ModuleProxy):
    """A wrapper that compiles nothing."""

    _opt_mod_attributes = {"_orig_mod", "dynamo_ctx"}

    def __init__(self, module, dynamo_ctx=lambda function: function):
        super().__init__()
        self._orig_mod, self.dynamo_ctx = module, dynamo_ctx

    def __getattr__(self, name):
        return getattr(self._orig_mod, name)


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


CHANGES = [dynamic, fused, static, aware, sparse, equalized, shadowed, parametrized]


@instantiate_parametrized_tests
class TestModuleProxy(TestCase):
    @parametrize("change", CHANGES, lambda change: change.__name__)
    def test_result_is_the_twins(self, change):
        model, twin = change(net(Proxy)), change(net(lambda module: module))
        self.assertEqual(
            *(
                [(n, m.__class__.__name__) for n, m in r.named_modules()]
                for r in (model, twin)
            )
        )
        self.assertEqual(model(X), twin(X))

    def test_proxy_has_its_modules_state(self):
        proxy, calls = Proxy(layer := nn.Linear(4, 4)), []
        proxy.register_forward_hook(lambda module, *args: calls.append(type(module)))
        self.assertEqual((proxy(X), calls), (layer(X), [nn.Linear] * 2))
        self.assertTrue(vars(proxy) is vars(layer) and proxy == layer)
        self.assertIs(proxy.double(), proxy)
        self.assertEqual(list(proxy.state_dict()), ["weight", "bias"])


if __name__ == "__main__":
    run_tests()
