"""What counts as a wrapper's segment in a name, and what as an own child.

The whole segment, as in ``a._orig_mod.w``, is defined by the patch. Files also have
names that a tool has reworked, and those are defined here.
"""

import re
from collections.abc import Collection, Container, Iterator

from ..keys import from_patch


_keys = from_patch("names.keys")
SEGMENT: str = _keys.SEGMENT
OLD: str = _keys.OLD

# Adapters replace the dots of a module's path, as in lora_unet__orig_mod_fc.up.weight.
_BETWEEN_SEPARATORS = re.compile(
    rf"(?<=([-_/])){SEGMENT}\1|(?<![^.]){SEGMENT}_(?=[^.]+\.)"
)
# This has two readings. In fc__orig_mod.w, the underscore may be a dot that was
# replaced. In ema__orig_mod.w, it may be the end of a prefix.
_AFTER_SEPARATOR = re.compile(rf"([-_/])(?:{SEGMENT}\1)*{SEGMENT}\.")
# Other tools remove the dots, as in blocks0_orig_modfcweight. Words such as _orig_model
# and my_orig_mod have no segment.
_ANY_SEGMENT = re.compile(
    rf"(?<![^\W_]){SEGMENT}(?![^\W_])|{SEGMENT}(?!(e|el|ule)s?(?![^\W_]))[^\W_]"
)
# The dot may be escaped, or in a pattern like `_orig_mod.*` be a wildcard.
_IN_PATTERN = re.compile(
    rf"""(?<![\w/\\-]){SEGMENT}(?: (?:\\?\.|\[\.\])(?![*+?{{]) | (?=\.[*+]) )
    | (?:\\?\.|\[\.\]){SEGMENT}(?=$|[$|)])""",
    re.VERBOSE,
)


def has_segment(value: object) -> bool:
    """Whether a value may have a segment, also in a form that is never renamed."""
    if isinstance(value, (bytes, bytearray)):  # It may be a checkpoint itself.
        return SEGMENT.encode() in value
    if not isinstance(value, str) or SEGMENT not in value:
        return False
    # Before protocol 3, bytes are pickled as a string.
    return "\0" in value or "\x80" in value or bool(_ANY_SEGMENT.search(value))


def _strip_all_but(own: Container[str], key: str) -> str:
    *words, last = key.split(".")
    prefix = ""
    kept = []
    for word in words:
        prefix += f"{word}."
        if word != SEGMENT or prefix in own:
            kept.append(word)
    return ".".join([*kept, last])


def clean(key: str, own: Container[str] = ()) -> str:
    """Drop the segments from a key. One that has two readings stays as it is.

    ``own`` has the prefixes that end in the name of an own child, which is kept.
    """
    if SEGMENT not in key:
        return key
    whole: str = _strip_all_but(own, key) if own else _keys.strip(key)
    if SEGMENT not in whole:
        return whole
    return key if _AFTER_SEPARATOR.search(key) else _BETWEEN_SEPARATORS.sub("", whole)


def readings(key: str) -> Iterator[str]:
    """Yield each name that an eager model may have for ``key``."""
    yield clean(key)
    if _AFTER_SEPARATOR.search(key):
        yield clean(_AFTER_SEPARATOR.sub(".", key))
        yield clean(_AFTER_SEPARATOR.sub(r"\1", key))


def clean_pattern(text: str) -> str:
    """Drop the segments from a module's name, or from a regular expression for one."""
    count = 1
    while count:
        text, count = _IN_PATTERN.subn("", text)
    return text


def own_children(paths: Collection[str]) -> set[str]:
    """Return the prefixes, such as ``"a._orig_mod."``, that end in an own child's name.

    ``paths`` are the modules in one dict's ``_metadata``. A wrapper has no child but
    its module, so only another module beside it shows that the parent is no wrapper.
    """
    places = [path.rpartition(".") for path in paths if path]
    parents = {parent + dot for parent, dot, name in places if name != SEGMENT}
    return {parent + OLD for parent in parents if parent + SEGMENT in paths}


def without_ddp(keys: list[str]) -> list[str]:
    """Drop what would be the level of a compiled DDP, as a patched torch does."""
    bare: list[str] = _keys.without_ddp(keys, lambda prefix: True)
    return bare
