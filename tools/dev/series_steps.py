"""The commits of the upstream series: what each says, and what it adds."""

from typing import NamedTuple


MODULE = "torch/nn/modules/module.py"
EVAL_FRAME = "torch/_dynamo/eval_frame.py"
STATE_DICT = "torch/distributed/checkpoint/state_dict.py"


class Step(NamedTuple):
    message: str
    files: str
    """Patterns for the files that it is the first to add or edit."""
    lines: str = ""
    """A regular expression for the statements that it adds to earlier files."""
    edits: tuple[tuple[str, str, str], ...] = ()
    """What it rewrites: a file, a text, and what stood before. "…" is any text."""


READERS = [
    Step(
        """\
Let load_state_dict take keys with or without "_orig_mod."

torch.compile(module) puts "_orig_mod." into state_dict keys, so compiled and
eager models cannot load each other's checkpoints, and with strict=False they
silently load nothing.

Each module still gets the keys as they were given. Only those that it rejects
for that segment are respelled, so a load that rejected no key does not change.
Nor does what is saved. See Note [Either spelling].""",
        f"""torch/nn/_either_spelling.py {MODULE} {EVAL_FRAME} test/*/*_as_given.py
        test/dynamo/clean_keys_models.py test/dynamo/*_either_spelling.py""",
    ),
    Step(
        """\
Pair a flat parameter's names in order in set_model_state_dict

This cures an existing fault. The names with and without a prefix are two sets,
which need not iterate in one order, so weights could be swapped in silence.""",
        f"{STATE_DICT} test/*/test_flat_parameter_names.py",
    ),
    Step(
        """\
Read either spelling in distributed checkpoints

Directories from dcp.save, and optimizer state that is kept by name, have
"_orig_mod." on disk if the model was compiled. Load plans, set_state_dict and
FSDP now take names with or without it. set_optimizer_state_dict also renames
only whole names: for "0.weight", it garbled "10.weight".""",
        """torch/nn/_ddp_keys.py torch/distributed/_clean_keys.py */default_planner.py
        torch/distributed/fsdp/* */compiled_runs.py test/*/test_either_spelling.py""",
        r"respell_|(names|expected) = \(|modifiers = info|is_flat =",
        (
            (STATE_DICT, " or is_flat:", ":"),
            (
                STATE_DICT,
                "fqn_with_compiler if k…k in",
                "key.replace(fqn, fqn_with_compiler) for key in",
            ),
            (STATE_DICT, "if k == fqn:", "if fqn in k:"),
        ),
    ),
    Step(
        """\
Respell keys for modules that do not simply reject them

A hook or a quantized module may raise KeyError on the other spelling, a model
may have a child of its own named "_orig_mod", and torch.compile(DDP(model))
saves one level more. Such a module now gets a second offer too.""",
        "torch/nn/_key_names.py *_second_offer.py test/*_key_rules.py",
        "",
        (
            (MODULE, "._second_offer ", "._either_spelling "),
            (MODULE, "= Loader(self, ", "= Loader("),
            (EVAL_FRAME, "._second_offer ", "._either_spelling "),
        ),
    ),
]
OPT_IN = [
    Step(
        """\
Let torch.compile(module) stand in for the module (opt-in)

With TORCH_COMPILE_CLEAN_KEYS=1, OptimizedModule's state_dict and load_state_dict
delegate to the original module, so its keys have no "_orig_mod.". Code joins
keys with the names of parameters and children, so the wrapper also stops adding
a level to the tree. That changes its identity: isinstance, == and hash are those
of the module. See Note [A wrapper stands in for its module].""",
        """torch/nn/_clean_keys.py torch/nn/_loading.py torch/nn/_wrapper.py
        torch/nn/_module_proxy.py */_named_member_accessor.py */clean_keys_processes.py
        test/*_module_state_dict.py test/*_switch.py""",
        r"nn(\._| import _)(clean_keys|module_proxy|wrapper)|MODE|ENABLED|Wrapper\b"
        r"|finish_forward|owner_of|in_load_mode",
        (
            (MODULE, "_loading import loader_for", "_second_offer import Loader"),
            (MODULE, "= loader_for(", "= Loader("),
            (
                MODULE,
                "metadata = getattr(loader…loader.state_dict)",
                "load(self, state_dict)",
            ),
            (MODULE, "owner_of(mod, item)", "mod"),
            (
                MODULE,
                "post_hooks: Any…in post_hooks:",
                "for hook in module._load_state_dict_post_hooks.values():",
            ),
            (EVAL_FRAME, "._loading ", "._second_offer "),
            (EVAL_FRAME, 'if _clean_keys.MODE != "0":…self.', "self."),
            (EVAL_FRAME, "(WrapperBase):", "(torch.nn.Module):"),
            (EVAL_FRAME, "(type(self), (self._orig", "(self.__class__, (self._orig"),
            (STATE_DICT, ' and MODE != "0"', ""),
        ),
    ),
    Step(
        """\
Trace the forward hooks of a wrapper that stands in for its module

Walks now put hooks on the wrapper, where Dynamo would skip them.""",
        "torch/_dynamo/variables/* torch/_dynamo/guards.py test/*_one_state.py",
    ),
    Step(
        """\
Take old names in functional_call and in an optimizer's param_names

This also adds the tests that hold a model with wrappers to its eager twin.""",
        """torch/nn/utils/stateless.py torch/optim/* test/*/test_compiled_*
        test/*_hooks.py test/*_proxy.py test/*_twin.py""",
    ),
    Step(
        """\
Say so when old keys may be skipped

With clean keys, code that compares a checkpoint's keys with a model's before
torch sees them skips old keys. torch.load logs a notice once, and a non-strict
load raises if it lost every old key that was meant for a wrapper.""",
        "*_notices.py torch/serialization.py",
        "check_old_keys_loaded",
    ),
]
