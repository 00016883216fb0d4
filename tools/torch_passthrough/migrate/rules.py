"""The rule for names that a conversion takes. This one makes them clean."""

import re
from collections.abc import Callable, Sequence

from torch_passthrough.keys import from_patch
from torch_passthrough.migrate.base import Checkpoint, clean, clean_module_name, Trail


Rename = Callable[[str], str]

# The dot may be escaped, or in a pattern like `_orig_mod.*` be a wildcard.
_SEGMENT_IN_PATTERN = re.compile(
    r"""(?<![\w/\\-])_orig_mod(?: (?:\\?\.|\[\.\])(?![*+?{]) | (?=\.[*+]) )
    | (?:\\?\.|\[\.\])_orig_mod(?=$|[$|)])""",
    re.VERBOSE,
)


def clean_pattern(text: str) -> str:
    count = 1
    while count:
        text, count = _SEGMENT_IN_PATTERN.subn("", text)
    return text


class Rule:
    """The formats know where names are. They ask this what each one becomes."""

    noun = "old key"
    adds_segments = False
    """If so, a file without the segment can change, and each place has its own rule."""

    def may_change(self, text: str) -> bool:
        """Other strings take no memory of their own while a pickle is read."""
        return "_orig_mod" in text

    def has_place(self, place: Trail) -> bool:
        """Whether this place has a spelling of its own."""
        return False

    def keys(self, place: Trail) -> Rename:
        return clean

    def other_keys(self, place: Trail) -> Rename:
        """For a dict in which only some keys are names."""
        return clean

    def paths(self, place: Trail) -> Rename:
        """For the modules in ``_metadata``."""
        return clean_module_name

    def wrapper_paths(self, place: Trail, path: str) -> list[str]:
        """The entries that ``_metadata`` needs before the module at ``path``."""
        return []

    def settings(self, place: Trail) -> Rename:
        """For a string that may be a module's name, or a pattern for one."""
        return clean_pattern

    def parts(self, parts: Sequence[str]) -> list[str]:
        """For the keys of nested dicts, which DCP joins into one name."""
        return list(map(clean, parts))

    def review(self, found: Checkpoint) -> None:
        """Add notices to a file that was read under this rule, or refuse it."""
        without_ddp = from_patch("_ddp_keys").without_ddp
        for keys in found.old_keys_by_place():
            for key, bare in zip(keys, without_ddp(keys, lambda prefix: True)):
                if key != bare:
                    found.notices = [
                        f"{key!r} becomes {clean(key)!r}. If `module.` is from DDP, "
                        "the converted file does not load into the model without DDP, "
                        "as this one does on patched torch"
                    ]
                    return
