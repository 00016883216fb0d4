"""A DeepSpeed run on the CPU, in a child process that has a process group."""

import os
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn


def model_with_ties(seed, layout):
    torch.manual_seed(seed)
    block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    block[2].weight = block[0].weight
    block[0].bias.requires_grad_(False)
    if layout == "leaf":
        block[1], block[2] = (torch.compile(m, backend="eager") for m in block[1:])
    elif layout == "blocks":
        block = torch.compile(block, backend="eager")
    model = nn.Sequential(block, nn.Linear(4, 4))
    return torch.compile(model, backend="eager") if layout == "root" else model


def initialize(model, stage):
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, DS_ACCELERATOR="cpu")
    import deepspeed

    optimizer = torch.optim.Adam(
        [p for p in model.parameters() if p.requires_grad], 0.1
    )
    config = {
        "train_micro_batch_size_per_gpu": 3,
        "zero_optimization": {"stage": stage},
    }
    # Building its faster all-reduce would take a minute.
    with mock.patch("deepspeed.comm.torch.build_shm_op", lambda: None):
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=optimizer, config=config
        )
    return engine


def twice_under_zero_3(compile):
    """Returns the loss after a step in which one block ran twice."""
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    block = torch.compile(block, backend="eager") if compile else block
    engine = initialize(nn.Sequential(block, block), stage=3)
    for _ in range(2):
        engine.backward(loss := engine(torch.ones(3, 4)).square().sum())
        engine.step()
    return loss.detach()


def run(seed, layout, save=None, resume=None):
    """Resume, take a step and save. Returns the weights, in the model's order."""
    model = model_with_ties(seed, layout)
    engine = initialize(model, stage=2)
    if resume:
        engine.load_checkpoint(str(resume))
    engine.backward(engine(torch.arange(12.0).view(3, 4)).square().sum())
    engine.step()
    if save:
        engine.save_checkpoint(str(save))
    return [value.clone() for value in model.state_dict().values()]


def consolidated(folder):
    """What zero_to_fp32 makes of a run, loaded strictly into the eager model."""
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    state = get_fp32_state_dict_from_zero_checkpoint(str(folder))
    (model := model_with_ties(9, "eager")).load_state_dict(state)
    return list(model.state_dict().values())
