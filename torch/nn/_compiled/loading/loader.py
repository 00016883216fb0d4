"""What ``load_state_dict`` asks of a loader, and what the loaders have in common."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, TYPE_CHECKING

import torch


if TYPE_CHECKING:
    from collections.abc import Mapping

    from torch.nn import Module

    from ..names.keys import StateDict


# A module's _load_from_state_dict, or something to call in its place.
LoadMethod = Callable[..., None]


class LoadArguments(NamedTuple):
    """The arguments of ``Module._load_from_state_dict``."""

    state_dict: StateDict
    prefix: str
    local_metadata: dict[str, Any]
    strict: bool
    missing_keys: list[str]
    unexpected_keys: list[str]
    error_msgs: list[str]


class Loader:
    """Gives each module its keys as they are, as mode ``0`` does.

    A loader serves one call of ``load_state_dict``.
    """

    def __init__(self) -> None:
        self._default_load = torch.nn.Module._load_from_state_dict

    def method_for(
        self, module: Module, state_dict: StateDict, prefix: str
    ) -> LoadMethod:
        """Return what to call in place of the module's ``_load_from_state_dict``.

        This may rename keys in ``state_dict``, which is the module's own copy.
        """
        return module._load_from_state_dict

    def report_as_given(self, unexpected_keys: list[str]) -> None:
        """Give respelled keys their earlier names, in place."""

    def finish(self, missing_keys: list[str], unexpected_keys: list[str]) -> None:
        """Raise if a load that is about to return has lost weights to the segment."""


class Turn:
    """The load of one module, with a step between its pre-hooks and its own weights.

    An override of ``_load_from_state_dict`` stands between the loader and that place,
    and would pass on no extra argument. So the turn is found in :data:`current_turn`.
    """

    def __init__(self, module: Module, arguments: LoadArguments) -> None:
        self.module = module
        self.arguments = arguments
        self.prefix = arguments.prefix

    def load(self) -> None:
        """Load the module, and leave in its dict the keys for its children."""
        self._call_module(self.arguments)

    def _call_module(self, arguments: LoadArguments) -> None:
        token = current_turn.set(self)
        try:
            self.module._load_from_state_dict(*arguments)
        finally:
            current_turn.reset(token)

    def after_pre_hooks(self, state_dict: StateDict) -> StateDict:
        """Given the dict that the hooks left, return the one to take weights from."""
        return state_dict


current_turn: ContextVar[Turn | None] = ContextVar("current_turn", default=None)


def refill(state_dict: StateDict, content: Mapping[str, Any]) -> None:
    """Replace the entries in place, since the children get theirs from this dict."""
    if content is not state_dict:
        state_dict.clear()
        state_dict.update(content.items())
