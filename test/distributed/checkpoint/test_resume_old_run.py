# Owner(s): ["oncall: distributed"]

"""Old keys in dcp.load and the state_dict API, in one process."""

import copy
import sys
from collections import OrderedDict
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
)


if not dist.is_available():
    print("Distributed not available, skipping tests", file=sys.stderr)
    sys.exit(0)

import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    checkpoint_wrapper,
)
from torch.distributed.checkpoint import _version
from torch.distributed.checkpoint.state_dict import (
    _get_fqns,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    StateDictOptions,
)
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import OptimStateKeyType


sys.path.append(str(Path(__file__).absolute().parents[2] / "dynamo"))
from compiled_models import (
    build,
    compiled,
    CompiledTestCase,
    saved,
    saved_around_ddp,
    with_own_child,
    wrap,
    WRAPPED,
)
from mode_processes import runs_in, with_old_keys


def respell_optim_state(*args):
    return torch.nn._compiled.distributed.respell_optim_state(*args)


def write_model(layout, folder):
    dcp.save({"model": build(layout)}, checkpoint_id=folder)


def write_with_own_child(paths, folder):
    torch.manual_seed(0)
    dcp.save({"model": with_own_child(paths, clash=True)}, checkpoint_id=folder)


def write_as_2_3(state, folder):
    with mock.patch.object(_version, "_derived_version", "2_3"):
        dcp.save(state, checkpoint_id=folder)


def checkpointed(seed, compile=True):
    model = build("blocks" if compile else "eager", seed)
    return wrap(model, "blocks.0", checkpoint_wrapper)


def trained(seed, compile=True, named=False):
    model = checkpointed(seed, compile)
    model.head.weight = nn.Parameter(torch.rand(4, 4))  # Each has one name.
    parameters = model.named_parameters() if named else model.parameters()
    optimizer = torch.optim.Adam(parameters, lr=0.1 / (seed + 1))
    for parameter in model.parameters():
        parameter.grad = torch.rand_like(parameter)
    optimizer.step()
    return model, optimizer


def optimizer_state(flatten, named=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    return get_optimizer_state_dict(*trained(0, named=named), options=options)


@runs_in("1")
@instantiate_parametrized_tests
class TestStateDictApi(CompiledTestCase):
    def test_compiled_inside_activation_checkpointing(self):
        state, model = get_model_state_dict(checkpointed(0)), checkpointed(1)
        self.assertEqual(list(state), list(checkpointed(0, False).state_dict()))
        self.assertEqual(set_model_state_dict(model, state), ([], []))
        self.assertHasWeightsOf(model, seed=0)

    @parametrize("layout", WRAPPED)
    @parametrize("spelling", ["clean", "old"])
    def test_callers_dict_can_be_used_again(self, layout, spelling):
        state = saved() if spelling == "clean" else with_old_keys(saved, "blocks")
        before = copy.deepcopy(state)
        for model in (build(layout, seed=1), build(layout, seed=2), build(seed=3)):
            set_model_state_dict(model, state)
            self.assertSameState(state, before)
            self.assertHasWeightsOf(model, seed=0)

    def test_both_spellings(self):
        state = OrderedDict(get_model_state_dict(model := build("root", seed=1)))
        state._metadata = saved()._metadata
        state.update(with_old_keys(saved, "root"))
        with self.assertRaisesRegex(RuntimeError, "two spellings"):
            set_model_state_dict(build(seed=2), state)
        set_model_state_dict(model, state)
        self.assertHasWeightsOf(model, seed=0)

    def test_both_spellings_under_ddp(self):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        self.addCleanup(dist.destroy_process_group)
        model = nn.parallel.DistributedDataParallel(layer := nn.PReLU())
        state = {**get_model_state_dict(model), "_orig_mod.weight": torch.ones(1)}
        set_model_state_dict(model, state, options=StateDictOptions(strict=False))
        self.assertEqual(layer.weight, torch.ones(1))

    def test_get_fqns_takes_either_spelling(self):
        model = build("nested")
        for name in ("blocks.0.fc.bias", "_orig_mod.blocks.0._orig_mod.fc.bias"):
            self.assertEqual(_get_fqns(model, name), {"blocks.0.fc.bias"})
        own = "outer._orig_mod.fc.bias"
        self.assertEqual(_get_fqns(with_own_child(["outer"], clash=True), own), {own})

    @parametrize("flatten", [True, False])
    @parametrize("compile", [True, False])
    def test_optimizer_names_that_had_the_segment(self, flatten, compile):
        old = with_old_keys(optimizer_state, flatten)
        self.assertIn("_orig_mod", str(old))
        model, optimizer = trained(1, compile)
        options = StateDictOptions(flatten_optimizer_state_dict=flatten)
        set_optimizer_state_dict(model, optimizer, old, options=options)
        self.assertEqual(optimizer.state_dict(), trained(0)[1].state_dict())

    def test_own_child_of_a_compiled_module(self):
        source, model = with_own_child([], True), with_own_child(["outer"], True)
        set_model_state_dict(model, get_model_state_dict(source))
        self.assertSameState(model.state_dict(), source.state_dict())

    def test_flattened_optimizer_state_of_a_own_child(self):
        model, key = with_own_child([], True), "outer._orig_mod.fc.bias"
        flat = {f"state.{key}.step": 3}
        self.assertEqual(respell_optim_state(model, flat, [key]), flat)

    def test_optimizer_state_without_groups(self):
        # FSDP.optim_state_dict_to_load takes such a dict.
        old = {"state": {"_orig_mod.bias": {"step": 3}}}
        clean = respell_optim_state(nn.Linear(1, 1), old)
        self.assertEqual(clean, {"state": {"bias": {"step": 3}}})
        extra = {"state": {"_orig_mod.k": 1}}
        self.assertIs(respell_optim_state(nn.PReLU(), extra), extra)
        old["state"]["bias"] = {"step": 4}
        with self.assertRaisesRegex(RuntimeError, "another spelling"):
            respell_optim_state(nn.Linear(1, 1), old)

    def test_rekey_takes_old_names(self):
        model = compiled(nn.Linear(1, 1))
        groups = [{"params": ["_orig_mod.bias"]}, {"params": ["_orig_mod.weight"]}]
        old = {"state": {"_orig_mod.bias": {"step": 3}}, "param_groups": groups}
        self.assertEqual(
            FSDP.rekey_optim_state_dict(
                old,
                OptimStateKeyType.PARAM_ID,
                model,
                optim=torch.optim.SGD(model.parameters()),
            ),
            {
                "state": {1: {"step": 3}},
                "param_groups": [{"params": [1]}, {"params": [0]}],
            },
        )


@runs_in("1")
@instantiate_parametrized_tests
class TestLoadPlan(CompiledTestCase):
    def load(self, stored, wanted, **options):
        dcp.save(stored, checkpoint_id=self.folder)
        planner = dcp.DefaultLoadPlanner(**options)
        state = dict.fromkeys(wanted, "unset")
        dcp.load(state, checkpoint_id=self.folder, planner=planner)
        return state

    @parametrize("source", WRAPPED)
    @parametrize("target", ["eager", "root", "blocks"])
    def test_old_directory(self, source, target):
        with_old_keys(write_model, source, self.folder)
        model = build(target, seed=1)
        dcp.load({"model": model}, checkpoint_id=self.folder)
        self.assertHasWeightsOf(model, seed=0)

    def test_keys_that_are_asked_for_by_clean_name(self):
        with_old_keys(write_model, "root", self.folder)
        model = build("root", seed=1)
        state = _load_state_dict_from_keys("model.stem.bias", checkpoint_id=self.folder)
        self.assertEqual(len(state["model"]), 1)
        model.load_state_dict(state["model"], strict=False)
        self.assertEqual(model.stem.bias, build().stem.bias)

    def test_directory_of_compiled_ddp(self):
        old = with_old_keys(saved_around_ddp, "blocks")
        dcp.save({"model": old}, checkpoint_id=self.folder)
        dcp.load({"model": (model := build("root", seed=1))}, checkpoint_id=self.folder)
        self.assertHasWeightsOf(model, seed=0)

    def test_old_directory_without_flattening(self):
        dcp.save(with_old_keys(saved, "root"), checkpoint_id=self.folder)
        state = saved(seed=1)
        planner = dcp.DefaultLoadPlanner(False, False)
        dcp.load(state, checkpoint_id=self.folder, planner=planner)
        self.assertSameState(state, saved())

    def test_directory_from_before_nested_dicts_were_flattened(self):
        old = {
            "model": {"_orig_mod.w": torch.ones(1), "_orig_mod._extra_state": {"a": 1}}
        }
        with_old_keys(write_as_2_3, old, self.folder)
        state = {"model": {"w": torch.zeros(1), "_extra_state": {"a": 0}}}
        dcp.load(state, checkpoint_id=self.folder)
        self.assertEqual(state["model"], {"w": torch.ones(1), "_extra_state": {"a": 1}})

    @parametrize("path", ["", "outer", "outer._orig_mod"])
    def test_own_child_named_orig_mod(self, path):
        with_old_keys(write_with_own_child, [path], self.folder)
        torch.manual_seed(0)
        expected, model = (with_own_child([], clash=True) for _ in range(2))
        dcp.load({"model": model}, checkpoint_id=self.folder)
        self.assertSameState(model.state_dict(), expected.state_dict())

    def test_exact_key_wins(self):
        stored = {"a": 1, "_orig_mod.a": 2, "_orig_mod.b": 3}
        self.assertEqual(self.load(stored, ["a", "b"]), {"a": 1, "b": 3})

    def test_absent_key_is_still_absent(self):
        stored = {"my_orig_mod.a": 1, "_orig_mod.b": 2, "c": 3}
        wanted = ["mya", "b", "_orig_mod.c"]
        self.assertEqual(
            self.load(stored, wanted, allow_partial_load=True),
            {"mya": "unset", "b": 2, "_orig_mod.c": "unset"},
        )
        with self.assertRaisesRegex(dcp.CheckpointException, "Missing key.*: mya"):
            self.load(stored, ["b", "mya"])

    def test_partial_load_takes_no_key_of_another_module(self):
        for stored, wanted in (
            ({"_orig_mod.module.w": 1}, {"module.w": 1, "w": "unset"}),
            ({"_orig_mod.module.w": 1, "_orig_mod.v": 2}, {"w": "unset", "v": 2}),
            ({"_orig_mod.a.w": 1}, {"a._orig_mod.w": "unset"}),
            ({"a._orig_mod.w": 1}, {"a._orig_mod.w": 1, "a.w": "unset"}),
        ):
            self.assertEqual(self.load(stored, wanted, allow_partial_load=True), wanted)

    def test_nested_extra_state(self):
        stored = {"_orig_mod._extra_state": {"a": [{"b": 1}]}, "w": 2}
        dcp.save(stored, checkpoint_id=self.folder)
        state = {"_extra_state": {"a": [{"b": 0}]}, "w": 0}
        dcp.load(state, checkpoint_id=self.folder)
        self.assertEqual(state, {"_extra_state": {"a": [{"b": 1}]}, "w": 2})

    def test_two_old_spellings(self):
        stored = {"_orig_mod.a.w": 1, "a._orig_mod.w": 2}
        with self.assertRaisesRegex(dcp.CheckpointException, "Cannot tell which"):
            self.load(stored, ["a.w"], allow_partial_load=True)

    def test_old_keys_asked_for_by_name(self):
        stored = {"_orig_mod.a": 1, "_orig_mod._orig_mod.a": 2}
        self.assertEqual(self.load(stored, stored), stored)


if __name__ == "__main__":
    run_tests()
