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
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP


class TestFlatParameter(TestCase):
    def test_each_weight_keeps_its_name(self):
        def make():
            layers = nn.Sequential(*(nn.PReLU() for _ in range(20)))
            for layer in layers:
                nn.init.normal_(layer.weight)
            # The wrapper gives each name a prefix, and so another hash.
            return torch.compile(FSDP(layers, device_id=torch.device("cpu")))

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        self.addCleanup(dist.destroy_process_group)
        source, model = make(), make()
        set_model_state_dict(model, get_model_state_dict(source))
        self.assertEqual(get_model_state_dict(model), get_model_state_dict(source))


if __name__ == "__main__":
    run_tests()
