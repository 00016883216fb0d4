"""A released name for ``torch_passthrough.patching.tree``."""

import sys

from torch_passthrough.patching import tree
from torch_passthrough.patching.tree import *  # noqa: F403


sys.modules[__name__] = tree
