"""The commits of the upstream series: what each says, and what it adds."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


PACKAGE = "torch/nn/_compiled"
MODULE = "torch/nn/modules/module.py"
EVAL_FRAME = "torch/_dynamo/eval_frame.py"
STATE_DICT = "torch/distributed/checkpoint/state_dict.py"


class Step(NamedTuple):
    """One commit. A file that several commits edit comes with the first of them."""

    message: str
    files: Sequence[str]
    """Patterns for the files that it adds or edits. The first step to match has one."""
    hunks: Mapping[str, Sequence[str]] = {}
    """For a file of an earlier step, a text in each hunk that comes only now."""
    lines: Mapping[str, Sequence[str]] = {}
    """The same for single lines, such as imports, in a hunk that came earlier."""
    stand_ins: Sequence[str] = ()
    """Files of upstream_files/, which serve until a step has the package's own."""


def _package(*names: str) -> list[str]:
    return [f"{PACKAGE}/{name}.py" for name in names]


def _tests(*names: str) -> list[str]:
    return [f"test/*/{name}.py" for name in names]


STEPS = [
    Step(
        """\
Pair a flat parameter's names in order in set_model_state_dict

The names with and without a prefix are two sets, which need not iterate in one
order, so weights could be swapped in silence.""",
        [STATE_DICT, *_tests("test_flat_parameter_names")],
    ),
    Step(
        """\
Rename only whole names in set_optimizer_state_dict

For a compiled FSDP model it renamed every name that contains another, so
renaming "0.weight" garbled "10.weight".""",
        _tests("test_optimizer_names"),
        hunks={STATE_DICT: ["k == fqn"]},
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
        [
            MODULE,
            *_package("__init__", "lookups/__init__", "lookups/alias_dict"),
            *_package("names/__init__", "names/keys", "names/tree", "names/cleaning"),
            *_package("loading/__init__", "loading/loader", "loading/hook_dict"),
            *_package("loading/levels", "loading/by_level", "loading/lenient_check"),
            *_tests("compiled_models", "mode_processes", "test_name_a_child_orig_mod"),
            *_tests("test_load_either_spelling", "test_load_with_*"),
        ],
        stand_ins=["advice.py", "mode.py"],
    ),
    Step(
        """\
Let OptimizedModule's state_dict and load_state_dict pass through (opt-in)

With TORCH_COMPILE_CLEAN_KEYS=1, torch.compile(module) saves and loads as the
module does, so a checkpoint no longer shows whether its model was compiled.

Code joins keys with the names from named_parameters(), so the wrapper has to
name its parts as the module does too. It becomes a proxy for the module, and
what is compiled stays the same. See Note [Hooks of a wrapper].

Start reading at test/dynamo/test_optimized_module_state_dict.py.""",
        [
            "torch/_dynamo/*",
            "torch/nn/utils/_named_member_accessor.py",
            "torch/utils/checkpoint.py",
            *_package("mode", "proxy/*", "loading/*"),
            *_tests("test_optimized_module_state_dict", "test_choose_key_mode"),
            *_tests("test_save_and_load_compiled", "test_override_state_dict"),
            *_tests("test_load_old_keys_with_hooks", "test_use_compiled_attributes"),
            *_tests("test_*_compiled_module", "test_walk_compiled_model"),
            *_tests("compiled_runs", "test_train_compiled_on_ranks"),
        ],
        hunks={
            MODULE: [
                "owner_of(",
                "unwrap(",
                "CleanLoader(",
                "hooks_in(",
                "HooksToRun(",
                "select(",
                "select = ",
                "   )):",
            ],
            STATE_DICT: ["owner_of("],
        },
        lines={
            MODULE: ["import CleanLoader", "_compiled.proxy."],
            STATE_DICT: ["import owner_of"],
        },
    ),
    Step(
        """\
Read either spelling in distributed checkpoints

Directories from dcp.save, and optimizer state that is kept by name, have the
names of the model that saved them, and never meet load_state_dict. So a run
could not resume once it was compiled differently.""",
        [
            *_package("distributed"),
            "*/default_planner.py",
            "*/format_utils.py",
            "torch/distributed/fsdp/*",
            *_tests("test_resume_*", "test_checkpoint_compiled_on_ranks"),
        ],
        hunks={STATE_DICT: ["state(model", "state(state_dict", "is_flat", "copy("]},
        lines={STATE_DICT: ["import respell_", "import clean_copy", "import MODE"]},
    ),
    Step(
        """\
Find a key in either spelling in the dicts of state_dict() and torch.load

Scripts compare a file's keys with a compiled model's before they load it. With
clean keys and an old file, they would find no match and load nothing.""",
        [
            *_package("lookups/*"),
            "*/state_dict_loader.py",
            "torch/serialization.py",
            "torch/utils/_pytree.py",
            *_tests("test_look_up_keys"),
        ],
        hunks={MODULE: ["from_model."]},
        lines={
            MODULE: ["import from_model"],
            EVAL_FRAME: ["note_wrapper", "saves_for_wrapper"],
        },
    ),
    Step(
        """\
Take old names in functional_call, optimizers, DDP and tensor parallelism

With clean keys, a name such as "_orig_mod.fc" that is written into a script
would be passed over in silence.""",
        [
            *_package("names/old_names"),
            "*/optimizer.py",
            "*/parallel/*",
            "*/stateless.py",
            *_tests("test_use_old_names", "test_parallelize_by_old_names"),
        ],
    ),
    Step(
        """\
Let torch.ao treat a compiled layer as its module

It finds layers by their exact type. With clean keys a wrapper has no child for
it to find, so a compiled layer would be skipped in silence.""",
        ["torch/ao/*", "*/parametrize.py", *_tests("test_quantize_compiled_model")],
    ),
]
