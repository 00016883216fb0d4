"""A released path for tools/dev/export_series.py."""

import runpy
import sys
from pathlib import Path


DEV = Path(__file__).with_name("dev")
sys.path.insert(0, str(DEV))
runpy.run_path(str(DEV / "export_series.py"), run_name="__main__")
