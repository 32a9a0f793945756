"""Chooses among the usable compilers, and tells the user when the choice is a poor one."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from deep_gemm.errors import JitError
from deep_gemm.jit import environment, places, toolchain
from deep_gemm.jit.toolchain import Toolchain

FAST_RELEASE = (12, 9)  # Before it, ptxas schedules the promotion of FP8 sums badly.

_ADVISED_RELEASE = (13, 0)
_KINDS = ("nvrtc", "nvcc")  # NVRTC wins among equals, since it compiles up to three times as fast.
_USE_NVRTC = "DG_JIT_USE_NVRTC"
# These lie apart from CUDA 12's wheels, so they leave torch's own alone.
_INSTALL_CUDA_13 = "pip install " + " ".join(
    f"'nvidia-cuda-{part}==13.*'" for part in ("nvrtc", "runtime", "cccl", "crt")
)


class Request(NamedTuple):
    kind: str
    variable: str  # The one that asks for it.


def request() -> Request | None:
    """The kind of compiler that the environment asks for, if it does."""
    if os.environ.get(_USE_NVRTC, "").strip():
        return Request("nvrtc" if environment.enabled(_USE_NVRTC) else "nvcc", _USE_NVRTC)
    if os.environ.get(places.NAMED_NVCC):
        return Request("nvcc", places.NAMED_NVCC)
    for variable in toolchain.NVCC_FLAG_VARIABLES:
        # NVRTC would ignore these flags. One that only names the host compiler, as conda sets it, is no loss.
        if re.sub(r"(?:-ccbin|--compiler-bindir)[= ]+\S+", "", os.environ.get(variable, "")).strip():
            return Request("nvcc", variable)
    return None


def preferred() -> Toolchain | None:
    """The best compiler of the kind that is asked for, or of any kind if none is."""
    asked = request()
    return toolchain.search(asked.kind).found if asked else _best()


def choose() -> Toolchain:
    """The preferred compiler, or else one of the other kind."""
    chosen = preferred() or _best()
    if chosen is None:
        tried = "".join(f"\n  {reason}" for kind in _KINDS for reason in toolchain.search(kind).rejected)
        raise JitError(f"there is no usable CUDA compiler. Tried:{tried}\nTo get one, run: {_install_command()}")
    return chosen


def require() -> Toolchain:
    """`choose`, with one warning for each of its `problems`."""
    chosen = choose()
    for problem in problems(chosen):
        environment.warn_once(problem)
    return chosen


def problems(chosen: Toolchain) -> list[str]:
    found = []
    if unmet := _unmet_request():
        found.append(f"{unmet}. Compiling with {chosen.path}")
    if chosen.release < FAST_RELEASE:
        found.append(
            f"{chosen.identity} gives slower kernels than CUDA {toolchain.dotted(_ADVISED_RELEASE)} does. "
            f"For faster ones, {_way_to_a_fast_compiler()}"
        )
    return found


def _best() -> Toolchain | None:
    found = filter(None, (toolchain.search(kind).found for kind in _KINDS))
    return max(found, key=lambda compiler: compiler.release, default=None)


def _unmet_request() -> str | None:
    asked = request()
    if asked is None:
        return None
    search = toolchain.search(asked.kind)
    if asked.kind == "nvcc" and os.environ.get(places.NAMED_NVCC) and search.rejected:
        return f"cannot use {search.rejected[0]}"
    if asked.kind == "nvrtc" and search.found is None:
        return f"{_USE_NVRTC} is set, but NVRTC cannot be used ({'; '.join(search.rejected)})"
    return None


def _way_to_a_fast_compiler() -> str:
    steps = []
    asked, best = request(), _best()
    installed = best is not None and best.release >= FAST_RELEASE
    if not installed and toolchain.driver_objection(_ADVISED_RELEASE):
        steps.append("update the NVIDIA driver to version 580 or newer")
    if asked and (installed or asked.kind == "nvcc"):
        steps.append(f"unset {asked.variable}")
    if not installed:
        steps.append(f"run: {_INSTALL_CUDA_13}")
    return ", then ".join(steps)


def _install_command() -> str:
    """NVRTC and its headers, in a version that the driver runs. Unlike nvcc it needs no host compiler."""
    if toolchain.driver_objection(_ADVISED_RELEASE):
        return "pip install nvidia-cuda-nvrtc-cu12 nvidia-cuda-runtime-cu12 nvidia-cuda-cccl-cu12"
    return "pip install 'cuda-toolkit[nvrtc,cudart,cccl]'"
