"""Training runs under DDP, FSDP1 and FSDP2, for the tests of Note [Keys of compiled modules]."""

import contextlib
import copy
import functools
import itertools
import shutil
import sys
import unittest
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    checkpoint_wrapper,
)
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    StateDictOptions,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullOptimStateDictConfig, fully_shard, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close
from torch.testing._internal.common_distributed import MultiProcessTestCase
from torch.testing._internal.common_utils import TEST_WITH_SLOW


sys.path.append(str(Path(__file__).absolute().parents[2] / "dynamo"))
from compiled_models import (
    compiled,
    ExtraState,
)


WRAPPERS = ["ddp", "fsdp1", "fsdp1_flat", "fsdp2"]
PLACEMENTS = ["outside", "inside", "blocks", "around_ac", "inside_ac"]
# Each wrapper twice, and each placement at least once.
PAIRS = [
    ("ddp", "outside"),
    ("ddp", "blocks"),
    ("fsdp1", "inside"),
    ("fsdp1", "inside_ac"),
    ("fsdp1_flat", "outside"),
    ("fsdp1_flat", "blocks"),
    ("fsdp2", "inside"),
    ("fsdp2", "around_ac"),
]
if TEST_WITH_SLOW:
    PAIRS = list(itertools.product(WRAPPERS, PLACEMENTS))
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
    eagerly = torch.compiler.set_stance
    with eagerly("force_eager") if is_flat else contextlib.nullcontext():
        model(batch() + dist.get_rank()).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def state_dict_type(model, kind):
    if not FSDP.fsdp_modules(model):
        return contextlib.nullcontext()
    return FSDP.state_dict_type(model, StateDictType[f"{kind.upper()}_STATE_DICT"])


def start_run(wrapper, placement, seed, compile):
    """The learning rate is part of what a checkpoint has to restore."""
    model = build(wrapper, placement, seed, compile)
    return model, torch.optim.Adam(model.parameters(), lr=0.1 / (seed + 1))


def next_output(model, optimizer):
    step(model, optimizer)
    return output(model)


def training_state(model, optimizer):
    """What a script saves that uses each wrapper's own state_dict methods."""
    with state_dict_type(model, "sharded"):
        if FSDP.fsdp_modules(model):
            optim_state = FSDP.optim_state_dict(model, optimizer)
        else:
            optim_state = get_optimizer_state_dict(model, optimizer)
        return {"model": model.state_dict(), "optim": optim_state}


def write_run(wrapper, placement, folder, compile=True):
    run = start_run(wrapper, placement, 0, compile)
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


def write_fsdp1_run(wrapper, placement, compile=True):
    model, optimizer = start_run(wrapper, placement, 0, compile)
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


def check_to_plain_and_back(wrapper):
    """Move the weights from each parallel layout to each plain one, and back."""
    options = StateDictOptions(full_state_dict=True)
    placements = ["outside", "inside", "blocks"]
    for placement, plain_placement in itertools.product(
        placements, ["none", *placements[1:]]
    ):
        source, plain = build(wrapper, placement, 0), build("none", plain_placement, 1)
        plain.load_state_dict(get_model_state_dict(source, options=options))
        assert_close(output(plain), output(source))
        target = build(wrapper, placement, 2)
        set_model_state_dict(target, plain.state_dict(), options=options)
        assert_close(output(target), output(source))


def needs_own_api(wrapper, placement):
    """Here get_state_dict's names are wrong even when nothing is compiled."""
    return wrapper == "fsdp1_flat" and placement.endswith("_ac")


def join_group(store, rank, size):
    kind = "cuda" if torch.cuda.is_available() else "cpu"
    if kind == "cuda":
        torch.cuda.set_device(rank)
    backend = dist.Backend.default_device_backend_map[kind]
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)


class RanksTestCase(MultiProcessTestCase):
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
