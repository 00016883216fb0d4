# Mode "load": each module gets its keys as they were given. After its pre-hooks, those
# that the tree does not spell that way are respelled, for that one level.
from functools import cached_property, partial
from typing import Any

from . import model_names as tree
from .lenient_check import check_filled
from .level_rules import all_levels, fits_wrapper, is_for, Moves, one_level, respell
from .loader import load_once, Loader, refill, turn
from .lookup_dict import LookupDict, with_lookups
from .mode import MODE
from .spelling import as_saved, mentions, OLD, SEGMENT, strip


class LevelLoader(Loader):
    def __init__(self, model: Any, state_dict: Any, assign: bool) -> None:
        super().__init__()
        self.model, self.given = model, state_dict
        self.flags = {"assign_to_params_buffers": assign} if assign else {}
        self.drops_ddp = tree.has_level_of_ddp(model, state_dict.keys())
        self.moves: list[Moves] = []
        self.given_names: dict[str, str] = {}

    def method_for(self, module: Any, state_dict: Any, prefix: str) -> Any:
        load = module._load_from_state_dict
        is_overridden = getattr(load, "__func__", None) is not self.plain
        if is_overridden or module._load_state_dict_pre_hooks:
            return partial(self._load_with_own_code, module)
        if SEGMENT in module._modules:
            if not fits_wrapper(module, state_dict, prefix):
                self._respell(module, state_dict, prefix)
                if not fits_wrapper(module, state_dict, prefix):
                    return partial(load_once, module, lambda keys: keys)
            return lambda *args: None  # It has nothing to load, or to report.
        elif prefix + OLD in "".join(state_dict) or self.drops_ddp:
            if self.drops_ddp or f"\n{prefix}{OLD}" in "\n" + "\n".join(state_dict):
                self._respell(module, state_dict, prefix)
        return load

    def _load_with_own_code(
        self, module: Any, state_dict: Any, prefix: str, metadata: Any, *args: Any
    ) -> None:
        def is_stray(key: str) -> bool:
            owner, rest = tree.follow(module, str(key).removeprefix(prefix))
            return self.drops_ddp or tree.adds_segment(owner) or rest.startswith(OLD)

        def finds(keys: LookupDict, name: str, key: str) -> bool:
            return is_stray(key) and not keys.was_just_listed()

        def respelled(keys: Any) -> Any:
            # A copy, so that an override finds its dict as it left it after super().
            written = {self._clean(key) for key in keys if key not in given}
            superseded = {key for key in strays if self._clean(key) in written}
            keys = {k: v for k, v in keys.items() if k not in superseded}
            self._respell(module, keys, prefix)
            moved.update(zip(*self.moves[-1]))
            return keys

        given, strays = set(state_dict), list(filter(is_stray, state_dict))
        moved: dict[str, str] = {}
        offered = with_lookups(state_dict, finds, self._clean) if strays else state_dict
        # What was found by path may be a wrapper's entry, or none.
        if metadata.get("version") != module._version or self.drops_ddp:
            metadata = {**self._versions.get(prefix[:-1], metadata), **self.flags}
        unexpected, start = args[2], len(args[2])
        load_once(module, respelled, offered, prefix, metadata, *args)
        refill(state_dict, respelled(offered))
        # An override may report the keys by itself.
        placed = {
            k
            for k in moved
            if k != moved[k] and is_for(module, moved[k][len(prefix) :])
        }
        unexpected[start:] = [key for key in unexpected[start:] if key not in placed]

    def _clean(self, key: Any) -> str:
        return strip(str(key)).removeprefix("module." if self.drops_ddp else "")

    @cached_property
    def _versions(self) -> Any:
        return tree.respelled_metadata(self.model, self.given)

    def _respell(self, module: Any, state_dict: Any, prefix: str) -> None:
        def without_ddp(module: Any, names: list[str]) -> list[str]:
            return [name.removeprefix("module.") for name in one_level(module, names)]

        is_top = self.drops_ddp and not strip(as_saved(prefix))
        rule = without_ddp if is_top else one_level
        self.moves.append(respell(module, state_dict, prefix, rule))

    def report_as_given(self, unexpected: list[str]) -> None:
        names = self.given_names
        while unexpected and self.moves:  # Only now, since most loads report no key.
            pairs = [pair for pair in zip(*self.moves.pop(0)) if pair[0] != pair[1]]
            names.update([(as_saved(b), names.get(as_saved(a), a)) for a, b in pairs])
        unexpected[:] = [names.get(as_saved(str(key)), key) for key in unexpected]

    def finish(self, missing: list[str], unexpected: list[str]) -> None:
        super().finish(missing, unexpected)
        if unexpected and mentions(SEGMENT, missing + unexpected):
            reported_as = {key: key for key in self.given.keys()}
            check_filled(self.model, reported_as, missing, unexpected)


def after_pre_hooks(module: Any, state_dict: Any, prefix: str) -> Any:
    """Return the dict that a module takes its weights from."""
    loading, edit = turn.get() or (None, None)
    if loading is module and edit:
        return edit(state_dict)
    # A library with its own recursion meets no loader, but it meets the wrappers.
    if MODE == "load" and not fits_wrapper(module, state_dict, prefix):
        if tree.adds_segment(module):
            respell(module, state_dict, prefix, all_levels)
            respell(module, state_dict, prefix, one_level)
            if metadata := getattr(state_dict, "_metadata", None):
                metadata.update(tree.respelled_metadata(module, state_dict, prefix))
    return state_dict
