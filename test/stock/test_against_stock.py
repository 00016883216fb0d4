"""The tests that go upstream have only the switch. These have the unpatched torch."""

import copy
import inspect
import io
import logging
import os
import pickle
from unittest import mock

import pytest
import test_flat_parameter_names
import test_optimizer_names
from compiled_runs import (
    batch,
    resume_fsdp1_run,
    resume_run,
    shard,
    start_run,
    WRAPPERS,
    write_fsdp1_run,
    write_run,
)
from compiled_runs import output as parallel_output
from test_resume_old_run import checkpointed, write_as_2_3, write_model

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from compiled_models import (
    build,
    compiled,
    LAYOUTS,
    no_warnings,
    output,
    saved,
    WRAPPED,
)
from releases import RELEASES
from stock_processes import (
    load_mode,
    load_mode_ranks,
    ranks,
    stock,
    stock_ranks,
    switched_off,
)
from test_load_with_random_hooks import check_same, outcomes
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
    StateDictOptions,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import OptimStateKeyType
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close


pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def behaviour():
    """What the switch has to restore."""
    result = []
    for layout in LAYOUTS:
        model = build(layout)
        result += [list(saved(layout)), list(saved(layout)._metadata.items())]
        result.append([(name, m.__class__) for name, m in model.named_modules()])
        result += [
            repr(model),
            [len(m._load_state_dict_pre_hooks) for m in model.modules()],
        ]
        for source in LAYOUTS:
            result.append(list(model.load_state_dict(saved(source), strict=False)))
    model, state = build(), saved("root")
    model.register_load_state_dict_pre_hook(
        lambda _, given, *args: result.append(given._metadata is state._metadata)
    )
    model.load_state_dict(state, strict=False)
    optimizer = torch.optim.SGD(build().parameters())
    optimizer.load_state_dict(
        torch.optim.SGD(build("root").named_parameters()).state_dict()
    )
    result.append(optimizer.state_dict())
    with mock.patch.object(logging.Logger, "warning") as warning:
        torch.save(state, file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()))
        build().load_state_dict(state, strict=False)
    result.append(warning.call_count)
    try:
        torch.func.functional_call(build(), {"_orig_mod.stem.bias": torch.ones(4)})
    except (AttributeError, TypeError) as error:
        result.append(str(error))
    return result


def distributed_behaviour(folder):
    """What the switch has to restore."""
    state, planner = saved(seed=1), dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load({"model": state}, checkpoint_id=folder / "run", planner=planner)
    nested, error = {"extra": {"a": [{"b": 0}]}}, None
    try:
        dcp.load(nested, checkpoint_id=folder / "2.3")
    except dcp.CheckpointException as caught:
        error = str(caught.failures[0][0])
    osd = {"state": {0: {}}, "param_groups": [{"params": [0]}]}
    rekeyed = FSDP.rekey_optim_state_dict(osd, OptimStateKeyType.PARAM_ID, build())
    old = {"state": {}, "param_groups": [{"params": ["_orig_mod.stem.bias"]}]}
    try:
        by_id = FSDP.rekey_optim_state_dict(old, OptimStateKeyType.PARAM_ID, build())
    except KeyError:
        by_id = None
    options = StateDictOptions(strict=False)
    return (
        by_id,
        list(set_model_state_dict(build(), saved("root"), options=options)),
        {k: torch.as_tensor(v).tolist() for k, v in state.items()},
        list(get_model_state_dict(checkpointed(0))),
        rekeyed is osd,
        error,
    )


def shape():
    """Everything but loading. Both other modes have to keep it."""
    result = []
    for layout in LAYOUTS:
        model, calls = build(layout), []
        for name, module in model.named_modules():

            def record(module, *args, name=name, calls=calls):
                calls.append((name, type(module).__name__, len(args)))

            module.register_forward_hook(record)
            module.register_state_dict_post_hook(record)
            module.register_load_state_dict_pre_hook(record)
            module.register_load_state_dict_post_hook(record)
            methods = (module.forward, module.state_dict, module.load_state_dict)
            result += [str(inspect.signature(method)) for method in methods]
            result += [
                name,
                module.__class__,
                type(module).__mro__,
                sorted(vars(module)),
            ]
            result.append(module == getattr(module, "_orig_mod", None))
        state = model.state_dict()
        result += [list(state), list(state._metadata.items()), repr(model)]
        result += [
            list(dict(model.named_parameters())),
            list(dict(model.named_buffers())),
        ]
        result += [list(model.load_state_dict(state)), output(model).tolist(), calls]
        for clone in (copy.copy(model), copy.deepcopy(model)):
            result += [repr(clone), len(clone._forward_hooks)]
    model = build("blocks")
    result += [
        repr(pickle.loads(pickle.dumps(model))),
        type(compiled(model.blocks[0])).__name__,
    ]
    model.blocks[0].register_forward_hook(lambda *args: args[2] + 1)
    result.append(compiled(lambda x: model(x))(torch.ones(4)).tolist())
    result.append(list(get_model_state_dict(checkpointed(0))))
    with mock.patch.object(logging.Logger, "warning") as warning:
        torch.save(saved("root"), file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()))
        build("root").load_state_dict({"_orig_mod.x": 1, "x": 1}, strict=False)
    return [*result, warning.call_count]


def test_load_mode_and_off_have_the_shape_of_stock():
    expected = stock().run(shape)
    assert load_mode().run(shape) == expected
    assert switched_off().run(shape) == expected


def test_load_mode_changes_no_load_that_rejects_no_key():
    count = int(os.environ.get("FUZZ_ROUNDS", 1000))
    check_same(load_mode().run(outcomes, count), stock().run(outcomes, count))


def loaded_output(state, layout):
    (model := build(layout, seed=1)).load_state_dict(state)
    return output(model)


@pytest.mark.parametrize("target", LAYOUTS)
def test_load_mode_reads_what_stock_and_the_default_mode_save(target):
    for state in (saved("nested"), stock().run(saved, "nested")):
        assert load_mode().run(loaded_output, state, target).equal(output(build()))


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("placement", ["outside", "inside"])
def test_load_mode_resumes_a_directory_of_the_default_mode(
    wrapper, placement, tmp_path
):
    expected = ranks().run(write_run, wrapper, placement, tmp_path)
    args = (wrapper, placement, True, False, tmp_path)
    assert_close(load_mode_ranks().run(resume_run, *args), expected)


def raw_model(seed):
    """On stock torch, a compiled DDP is no DDP, so such a script saves all of it."""
    model = compiled(DDP(build(seed=seed)))
    return model.module if isinstance(model, DDP) else model


def save_raw_model():
    return raw_model(0).state_dict()


def load_raw_model(state):
    assert (model := raw_model(1)).load_state_dict(state, strict=False) == ([], [])
    return output(model)


def test_script_that_unwraps_ddp_by_class():
    old = stock_ranks().run(save_raw_model)
    assert all(key.startswith("_orig_mod.module.") for key in old)
    for processes in (ranks(), load_mode_ranks()):
        assert processes.run(load_raw_model, old).equal(output(build()))


def test_off_is_stock():
    assert switched_off().run(behaviour) == stock().run(behaviour) != behaviour()


def test_off_is_stock_in_distributed_checkpoints(tmp_path):
    stock().run(write_model, "root", tmp_path / "run")
    stock().run(write_as_2_3, {"_orig_mod.extra": {"a": [{"b": 1}]}}, tmp_path / "2.3")
    expected = stock().run(distributed_behaviour, tmp_path)
    assert switched_off().run(distributed_behaviour, tmp_path) == expected
    assert distributed_behaviour(tmp_path) != expected


@pytest.mark.parametrize("source", WRAPPED)
def test_checkpoint_loads_into_every_layout(source):
    old = stock().run(saved, source)
    assert any("_orig_mod." in key for key in old)
    for target in LAYOUTS:
        with no_warnings():
            (model := build(target, seed=1)).load_state_dict(old)
        assert output(model).equal(output(build()))


@pytest.mark.parametrize("writer", ["stock", *RELEASES])
@pytest.mark.parametrize("layout", WRAPPED)
def test_whole_model_is_unpickled_compiled(released_torch, writer, layout):
    processes = stock() if writer == "stock" else released_torch(writer)
    model = processes.run(build, layout)
    assert [type(m) for m in model.modules()] == [
        type(m) for m in build(layout).modules()
    ]
    assert list(model.state_dict()) == list(saved())
    assert output(model).equal(output(build()))


def add_one(module, args, output):
    return output + 1


@pytest.mark.parametrize("layout", ["root", "blocks"])
def test_whole_model_is_unpickled_on_stock(layout):
    model = build(layout)
    model.blocks[0].register_forward_hook(add_one)
    model.blocks[1].fc = layer = compiled(model.blocks[1].fc)
    layer.forward = layer._orig_mod.forward
    assert stock().run(output, model).equal(output(model))


def read_safely(data):
    state = torch.load(io.BytesIO(data), weights_only=True)
    return type(state).__name__, list(state), list(state._metadata)


def test_our_dicts_open_on_stock():
    for state in (saved("root"), stock().run(saved, "root")):
        assert type(state).__name__ != "OrderedDict"
        torch.save(state, file := io.BytesIO())
        expected = ("OrderedDict", list(state), list(state._metadata))
        assert stock().run(read_safely, file.getvalue()) == expected


def fixes_that_stand_alone():
    test_flat_parameter_names.TestFlatParameter(
        "test_each_weight_keeps_its_name"
    ).debug()
    test_optimizer_names.TestOptimizerNames("test_name_that_ends_in_another").debug()


def test_fixes_that_stand_alone_with_old_keys():
    switched_off().run(fixes_that_stand_alone)


@pytest.mark.parametrize("commit", RELEASES)
def test_checkpoint_of_a_release(released_torch, commit):
    state = released_torch(commit).run(saved, "nested")
    (model := build("blocks", seed=1)).load_state_dict(state)
    assert list(state) == list(saved()) and output(model).equal(output(build()))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_directory_resumes_on_two_ranks(wrapper, tmp_path):
    expected = stock_ranks().run(write_run, wrapper, "inside", tmp_path)
    assert_close(
        ranks().run(resume_run, wrapper, "inside", True, False, tmp_path), expected
    )


def test_fsdp1_optimizer_resumes():
    *old, expected = stock_ranks().run(write_fsdp1_run, "fsdp1", "blocks")
    args = ("fsdp1", "blocks", True, "to_load", *old)
    assert_close(ranks().run(resume_fsdp1_run, *args), expected)


def fsdp2_divisor():
    """What FSDP2 divides the ranks' summed gradients by. On gloo, it once did not."""
    layer = shard(torch.nn.Linear(1, 2), "fsdp2")
    layer(torch.ones(1)).sum().backward()
    return dist.get_world_size() / layer.bias.grad.full_tensor()[0].item()


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("layout", ["eager", "compiled"])
def test_two_ranks_to_one_process(wrapper, layout, tmp_path):
    expected = stock_ranks().run(write_run, wrapper, "blocks", tmp_path)
    model, optimizer = start_run("none", "outside", 1, layout == "compiled")
    state = dict(zip(("model", "optim"), get_state_dict(model, optimizer)))
    stored = {"module": state["model"]} if wrapper == "ddp" else state["model"]
    dcp.load({**state, "model": stored}, checkpoint_id=tmp_path)
    set_state_dict(
        model,
        optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optim"],
    )
    assert_close(parallel_output(model), expected[0])
    # One process has to see the batches of both ranks.
    divisor = stock_ranks().run(fsdp2_divisor) if wrapper == "fsdp2" else 2
    with torch.compiler.set_stance("force_eager"):
        loss = sum(model(batch() + r).square().sum() for r in (0, 1))
        (loss / divisor).backward()
    optimizer.step()
    assert_close(parallel_output(model), expected[1])


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs TorchScript")
def test_scripted_module_inside_a_wrapper():
    source, model = (
        torch.nn.Sequential(torch.jit.script(torch.nn.Linear(4, 4))) for _ in "ab"
    )
    old = source.state_dict(prefix="_orig_mod.")
    for state in (old, source.state_dict()):
        compiled(model).load_state_dict(state)
        assert output(model).equal(output(source))
        torch.nn.init.zeros_(model[0].bias)


def test_safetensors_take_our_dicts(tmp_path):
    from safetensors.torch import load_file, save_file

    state = compiled(torch.nn.Linear(1, 1)).state_dict()
    save_file(state, path := tmp_path / "m.safetensors")
    assert_close(load_file(path), dict(state))
    if torch.__version__ >= "2.13":  # Before that, torch.load cannot read them.
        save_file({"_orig_mod.w": torch.ones(1)}, path)
        assert torch.load(path)["w"] == 1


def test_default_mode_has_clean_keys():
    assert "TORCH_COMPILE_CLEAN_KEYS" not in os.environ
    assert list(compiled(torch.nn.PReLU()).state_dict()) == ["weight"]
