"""A released name for ``torch_passthrough.patching.install``."""

import sys

from torch_passthrough.patching import install
from torch_passthrough.patching.install import *  # noqa: F403


sys.modules[__name__] = install
