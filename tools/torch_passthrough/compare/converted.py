"""Show a run the checkpoints that it reads as if ``migrate`` had converted them."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from torch_passthrough.errors import PassthroughError
from torch_passthrough.migrate.base import Checkpoint, reading
from torch_passthrough.migrate.formats import recognise
from torch_passthrough.migrate.json_files import OtherText
from torch_passthrough.migrate.output import write_file
from torch_passthrough.migrate.replacing import set_times
from torch_passthrough.migrate.rules import Rule


def checkpoints(paths: Iterable[Path]) -> Iterator[Checkpoint]:
    for path in paths:
        try:
            found = recognise(path, False, Rule()) if path.suffix != ".distcp" else None
        except (PassthroughError, OSError):
            continue  # The script could not take it for a checkpoint either.
        if found and not isinstance(found, OtherText):
            yield found


def divert_to_converted(run: Path, paths: Iterable[Path]) -> None:
    """Leave the notes that startup/_passthrough_files.py would for a stand-in."""
    for found in checkpoints(paths):
        with reading(found.path):
            for path, writer in found.convert().items():
                key = hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
                write_file(run / "stand-ins" / key, writer, lambda _: None)
                set_times(run / "stand-ins" / key, found.path.stat())
                (run / "diverted" / key).write_text(json.dumps(str(path)))
                (run / "has-diverted").touch()
