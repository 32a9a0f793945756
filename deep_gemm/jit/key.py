"""Everything but the compiler that decides a kernel's machine code, and its hash."""

from __future__ import annotations

import hashlib
import json
import re
from functools import cache
from pathlib import Path

from deep_gemm.errors import JitError
from deep_gemm.jit import environment
from deep_gemm.jit.spec import KernelSpec

TARGET = "sm_90a"
INCLUDE = Path(__file__).absolute().parents[1] / "include"

# Both compilers must accept a `constexpr` function that is not marked `__device__`, and each has its own flag for it.
DIALECT_FLAGS = {
    "nvcc": ("--expt-relaxed-constexpr", "--expt-extended-lambda"),
    "nvrtc": ("--device-as-default-execution-space",),
}

_OWN_INCLUDE = re.compile(rb'^\s*#\s*include\s*(?:[<"](deep_gemm/[^>"]+)[>"]|"([^"]+)")', re.MULTILINE)


def kernel_key(spec: KernelSpec) -> str:
    """A SHA-256 with no path in it, so that the install and the cache can both move.

    Our headers count by their text, and CUTLASS's by its version number alone.
    """
    headers = [hashlib.sha256(text).hexdigest() for text in _own_headers(spec.includes).values()]
    parts = [spec.source(), headers, cutlass_version(), common_flags(), DIALECT_FLAGS]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def headers_unchanged(spec: KernelSpec) -> bool:
    """False once an edit or an upgrade has replaced a header that this process has already hashed."""
    try:
        return all(path.read_bytes() == text for path, text in _own_headers(spec.includes).items())
    except OSError:
        return False


def common_flags() -> list[str]:
    """The flags that nvcc and NVRTC spell alike."""
    standard = environment.integer("DG_JIT_CPP_STANDARD", 20)
    flags = [f"--gpu-architecture={TARGET}", f"--std=c++{standard}", "-DNDEBUG", "--ptxas-options=--verbose"]
    if environment.enabled("DG_JIT_WITH_LINEINFO"):
        flags.append("--generate-line-info")
    return flags


def include_folders() -> list[Path]:
    return list(dict.fromkeys([INCLUDE, cutlass_folder()]))


@cache
def cutlass_folder() -> Path:
    installed, checkout = INCLUDE, INCLUDE.parents[1] / "third-party" / "cutlass" / "include"
    for folder in installed, checkout:
        if (folder / "cutlass" / "version.h").is_file():
            return folder
    raise JitError(
        f"CUTLASS's headers are in neither {installed} nor {checkout}. Run ./develop.sh in a checkout, or reinstall."
    )


@cache
def cutlass_version() -> str:
    text = (cutlass_folder() / "cutlass" / "version.h").read_text(encoding="utf-8")
    return ".".join(re.findall(r"#define CUTLASS_(?:MAJOR|MINOR|PATCH) +(\d+)", text))


@cache
def _own_headers(includes: tuple[str, ...]) -> dict[Path, bytes]:
    """Those of our headers that `includes` reach, directly or not. Editing any other keeps the key."""
    found: dict[Path, bytes] = {}
    pending = [INCLUDE / name for name in includes]
    while pending:
        path = pending.pop().resolve()
        # A header that is not there is the compiler's to find elsewhere, or to complain about.
        if path not in found and path.is_file():
            found[path] = path.read_bytes()
            for rooted, relative in _OWN_INCLUDE.findall(found[path]):
                pending.append(INCLUDE / rooted.decode() if rooted else path.parent / relative.decode())
    return found
