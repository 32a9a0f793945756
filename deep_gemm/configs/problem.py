"""A GEMM as the choice of kernel sees it."""

from __future__ import annotations

from typing import NamedTuple

from deep_gemm.configs import formats
from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.params import SLAB_ROWS
from deep_gemm.configs.wide import Epilogue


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

    @property
    def may_pair(self) -> bool:
        """Whether two CTAs may share loads. With a scale for each column, L2 is so idle that it only slows them."""
        return self.sms > 1 and self.format.scale_columns != 1


def bucket(m: int) -> int:
    """The largest M that shares its plan with `m`."""
    if m <= 512:
        return 8 if m <= 8 else (m + 15) & -16
    step = max(32 if m <= 1024 else SLAB_ROWS, 1 << (m - 1).bit_length() >> 6)
    return (m + step - 1) & -step
