"""What training scripts do with keys and names."""

import dill
import pytest
from tiny_models import llama, same

import torch
from torch import nn
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present
from torch.optim.swa_utils import AveragedModel


@pytest.mark.parametrize("by", ["state_dict", "named_parameters"])
def test_ema_copy(layout, by):
    model, ema, expected = (
        llama(0, layout, False),
        llama(1, tied=False),
        llama(1, tied=False),
    )
    averages = dict(getattr(ema, by)())
    with torch.no_grad():
        for name, value in dict(getattr(model, by)()).items():
            averages[name].lerp_(value, 0.5)
        for average, value in zip(expected.parameters(), model.parameters()):
            average.lerp_(value, 0.5)
    assert same(ema, expected)


def test_averaged_model(layout):
    averaged, eager = AveragedModel(llama(1, layout)), AveragedModel(llama(2))
    averaged.update_parameters(llama(0, layout))
    eager.load_state_dict(averaged.state_dict())
    assert same(eager, llama(0)) and eager.n_averaged == 1


def test_saving_only_trainable_weights(layout):
    model, eager = llama(0, layout), llama(0)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("mlp" in name)
        if parameter.requires_grad:
            nn.init.normal_(parameter)
    trainable = {name for name, p in model.named_parameters() if p.requires_grad}
    state = {
        key: value for key, value in model.state_dict().items() if key in trainable
    }
    eager.load_state_dict(state, strict=False)
    assert len(state) == 6 and same(eager, model)


def test_weight_decay_groups_from_named_modules(layout):
    def groups(model):
        decay = {
            f"{path}.{name}"
            for path, module in model.named_modules()
            for name, _ in module.named_parameters()
            if isinstance(module, nn.Linear)
        }
        return decay, dict(model.named_parameters()).keys() - decay

    decay, rest = groups(llama(0, layout, tied=False))
    assert (decay, rest) == groups(llama(0, tied=False)) and len(decay) == 15


def consumed(state):
    consume_prefix_in_state_dict_if_present(state, "_orig_mod.")
    return state


@pytest.mark.parametrize(
    "by_hand",
    [
        lambda state: {k.replace("_orig_mod.", ""): v for k, v in state.items()},
        lambda state: {k.removeprefix("_orig_mod."): v for k, v in state.items()},
        lambda state: {f"_orig_mod.{k}": v for k, v in state.items()},
        consumed,
    ],
)
def test_stripping_or_adding_the_prefix(layout, by_hand):
    for target in (llama(1), llama(1, layout)):
        target.load_state_dict(by_hand(llama(0, layout).state_dict()))
        assert same(target, llama(0))


def test_going_through_orig_mod():
    model, eager = llama(1, "root"), llama(2)
    model._orig_mod.load_state_dict(llama(0, "root").state_dict())
    eager.load_state_dict(model._orig_mod.state_dict())
    assert same(model, llama(0)) and same(eager, llama(0))


def test_dill_takes_the_overlay_for_a_library():
    function = dill.loads(dill.dumps(lambda x: torch.tensor(x), recurse=True))
    assert function(2) == 2 and len(dill.dumps(torch)) < 100
