"""A GEMM as the choice of kernel sees it."""

from __future__ import annotations

from typing import NamedTuple

from deep_gemm.configs import epilogues
from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.formats import BF16, FP8, Formats
from deep_gemm.configs.gemm import Gemm, KGroups, LinearOutput, RowGroups, Store, batches
from deep_gemm.configs.launch import Arg, Limits
from deep_gemm.configs.params import BLOCK, WGMMA_M, LayoutKind

NARROW_SEGMENTS = 4


class Problem(NamedTuple):
    m: int  # The most rows or, with groups of rows, those expected in one.
    n: int
    k: int
    batches: int = 1  # Or groups.
    formats: Formats = FP8
    epilogue: epilogues.Epilogue = epilogues.STAGED_16  # What the output needs of the standard kernel.
    limits: Limits = Limits()
    column_multiple: int = 16  # Of a tile's width.
    may_gather: bool = True  # Whether `GatherLoader` can read `a`.
    has_row_ids: bool = False

    @classmethod
    def of(cls, gemm: Gemm, m: int, limits: Limits) -> Problem:
        count = batches(gemm.output.d if isinstance(gemm.groups, KGroups) else gemm.b.data)
        has_gaps = isinstance(gemm.output, LinearOutput) and gemm.output.head_gaps.width > 0
        pitch = gemm.a.data.strides[-2]
        may_gather = (
            gemm.a.scales is not None and gemm.a.scales.dtype == "float32" and (isinstance(pitch, Arg) or pitch < 2**31)
        )
        epilogue = epilogues.for_output(gemm.output)
        if isinstance(gemm.output, LinearOutput) and gemm.output.store == Store.TMA_STORE_SUM and gemm.groups is None:
            epilogue = epilogues.STAGED_16_SUM
        has_ids = isinstance(gemm.groups, RowGroups) and gemm.groups.layout.kind == LayoutKind.ROW_IDS
        return cls(
            m, gemm.n, gemm.k, count, gemm.formats, epilogue, limits, 64 if has_gaps else 16, may_gather, has_ids
        )

    @property
    def sms(self) -> int:
        return self.limits.sms

    @property
    def k_blocks(self) -> int:
        return ceil_div(self.k, self.formats.a.block_k)

    @property
    def is_linear(self) -> bool:
        return isinstance(self.epilogue, epilogues.Linear)

    @property
    def k_segments(self) -> int:
        """The parts in which every dense kernel sums K. A narrow BF16 weight needs several to keep the SMs busy.

        The order of `a` may not count, since some of its rows may be read in place where others are copied.
        """
        is_narrow = self.formats.b == BF16.b and self.batches == 1 and self.n <= 2560 and self.k >= 2048
        return NARROW_SEGMENTS if is_narrow else 1

    @property
    def k_splits(self) -> list[int]:
        """How many CTAs may share a tile. A choice makes a row's bits depend on M, as those of BF16 never do."""
        if not self.formats.scaled or self.limits.batch_invariant:
            return [self.k_segments] if self.k_segments <= self.limits.max_cluster else []
        return [
            count
            for count in (1, 2, 3, 4, 5, 6, 8)
            if count <= min(max(ceil_div(self.k, BLOCK) // 2, 1), self.limits.max_cluster)
        ]

    @property
    def may_multicast(self) -> bool:
        """With a scale for each column, L2 is so idle that multicast only slows the pair."""
        return min(self.sms, self.limits.max_cluster) > 1 and not self.formats.scale_for_each_column


def bucket(m: int) -> int:
    """The largest M that shares its plan with `m`."""
    if m <= 512:
        return 8 if m <= 8 else (m + 15) & -16
    step = max(32 if m <= 1024 else WGMMA_M, 1 << (m - 1).bit_length() >> 6)
    return (m + step - 1) & -step
