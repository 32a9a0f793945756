"""Finds the usable compilers, and says why each other one was passed over."""

from __future__ import annotations

import ctypes
import hashlib
import os
import re
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from deep_gemm.jit import locks, places, processes

OLDEST_VERSION = (12, 3)
NVCC_FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")


@dataclass(frozen=True)
class Toolchain:
    kind: str  # "nvcc" or "nvrtc".
    path: Path
    version: tuple[int, ...]
    includes: tuple[Path, ...] = ()  # CUDA's headers, which NVRTC does not find by itself.
    extra_flags: str = ""  # What the environment adds to nvcc's command line.

    @property
    def release(self) -> tuple[int, ...]:
        """The major and minor version. Patches of one release give equally fast kernels."""
        return self.version[:2]

    @property
    def identity(self) -> str:
        """Names this toolchain's folder in a cache. It is the same wherever the compiler is installed."""
        name = f"{self.kind}-{dotted(self.version)}"
        return f"{name}-{hashlib.sha256(os.fsencode(self.extra_flags)).hexdigest()[:12]}" if self.extra_flags else name


@dataclass(frozen=True)
class Search:
    usable: tuple[Toolchain, ...]  # In the order of their places.
    rejected: tuple[str, ...]

    @property
    def found(self) -> Toolchain | None:
        """The first of the newest."""
        return max(self.usable, key=lambda toolchain: toolchain.release, default=None)


class _UnusableError(Exception):
    pass


def search(kind: str) -> Search:
    variables = (*places.VARIABLES, *NVCC_FLAG_VARIABLES, "NVCC_CCBIN")
    with locks.among_threads(("search", kind)):
        return _search(kind, tuple(map(os.environ.get, variables)))


@cache
def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver knows, or None with no driver. Asking does not start CUDA."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def driver_objection(version: tuple[int, ...]) -> str | None:
    """A driver runs machine code from any compiler of its own major version, or of an older one."""
    driver = driver_version()
    if driver and version[0] > driver[0]:
        return f"CUDA {dotted(version)} is too new for the driver, which supports CUDA {dotted(driver)}"
    return None


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


@cache
def _search(kind: str, _variables: tuple[str | None, ...]) -> Search:
    """`_variables` only keys the cache, so that a change to one of them starts a new search."""
    candidates, examine = (places.nvcc_candidates, _nvcc) if kind == "nvcc" else (places.nvrtc_candidates, _nvrtc)
    usable: list[Toolchain] = []
    rejected: list[str] = []
    seen: set[str] = set()
    for place, path in candidates():
        if path is None:
            rejected.append(f"{kind} from {place}: none there")
        elif (file := os.path.realpath(path)) not in seen:
            seen.add(file)
            try:
                usable.append(examine(path))
            except (_UnusableError, OSError) as error:
                rejected.append(f"{kind} from {place}, {path}: {getattr(error, 'strerror', None) or error}")
        if usable and place == places.NAMED_NVCC:
            break
    return Search(tuple(usable), tuple(rejected))


def _nvcc(path: Path) -> Toolchain:
    version = _usable_version((str(path), "--version"))
    flags = " ".join(f"{name}={os.environ[name]}" for name in NVCC_FLAG_VARIABLES if os.environ.get(name))
    names_host_compiler = os.environ.get("NVCC_CCBIN") or re.search("-ccbin|--compiler-bindir", flags)
    if not (names_host_compiler or shutil.which("g++") or shutil.which("c++")):
        raise _UnusableError("it needs a host C++ compiler, and there is no g++ on PATH")
    return Toolchain("nvcc", path, version, extra_flags=flags)


def _nvrtc(path: Path) -> Toolchain:
    version = _usable_version((*processes.WORKER_COMMAND, "describe", str(path)))
    folders = [folder for folder in places.header_folders() if _cuda_major(folder) in (None, version[0])]
    folders.sort(key=lambda folder: path.parents[1] not in folder.parents)  # Its own come first.
    includes = []
    for header in "cuda_fp8.h", "cuda/std/cstdint", "nv/target":
        folder = next((folder for folder in folders if (folder / header).is_file()), None)
        if folder is None:
            raise _UnusableError(f"it needs CUDA {version[0]}'s header <{header}>, which is in no wheel or toolkit")
        includes.append(folder)
    return Toolchain("nvrtc", path, version, includes=tuple(dict.fromkeys(includes)))


def _usable_version(command: tuple[str, ...]) -> tuple[int, ...]:
    output = processes.output_of(command)
    match = re.search(r"release \d+\.\d+, V(\d+)\.(\d+)\.(\d+)", output)
    if match is None:
        last_line = output.strip().rpartition("\n")[2]
        raise _UnusableError(f"it does not tell its version ({last_line or 'no output'})")
    version = tuple(map(int, match.groups()))
    if version < OLDEST_VERSION:
        raise _UnusableError(f"CUDA {dotted(version)} is too old for the kernels, which need {dotted(OLDEST_VERSION)}")
    if objection := driver_objection(version):
        raise _UnusableError(objection)
    return version


def _cuda_major(folder: Path) -> int | None:
    """The CUDA version of a folder of headers, if it says."""
    try:
        match = re.search(rb"#define CUDART_VERSION +(\d+)", (folder / "cuda_runtime_api.h").read_bytes())
    except OSError:
        return None
    return int(match[1]) // 1000 if match else None
