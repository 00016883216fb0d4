"""Lets a dict with aliases be the input of export, ``torch.func`` and ``tree_map``."""

import functools
from collections import OrderedDict

from .alias_dict import AliasDict


class PytreeDict(AliasDict):
    """Flattens as an ``OrderedDict``, so that the two have one tree structure."""

    __slots__ = ()
    is_ordered_dict_node = True


@functools.cache
def register(cls: type[PytreeDict]) -> None:
    """Tell the flatteners that go by exact type. They are imported after torch.nn."""
    from torch.utils import _pytree as pytree

    node = pytree.SUPPORTED_NODES[OrderedDict]
    pytree.register_pytree_node(cls, node.flatten_fn, node.unflatten_fn)
