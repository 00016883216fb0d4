# Owner(s): ["oncall: distributed"]

"""Distributed checkpoints load in either spelling. See Note [Keys of compiled modules]."""

import copy
import functools
import itertools
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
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
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
    StateDictOptions,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import (
    OptimStateKeyType,
)


sys.path.append(str(Path(__file__).absolute().parent))
sys.path.append(str(Path(__file__).absolute().parents[2] / "dynamo"))
from compiled_runs import (
    build,
    check,
    check_to_plain_and_back,
    needs_own_api,
    output,
    PAIRS,
    RanksTestCase,
    resume_fsdp1_run,
    resume_run,
    start_run,
    state_dict_type,
    write_fsdp1_run,
    write_run,
)

from compiled_models import build as build_plain
from compiled_models import (
    compiled,
    CompiledTestCase,
    saved,
    saved_around_ddp,
    with_own_child,
    wrap,
)
from mode_processes import runs_in


def check_directory(wrapper, placement, folder, compile):
    """A run with the other spelling resumes from what this one wrote."""
    expected = write_run(wrapper, placement, folder, compile)
    saved = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    check.assertEqual("_orig_mod" in str(list(saved)), compile)
    assert_close(resume_run(wrapper, placement, not compile, True, folder), expected)


def check_fsdp1_functions(wrapper, placement, compile):
    *saved, expected = write_fsdp1_run(wrapper, placement, compile)
    methods = ["to_load", "scatter"]
    if not needs_own_api(wrapper, placement):
        methods.append("set_state_dict")
    for method in methods:
        state = copy.deepcopy(saved)  # An optimizer adopts the tensors that it loads.
        actual = resume_fsdp1_run(wrapper, placement, not compile, method, *state)
        assert_close(actual, expected)


def check_sharded_state_dict(wrapper, placement, compile, kind="sharded"):
    source = build(wrapper, placement, 0, compile)
    target = build(wrapper, placement, 1, not compile)
    with state_dict_type(source, kind), state_dict_type(target, kind):
        target.load_state_dict(source.state_dict())
    assert_close(output(target), output(source))


def check_state_of_no_parameter():
    _, optim_state, _ = write_fsdp1_run("fsdp1", "outside", compile=False)
    extras = {"k": 1, "_orig_mod.j": 2, "head": 3}
    optim_state["state"].update(extras)
    run = start_run("fsdp1", "outside", 1, compile=True)
    state = FSDP.optim_state_dict_to_load(*run, optim_state)["state"]
    check.assertEqual({k: v for k, v in state.items() if isinstance(k, str)}, extras)


def check_flat_parameter_around_checkpointing():
    source = build("fsdp1_flat", "around_ac", 0, compile=False)
    model = build("fsdp1_flat", "around_ac", 1, compile=True)
    check.assertEqual(
        set_model_state_dict(model, get_model_state_dict(source)), ([], [])
    )
    assert_close(output(model), output(source))


@runs_in("load")
class TestOnRanks(RanksTestCase):
    def test_runs_resume(self):
        for wrapper, placement in PAIRS:
            for compile in (True, False):
                with self.case(wrapper, placement, str(compile)) as folder:
                    with torch.compiler.set_stance("force_eager"):
                        check_directory(wrapper, placement, folder, compile)
                        check_sharded_state_dict(wrapper, placement, compile)
                        if wrapper.startswith("fsdp1"):
                            check_fsdp1_functions(wrapper, placement, compile)
        for compile in (True, False):
            with self.case("local", str(compile)):
                check_sharded_state_dict("fsdp1_flat", "outside", compile, "local")
        with self.case("flat parameter around checkpointing"):
            check_flat_parameter_around_checkpointing()
        with self.case("state of no parameter"):
            check_state_of_no_parameter()
        for wrapper in ("ddp", "fsdp1", "fsdp2"):
            with self.case(wrapper, "to a plain model and back"):
                check_to_plain_and_back(wrapper)


def trained(seed, layout):
    """Under activation checkpointing, even get_state_dict keeps the segment."""
    model = wrap(build_plain(layout, seed), "blocks.0", checkpoint_wrapper)
    model.head.weight = nn.Parameter(torch.rand(4, 4))  # Each has one name.
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1 / (seed + 1))
    for parameter in model.parameters():
        parameter.grad = torch.rand_like(parameter)
    optimizer.step()
    return model, optimizer


@runs_in("load")
@instantiate_parametrized_tests
class TestInOneProcess(CompiledTestCase):
    @parametrize("source", ["eager", "root", "blocks"])
    @parametrize("target", ["eager", "root", "blocks"])
    def test_directory(self, source, target):
        for i, state in enumerate((saved(source), saved_around_ddp(source))):
            dcp.save({"model": state}, checkpoint_id=f"{self.folder}/{i}")
            model = build_plain(target, seed=1)
            dcp.load({"model": model}, checkpoint_id=f"{self.folder}/{i}")
            self.assertHasWeightsOf(model, seed=0)

    @parametrize("source", ["eager", "root", "blocks"])
    @parametrize("target", ["eager", "root", "blocks"])
    def test_set_state_dict(self, source, target):
        for flatten in (True, False):
            first, second = trained(0, source), trained(1, target)
            options = StateDictOptions(flatten_optimizer_state_dict=flatten)
            set_state_dict(
                *second,
                model_state_dict=first[0].state_dict(),
                optim_state_dict=get_optimizer_state_dict(*first, options=options),
                options=options,
            )
            self.assertEqual(*(list(run[0].parameters()) for run in (first, second)))
            self.assertEqual(second[1].state_dict(), first[1].state_dict())

    def test_expected_spelling_wins_in_set_model_state_dict(self):
        model, state = build_plain(seed=2), {**saved(), **saved("root", seed=1)}
        keys = set_model_state_dict(
            model, state, options=StateDictOptions(strict=False)
        )
        self.assertEqual(keys.unexpected_keys, list(saved("root")))
        self.assertEqual(model.stem.bias, saved()["stem.bias"])

    def test_child_named_module_is_not_taken_for_ddp(self):
        def make(*names):
            return nn.ModuleDict({name: nn.Linear(1, 1) for name in names})

        source = compiled(nn.ModuleDict({"module": make("fc"), **make("head")}))
        dcp.save({"model": source.state_dict()}, checkpoint_id=self.folder)
        model = make("fc", "head")
        before, state = copy.deepcopy(model.fc.weight), {"model": model.state_dict()}
        with self.assertRaisesRegex(dcp.CheckpointException, "Missing key.*model.fc"):
            dcp.load(state, checkpoint_id=self.folder)
        planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
        dcp.load(state, checkpoint_id=self.folder, planner=planner)
        self.assertEqual(model.fc.weight, before)
        self.assertEqual(model.head.weight, source.head.weight)

    def test_exact_name_of_optimizer_state_is_not_passed_over(self):
        for names in (["weight", "_orig_mod.weight"], ["_orig_mod.weight", "weight"]):
            optimizer = torch.optim.SGD((model := nn.PReLU()).parameters(), momentum=1)
            state = {n: {"momentum_buffer": torch.tensor([len(n)])} for n in names}
            groups = get_optimizer_state_dict(model, optimizer)["param_groups"]
            set_optimizer_state_dict(
                model, optimizer, {"state": state, "param_groups": groups}
            )
            self.assertEqual(optimizer.state[model.weight]["momentum_buffer"].item(), 6)

    def test_rekey(self):
        model, name = compiled(nn.PReLU()), "weight"
        state = {"state": {name: {"step": 3}}, "param_groups": [{"params": [name]}]}
        optimizer = torch.optim.SGD(model.parameters())
        self.assertEqual(
            FSDP.rekey_optim_state_dict(
                state, OptimStateKeyType.PARAM_ID, model, optim=optimizer
            ),
            {"state": {0: {"step": 3}}, "param_groups": [{"params": [0]}]},
        )

    def test_directory_with_a_child_named_orig_mod(self):
        layouts = [[], ["outer"], ["outer.fc"], ["outer._orig_mod", ""]]
        for i, paths in enumerate(layouts):
            source = with_own_child(paths, clash=True)
            dcp.save(source.state_dict(), checkpoint_id=f"{self.folder}/{i}")
            for target in layouts:
                state = with_own_child(target, clash=True).state_dict()
                # One key may name different tensors in two layouts. It is read as it is.
                pairs = zip(state, source.state_dict())
                if any(key != saved and saved in state for key, saved in pairs):
                    with self.assertRaisesRegex(dcp.CheckpointException, "Missing key"):
                        dcp.load(state, checkpoint_id=f"{self.folder}/{i}")
                    continue
                dcp.load(state, checkpoint_id=f"{self.folder}/{i}")
                self.assertEqual(list(state.values()), list(source.parameters()))

    def test_exact_key_is_read_beside_other_spellings(self):
        names = ["a.w", "a._orig_mod.w", "_orig_mod.a.w", "_orig_mod.a._orig_mod.w"]
        planner = functools.partial(dcp.DefaultLoadPlanner, allow_partial_load=True)
        for i, stored in enumerate(itertools.combinations(names, 2)):
            dcp.save({n: n for n in stored}, checkpoint_id=f"{self.folder}/{i}")
            for exact, other in itertools.product(stored, names):
                state = dict.fromkeys([exact, other])
                dcp.load(state, checkpoint_id=f"{self.folder}/{i}", planner=planner())
                self.assertEqual(state[exact], exact)

    def test_directory_from_before_nested_dicts_were_flattened(self):
        with mock.patch.object(_version, "_derived_version", "2_3"):
            dcp.save({"extra": {"a": [{"b": 1}]}, "w": 2}, checkpoint_id=self.folder)
        state = {"_orig_mod.extra": {"a": [{"b": 0}]}, "w": 0}
        dcp.load(state, checkpoint_id=self.folder)
        self.assertEqual(state, {"_orig_mod.extra": {"a": [{"b": 1}]}, "w": 2})


if __name__ == "__main__":
    run_tests()
