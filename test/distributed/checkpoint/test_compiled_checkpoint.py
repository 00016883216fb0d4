# Owner(s): ["oncall: distributed"]

import copy
import io
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    IS_WINDOWS,
    parametrize,
    run_tests,
)


if IS_WINDOWS or not dist.is_available():
    print("Two ranks are not available, skipping tests", file=sys.stderr)
    sys.exit(0)

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
    StateDictOptions,
)
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    StateDictType,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP


sys.path.append(str(Path(__file__).absolute().parents[2] / "dynamo"))
from clean_keys_models import CleanKeysTestCase
from clean_keys_parallel import (
    batch,
    build,
    check,
    check_state_dict,
    check_transfers,
    output,
    PLACEMENTS,
    shard,
    state_dict_type,
    step,
    WRAPPERS,
)
from clean_keys_processes import ranks, stock_ranks


OPTIONS = {
    "plain": {},
    "full": {"full_state_dict": True},
    "broadcast": {"full_state_dict": True, "broadcast_from_rank0": True},
}


def check_model_state_dict(wrapper, placement, mode):
    def save(model):
        options = StateDictOptions(full_state_dict=mode != "plain")
        return get_model_state_dict(model, options=options)

    def load(model, state):
        state = {} if mode == "broadcast" and dist.get_rank() else state
        options = StateDictOptions(**OPTIONS[mode])
        check.assertEqual(set_model_state_dict(model, state, options=options), ([], []))

    check_transfers(wrapper, placement, save, load)


def check_directory(wrapper, placement, method, folder):
    def load(model, state):
        path = f"{folder}/{len(paths)}"
        paths.append(path)
        if method == "async_save":
            dcp.async_save(state, checkpoint_id=path).result()
        else:
            dcp.save(state, checkpoint_id=path)
        dcp.load(own := save(model), checkpoint_id=path)
        with state_dict_type(model, "sharded"):
            model.load_state_dict(own)

    def save(model):
        with state_dict_type(model, "sharded"):
            return model.state_dict()

    paths = []
    check_transfers(wrapper, placement, save, load)


def start_run(wrapper, placement, seed, compile):
    """The learning rate is part of what a checkpoint has to restore."""
    model = build(wrapper, placement, seed, compile)
    return model, torch.optim.Adam(model.parameters(), lr=0.1 / (seed + 1))


def next_output(model, optimizer, stance="force_eager"):
    step(model, optimizer, stance)
    return output(model)


def check_resume(wrapper, placement):
    # Dynamo does not support flat parameters, so those wrappers run eagerly.
    stance = "force_eager" if wrapper == "fsdp1_flat" else "default"
    torch._dynamo.reset()
    names = []
    for saved_compiled in (True, False):
        first = start_run(wrapper, placement, 0, saved_compiled)
        step(*first)
        state, optim_state = get_state_dict(*first)
        groups = optim_state["param_groups"]
        names.append([sorted(optim_state["state"]), [g["params"] for g in groups]])
        second = start_run(wrapper, placement, 1, not saved_compiled)
        # An optimizer adopts the tensors that it loads, so give it its own.
        torch.save(optim_state, buffer := io.BytesIO())
        optim_state = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
        set_state_dict(*second, model_state_dict=state, optim_state_dict=optim_state)
        assert_close(next_output(*second, stance), next_output(*first))
    check.assertEqual(*names)


def training_state(model, optimizer):
    """What a script saves that uses each wrapper's own state_dict methods."""
    with state_dict_type(model, "sharded"):
        if FSDP.fsdp_modules(model):
            optim_state = FSDP.optim_state_dict(model, optimizer)
        else:
            optim_state = get_optimizer_state_dict(model, optimizer)
        return {"model": model.state_dict(), "optim": optim_state}


def write_run(wrapper, placement, folder):
    run = start_run(wrapper, placement, 0, True)
    step(*run)
    dcp.save(training_state(*run), checkpoint_id=folder)
    return output(run[0]), next_output(*run)


def resume_run(wrapper, placement, compile, partial, folder):
    model, optimizer = start_run(wrapper, placement, 1, compile)
    step(model, optimizer)
    state = training_state(model, optimizer)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=partial)
    dcp.load(state, checkpoint_id=folder, planner=planner)
    with state_dict_type(model, "sharded"):
        model.load_state_dict(state["model"])
        if FSDP.fsdp_modules(model):
            flat = FSDP.optim_state_dict_to_load(model, optimizer, state["optim"])
            optimizer.load_state_dict(flat)
        else:
            set_optimizer_state_dict(model, optimizer, state["optim"])
    return output(model), next_output(model, optimizer)


def fsdp2_divisor():
    """What FSDP2 divides the ranks' summed gradients by. On gloo, it once did not."""
    layer = shard(torch.nn.Linear(1, 2), "fsdp2")
    layer(torch.ones(1)).sum().backward()
    return dist.get_world_size() / layer.bias.grad.full_tensor()[0].item()


def write_fsdp1_run(wrapper, placement):
    model, optimizer = start_run(wrapper, placement, 0, True)
    step(model, optimizer)
    # On the CPU, offloading makes Adam's two moments share memory.
    config = FullOptimStateDictConfig(offload_to_cpu=False)
    with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, None, config):
        state = copy.deepcopy(
            (model.state_dict(), FSDP.optim_state_dict(model, optimizer))
        )
    return *state, next_output(model, optimizer)


def resume_fsdp1_run(wrapper, placement, compile, method, state, optim_state):
    model, optimizer = start_run(wrapper, placement, 1, compile)
    before = list(optim_state["state"]), copy.deepcopy(optim_state["param_groups"])
    if method == "set_state_dict":
        options = StateDictOptions(full_state_dict=True)
        set_model_state_dict(model, state, options=options)
        set_optimizer_state_dict(model, optimizer, optim_state, options=options)
    else:
        model.load_state_dict(state)
        if method == "scatter":
            full = None if dist.get_rank() else optim_state
            flat = FSDP.scatter_full_optim_state_dict(full, model, optim=optimizer)
        else:
            flat = FSDP.optim_state_dict_to_load(model, optimizer, optim_state)
        optimizer.load_state_dict(flat)
    check.assertEqual((list(optim_state["state"]), optim_state["param_groups"]), before)
    return next_output(model, optimizer)


def needs_own_api(wrapper, placement):
    """Here get_state_dict's names are wrong even when nothing is compiled."""
    return wrapper == "fsdp1_flat" and placement.endswith("_ac")


def every_combination(test):
    return parametrize("wrapper", WRAPPERS)(parametrize("placement", PLACEMENTS)(test))


@instantiate_parametrized_tests
class TestAgainstTheEagerTwin(CleanKeysTestCase):
    @every_combination
    @parametrize("kind", ["full", "sharded"])
    def test_state_dict(self, wrapper, placement, kind):
        ranks().run(check_state_dict, wrapper, placement, kind)

    @parametrize("placement", ["outside", "inside", "blocks"])
    def test_local_state_dict(self, placement):
        ranks().run(check_state_dict, "fsdp1_flat", placement, "local")

    @every_combination
    @parametrize("mode", OPTIONS)
    def test_model_state_dict(self, wrapper, placement, mode):
        if mode != "plain" and needs_own_api(wrapper, placement):
            self.skipTest("fails on the eager twin")
        ranks().run(check_model_state_dict, wrapper, placement, mode)

    @every_combination
    def test_resume(self, wrapper, placement):
        if needs_own_api(wrapper, placement):
            self.skipTest("fails on the eager twin")
        ranks().run(check_resume, wrapper, placement)

    @every_combination
    @parametrize("method", ["save", "async_save"])
    def test_directory(self, wrapper, placement, method):
        if method == "async_save" and wrapper.startswith("fsdp1"):
            wrapper += "_mesh"  # async_save cannot stage a ShardedTensor.
        ranks().run(check_directory, wrapper, placement, method, self.folder)


@instantiate_parametrized_tests
class TestOldRuns(CleanKeysTestCase):
    @every_combination
    def test_directory(self, wrapper, placement):
        expected = stock_ranks().run(write_run, wrapper, placement, self.folder)
        saved = dcp.FileSystemReader(self.folder).read_metadata().state_dict_metadata
        self.assertTrue(any("_orig_mod" in key for key in saved))
        for compile in (True, False):
            for partial in (True, False):
                args = (wrapper, placement, compile, partial, self.folder)
                self.assertEqual(ranks().run(resume_run, *args), expected)

    @parametrize("wrapper", ["fsdp1", "fsdp1_flat"])
    @parametrize("placement", PLACEMENTS)
    def test_fsdp1_optimizer(self, wrapper, placement):
        *old, expected = stock_ranks().run(write_fsdp1_run, wrapper, placement)
        self.assertTrue(any("_orig_mod" in name for name in old[1]["state"]))
        methods = ["to_load", "scatter", "set_state_dict"]
        for compile in (True, False):
            for method in methods[: 2 if needs_own_api(wrapper, placement) else 3]:
                args = (wrapper, placement, compile, method, *old)
                self.assertEqual(ranks().run(resume_fsdp1_run, *args), expected)

    @parametrize("wrapper", WRAPPERS)
    @parametrize("layout", ["eager", "compiled"])
    def test_two_ranks_to_one_process(self, wrapper, layout):
        expected = stock_ranks().run(write_run, wrapper, "blocks", self.folder)
        model, optimizer = start_run("none", "outside", 1, layout == "compiled")
        state = dict(zip(("model", "optim"), get_state_dict(model, optimizer)))
        stored = {"module": state["model"]} if wrapper == "ddp" else state["model"]
        dcp.load({**state, "model": stored}, checkpoint_id=self.folder)
        set_state_dict(
            model,
            optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optim"],
        )
        self.assertEqual(output(model), expected[0])
        # One process has to see the batches of both ranks.
        divisor = stock_ranks().run(fsdp2_divisor) if wrapper == "fsdp2" else 2
        with torch.compiler.set_stance("force_eager"):
            loss = sum(model(batch() + r).square().sum() for r in (0, 1))
            (loss / divisor).backward()
        optimizer.step()
        self.assertEqual(output(model), expected[1])


if __name__ == "__main__":
    run_tests()
