# Note [Either spelling]
# torch.compile(module) returns a *wrapper*, which puts the *segment* "_orig_mod." into
# its module's keys. A dict has to load wherever the wrappers were when it was saved.
# Hooks and overrides write and take keys of their own, so nothing is predicted: each
# module gets the keys as they were given, and only those that it rejects are respelled.
from contextvars import ContextVar
from functools import cached_property
from typing import Any


SEGMENT = "_orig_mod"
OLD = f"{SEGMENT}."
offered_to: ContextVar[object] = ContextVar("offered_to", default=None)


def strip(name: str) -> str:
    name = "." + name  # "my_orig_mod." is no segment.
    while "._orig_mod." in name:
        name = name.replace("._orig_mod.", ".")
    return name[1:]


def is_wrapper(module: Any) -> bool:
    return SEGMENT in module._modules and "dynamo_ctx" in vars(module)


def members(module: Any) -> set[str]:
    tables = (module._modules, module._parameters, module._buffers)
    own = {"_extra_state", *(name for table in tables for name in table.keys())}
    return own | members(module._orig_mod) if is_wrapper(module) else own


def with_segment(wrapper: Any, state_dict: Any, prefix: str) -> dict[str, str]:
    """New names for the keys that a wrapper rejects."""
    own = {*wrapper._modules, *wrapper._parameters, *wrapper._buffers}
    names = [k.removeprefix(prefix) for k in state_dict.keys() if k.startswith(prefix)]
    stray = [name for name in names if name.partition(".")[0] not in own]
    if any(name.startswith(OLD) for name in names):  # Then the rest may be extras.
        known = members(wrapper)
        stray = [name for name in stray if name.partition(".")[0] in known]
    return {prefix + name: prefix + OLD + name for name in stray}


def rename(state_dict: Any, new_keys: dict[str, str]) -> dict[str, str]:
    """Return the earlier name of each key that moved. None replaces another."""
    moved = {new: key for key, new in new_keys.items() if new not in state_dict}
    for new, key in moved.items():
        state_dict[new] = state_dict.pop(key)
    return moved


class Offer:
    """A module's turn in a load, which can be taken back and made with other keys."""

    def __init__(self, module: Any, state_dict: Any, prefix: str, *args: Any) -> None:
        self.module, self.state_dict, self.prefix = module, state_dict, prefix
        self.metadata, _, missing, self.unexpected, errors = args
        self.reports, self.given = args[2:], state_dict.copy()  # Hooks edit the dict.
        self.ends = len(missing), len(self.unexpected), len(errors)

    def make(self) -> list[str]:
        args = (self.state_dict, self.prefix, self.metadata, True, *self.reports)
        token = offered_to.set(self.module)
        try:
            self.module._load_from_state_dict(*args)
        finally:
            offered_to.reset(token)
        return list(self.unexpected[self.ends[1] :])  # What the module rejects.

    def make_again(self) -> list[str]:
        for report, end in zip(self.reports, self.ends):
            del report[end:]
        self.state_dict.clear()
        self.state_dict.update(self.given)
        return self.make()


class Loader:
    def __init__(self, state_dict: Any, assign: bool) -> None:
        self.versions = getattr(state_dict, "_metadata", None) or {}
        self.flags = {"assign_to_params_buffers": assign} if assign else {}
        self.given_names: dict[str, str] = {}

    @cached_property
    def clean_versions(self) -> dict[str, Any]:
        # A wrapper's entry and its module's get one path. The longer, inner one wins.
        paths = sorted(self.versions, key=len)
        return {strip(f"{path}.")[:-1]: self.versions[path] for path in paths}

    def load(self, *args: Any) -> None:
        offer = Offer(*args)
        self.find_version(offer)
        offer.unexpected[offer.ends[1] :] = map(self.given_name, self.place(offer))

    def find_version(self, offer: Offer) -> None:
        prefix = offer.prefix
        is_own = prefix[:-1] in self.versions and prefix + SEGMENT not in self.versions
        if not is_own and SEGMENT not in offer.module._modules:
            entry = self.clean_versions.get(strip(prefix)[:-1], offer.metadata)
            offer.metadata = {**entry, **self.flags}

    def place(self, offer: Offer) -> list[str]:
        """Load a module's own state. Return the keys that fit in no spelling."""
        rejected = offer.make()
        if rejected and is_wrapper(offer.module):
            new_keys = with_segment(offer.module, offer.state_dict, offer.prefix)
            moved = self.move(offer.state_dict, new_keys)
            return [key for key in rejected if key not in moved]
        while new_keys := self.without_segment(rejected, offer.prefix):
            if new_keys.keys() - offer.given.keys():  # A hook has renamed them.
                new_keys = self.without_segment(offer.given, offer.prefix)
            if not self.move(offer.given, new_keys):
                break
            rejected = offer.make_again()
        return rejected

    def without_segment(self, keys: Any, prefix: str) -> dict[str, str]:
        old = prefix + OLD
        return {k: prefix + k[len(old) :] for k in keys if str(k).startswith(old)}

    def move(self, state_dict: Any, new_keys: dict[str, str]) -> set[str]:
        moved = rename(state_dict, new_keys)
        self.given_names.update(zip(moved, map(self.given_name, moved.values())))
        return set(moved.values())

    def given_name(self, key: str) -> str:
        return self.given_names.get(key, key)


def rewrite_old_keys(wrapper: Any, state_dict: Any, prefix: str, *args: Any) -> None:
    """A wrapper's last pre-hook, for loaders that have their own recursion."""
    is_offer = offered_to.get() is wrapper
    if not is_offer and rename(state_dict, with_segment(wrapper, state_dict, prefix)):
        versions = getattr(state_dict, "_metadata", {})
        for path in [path for path in versions if f"{path}.".startswith(prefix)]:
            inner_path = (prefix + OLD + path[len(prefix) :]).rstrip(".")
            versions.setdefault(inner_path, versions[path])
