"""The product that every GEMM is built from: of block-scaled FP8 operands, or of BF16 ones, whose scales are None."""

from typing import Any

import torch
from torch import Tensor

BLOCK = 128
_SERIAL_ELEMENTS = 32000  # torch wakes its threads for more, which can take far longer than one step of a sum.


@torch.no_grad()
def gemm(
    a: Tensor,
    scale_a: Tensor | None,
    b: Tensor,
    scale_b: Tensor | None,
    d: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    bias: Tensor | None = None,
    block_n: int = BLOCK,
    block_k: int = BLOCK,
) -> None:
    """Write `alpha * P + bias + c` to `d`, computed in FP32 and rounded once to the dtype of `d`.

    `a` is [M, K] and `b` is [N, K]. `P[m, n]` is the sum over k of

        a[m, k] * scale_a[m, k // block_k] * b[n, k] * scale_b[n // block_n, k // block_k]

    Scales of a narrower dtype are widened to FP32, which is exact. All tensors but `bias` may be batches.
    """
    if d.dim() == 3:
        for i in range(len(d)):
            gemm(a[i], part(scale_a, i), b[i], part(scale_b, i), d[i], part(c, i), alpha, bias, block_n, block_k)
        return
    if scale_a is None or scale_b is None:
        total = _plain_product(a, b)
    else:
        row_scales_b = scale_b.float().repeat_interleave(block_n, dim=0)[: len(b)]
        total = _scaled_product(a, scale_a.float(), b, row_scales_b, block_k)
    total *= alpha
    if bias is not None:
        total += bias
    if c is not None:
        total += c
    d.copy_(total)


def part(x: Tensor | None, index: Any) -> Tensor | None:
    """`x[index]`, for a tensor that may be absent."""
    return None if x is None else x[index]


def _scaled_product(a: Tensor, scale_a: Tensor, b: Tensor, scale_b: Tensor, block_k: int) -> Tensor:
    total = a.new_zeros((len(a), len(b)), dtype=torch.float32)
    for block, start in enumerate(range(0, a.shape[1], block_k)):
        ks = slice(start, start + block_k)
        # A sum of 128 E4M3 products needs at most 43 bits, so FP64 holds it exactly. Its bits therefore do not depend
        # on the order in which the BLAS library adds, which changes with M and with the strides.
        partial = (a[:, ks].double() @ b[:, ks].double().T).float()
        total += partial.mul_(torch.outer(scale_a[:, block], scale_b[:, block]))
    return total


def _plain_product(a: Tensor, b: Tensor) -> Tensor:
    # BF16 has too wide a range for sums to be exact in FP64, so this fixes their order instead of leaving it to BLAS.
    total = a.new_zeros((len(a), len(b)), dtype=torch.float64)
    columns_b = b.T.contiguous().double().unbind()
    step = max(_SERIAL_ELEMENTS // max(len(b), 1) if a.is_cpu else len(a), 1)
    for rows, sums in zip(a.split(step), total.split(step), strict=True):
        for column_a, column_b in zip(rows.T.contiguous().double(), columns_b, strict=True):
            sums.addr_(column_a, column_b)
    return total.float()
