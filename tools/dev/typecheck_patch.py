"""Run mypy on the new files under torch/, in their place in a patched torch."""

import subprocess
import sys
from pathlib import Path

from torch_passthrough.patching import overlay
from torch_passthrough.patching.patch import Patch
from torch_passthrough.patching.tree import installed_root, Tree


def main() -> int:
    tree = Tree(installed_root(), Patch.load())
    folder = overlay.ensure(tree, tree.patched())
    config = Path(__file__).resolve().with_name("patch_mypy.ini")
    command = [sys.executable, "-m", "mypy", "--config-file", str(config)]
    return subprocess.call([*command, *tree.patch.new_files], cwd=folder)


if __name__ == "__main__":
    sys.exit(main())
