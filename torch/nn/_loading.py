# How each mode hands a module its keys. See Note [Clean keys].
from __future__ import annotations

from functools import cached_property
from typing import Any

from torch.nn import _second_offer
from torch.nn._clean_keys import clean_copy, ENABLED, MODE, Wrapper
from torch.nn._key_names import as_saved, find_member, renamed
from torch.nn._second_offer import GuardedOffer, has_own_code


class PlainLoader:
    def __init__(self, state_dict: Any) -> None:
        self.state_dict = state_dict

    def load(self, module: Any, *args: Any) -> None:
        module._load_from_state_dict(*args)


class CleanLoader(PlainLoader):
    """Offers clean keys, and then the given ones to a hook that cuts them blindly."""

    def __init__(self, state_dict: Any, new_keys: dict[str, str]) -> None:
        super().__init__(state_dict)
        self.new_keys = new_keys

    @cached_property
    def given_names(self) -> dict[str, str]:
        return {new: key for key, new in self.new_keys.items() if new != key}

    def _old_keys(self, state_dict: Any, prefix: str) -> dict[str, str]:
        """The given names of those keys whose segments are all below ``prefix``."""
        place = as_saved(prefix)
        names = {key: self.given_names.get(as_saved(str(key))) for key in state_dict}
        return {
            key: prefix + name.removeprefix(place)
            for key, name in names.items()
            if name and name.startswith(place)
        }

    def load(self, module: Any, *args: Any) -> None:
        if has_own_code(module) and not _is_bare_wrapper(module):
            if old_keys := self._old_keys(*args[:2]):
                self._place(GuardedOffer(module, *args), old_keys)
                return
        module._load_from_state_dict(*args)

    def _place(self, offer: GuardedOffer, old_keys: dict[str, str]) -> None:
        try:
            rejected = offer.make()
        except LookupError:
            if not _takes_old_keys(offer, old_keys):
                raise
        else:
            if _lost_weights(offer, old_keys, rejected):
                state, reports = offer.state_dict.copy(), [r[:] for r in offer.reports]
                if not _takes_old_keys(offer, old_keys):  # It meant to drop them.
                    offer.state_dict.clear()
                    offer.state_dict.update(state)
                    for report, first in zip(offer.reports, reports):
                        report[:] = first


def _is_bare_wrapper(module: Any) -> bool:
    """Whether no code but ours is in the way of the keys."""
    if not isinstance(module, Wrapper) or len(module._load_state_dict_pre_hooks) > 1:  # type: ignore[attr-defined]
        return False
    return not has_own_code(module._orig_mod)


def _lost_weights(offer: Any, old_keys: dict[str, str], rejected: list[str]) -> bool:
    """Whether the module's hooks ruined or dropped every key that was cleaned."""
    if isinstance(offer.module, Wrapper):  # Our own hook would clean the given keys.
        return False
    if not old_keys.keys().isdisjoint(offer.state_dict):
        return False
    if offer.state_dict and not rejected:  # They were renamed, as FSDP does.
        return False
    names = (key.removeprefix(offer.prefix) for key in old_keys)
    return any(find_member(offer.module, name) is not None for name in names)


def _takes_old_keys(offer: Any, old_keys: dict[str, str]) -> bool:
    """Offer the given names. That counts only if the hooks then change each of them."""
    offer.given = renamed(offer.given, old_keys)
    try:
        offer.make_again()
    except LookupError:
        return False
    if not offer.state_dict.keys().isdisjoint(old_keys.values()):
        return False
    _clean_in_place(offer.module, offer.state_dict, offer.prefix, {})
    return True


def loader_for(model: Any, state_dict: Any, assign: bool) -> Any:
    if MODE == "load":
        return _second_offer.Loader(model, state_dict, assign)
    if ENABLED:
        clean, new_keys = clean_copy(model, state_dict, stacklevel=4)
        if clean is not state_dict:
            return CleanLoader(clean, new_keys)
    return PlainLoader(state_dict)


def _clean_in_place(
    module: Any, state_dict: Any, prefix: str, local_metadata: Any, *args: object
) -> None:
    clean, _ = clean_copy(module, state_dict, prefix)
    if clean is not state_dict:
        state_dict.clear()
        state_dict.update(clean)
        if hasattr(clean, "_metadata"):  # A load looks versions up by clean path.
            state_dict._metadata.update(clean._metadata)
            local_metadata.update(clean._metadata.get(prefix[:-1], {}))


rewrite_old_keys = _clean_in_place if ENABLED else _second_offer.rewrite_old_keys
"""Every wrapper's last load pre-hook."""
