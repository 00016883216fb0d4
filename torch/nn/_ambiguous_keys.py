# Keys that can be read in two ways: a segment that may be a real child's name, and
# one key in two spellings. See Note [Clean keys].
from __future__ import annotations

import warnings
from collections import defaultdict
from typing import Any, TYPE_CHECKING

import torch


if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping

    from torch.nn import Module


_OLD = "_orig_mod."


def path_steps(name: str) -> Iterator[tuple[str, str]]:
    """For ``"a.b.c"``, yield ``("", "a.")``, ``("a.", "b.")``, ``("a.b.", "c")``."""
    *modules, member = name.split(".")
    path = ""
    for module in modules:
        yield path, f"{module}."
        path += f"{module}."
    yield path, member


def _owner(module: Module, word: str, is_skipped: Callable[[Module], bool]) -> Module:
    """Look inside DDP, FSDP and activation checkpointing, which keys may omit."""
    while is_skipped(module):
        module = module.get_submodule("_orig_mod")
    if word not in module._modules:
        is_ddp = isinstance(module, torch.nn.parallel.DistributedDataParallel)
        for level, child in module._modules.items():
            if child is not None and (is_ddp or level.endswith("_wrapped_module")):
                return _owner(child, word, is_skipped)
    return module


def find_member(
    model: Module, name: str, is_skipped: Callable[[Module], bool] = lambda _: False
) -> Any:
    """Return the module ``"a.b."`` or the tensor ``"a.b"``, or None."""
    *path, member = name.split(".")
    module: Any = model
    for word in path:
        children = _owner(module, word, is_skipped)._modules
        if word not in children or children[word] is None:
            return None
        module = children[word]
    if not member:
        return module
    module = _owner(module, member, is_skipped)
    for tensors in (module._parameters, module._buffers):
        if member in tensors:
            return tensors[member]
    if member == "_extra_state":
        if module.__class__.get_extra_state is not torch.nn.Module.get_extra_state:
            return module
    return None


def drop_all_but_real_children(
    model: Module, names: list[str], adds_segment: Callable[[Module], bool]
) -> list[str]:
    """Clean ``names`` for a model whose author named a child ``_orig_mod``."""
    words_after = defaultdict(set)
    for name in names:
        for path, word in path_steps(name):
            words_after[path].add(word)

    def exists(clean_name: str) -> bool:
        return find_member(model, clean_name, adds_segment) is not None

    def is_real_child(path: str, clean_path: str, next_word: str) -> bool:
        parent, child = clean_path, clean_path + _OLD
        if not exists(child):
            return False
        # A wrapper puts its segment on all names here, so they share one answer.
        on_all_names = words_after[path] <= {_OLD, ""}
        words = words_after[path + _OLD] if on_all_names else {next_word} - {_OLD}
        # After a child's name comes a member of that child, not of its parent.
        return not any(exists(parent + w) and not exists(child + w) for w in words)

    def clean(name: str) -> str:
        result = ""
        steps = list(path_steps(name))
        for i, (path, word) in enumerate(steps):
            if word != _OLD or is_real_child(path, result, steps[i + 1][1]):
                result += word
        return result

    return [clean(name) for name in names]


def finds_more_tensors(model: Module, new_keys: dict[str, str], prefix: str) -> bool:
    """With a real child, a partial dict can fit in two ways. The given way wins."""

    def exists(key: str) -> bool:
        return find_member(model, key.removeprefix(prefix)) is not None

    return any(exists(new) and not exists(key) for key, new in new_keys.items())


def _same(a: object, b: object) -> bool:
    if isinstance(a, (str, bytes)):
        return a == b
    # Comparing whole DTensors would start a collective.
    a, b = getattr(a, "_local_tensor", a), getattr(b, "_local_tensor", b)
    try:
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
    except (AssertionError, RuntimeError, TypeError):
        return a is b
    return True


def warn_if_spellings_differ(
    state_dict: Mapping[str, Any], new_keys: dict[str, str], stacklevel: int
) -> None:
    if len(set(new_keys.values())) == len(new_keys):
        return
    last_spelling = dict(zip(new_keys.values(), new_keys))
    for key, new in new_keys.items():
        later = last_spelling[new]
        if later != key and not _same(state_dict[key], state_dict[later]):
            warnings.warn(
                f'state_dict has different values for "{key}" and "{later}", two '
                "spellings of one key. Of each such pair, the later entry is loaded.",
                stacklevel=stacklevel + 1,
            )
            return
