# Owner(s): ["module: dynamo"]

"""A load in which no key is rejected does not change. See Note [Keys of compiled modules]."""

import os
import random
import sys
from collections import Counter, OrderedDict

import torch
from torch import nn
from torch.testing._internal.common_utils import run_tests, TestCase


sys.path.append(os.path.dirname(os.path.abspath(__file__)))
from compiled_models import WRAPPERS
from mode_processes import runs_in, with_old_keys


OLD = "_orig_mod."
IGNORED = "A key was rejected in silence."
NAMES = ["a", "ab", "0", "module", "shadow"]
WORDS = [OLD, f"{OLD}module.", f"shadow.{OLD}", "a.", "config."]


def renaming(rename):
    """An edit that gives each name under a prefix a new one, or None to drop it."""

    def edit(state, prefix):
        keys = [key for key in state if key.startswith(prefix)]
        items = [(rename(key.removeprefix(prefix)), state.pop(key)) for key in keys]
        state.update({prefix + name: v for name, v in items if name is not None})

    return edit


def keep(state, prefix):
    pass


def convert(state, prefix):
    state.update({key: value + 1 for key, value in state.items()})


def convert_in_place(state, prefix):
    for value in state.values():
        value.mul_(2)


def draw_edits(rng):
    """What a module does to its keys as it saves, and what it does as it loads."""
    word = rng.choice(WORDS)
    add, cut = renaming(lambda n: word + n), renaming(lambda n: n[len(word) :])

    def add_one(state, prefix):
        state[f"{prefix}{word}weight"] = torch.ones(1)

    def take_one(state, prefix):
        del state[f"{prefix}{word}weight"]

    return rng.choice(
        [
            (add, cut),
            (add_one, take_one),
            (keep, keep),
            (keep, convert),
            (keep, convert_in_place),
            (keep, renaming(lambda n: None if n.endswith("weight") else n)),
            (keep, renaming(lambda n: n.replace(OLD, ""))),
            (keep, renaming(lambda n: n.replace(OLD, word, 1))),
            (keep, renaming(lambda n: None if n == "weight" else OLD + n)),
        ]
    )


class Node(nn.Module):
    def __init__(self, version):
        super().__init__()
        self._version, self.override = version, None
        self.weight = nn.Parameter(torch.rand(1))
        self.register_buffer("count", torch.rand(1))

    def _load_from_state_dict(self, *args):
        if self.override:
            args = self.override(*args)
        super()._load_from_state_dict(*args)
        state, prefix, _, is_strict, *_ = args
        if not is_strict and any(key.startswith(prefix + OLD) for key in state):
            self.log.append((IGNORED, None, None))


def add_code(module, rng, log):
    """Give a module hooks or an override that edit keys, and that log their calls."""
    on_save, on_load = draw_edits(rng)
    label = f"{rng.random():.12f}"
    is_strict, excuses = rng.random() < 0.8, rng.random() < 0.3

    def before(state, prefix, metadata, *args):
        values = [(key, value.item()) for key, value in state.items()]
        metadata = dict(metadata)
        version = metadata.pop("version", None)
        call = repr((label, values, prefix, metadata, args))
        log.append((call, version, module._version))
        on_load(state, prefix)

    def override(state, prefix, metadata, strict, *reports):
        before(state, prefix, metadata, strict, *reports)
        return state, prefix, metadata, is_strict, *reports

    def after(module, keys):
        log.append((repr((label, *keys)), None, None))
        if excuses:
            keys.missing_keys.clear()

    module.register_state_dict_post_hook(lambda _, s, prefix, m: on_save(s, prefix))
    module.register_load_state_dict_post_hook(after)
    if rng.random() < 0.4 and type(module) is Node:
        module.override, module.log = override, log
    else:
        module.register_load_state_dict_pre_hook(lambda _, *args: before(*args))


def draw_tree(seed, names, side, log, depth=0):
    """Side 1 has some of its wrappers in other places than side 0."""
    rng = random.Random(seed)
    module = Node(version=rng.randrange(2, 10**6))
    for name in rng.sample(names, rng.randrange(3 - depth)):
        module.add_module(name, draw_tree(rng.random(), names, side, log, depth + 1))
    if rng.random() < 0.5:
        add_code(module, rng, log)
    kinds = rng.choices(list(WRAPPERS), [4, 3, 1, 1], k=2)
    module = WRAPPERS[kinds[side if rng.random() < 0.25 else 0]](module)
    if rng.random() < 0.25:
        add_code(module, rng, log)
    return module


def outcome(seed):
    """The tensors, reports and calls of one load, or else its error's text."""
    torch.manual_seed(seed)
    rng, log = random.Random(-seed), []
    # A child with the segment's name takes a wrapper's keys, so it gets only its own.
    names, side = (NAMES, 1) if seed % 3 else ([*NAMES, "_orig_mod"], 0)
    state = draw_tree(seed, names, 0, []).state_dict()
    model = draw_tree(seed, names, side, log)
    if rng.random() < 0.3:
        del state[rng.choice(list(state))]
    if rng.random() < 0.2:
        state = OrderedDict(state)  # It has no versions.
    try:
        keys = model.load_state_dict(state, strict=False, assign=rng.random() < 0.3)
    except (KeyError, RuntimeError) as error:
        return repr(error)
    tensors = [t.item() for t in [*model.parameters(), *model.buffers()]]
    given = [(key, value.item()) for key, value in state.items()]
    return keys.unexpected_keys, keys.missing_keys, tensors, given, log


def outcomes(count):
    return [outcome(seed) for seed in range(count)]


def check_raises_no_more(actual, expected):
    """A load that returned with old keys raises only to name a key and its place."""
    for seed, (ours, theirs) in enumerate(zip(actual, expected)):
        if isinstance(ours, str) and not isinstance(theirs, str):
            pair = '"[^"]+" did not load into "[^"]+"'
            TestCase().assertRegex(ours, pair, f"seed {seed}")


def check_same(actual, expected):
    """No hook runs twice. Loads that raised nothing and rejected no key are equal."""
    check = TestCase()
    check_raises_no_more(actual, expected)
    actual = [None if isinstance(result, str) else result for result in actual]
    expected = [None if isinstance(result, str) else result for result in expected]
    for seed, result in enumerate(actual):
        calls = [call.split(",")[0] for call, *_ in result[-1]] if result else []
        counts = Counter(call for call in calls if call != IGNORED)
        # A label stands for a pre-hook or an override, and for a post-hook.
        check.assertLessEqual(max(counts.values(), default=0), 2, f"seed {seed}")
    seeds = [i for i, result in enumerate(expected) if result and not result[0]]
    seeds = [i for i in seeds if (IGNORED, None, None) not in expected[i][-1]]
    check.assertGreater(len(seeds), len(expected) / 4)
    for seed in seeds:
        check.assertIsNotNone(actual[seed], f"seed {seed}")
        (*ours, our_log), (*theirs, their_log) = actual[seed], expected[seed]
        check.assertTupleEqual(
            (*ours, [call for call, *_ in our_log]),
            (*theirs, [call for call, *_ in their_log]),
            f"seed {seed}",
        )
        for (_, version, own), (_, found, _) in zip(our_log, their_log):
            # A module may get its own version in place of none, or of a wrapper's.
            allowed = (found, own) if found in (None, 1) else (found,)
            check.assertIn(version, allowed, f"seed {seed}")


@runs_in("load")
class TestRandomHooks(TestCase):
    def test_load_that_rejects_no_key_is_unchanged(self):
        check_same(outcomes(500), with_old_keys(outcomes, 500))


if __name__ == "__main__":
    run_tests()
