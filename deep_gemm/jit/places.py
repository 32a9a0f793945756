"""Where nvcc, NVRTC and CUDA's headers may be, best first. It only looks, and changes nothing."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

SYSTEM_TOOLKIT = Path("/usr/local/cuda")
NAMED_NVCC = "DG_JIT_NVCC_COMPILER"

# Every variable that the functions below read.
VARIABLES = (NAMED_NVCC, "CUDA_HOME", "CUDA_PATH", "PATH")


def nvcc_candidates() -> Iterator[tuple[str, Path | None]]:
    """Pairs of a place, in words, and the file to try there, if it names one."""
    if named := os.environ.get(NAMED_NVCC):
        yield NAMED_NVCC, Path(shutil.which(named) or named).absolute()
    for variable, toolkit in _named_toolkits():
        yield variable, toolkit / "bin" / "nvcc"
    # This may be a wrapper script, so nothing is inferred from where it lies.
    on_path = shutil.which("nvcc")
    yield "PATH", Path(on_path).absolute() if on_path else None
    # The CUDA 12 wheel of this name has ptxas but no nvcc.
    in_wheels = [wheel / "bin" / "nvcc" for wheel in wheel_folders() if (wheel / "bin" / "nvcc").is_file()]
    yield from _each("NVIDIA's wheels", in_wheels)
    yield "the system's toolkit", SYSTEM_TOOLKIT / "bin" / "nvcc"


def nvrtc_candidates() -> Iterator[tuple[str, Path | None]]:
    """Wheels come first, since the one that torch brings suits the driver that torch runs on."""
    for place, roots in ("NVIDIA's wheels", wheel_folders()), ("a toolkit", _toolkits()):
        libraries = [path for root in roots for path in sorted(root.glob("lib*/libnvrtc.so.[0-9][0-9]"), reverse=True)]
        yield from _each(place, libraries)


def header_folders() -> list[Path]:
    """CUDA 13 keeps CCCL in a folder of its own, and conda keeps all headers under `targets`."""
    patterns = "include", "include/cccl", "targets/*/include", "targets/*/include/cccl"
    return [
        folder for root in [*wheel_folders(), *_toolkits()] for pattern in patterns for folder in root.glob(pattern)
    ]


def find_tool(name: str) -> str | None:
    """A program of the CUDA toolkit, such as cuobjdump."""
    folders = [os.environ.get("PATH", ""), *(str(root / "bin") for root in [*_toolkits(), *wheel_folders()])]
    return shutil.which(name, path=os.pathsep.join(folders))


def _each(place: str, paths: list[Path]) -> list[tuple[str, Path | None]]:
    return [(place, path) for path in paths] or [(place, None)]


def _named_toolkits() -> list[tuple[str, Path]]:
    return [(name, Path(os.environ[name]).absolute()) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]


def _toolkits() -> list[Path]:
    # `sys.prefix` is a conda environment's toolkit.
    return [*(toolkit for _, toolkit in _named_toolkits()), Path(sys.prefix), SYSTEM_TOOLKIT]


def wheel_folders() -> list[Path]:
    """`nvidia/cu13`, or CUDA 12's `nvidia/cuda_*`, on the import path. Resolving links would leave the environment."""
    folders = [Path(entry).absolute() / "nvidia" for entry in sys.path if entry]
    return [wheel for folder in folders for pattern in ("cu[0-9]*", "cuda_*") for wheel in sorted(folder.glob(pattern))]
