"""A module path from DeepGEMM 1.x, which programs still import."""

from deep_gemm.jit_kernels import utils

__all__ = ["utils"]
