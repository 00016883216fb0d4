"""The rule for names that a conversion takes. This one makes them clean."""

import re
from collections.abc import Callable, Collection, Sequence

from ..keys import from_patch
from .base import Checkpoint, clean, has_segment, Trail
from .own_children import own_children


Rename = Callable[[str], str]
NAME = re.compile(r"\w+(\.\w+)+")

# The dot may be escaped, or in a pattern like `_orig_mod.*` be a wildcard.
_SEGMENT_IN_PATTERN = re.compile(
    r"""(?<![\w/\\-])_orig_mod(?: (?:\\?\.|\[\.\])(?![*+?{]) | (?=\.[*+]) )
    | (?:\\?\.|\[\.\])_orig_mod(?=$|[$|)])""",
    re.VERBOSE,
)
_DDP = (
    "{!r} becomes {!r}. If `module.` is from DDP, the converted file does not load "
    "into the model without DDP, as this one does on patched torch"
)


def clean_pattern(text: str) -> str:
    count = 1
    while count:
        text, count = _SEGMENT_IN_PATTERN.subn("", text)
    return text


def _is_old(text: str | bytes, kept: list[str]) -> bool:
    if isinstance(text, str):
        own = max((p for p in kept if f"{text}.".startswith(p)), key=len, default="")
        text = text[len(own) :]
    return has_segment(text)


class Rule:
    """The formats know where names are. They ask this what each one becomes."""

    noun = "old key"
    adds_segments = False
    """If so, a file without the segment can change, and each place has its own rule."""

    def __init__(self, own: set[str] | None = None) -> None:
        self._is_shard, self.own = own is not None, own or set()
        """The prefixes that end in the name of a child of the model's own."""
        self.scalars: set[str] = set()
        """The keys whose values are single numbers, or are no tensors."""

    def learn(self, keys: Collection[str], paths: Collection[str] = ()) -> None:
        """See the keys of a dict, and those of its ``_metadata``, before renaming."""
        if not self._is_shard:
            self.own |= own_children(keys, paths)

    def clean(self, name: str) -> str:
        return clean(name, self.own)

    def may_change(self, text: str) -> bool:
        """Other strings take no memory of their own while a pickle is read."""
        return "_orig_mod" in text or bool(self.adds_segments and NAME.fullmatch(text))

    def has_place(self, place: Trail) -> bool:
        """Whether this place has a spelling of its own."""
        return False

    def keys(self, place: Trail) -> Rename:
        return self.clean

    def other_keys(self, place: Trail) -> Rename:
        """For a dict in which only some keys are names."""
        return self.clean

    def paths(self, place: Trail) -> Rename:
        """For the modules in ``_metadata``."""
        return lambda path: self.clean(f"{path}.")[:-1]

    def wrapper_paths(self, place: Trail, path: str) -> list[str]:
        """The entries that ``_metadata`` needs before the module at ``path``."""
        return []

    def settings(self, place: Trail) -> Rename:
        """For a string that may be a module's name, or a pattern for one."""
        return clean_pattern

    def parts(self, parts: Sequence[str]) -> list[str]:
        """For the keys of nested dicts, which DCP joins into one name."""
        result, own = [], self.own
        for part in parts:
            result.append(clean(part, own))
            own = {name[len(part) + 1 :] for name in own if name.startswith(f"{part}.")}
        return result

    def review(self, found: Checkpoint) -> None:
        """Add notices to a file that was read under this rule, or refuse it."""
        if self.own:
            kept = sorted(set(map(self.clean, self.own)))
            found.left = [item for item in found.left if _is_old(item[1], kept)]
            found.notices = [
                f"{prefix[:-1]!r} is kept as a child of the model's own, since there "
                "are other names beside it"
                for prefix in kept
            ]
        without_ddp = from_patch("names.keys").without_ddp
        for keys in found.old_keys_by_place():
            for key, bare in zip(keys, without_ddp(keys, lambda prefix: True)):
                if key != bare:
                    found.notices = [*found.notices, _DDP.format(key, clean(key))]
                    return
