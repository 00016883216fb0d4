# Owner(s): ["module: dynamo"]

"""Compiled and eager models load each other's checkpoints. See Note [Keys of compiled modules]."""

import os
import sys
import tempfile
import unittest
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.testing import assert_close
from torch.testing._internal.common_distributed import MultiProcessTestCase
from torch.testing._internal.common_utils import run_tests, TestCase
from torch.testing._internal.inductor_utils import HAS_CPU


sys.path.append(os.path.dirname(os.path.abspath(__file__)))
from mode_processes import in_mode, runs_in


DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYOUTS = ("eager", "root", "block")
check = unittest.TestCase()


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


def predict(model):
    """In eval mode, BatchNorm reads its buffers."""
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        output = model.eval()(torch.arange(8.0, device=DEVICE).view(2, 4))
    if hasattr(model, "reshard"):
        model.reshard()
    model.train()
    return output


def save_runs(folder, layouts, backend, parallel):
    """For each layout, save a checkpoint with the results that have to follow it."""
    for layout in layouts:
        model = build(0, layout, backend, parallel)
        train(model)
        torch.save(model.state_dict(), f"{folder}/{layout}.pt")
        torch.save((predict(model), train(model)), f"{folder}/{layout}.results")


def check_round_trip(keys, backend="eager", parallel=None, save=save_runs):
    """Train, save from each layout, load into each layout, and train on."""
    torch._dynamo.reset()
    counters.clear()
    with tempfile.TemporaryDirectory() as folder:
        save(folder, LAYOUTS, backend, parallel)
        for source in LAYOUTS:
            state = torch.load(f"{folder}/{source}.pt", weights_only=False)
            is_old = keys == "old" and source != "eager"
            check.assertEqual(any("_orig_mod" in key for key in state), is_old)
            for target in LAYOUTS:
                model = build(1, target, backend, parallel)
                check.assertEqual(model.load_state_dict(state), ([], []))
                expected = torch.load(f"{folder}/{source}.results")
                assert_close(
                    (predict(model), train(model)), expected, atol=1e-4, rtol=1e-4
                )
    check.assertGreater(counters["stats"]["unique_graphs"], 0)


def join_group(store, rank, size):
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    backend = dist.Backend.default_device_backend_map[DEVICE]
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size)


needs_inductor = unittest.skipUnless(HAS_CPU, "needs a C++ compiler")


@runs_in("1")
class TestStateDict(TestCase):
    def test_keys(self):
        model = torch.compile(nn.Sequential(torch.compile(nn.BatchNorm1d(1))))
        state = model.state_dict()
        self.assertExpectedInline(
            " ".join(state),
            """0.weight 0.bias 0.running_mean 0.running_var 0.num_batches_tracked""",
        )
        self.assertEqual(state._metadata, {"": {"version": 1}, "0": {"version": 2}})

    def test_round_trip(self):
        check_round_trip("clean")

    def test_round_trip_of_old_keys(self):
        check_round_trip("old", save=partial(in_mode("0").run, save_runs))

    def test_round_trip_in_load_mode(self):
        in_mode("load").run(check_round_trip, "old")

    @needs_inductor
    def test_round_trip_inductor(self):
        check_round_trip("clean", "inductor")


@runs_in("1")
@unittest.skipUnless(dist.is_available(), "needs torch.distributed")
class TestOnRanks(MultiProcessTestCase):
    @property
    def world_size(self):
        return min(2, torch.cuda.device_count()) if DEVICE == "cuda" else 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def test_round_trip(self):
        join_group(self.file_name, self.rank, self.world_size)
        off, load = in_mode("0").run, in_mode("load").run
        off(join_group, f"{self.file_name}.0", self.rank, self.world_size)
        load(join_group, f"{self.file_name}.load", self.rank, self.world_size)
        for parallel in ("ddp", "fsdp1", "fsdp2"):
            check_round_trip("clean", "eager", parallel)
            check_round_trip("old", "eager", parallel, partial(off, save_runs))
            load(check_round_trip, "old", "eager", parallel)

    @needs_inductor
    def test_round_trip_inductor(self):
        join_group(self.file_name, self.rank, self.world_size)
        for parallel in ("ddp", "fsdp1"):
            check_round_trip("clean", "inductor", parallel)


if __name__ == "__main__":
    run_tests()
