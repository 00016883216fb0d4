"""The commits of the upstream series: what each says, and what it adds."""

from typing import NamedTuple


PACKAGE = "torch/nn/_compiled"
MODULE = "torch/nn/modules/module.py"
STATE_DICT = "torch/distributed/checkpoint/state_dict.py"
QUANTIZE = "torch/ao/quantization/quantize.py"


class Step(NamedTuple):
    message: str
    files: str
    """Patterns for the files that it adds or edits. The first step to match has one."""
    hunks: tuple[tuple[str, str], ...] = ()
    """For a file of an earlier step, a text in each hunk or import that comes now."""
    stand_ins: tuple[str, ...] = ()
    """Files of upstream_files/, which serve until a step has the package's own."""


def _package(names: str) -> str:
    return " ".join(f"{PACKAGE}/{name}.py" for name in names.split())


def _in(file: str, *texts: str) -> tuple[tuple[str, str], ...]:
    return tuple((file, text) for text in texts)


STEPS = [
    Step(
        """\
Pair a flat parameter's names in order in set_model_state_dict

The names with and without a prefix are two sets, which need not iterate in one
order, so weights could be swapped in silence.""",
        f"{STATE_DICT} test/*/test_flat_parameter_names.py",
    ),
    Step(
        """\
Let load_state_dict take keys with or without "_orig_mod."

torch.compile(module) puts "_orig_mod." into state_dict keys, so compiled and
eager models cannot load each other's checkpoints, and with strict=False they
silently load nothing.

Each module still loads once, and its hooks get the keys as they were given.
Only keys that the tree does not spell that way are respelled after them. What
is saved does not change. See Note [Keys of compiled modules].""",
        _package(
            """__init__ spelling model_names lookup_dict loader level_rules
            load_by_level lenient_check"""
        )
        + f""" {MODULE} torch/utils/_pytree.py test/dynamo/compiled_models.py
        test/dynamo/mode_processes.py test/dynamo/*_either_spelling.py
        test/*_load_hooks.py test/*_random_hooks.py test/*_own_child.py""",
        stand_ins=("advice.py", "mode.py"),
    ),
    Step(
        """\
Read either spelling in distributed checkpoints

Directories from dcp.save, and optimizer state that is kept by name, have
"_orig_mod." on disk if the model was compiled. Load plans, set_state_dict and
FSDP now take names with or without it. set_optimizer_state_dict also renames
only whole names: for "0.weight", it garbled "10.weight".""",
        _package("distributed")
        + """ */default_planner.py */format_utils.py torch/distributed/fsdp/*
        test/*/compiled_runs.py test/*/test_either_spelling.py""",
        _in(STATE_DICT, "respell_", "k == fqn", "is_flat", "import MODE"),
    ),
    Step(
        """\
Add ModuleProxy, a module that stands in for another

It has its module's attributes, hooks and methods, and adds no level to the
tree. OptimizedModule needs that to have the eager model's names. Code that goes
by a module's exact type now treats a proxy as its module.""",
        _package("stand_in proxy proxy_forward proxy_methods")
        + """ torch/ao/ns/* torch/ao/pruning/* torch/ao/quantization/[_fq]*
        */parametrize.py */_named_member_accessor.py */guards.py
        test/*/test_module_proxy.py""",
        _in(MODULE, "unwrap", "owner_of") + _in(STATE_DICT, "owner_of"),
    ),
    Step(
        """\
Let OptimizedModule's state_dict and load_state_dict pass through (opt-in)

With TORCH_COMPILE_CLEAN_KEYS=1, torch.compile(module) saves, loads and names its
parts as the module does. Old checkpoints are cleaned as they load, and a name
that code looks up is found in either spelling. The wrapper is then a proxy, so
isinstance, == and hash are those of the module.

Start reading at test/dynamo/test_optimized_module_state_dict.py.""",
        _package(
            "mode load_clean two_spellings insisting_hooks lookup_sources old_names"
        )
        + """ */eval_frame.py */serialization.py */optimizer.py */stateless.py
        */builder.py */observer.py */parallel/* */state_dict_loader.py test/*""",
        _in(MODULE, "CleanLoader", "new_state_dict")
        + _in(STATE_DICT, "clean_copy")
        + _in(QUANTIZE, "current_module_name"),
    ),
]
