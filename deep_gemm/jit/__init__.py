"""From a kernel's spec to its machine code: source, compiler and cache. It knows nothing of GEMMs or of torch."""

from deep_gemm.jit.compiler import Compiled, compile_spec
from deep_gemm.jit.environment import JitWarning, compiling_allowed
from deep_gemm.jit.loader import find, load
from deep_gemm.jit.parallel import build_all, compile_in_background, load_all
from deep_gemm.jit.spec import KernelSpec

__all__ = [
    "Compiled",
    "JitWarning",
    "KernelSpec",
    "build_all",
    "compile_in_background",
    "compile_spec",
    "compiling_allowed",
    "find",
    "load",
    "load_all",
]
