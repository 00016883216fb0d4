"""PEFT's ``adapter_config.json``, which says by name which modules have an adapter.

PEFT matches the *end* of a module's name. So ``_orig_mod.fc`` means the ``fc`` of each
compiled block, and ``fc`` would mean every other one too. The adapter's weights show
which modules were meant.
"""

import contextlib
import json
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from .base import check_merges, Checkpoint, show, Trail
from .json_files import dumped, segments_in, strings_in
from .names import clean, has_segment, OLD
from .output import Content
from .rules import Rule


WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# Together, these select the modules.
_SELECTION = (
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
)
# Each name in these picks some of the selected modules.
_SUBSETS = ("alpha_pattern", "feedforward_modules", "rank_pattern")
_PEFT_PREFIX = re.compile(rf"({OLD})*base_model\.({OLD})*model\.")


def _matches(pattern: str, name: str) -> bool:
    try:
        return re.fullmatch(pattern, name) is not None
    except re.error:
        return False


def _is_target(targets: object, name: str) -> bool:
    """PEFT takes a string for a pattern, and a list for the ends of names."""
    if isinstance(targets, str):
        return _matches(targets, name)
    ends = targets if isinstance(targets, list) else []
    return f".{name}".endswith(tuple(f".{end}" for end in ends))


def _adapted_modules(targets: object, keys: Collection[str]) -> set[str]:
    """Return the targets that have an adapter's weights among ``keys``."""
    modules = set()
    for key in keys:
        prefix = _PEFT_PREFIX.match(key)
        words = key[prefix.end() if prefix else 0 :].split(".")
        for end in range(1, len(words)):
            if _is_target(targets, name := ".".join(words[:end])):
                if words[end:] not in (["weight"], ["bias"]):  # These are the layer's.
                    modules.add(name)
                break
    return modules


class AdapterConfig(Checkpoint):
    """Any string in it may be a module's name, or a pattern for one.

    Args:
        weight_keys: Reads the keys of the adapter's weights, which lie beside it.
    """

    def __init__(
        self,
        path: Path,
        content: dict[str, Any],
        rule: Rule,
        weight_keys: Callable[[], Collection[str]],
    ) -> None:
        self.path, self._content, self._rule = path, content, rule
        self._modules: set[str] = set()
        if rule.adds_segments or segments_in(content):
            targets = content.get("target_modules")
            self._modules = _adapted_modules(targets, weight_keys())
        self._replaced = self._new_selection()
        """The fields that get a new value as a whole."""
        old = [
            (trail, text)
            for trail, text in strings_in(content)
            if trail[:1] not in [(field,) for field in self._replaced]
            and self._rename(trail[:1], text) != text
        ]
        if any(content.get(field) != new for field, new in self._replaced.items()):
            targets = content["target_modules"]
            old += strings_in(targets, ("target_modules",))
        mapping = content.get("auto_mapping")
        if isinstance(mapping, dict) and "OptimizedModule" in mapping.values():
            # PEFT took the wrapper for the base model's class.
            old.append((("auto_mapping",), "OptimizedModule"))
            self._replaced["auto_mapping"] = self._base_class()
            if self._replaced["auto_mapping"] is None:
                self.note = (
                    "auto_mapping names the wrapper, and not the model's class, so a "
                    "conversion clears it. To use AutoPeftModel, set task_type"
                )
        self.old_keys = [name for _, name in old]
        self.places = list(dict.fromkeys(show(trail[:1]) for trail, _ in old))
        self.left = segments_in(self._converted(check=False))

    def _new_selection(self) -> dict[str, Any]:
        """Ask the rule for fields that select the same modules, if those are known."""
        if not self._modules:
            return {}
        fields = {f: self._content[f] for f in _SELECTION if f in self._content}
        names = frozenset(clean(f"{name}.")[:-1] for name in self._modules)
        return dict(self._rule.selection(fields, names))

    def _rename(self, field: Trail, text: str) -> str:
        """Return the new text, or the old one if the new would mean other modules."""
        new = self._rule.settings(field)(text)
        if new == text or not has_segment(text) or not field:
            return new
        if field == ("target_modules",) and text.startswith(OLD):
            is_list = isinstance(self._content["target_modules"], list)
            return text if is_list else new  # There are no weights to go by.
        if field[0] in _SUBSETS:
            for name in self._modules:
                was_meant = _matches(rf"(.*\.)?({text})", name)
                if was_meant != _matches(rf"(.*\.)?({new})", clean(f"{name}.")[:-1]):
                    return text
        return new

    def _base_class(self) -> dict[str, str] | None:
        """The class that the base model's own config gives, if that is on this disk."""
        config = Path(str(self._content.get("base_model_name_or_path")), "config.json")
        with contextlib.suppress(OSError, ValueError):
            match json.loads(config.read_bytes()):
                case {"architectures": [str(name)]}:
                    return {"base_model_class": name, "parent_library": "transformers"}
        return None

    def _renamed(self, value: Any, field: Trail, check: bool) -> Any:
        if isinstance(value, list):
            return [self._renamed(item, field, check) for item in value]
        if isinstance(value, dict):
            items = [
                (key, self._renamed(item, field or (key,), check))
                for key, item in value.items()
            ]
            if check:
                check_merges(items, lambda v: v, lambda key: self._rename(field, key))
            return {self._rename(field, key): item for key, item in items}
        return self._rename(field, value) if isinstance(value, str) else value

    def _converted(self, check: bool) -> Any:
        kept = {**self._content, **dict.fromkeys(self._replaced)}
        return self._renamed(kept, (), check) | self._replaced

    def convert(self) -> dict[Path, Content]:
        return {self.path: dumped(self._converted(check=True), self.path)}
