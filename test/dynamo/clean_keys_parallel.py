"""Models under DDP, FSDP1 and FSDP2, and the checks that every rank runs on them."""

import contextlib
import functools
import unittest

import torch
import torch.distributed as dist
from clean_keys_models import compiled, ExtraState
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    checkpoint_wrapper,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    fully_shard,
    StateDictType,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close


WRAPPERS = ["ddp", "fsdp1", "fsdp1_flat", "fsdp2"]
PLACEMENTS = ["outside", "inside", "blocks", "around_ac", "inside_ac"]
check = unittest.TestCase()

# Older versions of FSDP2 call these on the CPU too, where there is nothing to wait for.
for _name in ("record_event", "wait_event"):
    if not hasattr(torch.cpu.Stream, _name):
        setattr(torch.cpu.Stream, _name, lambda *args: None)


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
        return torch.compile(module) if device().type == "cuda" else compiled(module)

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


def step(model, optimizer, stance="force_eager"):
    with torch.compiler.set_stance(stance):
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
