# Owner(s): ["oncall: distributed"]

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.common_utils import run_tests, TestCase


if not dist.is_available():
    print("Distributed not available, skipping tests", file=sys.stderr)
    sys.exit(0)

from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP


class TestOptimizerNames(TestCase):
    def test_name_that_ends_in_another(self):
        def make(lr):
            # "0.weight" is a part of "10.weight".
            layers = nn.Sequential(*(nn.PReLU() for _ in range(11)))
            cpu = torch.device("cpu")
            model = torch.compile(FSDP(layers, device_id=cpu, use_orig_params=True))
            return model, torch.optim.Adam(model.parameters(), lr=lr)

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        self.addCleanup(dist.destroy_process_group)
        source, target = make(lr=0.1), make(lr=0.2)
        set_optimizer_state_dict(*target, get_optimizer_state_dict(*source))
        self.assertEqual(
            get_optimizer_state_dict(*target), get_optimizer_state_dict(*source)
        )


if __name__ == "__main__":
    run_tests()
