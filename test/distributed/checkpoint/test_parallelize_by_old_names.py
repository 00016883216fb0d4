# Owner(s): ["oncall: distributed"]

"""With clean keys, DDP, tensor parallelism and set_state_dict take old names."""

import itertools
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.common_utils import run_tests


if not dist.is_available():
    print("Distributed not available, skipping tests", file=sys.stderr)
    sys.exit(0)

from torch.distributed.checkpoint.state_dict import (
    set_optimizer_state_dict,
    StateDictOptions,
)
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP


sys.path.append(str(Path(__file__).absolute().parent))
sys.path.append(str(Path(__file__).absolute().parents[2] / "dynamo"))
from compiled_runs import batch, device, mesh, Net, RanksTestCase
from test_resume_old_run import optimizer_state, trained

from compiled_models import compiled, CompiledTestCase, wrap
from mode_processes import runs_in, with_old_keys


@runs_in("1")
class TestOldNames(RanksTestCase):
    def test_old_names(self):
        for how in ("attribute", "function"):
            with self.case("ignored by DDP", how):
                model = compiled(nn.Linear(4, 4).to(device()))
                model.register_buffer("freqs", torch.tensor(self.rank, device=device()))
                names = {"_orig_mod.freqs", "_orig_mod.bias"}
                if how == "attribute":
                    model._ddp_params_and_buffers_to_ignore = names
                else:
                    DDP._set_params_and_buffers_to_ignore_for_model(model, names)
                    self.assertTrue(model.freqs._ddp_ignored)
                (DDP(model)(batch()) * self.rank).sum().backward()
                self.assertEqual(model.freqs, self.rank)
                self.assertEqual(model.bias.grad[0].item(), 2 * self.rank)

        with self.case("a plan for tensor parallelism"):
            model = compiled(wrap(Net().to(device()), "head"))
            plan = {"_orig_mod.blocks.*.fc": ColwiseParallel()}
            plan["_orig_mod.head._orig_mod"] = ColwiseParallel()
            parallelize_module(model, mesh(), plan)
            self.assertTrue(all(isinstance(p, DTensor) for p in model.parameters()))


@runs_in("1")
class TestOptimizerWithNames(CompiledTestCase):
    def test_param_names_of_an_old_run_become_clean(self):
        expected = trained(0, named=True)[1].state_dict()
        for flatten, compile in itertools.product([True, False], repeat=2):
            old = with_old_keys(optimizer_state, flatten, True)
            model, optimizer = trained(1, compile, named=True)
            options = StateDictOptions(flatten_optimizer_state_dict=flatten)
            set_optimizer_state_dict(model, optimizer, old, options=options)
            self.assertEqual(optimizer.state_dict(), expected)


if __name__ == "__main__":
    run_tests()
