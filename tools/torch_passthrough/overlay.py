"""A released name for ``torch_passthrough.patching.overlay``."""

import sys

from torch_passthrough.patching import overlay
from torch_passthrough.patching.overlay import *  # noqa: F403


sys.modules[__name__] = overlay
