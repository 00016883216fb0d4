# Owner(s): ["module: dynamo"]

"""Compiled and eager models load each other's checkpoints. See Note [Clean keys]."""

import multiprocessing
import os
import tempfile
import unittest
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.testing._internal.common_distributed import MultiProcessTestCase
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)
from torch.testing._internal.inductor_utils import HAS_CPU


DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYOUTS = ("eager", "root", "block")


def build(seed, layout, backend="eager", parallel=None):
    torch.manual_seed(seed)
    block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())
    if layout == "block":
        block = torch.compile(block, backend=backend)
    model = nn.Sequential(block, nn.Linear(4, 2)).to(DEVICE)
    if parallel == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif parallel == "fsdp1":
        from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

        model = FSDP(model, device_id=model[1].bias.device, use_orig_params=True)
    elif parallel == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=dist.init_device_mesh(DEVICE, (dist.get_world_size(),)))
    return torch.compile(model, backend=backend) if layout == "root" else model


def train(model):
    """Take two steps. The second loss depends on the gradients of the first."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        loss = model(torch.arange(12.0, device=DEVICE).view(3, 4)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def save_runs(folder, layouts, backend, parallel):
    """For each layout, save a checkpoint with the loss that has to follow it."""
    for layout in layouts:
        model = build(0, layout, backend, parallel)
        train(model)
        torch.save(model.state_dict(), f"{folder}/{layout}.pt")
        torch.save(train(model), f"{folder}/{layout}.loss")


def join_group(store, rank, size):
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    backend = dist.Backend.default_device_backend_map[DEVICE]
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)


class RoundTrip:
    def check_round_trip(self, keys, backend="eager", parallel=None):
        """Train, save from each layout, load into each layout, and train on."""
        torch._dynamo.reset()
        counters.clear()
        sources = LAYOUTS[1:] if keys == "old" else LAYOUTS
        with tempfile.TemporaryDirectory() as folder:
            if keys == "old":
                self.run_with_old_keys(save_runs, folder, sources, "eager", parallel)
            else:
                save_runs(folder, sources, backend, parallel)
            for source in sources:
                state = torch.load(f"{folder}/{source}.pt", weights_only=False)
                self.assertEqual(any("_orig_mod" in k for k in state), keys == "old")
                for target in LAYOUTS:
                    model = build(1, target, backend, parallel)
                    self.assertEqual(model.load_state_dict(state), ([], []))
                    expected = torch.load(f"{folder}/{source}.loss")
                    self.assertEqual(train(model), expected, atol=1e-4, rtol=1e-4)
        self.assertGreater(counters["stats"]["unique_graphs"], 0)

    def run_with_old_keys(self, function, *args):
        context = multiprocessing.get_context("spawn")
        with mock.patch.dict(os.environ, TORCH_COMPILE_CLEAN_KEYS="0"):
            with ProcessPoolExecutor(1, context) as pool:
                if dist.is_available() and dist.is_initialized():
                    store = f"{self.file_name}.old"
                    pool.submit(join_group, store, self.rank, self.world_size).result()
                pool.submit(function, *args).result()


needs_inductor = unittest.skipUnless(HAS_CPU, "needs a C++ compiler")


@instantiate_parametrized_tests
class TestStateDict(RoundTrip, TestCase):
    def test_keys(self):
        model = torch.compile(nn.Sequential(torch.compile(nn.BatchNorm1d(1))))
        state = model.state_dict()
        self.assertExpectedInline(
            " ".join(state),
            """0.weight 0.bias 0.running_mean 0.running_var 0.num_batches_tracked""",
        )
        self.assertEqual(state._metadata, {"": {"version": 1}, "0": {"version": 2}})

    @parametrize("keys", ["clean", "old"])
    def test_round_trip(self, keys):
        self.check_round_trip(keys)

    @needs_inductor
    def test_round_trip_inductor(self):
        self.check_round_trip("clean", "inductor")


@unittest.skipUnless(dist.is_available(), "needs torch.distributed")
@instantiate_parametrized_tests
class TestOnRanks(RoundTrip, MultiProcessTestCase):
    @property
    def world_size(self):
        return min(2, torch.cuda.device_count()) if DEVICE == "cuda" else 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    @parametrize("parallel", ["ddp", "fsdp1", "fsdp2"])
    def test_round_trip(self, parallel):
        join_group(self.file_name, self.rank, self.world_size)
        self.check_round_trip("clean", parallel=parallel)
        self.check_round_trip("old", parallel=parallel)

    @needs_inductor
    @parametrize("parallel", ["ddp", "fsdp1"])
    def test_round_trip_inductor(self, parallel):
        join_group(self.file_name, self.rank, self.world_size)
        self.check_round_trip("clean", "inductor", parallel)


if __name__ == "__main__":
    run_tests()
