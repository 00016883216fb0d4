# Owner(s): ["oncall: distributed"]

"""Compiled models under DDP, FSDP1 and FSDP2. See Note [Clean keys]."""

import contextlib
import copy
import functools
import io
import itertools
import multiprocessing
import os
import pickle
import shutil
import sys
import unittest
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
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
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
    StateDictOptions,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullOptimStateDictConfig, fully_shard, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    parallelize_module,
    RowwiseParallel,
)
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing._internal.common_distributed import MultiProcessTestCase


sys.path.append(str(Path(__file__).absolute().parents[2] / "dynamo"))
from clean_keys_models import (
    as_pickle,
    compiled,
    ExtraState,
    no_warnings,
    with_own_child,
    wrap,
)


WRAPPERS = ["ddp", "fsdp1", "fsdp1_flat", "fsdp2"]
PLACEMENTS = ["outside", "inside", "blocks", "around_ac", "inside_ac"]
check = unittest.TestCase()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.extra = ExtraState()
        self.register_buffer("offset", torch.randn(4))

    def forward(self, x):
        return self.extra(self.fc(x)).tanh() + self.offset


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.blocks(x))


def device():
    if dist.is_initialized() and dist.get_backend() == "nccl":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


@functools.cache
def mesh():
    return init_device_mesh(device().type, (dist.get_world_size(),))


def shard(module, wrapper):
    """A name ending in _mesh gives FSDP1 DTensors in place of ShardedTensors."""
    if wrapper == "fsdp2":
        fully_shard(module, mesh=mesh())
    elif wrapper.startswith("fsdp1"):
        return FSDP(
            module,
            device_id=device(),
            device_mesh=mesh() if wrapper.endswith("_mesh") else None,
            use_orig_params="flat" not in wrapper,
        )
    return module


def build(wrapper, placement, seed, compile=True):
    """With ``compile=False``, the eager twin. The first block is sharded on its own."""

    def compile_if(module, *placements):
        if not compile or placement not in placements:
            return module
        return compiled(module)

    torch.manual_seed(seed)
    model = Net().to(device())
    for i, block in enumerate(model.blocks):
        block = compile_if(block, "blocks", "inside_ac")
        if placement.endswith("_ac"):
            block = compile_if(checkpoint_wrapper(block), "around_ac")
        model.blocks[i] = block
    model.blocks[0] = shard(model.blocks[0], wrapper)
    model = compile_if(model, "inside")
    model = DDP(model) if wrapper == "ddp" else shard(model, wrapper)
    return compile_if(model, "outside")


def batch():
    return torch.arange(8.0, device=device()).reshape(2, 4) / 8


def output(model):
    """Depends on every value in the model, and not on the code under test."""
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        result = model(batch())
    for module in model.modules():
        if isinstance(module, torch.distributed.fsdp.FSDPModule):
            module.reshard()
    return result


def step(model, optimizer):
    # Dynamo does not support FSDP1's flat parameters.
    is_flat = any(not unit._use_orig_params for unit in FSDP.fsdp_modules(model))
    with torch.compiler.set_stance("force_eager" if is_flat else "default"):
        model(batch() + dist.get_rank()).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def state_dict_type(model, kind):
    if not FSDP.fsdp_modules(model):
        return contextlib.nullcontext()
    return FSDP.state_dict_type(model, StateDictType[f"{kind.upper()}_STATE_DICT"])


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


def start_run(wrapper, placement, seed, compile):
    """The learning rate is part of what a checkpoint has to restore."""
    model = build(wrapper, placement, seed, compile)
    return model, torch.optim.Adam(model.parameters(), lr=0.1 / (seed + 1))


def next_output(model, optimizer):
    step(model, optimizer)
    return output(model)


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


def training_state(model, optimizer):
    """What a script saves that uses each wrapper's own state_dict methods."""
    with state_dict_type(model, "sharded"):
        if FSDP.fsdp_modules(model):
            optim_state = FSDP.optim_state_dict(model, optimizer)
        else:
            optim_state = get_optimizer_state_dict(model, optimizer)
        return {"model": model.state_dict(), "optim": optim_state}


def write_run(wrapper, placement, folder):
    run = start_run(wrapper, placement, 0, True)
    step(*run)
    dcp.save(training_state(*run), checkpoint_id=folder)
    return output(run[0]), next_output(*run)


def resume_run(wrapper, placement, compile, partial, folder):
    model, optimizer = start_run(wrapper, placement, 1, compile)
    step(model, optimizer)
    state = training_state(model, optimizer)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=partial)
    dcp.load(state, checkpoint_id=folder, planner=planner)
    with state_dict_type(model, "sharded"):
        model.load_state_dict(state["model"])
        if FSDP.fsdp_modules(model):
            flat = FSDP.optim_state_dict_to_load(model, optimizer, state["optim"])
            optimizer.load_state_dict(flat)
        else:
            set_optimizer_state_dict(model, optimizer, state["optim"])
    return output(model), next_output(model, optimizer)


def write_fsdp1_run(wrapper, placement):
    model, optimizer = start_run(wrapper, placement, 0, True)
    step(model, optimizer)
    # On the CPU, offloading makes Adam's two moments share memory.
    config = FullOptimStateDictConfig(offload_to_cpu=False)
    with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, None, config):
        state = copy.deepcopy(
            (model.state_dict(), FSDP.optim_state_dict(model, optimizer))
        )
    return *state, next_output(model, optimizer)


def resume_fsdp1_run(wrapper, placement, compile, method, state, optim_state):
    model, optimizer = start_run(wrapper, placement, 1, compile)
    before = list(optim_state["state"]), copy.deepcopy(optim_state["param_groups"])
    if method == "set_state_dict":
        options = StateDictOptions(full_state_dict=True)
        set_model_state_dict(model, state, options=options)
        set_optimizer_state_dict(model, optimizer, optim_state, options=options)
    else:
        model.load_state_dict(state)
        if method == "scatter":
            full = None if dist.get_rank() else optim_state
            flat = FSDP.scatter_full_optim_state_dict(full, model, optim=optimizer)
        else:
            flat = FSDP.optim_state_dict_to_load(model, optimizer, optim_state)
        optimizer.load_state_dict(flat)
    check.assertEqual((list(optim_state["state"]), optim_state["param_groups"]), before)
    return next_output(model, optimizer)


def needs_own_api(wrapper, placement):
    """Here get_state_dict's names are wrong even when nothing is compiled."""
    return wrapper == "fsdp1_flat" and placement.endswith("_ac")


def check_old_run(wrapper, placement, folder, on_old_torch):
    expected = on_old_torch(write_run, wrapper, placement, folder)
    saved = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    check.assertIn("_orig_mod", str(list(saved)))
    for compile, partial in ((True, False), (False, True)):
        assert_close(resume_run(wrapper, placement, compile, partial, folder), expected)


def check_old_fsdp1_run(wrapper, placement, on_old_torch):
    *old, expected = on_old_torch(write_fsdp1_run, wrapper, placement)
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


def join_group(store, rank, size):
    kind = "cuda" if torch.cuda.is_available() else "cpu"
    if kind == "cuda":
        torch.cuda.set_device(rank)
    backend = dist.Backend.default_device_backend_map[kind]
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)


@instantiate_parametrized_tests
class TestCompiledCheckpoint(MultiProcessTestCase):
    """Ranks are slow to start, so each test goes through many cases."""

    @property
    def world_size(self):
        return min(2, torch.cuda.device_count()) if torch.cuda.is_available() else 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def tearDown(self):
        super().tearDown()
        shutil.rmtree(f"{self.file_name}.d", ignore_errors=True)

    @contextlib.contextmanager
    def case(self, *names):
        """Name the case if it fails, and yield a folder that all ranks agree on."""
        if not dist.is_initialized():
            join_group(self.file_name, self.rank, self.world_size)
        torch._dynamo.reset()
        try:
            yield f"{self.file_name}.d/{'_'.join(names)}"
        except BaseException as error:  # CheckpointException is not an Exception.
            raise AssertionError(f"Failed for {names}") from error

    @parametrize("wrapper", WRAPPERS)
    def test_against_the_eager_twin(self, wrapper):
        for placement in PLACEMENTS:
            with self.case(placement) as folder:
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

    @parametrize("family", ["ddp", "fsdp1", "fsdp2"])
    def test_old_runs_resume(self, family):
        def on_old_torch(function, *args):
            return pickle.loads(pool.submit(as_pickle, function, *args).result())

        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, context) as pool:
            with mock.patch.dict(os.environ, TORCH_COMPILE_CLEAN_KEYS="0"):
                store = f"{self.file_name}.old"
                on_old_torch(join_group, store, self.rank, self.world_size)
            wrappers = [name for name in WRAPPERS if name.startswith(family)]
            for wrapper, placement in itertools.product(wrappers, PLACEMENTS):
                with self.case(wrapper, placement) as folder:
                    check_old_run(wrapper, placement, folder, on_old_torch)
                    if family == "fsdp1":
                        check_old_fsdp1_run(wrapper, placement, on_old_torch)

    @parametrize("how", ["fsdp1", "fsdp2", "tensor_parallel"])
    def test_compiled_modules_are_found_and_wrapped_once(self, how):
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
        with self.case("twin"):
            twin = run()
        for before, after in (([""], []), (blocks, []), (leaf, []), (blocks, [""])):
            with self.case(*before, "then", *after):
                self.assertEqual(run(before, after), twin)

    def test_rules_for_keys(self):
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
