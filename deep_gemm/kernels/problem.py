"""A GEMM as the choice of kernel sees it."""

from __future__ import annotations

from typing import NamedTuple

from deep_gemm.kernels import formats
from deep_gemm.kernels.arithmetic import ceil_div
from deep_gemm.kernels.params import SLAB_ROWS
from deep_gemm.kernels.wide import Epilogue


class Problem(NamedTuple):
    m: int
    n: int
    k: int
    batches: int = 1  # Or groups.
    format: formats.Format = formats.FP8
    epilogue: Epilogue = "packed"  # What the output needs, unless K is divided.
    sms: int = 132
    all_sms: bool = True  # False under a budget: no more CTAs than `sms` may then exist.
    may_split_k: bool = True  # False if a row's bits must not depend on M.
    column_multiple: int = 16  # Of a tile's width.

    @property
    def k_blocks(self) -> int:
        return ceil_div(self.k, self.format.block_k)


def bucket(m: int) -> int:
    """The largest M that shares its plan with `m`."""
    if m <= SLAB_ROWS:
        return 8 if m <= 8 else (m + 15) & -16
    step = max(SLAB_ROWS, 1 << (m - 1).bit_length() >> 6)
    return (m + step - 1) & -step
