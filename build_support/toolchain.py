"""Finds and checks what the launcher is built with: torch, cuda.h, ninja and the C++ compiler."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from build_support import BuildError

OLDEST_TORCH = (2, 6)
OLDEST_CUDA_HEADER = 12030  # What csrc/driver.hpp asserts.


def check_torch() -> None:
    """Stop unless this is Linux with a recent CUDA or CPU build of torch."""
    if sys.platform != "linux":
        raise BuildError(f"it runs on Linux only, and this is {sys.platform}")
    if importlib.util.find_spec("torch") is None:
        raise BuildError(f"{sys.executable} has no torch. Install torch first, or let `make demo` set everything up")
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")  # Nothing here needs it.
    import torch

    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < OLDEST_TORCH:
        raise BuildError(f"it needs torch {OLDEST_TORCH[0]}.{OLDEST_TORCH[1]} or newer, but found {torch.__version__}")
    for attribute, accelerator in (("hip", "AMD ROCm"), ("xpu", "Intel XPU")):
        if getattr(torch.version, attribute, None):
            raise BuildError(
                f"torch {torch.__version__} is built for {accelerator}, but the kernels run on NVIDIA Hopper GPUs only."
                " Use a CUDA build of torch, or a CPU build for the plain-PyTorch reference"
            )


def defined_number(header: Path, macro: str) -> int:
    """The value of `#define macro <digits>` in a header, or 0 where the header or the macro is missing."""
    text = header.read_text(encoding="utf-8", errors="replace") if header.is_file() else ""
    match = re.search(rf"^#\s*define\s+{macro}\s+(\d+)", text, re.MULTILINE)
    return int(match[1]) if match else 0


def find_cuda_include() -> Path | None:
    """The first folder that has a recent enough cuda.h. No other part of a toolkit is needed to build."""
    for folder in _cuda_include_candidates():
        if defined_number(folder / "cuda.h", "CUDA_VERSION") >= OLDEST_CUDA_HEADER:
            return folder
    return None


def _cuda_include_candidates() -> Iterator[Path]:
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if home := os.environ.get(variable):
            yield Path(home, "include").absolute()
    if nvcc := shutil.which("nvcc"):
        # Ask nvcc where its headers are. Its own path says nothing when it is a wrapper script.
        steps = subprocess.run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True)
        if match := re.search(r'^#\$ INCLUDES="-I([^"]+)"', steps.stderr, re.MULTILINE):
            yield Path(match[1]).resolve()
    for packages in sys.path:
        yield from sorted(Path(packages).absolute().glob("nvidia/cu*/include"))
    yield Path("/usr/local/cuda/include")
    yield Path("/usr/include")


def compiler_environment(scratch: Path) -> dict[str, str]:
    """Variables under which torch's extension builder finds ninja, and compiles through ccache or sccache."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise BuildError(f"the C++ compiler `{compiler[0]}` was not found. Install g++, or name a compiler in CXX")
    cache = shutil.which("ccache") or shutil.which("sccache")
    if cache and not compiler[0].endswith("ccache"):
        compiler.insert(0, cache)

    # Some versions of torch take CXX as one word and others as shell text. Both accept a bare name on PATH.
    scratch.mkdir(parents=True, exist_ok=True)
    script = scratch / "deep-gemm-c++"
    script.write_text(f'#!/bin/sh\nexec {shlex.join(compiler)} "$@"\n')
    script.chmod(0o755)

    search_path = [str(scratch.absolute()), os.environ.get("PATH", os.defpath)]
    if importlib.util.find_spec("ninja"):
        import ninja

        search_path.append(ninja.BIN_DIR)  # It is not on PATH unless the environment was activated.
    return {
        "PATH": os.pathsep.join(search_path),
        "CXX": script.name,
        "TORCH_NO_COMPILER_WRAPPER": "1",  # Recent versions would put a second ccache in front.
        "TORCH_DONT_CHECK_COMPILER_ABI": "1",  # The launcher does not link to torch.
    }
