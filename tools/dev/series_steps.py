"""The commits of the upstream series: what each says, and what it adds."""

from typing import NamedTuple


KEYS = "torch/nn/_clean_keys.py"
LOADING = "torch/nn/_loading.py"
AMBIGUOUS = "torch/nn/_ambiguous_keys.py"
WRAPPER = "torch/nn/_wrapper.py"
MODULE = "torch/nn/modules/module.py"
EVAL_FRAME = "torch/_dynamo/eval_frame.py"
DISTRIBUTED = "torch/distributed/_clean_keys.py"
STATE_DICT = "torch/distributed/checkpoint/state_dict.py"

Edit = tuple[str, str, str]
"""A file, a text in it, and what stood there before. "…" stands for any text."""


class Step(NamedTuple):
    message: str
    files: list[str]
    """Patterns for the files that it is the first to add or edit."""
    edits: list[Edit]
    """What it changes in the files of earlier steps."""


# Users of the package are told of its converter. PyTorch does not have that.
NOT_UPSTREAM: list[Edit] = [("torch/nn/_old_key_notices.py", "_CONVERT += …\n", "")]

READERS = [
    Step(
        """\
Let load_state_dict take keys with or without "_orig_mod."

torch.compile(module) puts "_orig_mod." into state_dict keys, so compiled and
eager models cannot load each other's checkpoints, and with strict=False they
silently load nothing.

load_state_dict now spells a copy of the dict, and its _metadata, as the model
does. What is saved does not change, and a dict that loaded before loads in the
same way. TORCH_COMPILE_CLEAN_KEYS=0 switches this off. See Note [Clean keys].
""",
        [
            KEYS,
            LOADING,
            MODULE,
            EVAL_FRAME,
            "test/dynamo/clean_keys_models.py",
            "test/dynamo/*_either_spelling.py",
        ],
        [],
    ),
    Step(
        """\
Read either spelling in distributed checkpoints

Directories from dcp.save, and optimizer state that is kept by name, have
"_orig_mod." on disk if the model was compiled. Load plans, set_state_dict and
FSDP's optimizer functions now take names with or without it.
""",
        [
            "torch/distributed/*",
            "test/distributed/*/compiled_runs.py",
            "test/distributed/*_either_spelling.py",
        ],
        [],
    ),
]
OPT_IN = [
    Step(
        """\
Tell a wrapper's "_orig_mod." from a child of that name

A model with such a child loaded only its own spelling. Clean keys need more,
because its old checkpoints have to keep loading.
""",
        [AMBIGUOUS, "test/*_key_rules.py"],
        [
            (KEYS, "\nfrom ._ambiguous_keys import …\n", ""),
            (KEYS, "return drop_all_but_real_children(…)", "return names"),
            (LOADING, "from torch.nn._ambiguous_keys import …\n", ""),
            (LOADING, "if not finds_more_tensors(…return None", "return None"),
        ],
    ),
    Step(
        """\
Let torch.compile(module) stand in for the module (opt-in)

With TORCH_COMPILE_CLEAN_KEYS=1, OptimizedModule's state_dict and load_state_dict
delegate to the original module, so its keys have no "_orig_mod.". Code joins
keys with the names of parameters and children, so the wrapper also stops adding
a level to the tree. That changes its identity: isinstance, == and hash are those
of the module. See Note [A wrapper stands in for its module].
""",
        [
            WRAPPER,
            "torch/_dynamo/variables/*",
            "torch/nn/_module_proxy.py",
            "torch/nn/utils/*",
            "torch/optim/*",
            "test/distributed/*/test_compiled_*",
            "test/*_hooks.py",
            "test/*_one_state.py",
            "test/*_proxy.py",
            "test/*_state_dict.py",
            "test/*_twin.py",
        ],
        [
            (KEYS, "# With TORCH_COMPILE_CLEAN_KEYS=1…\n", ""),
            (KEYS, '("0", "load", "1")', '("0", "load")'),
            (KEYS, "0, load or 1", "0 or load"),
            (KEYS, 'ENABLED = MODE == "1"\n', ""),
            (KEYS, "def clean_param_names(…def renamed(", "def renamed("),
            (AMBIGUOUS, "import warnings\n", ""),
            (AMBIGUOUS, "Iterator, Mapping", "Iterator"),
            (AMBIGUOUS, "\n\ndef _same(…+ 1,\n            )\n            return\n", ""),
            (LOADING, ", warn_if_spellings_differ", ""),
            (LOADING, "    ENABLED,\n", ""),
            (
                LOADING,
                "def respell_state_dict(…) -> Any:",
                "def respell_state_dict(model: Module, state_dict: Mapping[str, Any])"
                " -> Any:",
            ),
            (
                LOADING,
                "    if ENABLED:\n        if _is_clean(…new_keys, metadata)\n",
                "",
            ),
            (
                LOADING,
                "    if ENABLED:\n        if not _is_clean(…        return\n",
                "",
            ),
            (DISTRIBUTED, "from torch.nn._ambiguous_keys import …\n", ""),
            (DISTRIBUTED, "from torch.nn._loading import …\n", ""),
            (DISTRIBUTED, "    ENABLED,\n", ""),
            (DISTRIBUTED, "    if ENABLED:\n        return …\n", ""),
            (DISTRIBUTED, "    warn_if_spellings_differ(…\n", ""),
            (DISTRIBUTED, "    if ENABLED:  # …}\n", ""),
            (STATE_DICT, "from torch.nn._wrapper import …\n", ""),
            (STATE_DICT, "        curr_obj = owner_of(…\n", ""),
            (MODULE, "from torch.nn._wrapper import …\n", ""),
            (MODULE, "owner_of(mod, item)", "mod"),
            (MODULE, "        if isinstance(self, Wrapper):…\n\n", ""),
            (
                MODULE,
                "post_hooks: Any = …for hook in post_hooks:",
                "for hook in module._load_state_dict_post_hooks.values():",
            ),
            (EVAL_FRAME, "from torch.nn._module_proxy import …\n", ""),
            (EVAL_FRAME, "from torch.nn._wrapper import …\n", ""),
            (EVAL_FRAME, "(WrapperBase):", "(torch.nn.Module):"),
            (EVAL_FRAME, "        if _clean_keys.ENABLED:…finish_forward(self)\n", ""),
            (
                EVAL_FRAME,
                "    # The original module saves …load, *args, **kwargs)\n\n",
                "",
            ),
            (
                EVAL_FRAME,
                "(type(self), (self._orig_mod",
                "(self.__class__, (self._orig_mod",
            ),
            (EVAL_FRAME, "        if isinstance(fn, Wrapper):…\n\n", ""),
        ],
    ),
    Step(
        """\
Say so when old keys may be skipped

With clean keys, code that compares a checkpoint's keys with a model's before
torch sees them skips old keys. torch.load logs a notice once, and a non-strict
load raises if it lost every old key that was meant for one of the model's
wrappers.
""",
        ["torch/nn/_old_key_notices.py", "torch/serialization.py", "test/*_notices.py"],
        [
            (name, text, "")
            for name, indent in ((MODULE, " " * 8), (WRAPPER, " " * 4))
            for text in (
                "from torch.nn._old_key_notices import …\n",
                f"{indent}check_old_keys_loaded(…\n",
            )
        ],
    ),
]
WARN = """\
Warn that a compiled model's keys and identity will change

This starts the warning period. The warning comes once a process, and not at all
if TORCH_COMPILE_CLEAN_KEYS is set, to any value.
"""
FLIP = """\
Make clean state_dict keys the default for torch.compile(module)

To land after the warning period: two releases and 180 days.

BC-breaking: state_dict() keys and the names of parameters, buffers and modules
lose "_orig_mod.". A compiled module also takes on the identity of its module:
isinstance, == and hash give the module's answers. Existing checkpoints still
load. TORCH_COMPILE_CLEAN_KEYS=load restores the earlier behavior.
"""
