"""The hyper-connection GEMM."""

import torch
from torch import Tensor

BLOCK_K = 64


def round_to_tf32(x: Tensor) -> Tensor:
    """FP32 values rounded to 10 bits of fraction, with ties to even."""
    bits = x.view(torch.int32)
    rounded = (bits + 0xFFF + (bits >> 13 & 1)) & ~0x1FFF
    return torch.where(x.isnan(), x, rounded.view(torch.float32))


def split_range(k: int, splits: int, split: int) -> slice:
    """A split is a run of whole blocks of K. Where they do not divide evenly, the first splits have one more."""
    blocks, longer = divmod(-(-k // BLOCK_K), splits)
    start, stop = (min(BLOCK_K * (i * blocks + min(i, longer)), k) for i in (split, split + 1))
    return slice(start, stop)


@torch.no_grad()
def prenorm_gemm(a: Tensor, b: Tensor, d: Tensor, sqr_sum: Tensor) -> None:
    """Writes each split's part of `a @ tf32(b).T` to `d` [S, M, N], and of the rows' squares to `sqr_sum` [S, M]."""
    b = round_to_tf32(b)
    for split in range(len(d)):
        ks = split_range(a.shape[1], len(d), split)
        x = a[:, ks].double()
        d[split] = x @ b[:, ks].double().T
        sqr_sum[split] = x.square().sum(dim=1)
