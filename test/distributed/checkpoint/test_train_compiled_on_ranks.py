# Owner(s): ["oncall: distributed"]

"""Clean keys do not change how a compiled module trains on several ranks."""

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

from torch.distributed._composable import replicate
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import parallelize_module, RowwiseParallel


sys.path.append(str(Path(__file__).absolute().parent))
sys.path.append(str(Path(__file__).absolute().parents[2] / "dynamo"))
from compiled_runs import batch, device, join_group, mesh, Net, RanksTestCase

from compiled_models import Recorder
from mode_processes import runs_in, with_old_keys


def build(kind, backend):
    """A kind that ends in _around is applied to the wrapper, and not to its module."""
    torch.manual_seed(0)
    if kind in ("linear", "embedding"):
        layer = nn.Linear(4, 4) if kind == "linear" else nn.Embedding(4, 4)
        style = RowwiseParallel(input_layouts=Replicate())
        layer = parallelize_module(layer.to(device()), mesh(), style)
        return torch.compile(layer, backend=backend)

    def parallelize(module):
        if kind.startswith("replicate"):
            return replicate(module)
        return fully_shard(module, mesh=mesh())

    net = Net().to(device())
    if kind.endswith("_around"):
        return parallelize(torch.compile(net, backend=backend))
    return torch.compile(parallelize(net), backend=backend)


def train(kind, way, has_hook):
    """Return the weights after two steps, and the graphs that were compiled."""
    torch._dynamo.reset()
    recorder = Recorder()
    model = build(kind, "aot_eager" if kind == "embedding" else recorder)
    if has_hook:
        model.register_forward_hook(lambda *args: None)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if kind == "embedding":
        inputs = torch.arange(4, device=device())
    else:
        inputs = batch() if kind == "linear" else batch() + dist.get_rank()
    for _ in range(2):
        getattr(model, way)(inputs).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    weights = [
        p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()
    ]
    return [weight.detach() for weight in weights], recorder.graphs


CASES = [
    *itertools.product(
        ["linear", "embedding", "replicate", "fsdp2"], ["__call__", "forward"]
    ),
    ("replicate_around", "__call__"),
    ("fsdp2_around", "__call__"),
]


@runs_in("1")
class TestTraining(RanksTestCase):
    def test_weights_and_graphs_are_those_with_old_keys(self):
        with_old_keys(join_group, f"{self.file_name}.old", self.rank, self.world_size)
        for kind, way in CASES:
            with self.case(kind, way):
                expected = with_old_keys(train, kind, way, False)
                for has_hook in (False, True):
                    self.assertEqual(train(kind, way, has_hook), expected)


if __name__ == "__main__":
    run_tests()
