# How load_state_dict hands a module its keys. See Note [Keys of compiled modules].
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from .lookup_dict import forget_listing


# The module that is loading, and what is to be done to its keys after its pre-hooks.
# An override stands between a loader and the hooks, and would pass on no argument.
turn: ContextVar[tuple[Any, Any] | None] = ContextVar("turn", default=None)


class Loader:
    """Gives each module its keys as they are. The subclasses respell them."""

    def __init__(self) -> None:
        self.plain = torch.nn.Module._load_from_state_dict

    def method_for(self, module: Any, state_dict: Any, prefix: str) -> Any:
        """What to call in place of the module's ``_load_from_state_dict``."""
        return module._load_from_state_dict

    def report_as_given(self, unexpected: list[str]) -> None:
        """Give keys that were respelled their earlier names."""

    def finish(self, missing: list[str], unexpected: list[str]) -> None:
        forget_listing()


def load_once(module: Any, after_pre_hooks: Callable[[Any], Any], *args: Any) -> None:
    token = turn.set((module, after_pre_hooks))
    try:
        module._load_from_state_dict(*args)
    finally:
        turn.reset(token)


def refill(state_dict: Any, content: Any) -> None:
    """The children get what is left in the dict that their parent was given."""
    if content is not state_dict:
        state_dict.clear()
        state_dict.update(content.items())
