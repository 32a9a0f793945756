"""`python -m build_support.prepare [EXTRA ...]` installs what is missing to build and run, and leaves torch alone.

Pip cannot do this as part of the install: without build isolation it builds before it installs anything, and offline
it gives up over headers that only NVRTC needs.
"""

import importlib.util
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from build_support import ROOT, BuildError, toolchain

BUILD_TOOLS = ["setuptools>=70.1", "ninja"]
PIP = [sys.executable, "-m", "pip"]


def read_pyproject() -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        from pip._vendor import tomli as tomllib
    return tomllib.loads((ROOT / "pyproject.toml").read_text())


def requirements(extras: Sequence[str]) -> list[str]:
    """The project's dependencies, with those of the given extras."""
    project = read_pyproject()["project"]
    offered: dict[str, list[str]] = project["optional-dependencies"]
    for extra in extras:
        if extra not in offered:
            raise BuildError(f"there is no extra `{extra}`. Choose from {', '.join(offered)}")
    # Torch is in the list although it is installed, so that its pins choose the versions of NVIDIA's wheels.
    return [*project["dependencies"], *(requirement for extra in extras for requirement in offered[extra])]


def main(extras: Sequence[str]) -> None:
    toolchain.check_torch()
    if importlib.util.find_spec("pip") is None:
        raise BuildError(f"{sys.executable} has no pip. Run `{sys.executable} -m ensurepip`")
    wanted = BUILD_TOOLS + requirements(extras)
    if toolchain.find_cuda_include() is None:
        wanted.append("cuda-toolkit[cudart]")
    if subprocess.run([*PIP, "install", "--quiet", "--retries=1", *wanted]).returncode == 0:
        return
    if missing := [name for name in ("setuptools", "tqdm") if importlib.util.find_spec(name) is None]:
        raise BuildError(f"pip could not install {' and '.join(missing)}")
    print("warning: pip could not install every dependency; going on with what is installed", file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1:])
