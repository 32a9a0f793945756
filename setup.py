"""Builds the launcher and packs the kernels' headers. The package's metadata is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import setup

sys.path.insert(0, str(Path(__file__).resolve().parent))

from build_support import records, toolchain

if __name__ == "__main__":
    toolchain.check_torch()
    from build_support import commands  # It imports torch, so it comes after the check.

    setup(
        version=records.full_version(),
        license="MIT",
        ext_modules=[commands.launcher_extension()],
        cmdclass={
            "build_ext": commands.BuildLauncher,
            "build_py": commands.BuildPackage,
            "sdist": commands.BuildSourceArchive,
        },
    )
