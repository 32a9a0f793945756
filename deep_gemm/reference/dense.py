"""The block-scaled FP8 product that every GEMM is built from."""

import torch
from torch import Tensor

BLOCK = 128


@torch.no_grad()
def gemm(
    a: Tensor,
    scale_a: Tensor,
    b: Tensor,
    scale_b: Tensor,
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
    """
    scale_b = scale_b.repeat_interleave(block_n, dim=0)[: b.shape[0]]
    total = torch.zeros(d.shape, dtype=torch.float32, device=d.device)
    for block, start in enumerate(range(0, a.shape[1], block_k)):
        ks = slice(start, start + block_k)
        # A sum of 128 E4M3 products needs at most 43 bits, so FP64 holds it exactly. Its bits therefore do not depend
        # on the order in which the BLAS library adds, which changes with M and with the strides.
        partial = (a[:, ks].double() @ b[:, ks].double().T).float()
        total += partial.mul_(torch.outer(scale_a[:, block], scale_b[:, block]))
    total *= alpha
    if bias is not None:
        total += bias
    if c is not None:
        total += c
    d.copy_(total)
