"""Models and checks for the tests of Note [Keys of compiled modules]."""

import contextlib
import copy
import functools
import gc
import tempfile
import warnings
import weakref
from collections import OrderedDict

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

import torch
from torch import nn
from torch.testing._internal.common_utils import TestCase


class Versioned(nn.Module):
    """Converts values that an earlier version saved, so a lost version shows."""

    _version = 3

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(4) + 0.5)

    def forward(self, x):
        return x * self.scale

    def _load_from_state_dict(self, state_dict, prefix, local_metadata, *args):
        if local_metadata.get("version", 0) < 3 and f"{prefix}scale" in state_dict:
            state_dict[f"{prefix}scale"] = state_dict[f"{prefix}scale"] * 100
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)


class ExtraState(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = torch.rand(()).item()

    def forward(self, x):
        return x + self.shift

    def get_extra_state(self):
        return self.shift

    def set_extra_state(self, state):
        self.shift = state


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.versioned = Versioned()
        self.extra = ExtraState()
        self.register_buffer("offset", torch.randn(4))
        self.register_buffer("scratch", torch.ones(4), persistent=False)

    def forward(self, x):
        return self.extra(self.versioned(self.fc(x))) + self.offset * self.scratch


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(4, 4)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(4, 4, bias=False)
        self.head.weight = self.stem.weight

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


def compiled(module, **options):
    return torch.compile(module, backend="eager", **options)


def wrap(model, path, wrapper=compiled):
    """Put a wrapper around the module at ``path``. Return the model's new root."""
    if not path:
        return wrapper(model)
    parent, _, name = path.rpartition(".")
    setattr(model.get_submodule(parent), name, wrapper(model.get_submodule(path)))
    return model


def twice(module):
    # torch.compile of a wrapper does not nest them.
    inner = compiled(module)
    return type(inner)(inner, inner.dynamo_ctx)


LAYOUTS = {
    "eager": [],
    "root": [("", compiled)],
    "blocks": [("blocks.0", compiled), ("blocks.1", compiled)],
    "leaf": [("stem", compiled), ("blocks.0.versioned", compiled)],
    "nested": [("blocks.0.fc", compiled), ("blocks.0", twice), ("", twice)],
    "disabled": [("blocks.1", torch.compiler.disable), ("", torch.compiler.disable)],
}
WRAPPED = [layout for layout in LAYOUTS if layout != "eager"]


def build(layout="eager", seed=0):
    torch.manual_seed(seed)
    model = Net()
    for path, wrapper in LAYOUTS[layout]:
        model = wrap(model, path, wrapper)
    return model


def saved(layout="eager", seed=0):
    return build(layout, seed).state_dict()


def old_names(module, prefix=""):
    """Map the old name of every parameter and buffer to the tensor."""
    if isinstance(module, torch._dynamo.OptimizedModule):
        return old_names(module._orig_mod, f"{prefix}_orig_mod.")
    tensors = {**module._parameters, **module._buffers}
    names = {prefix + name: t for name, t in tensors.items() if t is not None}
    for name, child in module._modules.items():
        names.update(old_names(child, f"{prefix}{name}."))
    return names


def saved_around_ddp(layout):
    """What torch.compile(DDP(model)) saves. DDP only adds a level to it."""
    return compiled(nn.ModuleDict({"module": build(layout)})).state_dict()


def with_own_child(paths, clash):
    """A model whose author called a child _orig_mod. It may share a name with it."""
    child = nn.Sequential(OrderedDict(fc=nn.Linear(1, 1), only_child=nn.Linear(1, 1)))
    members = {"_orig_mod": child, "fc" if clash else "other": nn.Linear(1, 1)}
    model = nn.Sequential(OrderedDict(outer=nn.Sequential(OrderedDict(members))))
    for path in paths:
        model = wrap(model, path)
    return model


def load_by_own_recursion(model, given):
    """What some libraries do in place of load_state_dict."""
    state, missing, unexpected, errors = copy.copy(given), [], [], []

    def visit(module, prefix):
        metadata = getattr(given, "_metadata", {}).get(prefix[:-1], {})
        args = (metadata, True, missing, unexpected, errors)
        module._load_from_state_dict(state, prefix, *args)
        for name, child in module._modules.items():
            visit(child, f"{prefix}{name}.")

    visit(model, "")
    return missing + unexpected + errors


LEAVES = {
    "linear": lambda: nn.Linear(1, 1),
    "norm": lambda: nn.BatchNorm1d(1),
    "versioned": Versioned,
    "extra": ExtraState,
    "empty": nn.Identity,
}
WRAPPERS = {
    "none": lambda module: module,
    "compile": compiled,
    "disable": torch.compiler.disable,
    "twice": twice,
}


def nodes(children):
    """A leaf's kind, and the wrappers that it gets when saving and when loading."""
    wrappers = st.sampled_from(list(WRAPPERS))
    return st.tuples(st.sampled_from(list(LEAVES)), wrappers, wrappers, children)


def trees(names=("a", "ab", "0", "module", "my_orig_mod", "_orig_mod")):
    names = st.sampled_from(names)
    return st.recursive(
        nodes(st.just({})),
        lambda child: nodes(st.dictionaries(names, child, min_size=1, max_size=3)),
        max_leaves=6,
    )


def is_ambiguous(tree, is_own_child=False):
    """Old keys cannot tell a wrapper from one own _orig_mod inside another."""
    children = tree[3]
    return (is_own_child and "_orig_mod" in children) or any(
        is_ambiguous(child, name == "_orig_mod") for name, child in children.items()
    )


def make(tree, side, log):
    kind, saving, loading, children = tree
    module = LEAVES[kind]()
    for name, child in children.items():
        module.add_module(name, make(child, side, log))

    def record(module, *args):
        args = [
            list(a) if hasattr(a, "keys") and "version" not in a else a for a in args
        ]
        log.append(f"{type(module).__name__}{args}")

    module.register_state_dict_pre_hook(record)
    module.register_state_dict_post_hook(record)
    module.register_load_state_dict_pre_hook(record)
    module.register_load_state_dict_post_hook(record)
    return WRAPPERS[{"saving": saving, "loading": loading}.get(side, "none")](module)


def build_tree(tree, side, seed, log=None):
    torch.manual_seed(seed)
    model = make(tree, side, [] if log is None else log)
    for tensor in [*model.parameters(), *model.buffers()]:
        tensor.detach().copy_(torch.randint(1, 10**6, ()))
    return model


def saved_tree(tree, side):
    return build_tree(tree, side, seed=0).state_dict()


quick = settings(
    max_examples=100,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def renaming_hook(rename):
    """A load pre-hook that gives each name a new one, or None to drop it."""

    def hook(module, state, prefix, *args):
        items = [(rename(key[len(prefix) :]), state.pop(key)) for key in list(state)]
        state.update({prefix + name: v for name, v in items if name is not None})

    return hook


def output(model):
    """Depends on every value in the model, and not on the code under test."""
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        return model(torch.arange(8.0).reshape(2, 4))


@contextlib.contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


class Recorder:
    """A backend that keeps the operations of each graph, and counts their runs."""

    def __init__(self):
        self.graphs = []
        self.runs = 0

    def __deepcopy__(self, memo):
        return self

    def __call__(self, graph, inputs):
        nodes = [node for node in graph.graph.nodes if node.op.startswith("call")]
        self.graphs.append([getattr(n.target, "__name__", n.target) for n in nodes])

        def run(*args):
            self.runs += 1
            return graph(*args)

        return run


class CompiledTestCase(TestCase):
    def setUp(self):
        super().setUp()
        torch._dynamo.reset()

    @functools.cached_property
    def folder(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        return folder.name

    def assertSameState(self, actual, expected):
        self.assertEqual(list(actual), list(expected))
        self.assertEqual(dict(actual), dict(expected), atol=0, rtol=0)
        self.assertEqual(
            list(getattr(actual, "_metadata", {}).items()),
            list(getattr(expected, "_metadata", {}).items()),
        )

    def assertLoadKeepsNothing(self, model, state):
        """A checkpoint may fill the memory, so it must not wait for a collection."""
        gc.disable()
        self.addCleanup(gc.enable)
        tensors = [weakref.ref(v) for v in state.values() if torch.is_tensor(v)]
        model.load_state_dict(state)
        state.clear()
        self.assertEqual([ref for ref in tensors if ref() is not None], [])

    def assertHasWeightsOf(self, model, seed):
        self.assertEqual(output(model), output(build(seed=seed)), atol=0, rtol=0)
