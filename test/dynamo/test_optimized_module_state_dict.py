# Owner(s): ["module: dynamo"]

import copy
import io
import os
import sys
import unittest
from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    IS_WINDOWS,
    parametrize,
    run_tests,
)


sys.path.append(os.path.dirname(os.path.abspath(__file__)))
from clean_keys_models import (
    build,
    CleanKeysTestCase,
    compiled,
    Net,
    output,
    saved,
    WRAPPED,
)
from clean_keys_processes import ranks


if dist.is_available():
    import clean_keys_parallel as parallel


@instantiate_parametrized_tests
class TestTwinRule(CleanKeysTestCase):
    def test_keys(self):
        model = compiled(nn.Sequential(compiled(nn.Linear(1, 1)), nn.BatchNorm1d(1)))
        state = model.state_dict()
        self.assertExpectedInline(
            " ".join(state),
            """0.weight 0.bias 1.weight 1.bias 1.running_mean 1.running_var 1.num_batches_tracked""",
        )
        self.assertExpectedInline(
            str(dict(state._metadata)),
            """{'': {'version': 1}, '0': {'version': 1}, '1': {'version': 2}}""",
        )

    @parametrize("layout", WRAPPED)
    def test_round_trip(self, layout):
        self.assertSameState(saved(layout), saved())
        for source, target in ((layout, "eager"), ("eager", layout), (layout, layout)):
            model = build(target, seed=1)
            self.assertEqual(model.load_state_dict(saved(source)), ([], []))
            self.assertHasWeightsOf(model, seed=0)

    @parametrize("layout", WRAPPED)
    def test_destination_prefix_and_keep_vars(self, layout):
        model, destination = build(layout), OrderedDict(step=1)
        state = model.state_dict(destination=destination, prefix="m.", keep_vars=True)
        twin = build().state_dict(destination=OrderedDict(step=1), prefix="m.")
        self.assertIs(state, destination)
        self.assertSameState(state, twin)
        self.assertIs(state["m.stem.bias"], model.stem.bias)
        with self.assertWarnsRegex(FutureWarning, "Positional args"):
            self.assertSameState(model.state_dict({"step": 1}, "m."), twin)

    @parametrize("layout", WRAPPED)
    def test_incompatible_keys(self, layout):
        state = saved()
        state["blocks.0.bogus"] = state.pop("blocks.0.fc.bias")
        model = build(layout, seed=1)
        self.assertEqual(
            model.load_state_dict(state, strict=False),
            (["blocks.0.fc.bias"], ["blocks.0.bogus"]),
        )
        self.assertEqual(model.stem.bias, state["stem.bias"])
        state["stem.bias"] = torch.ones(1)
        with self.assertRaises(RuntimeError) as caught:
            model.load_state_dict(state)
        self.assertExpectedInline(
            " ".join(str(caught.exception).split()),
            """Error(s) in loading state_dict for Net: Missing key(s) in state_dict: "blocks.0.fc.bias". Unexpected key(s) in state_dict: "blocks.0.bogus". size mismatch for stem.bias: copying a param with shape torch.Size([1]) from checkpoint, the shape in current model is torch.Size([4]).""",
        )
        with self.assertRaisesRegex(TypeError, "Expected state_dict to be dict-like"):
            model.load_state_dict("model.pt")

    @parametrize("layout", WRAPPED)
    def test_earlier_version_is_converted(self, layout):
        state, model = saved(), build(layout, seed=1)
        state._metadata["blocks.0.versioned"]["version"] = 2
        model.load_state_dict(state)
        for i, factor in enumerate((100, 1)):
            expected = state[f"blocks.{i}.versioned.scale"] * factor
            self.assertEqual(model.blocks[i].versioned.scale, expected)

    @parametrize("layout", WRAPPED)
    def test_assign_to_meta_copies_nothing(self, layout):
        state, model = saved(), build(layout, seed=1).to("meta")
        model.load_state_dict(state, assign=True)
        for key, value in model.state_dict().items():
            if isinstance(value, torch.Tensor):
                self.assertEqual(value.data_ptr(), state[key].data_ptr())

    @parametrize("layout", WRAPPED)
    def test_swap_tensors(self, layout):
        future, model = torch.__future__, build(layout, seed=1)
        setting = future.get_swap_module_params_on_conversion()
        self.addCleanup(future.set_swap_module_params_on_conversion, setting)
        future.set_swap_module_params_on_conversion(True)
        bias, state = model.stem.bias, saved()
        model.load_state_dict(state, assign=True)
        self.assertIs(model.stem.bias, bias)
        self.assertEqual(bias.data_ptr(), state["stem.bias"].data_ptr())
        self.assertHasWeightsOf(model, seed=0)

    @parametrize("layout", WRAPPED)
    def test_tied_weights_stay_tied(self, layout):
        state, model = saved(layout), build(layout, seed=1)
        self.assertTrue(state["head.weight"].is_set_to(state["stem.weight"]))
        model.load_state_dict(state)
        self.assertIs(model.head.weight, model.stem.weight)

    @parametrize("kind", ["lazy", "quantized", "parametrized", "scripted"])
    @parametrize("at_root", [True, False])
    def test_special_modules(self, kind, at_root):
        if kind == "scripted" and not hasattr(torch.jit, "script"):
            self.skipTest("needs torch.jit.script")

        def make(seed, wrapper):
            torch.manual_seed(seed)
            layer = nn.LazyLinear(4) if kind == "lazy" and seed else nn.Linear(4, 4)
            if kind == "quantized":
                layer.qconfig = torch.ao.quantization.default_dynamic_qconfig
                layer = torch.ao.nn.quantized.dynamic.Linear.from_float(layer)
            elif kind == "parametrized":
                layer = nn.utils.parametrizations.weight_norm(layer)
            elif kind == "scripted":
                layer = nn.Sequential(torch.jit.script(layer))
            return wrapper(layer) if at_root else nn.Sequential(wrapper(layer))

        twin, model = make(0, lambda module: module), make(1, compiled)
        model.load_state_dict(twin.state_dict())
        self.assertSameState(model.state_dict(), twin.state_dict())
        self.assertEqual(output(model), output(twin))

    @parametrize("layout", ["root", "blocks", "leaf"])
    def test_deep_copy_and_pickle(self, layout):
        torch.save(build(layout, seed=1), buffer := io.BytesIO())
        unpickled = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
        for model in (unpickled, copy.deepcopy(build(layout, seed=1))):
            self.assertSameState(model.state_dict(), saved(seed=1))
            model.load_state_dict(saved())
            self.assertHasWeightsOf(model, seed=0)

    def test_compiled_copy_of_a_wrapper(self):
        model = compiled(copy.deepcopy(build("root")))
        self.assertSameState(model.state_dict(), saved())

    def test_members_registered_on_a_wrapper(self):
        def make(seed, wrapper):
            torch.manual_seed(seed)
            model = wrapper(Net())
            model.register_buffer("count", torch.rand(1))
            model.register_parameter("gain", nn.Parameter(torch.rand(1)))
            model.add_module("head", nn.Linear(4, 2))
            return model

        model, twin = make(1, compiled), make(0, lambda module: module)
        model.load_state_dict(twin.state_dict())
        self.assertSameState(model.state_dict(), twin.state_dict())
        self.assertEqual(output(model), output(twin))

    def test_inner_module_can_be_replaced(self):
        model = nn.SyncBatchNorm.convert_sync_batchnorm(compiled(nn.BatchNorm1d(1)))
        self.assertIsInstance(model._orig_mod, nn.SyncBatchNorm)
        self.assertEqual(list(model.state_dict()), list(nn.BatchNorm1d(1).state_dict()))

    @parametrize("at_root", [True, False])
    def test_parameter_held_by_the_wrapper(self, at_root):
        def make():
            wrapper = compiled(nn.Linear(1, 1))
            wrapper._parameters["flat"] = nn.Parameter(torch.rand(1))
            return wrapper if at_root else nn.Sequential(wrapper)

        source, model, key = make(), make(), "flat" if at_root else "0.flat"
        state = source.state_dict()
        model.load_state_dict(state)
        self.assertEqual(
            dict(model.named_parameters()), dict(source.named_parameters())
        )
        del state[key]
        self.assertEqual(model.load_state_dict(state, strict=False), ([key], []))

    def test_loading_does_not_recompile(self):
        torch._dynamo.reset()
        counter, x = CompileCounter(), torch.ones(2, 4)
        model = torch.compile(nn.Sequential(nn.Linear(4, 4)), backend=counter)
        twin = nn.Sequential(nn.Linear(4, 4))
        model(x)
        model.load_state_dict(twin.state_dict())
        self.assertEqual(model(x), twin(x))
        self.assertEqual(counter.frame_count, 1)


@unittest.skipIf(IS_WINDOWS or not dist.is_available(), "needs two ranks")
@instantiate_parametrized_tests
class TestOnTwoRanks(CleanKeysTestCase):
    hw_classification = None

    @parametrize("backend", ["gloo", "nccl"])
    @parametrize("wrapper", ["ddp", "fsdp1", "fsdp1_flat", "fsdp2"])
    @parametrize("placement", ["outside", "inside"])
    def test_round_trip(self, backend, wrapper, placement):
        if backend == "nccl" and not (
            torch.cuda.is_available() and dist.is_nccl_available()
        ):
            self.skipTest("needs a GPU")
        ranks(backend).run(parallel.check_state_dict, wrapper, placement, "full")


if __name__ == "__main__":
    run_tests()
