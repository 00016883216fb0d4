"""What differs between two runs, in words, with the likely remedies."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from torch_passthrough.compare.runs import Run


_SHOWN_NAMES = 3
_OLD_FILE = (
    "If the script loads an old checkpoint, code that matches keys itself skipped "
    "weights: convert it with `torch-passthrough migrate`. Otherwise look for a rule "
    "that spells `_orig_mod`, or that tests `type(module) is ...`."
)
_RULE = (
    "A rule that goes by name now picks other parameters. Remove `_orig_mod.` from "
    "it. A library's rule may match only now; to finish a run that began without the "
    "patch, set TORCH_COMPILE_CLEAN_KEYS=load."
)
_STATE = (
    "The optimizer resumed otherwise. Convert its checkpoint with `torch-passthrough "
    "migrate`, or finish this run with TORCH_COMPILE_CLEAN_KEYS=load."
)
_HOOK = (
    "A call such as generate() goes past a compiled model's wrapper. Register the hook "
    "on `model._orig_mod`."
)
_FOLLOWS = (
    "Unless that follows from a difference above, look for a hook or a replaced module "
    "that is chosen by name or by `type(module) is ...`."
)
_SAVED = (
    "Unless that follows from a difference above, look for code that cuts "
    "`_orig_mod.` from keys without testing for it, or together with another prefix. "
    "Use `removeprefix`, once for each."
)
_COMPILED = (
    "Compiled code no longer runs, or runs more often. Look for a test with `==`, "
    "`in` or `isinstance` that takes a wrapper for its module, and use `is`."
)
# Any noise reaches these, and a value can still be equal in two runs by chance.
_DERIVED = ("outputs", "gradients")
# A load that now works explains these.
_LOADED = ("parameters", "buffers", "saved", *_DERIVED)
# For each kind: a noun, its verb for one and for several, the rest, and the remedy.
_KINDS = {
    "end": ("process", "stops", "stop", "at another point", _FOLLOWS),
    "parameters": ("parameter", "has", "have", "other values", _OLD_FILE),
    "buffers": ("buffer", "has", "have", "other values", _OLD_FILE),
    "requires_grad": ("parameter", "has", "have", "another requires_grad", _RULE),
    "options": ("parameter", "has", "have", "other optimizer options", _RULE),
    "state": ("parameter", "has", "have", "other optimizer state", _STATE),
    "hooks": ("module", "runs", "run", "forward hooks in one run only", _HOOK),
    "compiled": (
        "module type",
        "has",
        "have",
        "another number of compiled calls",
        _COMPILED,
    ),
    "saved": ("saved tensor", "has", "have", "another name or value", _SAVED),
    "outputs": ("module call", "has", "have", "other outputs", _FOLLOWS),
    "gradients": ("parameter", "has", "have", "other gradients", _FOLLOWS),
}


def _facts(record: Any) -> dict[str, dict[tuple[str, str], Any]]:
    """For each kind, the values by model and name."""
    facts: dict[str, dict[tuple[str, str], Any]] = defaultdict(dict)
    if record is None:
        return facts
    facts["end"]["", ""] = record["has_stopped"]
    for kind in ("outputs", "saved", "compiled"):
        facts[kind] = {("", name): value for name, value in record[kind].items()}
    turns = Counter[str]()
    for model, kinds in record["models"]:
        turns[model] += 1
        label = model if turns[model] == 1 else f"{model} number {turns[model]}"
        for kind, values in kinds.items():
            facts[kind].update({(label, name): v for name, v in values.items()})
    return facts


def _detail(kind: str, before: Any, after: Any) -> str:
    if before is None or after is None:
        return f" (only {'with' if before is None else 'without'} the patch)"
    if kind == "compiled":
        return f" (was {before}, is {after})"
    if kind == "options" and not (before and after):
        return f" (optimized only {'without' if before else 'with'} the patch)"
    if kind == "options":
        for name in {**before[0], **after[0]}:
            if before[0].get(name) != after[0].get(name):
                return f" ({name} was {before[0].get(name)}, is {after[0].get(name)})"
    return ""


def _compare(records: list[Any], details: bool) -> Iterator[tuple[str, str]]:
    before, after, again, repeat = map(_facts, records)
    several = len({model for model, _ in before["parameters"]}) > 1
    for kind, (noun, singular, plural, what, _) in _KINDS.items():
        old, new = before[kind], after[kind]
        if kind in _DERIVED and (old != again[kind] or new != repeat[kind]):
            continue
        stable = [key for key in {**old, **new} if old.get(key) == again[kind].get(key)]
        # Weights that were skipped may be random, so these two need not be equal.
        keys = [
            k for k in stable if old.get(k) not in (new.get(k), repeat[kind].get(k))
        ]
        if not keys:
            continue
        names = [
            name
            + (f" in {model}" if model and several else "")
            + _detail(kind, old.get((model, name)), new.get((model, name))) * details
            for model, name in keys[:_SHOWN_NAMES]
        ]
        subject = f"{noun} {singular}" if len(keys) == 1 else f"{noun}s {plural}"
        examples = f", such as {', '.join(names)}" * (kind != "end")
        yield f"{len(keys):,} {subject} {what}{examples}", kind


def differences(
    first: Run,
    second: Run,
    control: Run | None = None,
    repeat: Run | None = None,
    is_cure: bool = False,
    explain: bool = True,
) -> list[str]:
    """Only what ``control`` and ``repeat``, the two runs' repeats, show as well."""
    lines, remedies_given = [], set()
    processes = sorted({*first.records, *second.records})
    for key in processes:
        rank = f"rank {key[0]}: " * any(rank for rank, _ in processes)
        runs = (first, second, control or first, repeat or second)
        for line, kind in _compare([run.records.get(key) for run in runs], explain):
            lines.append(f"  {rank}{line}")
            remedy = _KINDS[kind][-1]
            if explain and second.mode == "1" and remedy not in remedies_given:
                if not (is_cure and kind in _LOADED):
                    remedies_given.add(remedy)
                    lines.append(f"    {remedy}")
    return lines
