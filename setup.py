from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithPatch(build_py):
    """Ship torch/ as the package's data. As a package, it would land in torch."""

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        data = Path(self.build_lib, "torch_passthrough", "_data")
        # A file left from an earlier build would become part of the patch.
        for stale in data.rglob("*.*"):
            stale.unlink()
        patch = [*Path("torch").rglob("*.py"), *Path("torch").rglob("*.py.patch")]
        for source in [*patch, *Path("docs").glob("*.md")]:
            self.mkpath(str((data / source).parent))
            self.copy_file(str(source), str(data / source))


setup(cmdclass={"build_py": BuildWithPatch})
