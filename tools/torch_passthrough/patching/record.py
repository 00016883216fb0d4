"""What ``apply`` keeps for ``revert``. docs/commands.md describes the format."""

import base64
import hashlib
import json
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ..errors import PassthroughError
from ..files import read_if_present


RECORD = "torch/.torch-passthrough.json"
FORMAT = 1


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


class Entry(NamedTuple):
    original: bytes | None
    """The stock file, or None for a file that the patch adds."""
    written: list[str]
    """Digests of what ``apply`` wrote, the newest last."""


class Record(NamedTuple):
    release: str
    torch_version: str
    files: dict[str, Entry]

    def dumps(self) -> bytes:
        files = {
            name: {
                "original": None
                if entry.original is None
                else base64.b64encode(entry.original).decode(),
                "original_sha256": digest(entry.original or b""),
                "written": entry.written,
            }
            for name, entry in self.files.items()
        }
        head = {"format": FORMAT, "release": self.release, "torch": self.torch_version}
        return json.dumps({**head, "files": files}, indent=1).encode()

    @classmethod
    def read(cls, root: Path) -> "Record | None":
        if (content := read_if_present(root / RECORD)) is None:
            return None
        try:
            data = json.loads(content)
            if data["format"] > FORMAT:
                raise PassthroughError(
                    f"{root / RECORD} was written by torch-passthrough "
                    f"{data['release']}, in a newer format. Use that release."
                )
            files = {}
            for name, item in data["files"].items():
                parts = PurePosixPath(name).parts
                if parts[0] != "torch" or ".." in parts:
                    raise ValueError(f"{name} is not a file of torch")
                text = item["original"]
                original = None if text is None else base64.b64decode(text)
                if digest(original or b"") != item["original_sha256"]:
                    raise ValueError(f"its copy of {name} has changed")
                files[name] = Entry(original, list(item["written"]))
            return cls(data["release"], data["torch"], files)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise PassthroughError(
                f"{root / RECORD} is damaged ({error}). Delete it and reinstall torch."
            ) from None
