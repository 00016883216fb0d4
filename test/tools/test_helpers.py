"""clean_keys, match_keys and is_active, on patched and on unpatched torch."""

import copy

import pytest
from checkpoints import assert_same

import torch
from compiled_models import build, LAYOUTS, output, saved, with_own_child, wrap
from stock_processes import load_mode, stock, switched_off
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    checkpoint_wrapper,
)
from torch_passthrough import clean_keys, is_active, match_keys


@pytest.fixture(params=["patched", "stock", "off", "load"])
def run(request):
    if request.param == "patched":
        return lambda function, *args: function(*args)
    return {"stock": stock, "off": switched_off, "load": load_mode}[request.param]().run


def cleaned(state):
    before = copy.deepcopy(state)
    result = clean_keys(state)
    assert_same(state, before)
    assert result is not state
    return result


def matched(state, layout, checkpointed=False):
    model = build(layout, seed=1)
    if checkpointed:
        model = wrap(model, "blocks.0", checkpoint_wrapper)
    result, own = match_keys(state, model), model.state_dict()
    assert list(result) == list(own)
    if not checkpointed:
        assert result._metadata == own._metadata
    model.load_state_dict(result)
    return output(model)


def saved_checkpointed():
    return wrap(build(), "blocks.0", checkpoint_wrapper).state_dict()


def matched_with_a_own_child(state, paths):
    model = with_own_child(paths, clash=True)
    model.load_state_dict(match_keys(state, model))
    return list(model.state_dict().values())


def active():
    return is_active()


def test_clean_keys(run):
    for layout in LAYOUTS:
        assert_same(run(cleaned, stock().run(saved, layout)), saved())
    assert run(cleaned, {1: 2, "my_orig_mod.a": 3}) == {1: 2, "my_orig_mod.a": 3}


@pytest.mark.parametrize("target", LAYOUTS)
def test_match_keys(run, target):
    for state in (saved(), stock().run(saved, "nested"), stock().run(saved, "blocks")):
        assert run(matched, state, target).equal(output(build()))


@pytest.mark.parametrize("target", ["root", "blocks", "leaf"])
def test_match_keys_under_activation_checkpointing(run, target):
    assert run(matched, saved_checkpointed(), target, True).equal(output(build()))


@pytest.mark.parametrize("paths", [[], ["outer"], ["outer._orig_mod", ""]])
def test_match_keys_keeps_a_own_child(run, paths):
    state = with_own_child([], clash=True).state_dict()
    assert_same(run(matched_with_a_own_child, state, paths), list(state.values()))


def test_bad_input():
    with pytest.raises(TypeError, match="Expected a state dict, got str"):
        clean_keys("model.pt")
    with pytest.raises(TypeError, match="Expected an nn.Module, got function"):
        match_keys({}, torch.compile(active))
    with pytest.raises(RuntimeError, match="two spellings"):
        clean_keys({"a": 1, "_orig_mod.a": 2})


def test_whole_checkpoint_is_not_taken_for_a_state_dict(recwarn):
    old = {"_orig_mod.a": 1}
    for checkpoint, place in (
        ({"step": 1, "model": old}, "['model']"),
        ({"run": {0: old}}, "['run'][0]"),
    ):
        with pytest.warns(UserWarning, match="only the top level") as caught:
            assert clean_keys(checkpoint) == checkpoint
        assert f"clean_keys(checkpoint{place})" in str(caught[0].message)
        assert caught[0].filename == __file__
    clean_keys({"model": {"a": 1}, "ema._extra_state": old, **old})
    assert not recwarn


def test_only_match_keys_drops_the_level_of_ddp():
    old = {"_orig_mod.module.weight": 1}
    assert clean_keys(old) == {"module.weight": 1}
    assert match_keys(old, torch.nn.PReLU()) == {"weight": 1}


def test_is_active():
    assert not load_mode().run(active)
    assert (is_active(), stock().run(active), switched_off().run(active)) == (
        True,
        False,
        False,
    )
