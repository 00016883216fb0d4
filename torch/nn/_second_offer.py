# Keys in another spelling that a module does not simply reject. It may fail on them,
# ignore them, or take them for those of a real child. See Note [Either spelling].
from __future__ import annotations

import re
from collections import OrderedDict
from functools import cached_property
from typing import Any

import torch
from torch.nn import _either_spelling
from torch.nn._ddp_keys import DDP
from torch.nn._either_spelling import (
    is_wrapper,
    members,
    Offer,
    offered_to,
    OLD,
    rename,
    SEGMENT,
    strip,
    with_segment,
)
from torch.nn._key_names import (
    as_saved,
    clean_names,
    find_member,
    renamed,
    respelled,
    spell,
    without_root_ddp,
)


def has_own_code(module: Any) -> bool:
    """Whether a hook or an override decides what a module makes of its keys."""
    hooks = module._load_state_dict_pre_hooks
    if hooks and len(hooks) > (1 if is_wrapper(module) else 0):
        return True
    load = getattr(module._load_from_state_dict, "__func__", None)
    return load is not torch.nn.Module._load_from_state_dict


def _is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter)


class GuardedOffer(Offer):
    """What a hook does to a tensor cannot be taken back, and must not happen twice."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.tensors = [
            (key, value, value._version)
            for key, value in self.given.items()
            if _is_plain(value) and not value.is_inference()
        ]

    def make_again(self) -> list[str]:
        # Loading a module's own state_dict() writes to the given tensors too.
        own = [*self.module._parameters.values(), *self.module._buffers.values()]
        for key, value, version in self.tensors:
            if value._version != version:
                if value.data_ptr() not in (t.data_ptr() for t in own if _is_plain(t)):
                    raise RuntimeError(
                        f'A load hook of {self.module._get_name()} changed "{key}" in '
                        "place, and would do so again for the other spelling. Let it "
                        "assign a new tensor, and read the checkpoint again."
                    )
        return super().make_again()


def _has_own_real_child(module: Any) -> bool:
    if SEGMENT not in module._modules:
        return False
    return not is_wrapper(module) or _has_own_real_child(module._modules[SEGMENT])


def _split(name: str) -> tuple[str, str]:
    """The segments at the start of a name, and the rest."""
    rest = re.sub(r"^(_orig_mod\.)*", "", name)
    return name.removesuffix(rest), rest


def _first_words(names: list[str]) -> set[str]:
    return {name.partition(".")[0] for name in names}


def _around_real_child(offer: Offer, rejected: list[str]) -> dict[str, str]:
    """New names, if a wrapper's segment and a real child's were mixed up."""
    module, prefix = offer.module, offer.prefix
    keys = [key for key in offer.given if str(key).startswith(prefix)]
    names = [key.removeprefix(prefix) for key in keys]
    rejected = [key.removeprefix(prefix) for key in rejected]
    # The module rejects its child's members if a wrapper above took the child's name.
    child = module._modules[SEGMENT]
    was_taken = not is_wrapper(module) and _first_words(rejected) & members(child)
    clean = clean_names(module, [OLD + n for n in names] if was_taken else names)
    new = [spell(module, _split(c)[0]) + _split(n)[1] for c, n in zip(clean, names)]
    if is_wrapper(module):
        is_needed = bool(with_segment(module, dict.fromkeys(keys), prefix))
    else:  # Or else some member of the module has to get keys only that way.
        is_needed = bool(was_taken or _first_words(new) - _first_words(names))
    if not is_needed or len(set(new)) < len(new):
        return {}
    return {key: prefix + b for key, a, b in zip(keys, names, new) if a != b}


class Loader(_either_spelling.Loader):
    def __init__(self, model: Any, state_dict: Any, assign: bool) -> None:
        super().__init__(state_dict, assign)
        self.model, self.state_dict, self.keys = model, state_dict, list(state_dict)
        # With DDP or a real child, a clean path does not find a module's version.
        self.needs_own_versions = DDP[:-1] in self.versions

    @cached_property
    def own_versions(self) -> Any:
        given: Any = OrderedDict.fromkeys(self.keys)
        given._metadata = self.versions
        return respelled(self.model, given)[1]

    @cached_property
    def ddp_keys(self) -> set[str]:
        keys = [key for key in self.keys if isinstance(key, str)]
        return set(keys).difference(without_root_ddp(self.model, keys))

    def load(
        self,
        module: Any,
        state: Any,
        prefix: str,
        meta: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        args = (state, prefix, meta, strict, missing, unexpected, errors)
        has_real_child = SEGMENT in module._modules and _has_own_real_child(module)
        if has_real_child:
            self.needs_own_versions = True
        if has_real_child or has_own_code(module):
            super().load(module, *args)
        elif SEGMENT in module._modules:
            self._load_wrapper(module, args)
        else:  # Most modules edit no dict, and are quicker without an Offer.
            ends = len(missing), len(unexpected), len(errors)
            module._load_from_state_dict(*args)
            if len(unexpected) > ends[1]:
                self.move(state, self.without_segment(unexpected[ends[1] :], prefix))
                del missing[ends[0] :], unexpected[ends[1] :], errors[ends[2] :]
                super().load(module, *args)

    def _load_wrapper(self, wrapper: Any, args: tuple[Any, ...]) -> None:
        state, prefix, *_, unexpected, _ = args
        end, token = len(unexpected), offered_to.set(wrapper)
        try:
            wrapper._load_from_state_dict(*args)
        finally:
            offered_to.reset(token)
        if rejected := unexpected[end:]:
            moved = self.move(state, with_segment(wrapper, state, prefix))
            unexpected[end:] = [self.given_name(k) for k in rejected if k not in moved]

    def find_version(self, offer: Offer) -> None:
        module, path = offer.module, offer.prefix[:-1]
        if is_wrapper(module) or not has_own_code(module):  # It reads none.
            return
        super().find_version(offer)
        is_own = self.versions.get(path, {}).get("version") == module._version
        if self.needs_own_versions and (self.given_names or not is_own):
            offer.metadata = {**self.own_versions.get(path, {}), **self.flags}

    def place(self, offer: Offer) -> list[str]:
        module, state_dict = offer.module, offer.state_dict
        if has_own_code(module):
            args = (offer.prefix, offer.metadata, True, *offer.reports)
            offer = GuardedOffer(module, state_dict, *args)
            rejected = self._place_despite_own_code(offer)
        else:
            rejected = super().place(offer)

        has_real_child = self.needs_own_versions and _has_own_real_child(module)
        if has_real_child and (new_keys := _around_real_child(offer, rejected)):
            # If a hook has renamed or taken any key, it knows them better.
            given = {key: self.given_name(key) for key in offer.given}
            if set(given.values()).issubset(map(self.given_name, state_dict)):
                self.given_names.update({v: given[k] for k, v in new_keys.items()})
                offer.given = renamed(offer.given, new_keys)
                self.find_version(offer)
                return offer.make_again()
        return rejected

    def _place_despite_own_code(self, offer: Offer) -> list[str]:
        try:
            rejected = super().place(offer)
        except LookupError:
            if self._respell_all(offer):
                return offer.make_again()
            raise
        # Torch's quantized modules reject nothing. Their children fail instead.
        if type(offer.module)._load_from_state_dict.__module__.startswith("torch.ao."):
            left = [key for key in offer.given if key in offer.state_dict]
            if self.move(offer.given, self.without_segment(left, offer.prefix)):
                return offer.make_again()
        return rejected

    def _respell_all(self, offer: Offer) -> set[str]:
        """Respell every key that is for the module's weights, at any depth."""
        module, given, prefix = offer.module, offer.given, offer.prefix
        moved = self.move(given, self._without_ddp(given, prefix))
        stray = with_segment(module, given, prefix) if is_wrapper(module) else {}

        def is_for_module(key: str) -> bool:
            word = key.removeprefix(prefix).partition(".")[0]
            is_child = word == SEGMENT or find_member(module, f"{word}.") is not None
            return is_child or key in stray

        new_keys = respelled(module, given, prefix)[0].items()
        return moved | self.move(given, {k: v for k, v in new_keys if is_for_module(k)})

    def _without_ddp(self, keys: Any, prefix: str) -> dict[str, str]:
        if strip(as_saved(prefix)) or not self.ddp_keys:
            return {}
        return {
            key: prefix + _split(key.removeprefix(prefix))[1].removeprefix("module.")
            for key in keys
            if as_saved(self.given_name(key)) in self.ddp_keys
        }

    def without_segment(self, keys: Any, prefix: str) -> dict[str, str]:
        return super().without_segment(keys, prefix) | self._without_ddp(keys, prefix)

    def given_name(self, key: str) -> str:
        """A key may have gone through FSDP or checkpointing after it moved."""
        name = str(key)
        while "_wrapped_module." in name and name not in self.given_names:
            before, _, after = name.rpartition("_wrapped_module.")
            name = before[: before.rfind(".") + 1] + after
        return self.given_names.get(name, key)


def rewrite_old_keys(wrapper: Any, state_dict: Any, prefix: str, *args: Any) -> None:
    """A loader with its own recursion also needs other wrappers' segments dropped."""
    if offered_to.get() is wrapper:
        return
    given = set(state_dict.keys())
    _either_spelling.rewrite_old_keys(wrapper, state_dict, prefix)
    own = prefix + OLD
    stale = [
        key
        for key in state_dict.keys()
        if key.startswith(own + OLD) or (key not in given and OLD in key[len(own) :])
    ]
    if stale:
        new_keys, versions = respelled(wrapper, state_dict, prefix)
        rename(state_dict, {key: new_keys[key] for key in stale})
        getattr(state_dict, "_metadata", {}).update(versions)
