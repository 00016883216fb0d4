"""A timm run. Its optimizer leaves out of weight decay what the model names."""

import importlib.util
import sys
from unittest import mock

import torch


def start():
    # torchvision does not load beside every build of torch, and these parts of timm
    # only import it.
    parts = ["ops", "ops.misc", "transforms", "transforms.functional", "datasets"]
    names = ["torchvision", *(f"torchvision.{part}" for part in parts)]
    stand_in = mock.MagicMock(FrozenBatchNorm2d=type("Frozen", (torch.nn.Module,), {}))
    missing = [] if importlib.util.find_spec("torchvision") else names
    sys.modules.update(dict.fromkeys(missing, stand_in))
    from timm.models import VisionTransformer
    from timm.optim import create_optimizer_v2

    for name in missing:
        del sys.modules[name]
    model = VisionTransformer(
        img_size=8, patch_size=4, embed_dim=4, depth=1, num_heads=1
    )
    model = torch.compile(model, backend="eager")
    return model, create_optimizer_v2(model, "adamw", weight_decay=0.05)


def resumed_groups(state=None):
    _, optimizer = start()
    if state:
        optimizer.load_state_dict(state)
    return optimizer.state_dict()
