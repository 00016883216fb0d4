"""A released name for ``torch_passthrough.patching.patch``."""

import sys

from torch_passthrough.patching import patch
from torch_passthrough.patching.patch import *  # noqa: F403


sys.modules[__name__] = patch
