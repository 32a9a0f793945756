"""What the kernels need of a tensor's address and strides, and copies for tensors that lack it."""

from __future__ import annotations

from math import gcd

from torch import Tensor

from deep_gemm.configs.arithmetic import align
from deep_gemm.ops.checks import TMA_ALIGNMENT


def has_aligned_rows(x: Tensor) -> bool:
    """Whether each row is contiguous and starts at a multiple of 16 bytes."""
    *outer, inner = x.stride()
    return inner == 1 and (x.data_ptr() | gcd(*outer) * x.itemsize) % TMA_ALIGNMENT == 0


def fits_tma(x: Tensor) -> bool:
    """Whether a tensor map can describe `x` with its last dimension innermost."""
    return has_aligned_rows(x) and min(x.stride()) > 0 and x.stride(-2) >= x.shape[-1]


def dense_copy(x: Tensor) -> Tensor:
    """Unlike `contiguous`, this also mends the address, and the stride of a dimension of size 1."""
    return x.new_empty(x.shape).copy_(x)


def aligned_copy(x: Tensor) -> Tensor:
    """A copy that `fits_tma`."""
    *outer, inner = x.shape
    return x.new_empty(*outer, align(inner, TMA_ALIGNMENT // x.itemsize))[..., :inner].copy_(x)
