"""A released name for ``torch_passthrough.patching.record``."""

import sys

from torch_passthrough.patching import record
from torch_passthrough.patching.record import *  # noqa: F403


sys.modules[__name__] = record
