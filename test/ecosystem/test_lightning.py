import lightning
import pytest
from lightning.pytorch.strategies.model_parallel import (
    _align_compiled_param_names_with_module,
)
from tiny_models import fit, lightning_logits, Lit, llama, same

from stock_processes import stock
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import OptimStateKeyType


@pytest.mark.parametrize("old", [True, False])
def test_resume_and_load_from_checkpoint(layout, old, tmp_path):
    path = tmp_path / "last.ckpt"
    saved = stock().run(fit, 0, layout, 1, path) if old else fit(0, layout, 1, path)
    for target in (layout, "eager"):
        assert same(Lit.load_from_checkpoint(path, layout=target), saved)
        assert same(fit(1, target, 2, resume=path), fit(0, "eager", 2))
    if not old:
        assert same(stock().run(lightning_logits, path), saved)


def test_fabric(layout, tmp_path):
    fabric = lightning.Fabric(accelerator="cpu")
    for source, target in ((layout, "eager"), ("eager", layout)):
        first, second = (
            fabric.setup(llama(seed, kind), _reapply_compile=False)
            for seed, kind in enumerate((source, target))
        )
        fabric.save(tmp_path / source, {"model": first})
        fabric.load(tmp_path / source, {"model": second})
        assert same(second, llama(0))


def test_model_parallel_strategy_adds_the_segment_itself(layout):
    model = Lit(0, layout)
    state = get_optimizer_state_dict(model, model.configure_optimizers())
    aligned = _align_compiled_param_names_with_module(state, model)
    rekeyed = FSDP.rekey_optim_state_dict(aligned, OptimStateKeyType.PARAM_ID, model)
    shapes = {i: entry["exp_avg"].shape for i, entry in rekeyed["state"].items()}
    assert shapes == {i: p.shape for i, p in enumerate(model.parameters())}
