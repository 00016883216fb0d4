# Owner(s): ["oncall: distributed"]

"""Compiled models under DDP, FSDP1 and FSDP2. See Note [Keys of compiled modules]."""

import copy
import io
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.testing import assert_close
from torch.testing._internal.common_utils import (
    run_tests,
)


if not dist.is_available():
    print("Distributed not available, skipping tests", file=sys.stderr)
    sys.exit(0)

import torch.distributed.checkpoint as dcp
from torch.distributed._composable import replicate
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharded_optim import named_params_with_sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint.state_dict import (
    _patch_model_state_dict,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
    StateDictOptions,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    parallelize_module,
    RowwiseParallel,
)
from torch.nn.parallel import DistributedDataParallel as DDP


sys.path.append(str(Path(__file__).absolute().parent))
sys.path.append(str(Path(__file__).absolute().parents[2] / "dynamo"))
from compiled_runs import (
    batch,
    Block,
    build,
    check,
    check_to_plain_and_back,
    device,
    join_group,
    mesh,
    needs_own_api,
    Net,
    next_output,
    output,
    PAIRS,
    RanksTestCase,
    resume_fsdp1_run,
    resume_run,
    shard,
    start_run,
    state_dict_type,
    step,
    write_fsdp1_run,
    write_run,
)

from compiled_models import (
    compiled,
    no_warnings,
    with_own_child,
    wrap,
)
from mode_processes import runs_in, with_old_keys


def local_part(value):
    if isinstance(value, DTensor):
        return value.to_local()
    if hasattr(value, "local_shards"):
        return [piece.tensor for piece in value.local_shards()]
    return value


def check_same(actual, expected):
    check.assertEqual(list(actual), list(expected))
    for key, value in expected.items():
        assert_close(local_part(actual[key]), local_part(value), atol=0, rtol=0)


def check_transfers(wrapper, placement, save, load):
    """Compiled and eager save the same, and each loads what the other saved."""
    models = {c: build(wrapper, placement, 0, c) for c in (True, False)}
    check_same(save(models[True]), save(models[False]))
    for compile in (True, False):
        target = build(wrapper, placement, 1, compile)
        load(target, save(models[not compile]))
        assert_close(output(target), output(models[False]), atol=0, rtol=0)


def check_state_dict(wrapper, placement, kind):
    def save(model):
        with state_dict_type(model, kind):
            return model.state_dict()

    def load(model, state):
        with state_dict_type(model, kind):
            model.load_state_dict(state)

    check_transfers(wrapper, placement, save, load)


OPTIONS = {
    "plain": {},
    "full": {"full_state_dict": True},
    "broadcast": {"full_state_dict": True, "broadcast_from_rank0": True},
}


def check_model_state_dict(wrapper, placement, mode):
    def save(model):
        options = StateDictOptions(full_state_dict=mode != "plain")
        return get_model_state_dict(model, options=options)

    def load(model, state):
        state = {} if mode == "broadcast" and dist.get_rank() else state
        options = StateDictOptions(**OPTIONS[mode])
        check.assertEqual(set_model_state_dict(model, state, options=options), ([], []))

    check_transfers(wrapper, placement, save, load)


def check_directory(wrapper, placement, method, folder):
    def load(model, state):
        path = f"{folder}/{len(paths)}"
        paths.append(path)
        if method == "async_save":
            dcp.async_save(state, checkpoint_id=path).result()
        else:
            dcp.save(state, checkpoint_id=path)
        dcp.load(own := save(model), checkpoint_id=path)
        with state_dict_type(model, "sharded"):
            model.load_state_dict(own)

    def save(model):
        with state_dict_type(model, "sharded"):
            return model.state_dict()

    paths = []
    check_transfers(wrapper, placement, save, load)


def check_resume(wrapper, placement):
    names = []
    for saved_compiled in (True, False):
        first = start_run(wrapper, placement, 0, saved_compiled)
        step(*first)
        state, optim_state = get_state_dict(*first)
        groups = optim_state["param_groups"]
        names.append([sorted(optim_state["state"]), [g["params"] for g in groups]])
        second = start_run(wrapper, placement, 1, not saved_compiled)
        # An optimizer adopts the tensors that it loads, so give it its own.
        torch.save(optim_state, buffer := io.BytesIO())
        optim_state = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
        set_state_dict(*second, model_state_dict=state, optim_state_dict=optim_state)
        assert_close(next_output(*second), next_output(*first))
    check.assertEqual(*names)


def check_old_run(wrapper, placement, folder):
    expected = with_old_keys(write_run, wrapper, placement, folder)
    saved = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    check.assertIn("_orig_mod", str(list(saved)))
    for compile, partial in ((True, False), (False, True)):
        assert_close(resume_run(wrapper, placement, compile, partial, folder), expected)


def check_old_fsdp1_run(wrapper, placement):
    *old, expected = with_old_keys(write_fsdp1_run, wrapper, placement)
    check.assertIn("_orig_mod", str(list(old[1]["state"])))
    methods = ["to_load", "scatter"]
    if not needs_own_api(wrapper, placement):
        methods.append("set_state_dict")
    for compile in (True, False):
        for method in methods:
            state = copy.deepcopy(old)  # An optimizer adopts the tensors that it loads.
            actual = resume_fsdp1_run(wrapper, placement, compile, method, *state)
            assert_close(actual, expected)


def parallelize(model, how):
    """Find the modules as scripts do: by class, or by name."""
    if how == "fsdp1":
        policy = ModuleWrapPolicy({Block, nn.Linear})
        options = {"device_id": device(), "use_orig_params": True}
        return FSDP(model, auto_wrap_policy=policy, **options)
    if how == "fsdp2":
        for module in reversed(list(model.modules())):
            if isinstance(module, (nn.Linear, Block, Net)):
                fully_shard(module, mesh=mesh())
        return model
    first, second = (name for name, _ in model.named_modules() if name.endswith("fc"))
    plan = {
        first: ColwiseParallel(output_layouts=Replicate()),
        second: RowwiseParallel(input_layouts=Replicate()),
    }
    return parallelize_module(model, mesh(), plan)


@runs_in("1")
class TestCompiledCheckpoint(RanksTestCase):
    def test_against_the_eager_twin(self):
        for wrapper, placement in PAIRS:
            with self.case(wrapper, placement) as folder:
                for kind in ("full", "sharded"):
                    check_state_dict(wrapper, placement, kind)
                if wrapper == "fsdp1_flat" and not placement.endswith("_ac"):
                    check_state_dict(wrapper, placement, "local")
                check_model_state_dict(wrapper, placement, "plain")
                if not needs_own_api(wrapper, placement):
                    check_model_state_dict(wrapper, placement, "full")
                    check_model_state_dict(wrapper, placement, "broadcast")
                    check_resume(wrapper, placement)
                check_directory(wrapper, placement, "save", folder)
                # async_save cannot stage a ShardedTensor.
                staged = f"{wrapper}_mesh" if "fsdp1" in wrapper else wrapper
                check_directory(staged, placement, "async_save", f"{folder}_async")

    def test_old_runs_resume(self):
        with_old_keys(join_group, f"{self.file_name}.old", self.rank, self.world_size)
        for wrapper, placement in PAIRS:
            with self.case(wrapper, placement) as folder:
                check_old_run(wrapper, placement, folder)
                if wrapper.startswith("fsdp1"):
                    check_old_fsdp1_run(wrapper, placement)

    def test_fsdp2_finds_compiled_modules(self):
        self.check_found_and_wrapped_once("fsdp2")

    def test_wrappers_and_keys(self):
        self.check_found_and_wrapped_once("fsdp1")
        self.check_found_and_wrapped_once("tensor_parallel")
        self.check_state_in_attributes()
        self.check_rules_for_keys()
        for wrapper in ("ddp", "fsdp1", "fsdp2"):
            with self.case(wrapper, "to a plain model and back"):
                check_to_plain_and_back(wrapper)

    def check_found_and_wrapped_once(self, how):
        def run(before=(), after=()):
            torch.manual_seed(0)
            model = Net().to(device())
            for path in before:
                model = wrap(model, path)
            model = parallelize(model, how)
            for path in after:
                model = wrap(model, path)
            counters.clear()
            step(model, torch.optim.SGD(model.parameters(), lr=0.1))
            self.assertEqual(bool(counters["frames"]), bool(before or after))
            kinds = [(n, m.__class__.__name__) for n, m in model.named_modules()]
            types = [type(p).__name__ for p in model.parameters()]
            return kinds, types, output(model)

        blocks, leaf = ["blocks.0", "blocks.1"], ["blocks.0.fc"]
        with self.case(how, "twin"):
            twin = run()
        for before, after in (([""], []), (blocks, []), (leaf, []), (blocks, [""])):
            with self.case(how, *before, "then", *after):
                self.assertEqual(run(before, after), twin)

    def check_state_in_attributes(self):
        def make(seed, wrapper):
            torch.manual_seed(seed)
            return wrapper(Net().to(device()))

        with self.case("replicate"):
            model = replicate(make(0, compiled))
            model(batch()).sum().backward()
            model.set_requires_gradient_sync(False)
            model(batch() + self.rank).sum().backward()
            gradients = [None] * self.world_size
            dist.all_gather_object(gradients, model.head.weight.grad.sum().item())
            self.assertEqual(len(set(gradients)), self.world_size)

        with self.case("a pipeline stage"):
            model = make(0, lambda net: compiled(shard(net, "fsdp2")))
            group, _ = dist.new_subgroups(1)
            stage = PipelineStage(model, 0, 1, device(), group=group)
            schedule = ScheduleGPipe(stage, 2, lambda output, _: output.sum())
            schedule.step(batch(), target=batch())
            self.assertEqual(model.head.bias.grad.full_tensor().count_nonzero(), 2)

        with self.case("a ShardedTensor"):
            model = make(0, compiled)
            place = "cuda:0" if device().type == "cuda" else "cpu"
            spec = ChunkShardingSpec(0, [f"rank:0/{place}"])
            model.table = sharded_tensor.ones(spec, 2, 2)
            model._register_state_dict_hook(sharded_tensor.state_dict_hook)
            self.assertIn("table", model.state_dict())
            self.assertIn("table", dict(named_params_with_sharded_tensor(model)))

        with self.case("patched methods"):
            a, b = (build("fsdp1", "outside", seed) for seed in (0, 1))
            for model in (a, b):
                _patch_model_state_dict(model)
            b.load_state_dict(a.state_dict())
            assert_close(output(b), output(a))

    def check_rules_for_keys(self):
        with self.case("two spellings of a sharded tensor"):
            weight = shard(nn.Linear(2, 2).to(device()), "fsdp2").weight
            # Only one rank has both, so comparing them must not be a collective.
            state = {"w": weight, "_orig_mod.w": weight.detach()}
            if self.rank == 0:
                with no_warnings():
                    keys = nn.Identity().load_state_dict(state, False)
                self.assertEqual(keys.unexpected_keys, ["w"])

        with self.case("a replicated tensor and its plain value"), no_warnings():
            weight = torch.ones(2, device=device())
            state = {"w": DTensor.from_local(weight, mesh()), "_orig_mod.w": weight}
            keys = nn.Identity().load_state_dict(state, False)
            self.assertEqual(keys.unexpected_keys, ["w"])

        options = StateDictOptions(full_state_dict=True)
        for wrapper in ("ddp", "fsdp1", "fsdp2"):
            with self.case(wrapper):
                models = [compiled(with_own_child([], True).to(device())) for _ in "ab"]
                a, b = (
                    DDP(m) if wrapper == "ddp" else shard(m, wrapper) for m in models
                )
                state = get_model_state_dict(a, options=options)
                self.assertIn("outer._orig_mod.fc.weight", state)
                set_model_state_dict(b, dict(state), options=options)
                check_same(get_model_state_dict(b, options=options), state)


if __name__ == "__main__":
    run_tests()
