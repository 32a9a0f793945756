"""A GEMM as the choice of kernel sees it."""

from __future__ import annotations

from typing import NamedTuple

from deep_gemm.configs import epilogues
from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.formats import FP8, MXFP4, Formats
from deep_gemm.configs.gemm import Gemm, KGroups, LinearOutput, batches
from deep_gemm.configs.launch import Arg, Limits
from deep_gemm.configs.params import WGMMA_M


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

    @classmethod
    def of(cls, gemm: Gemm, m: int, limits: Limits) -> Problem:
        count = batches(gemm.output.d if isinstance(gemm.groups, KGroups) else gemm.b.data)
        has_gaps = isinstance(gemm.output, LinearOutput) and gemm.output.head_gaps.width > 0
        pitch = gemm.a.data.strides[-2]
        may_gather = (
            gemm.a.scales is not None and gemm.a.scales.dtype == "float32" and (isinstance(pitch, Arg) or pitch < 2**31)
        )
        epilogue = epilogues.for_output(gemm.output)
        return cls(m, gemm.n, gemm.k, count, gemm.formats, epilogue, limits, 64 if has_gaps else 16, may_gather)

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
    def may_split_k(self) -> bool:
        """A split makes a row's bits depend on M, which those of BF16 never may."""
        return self.formats in (FP8, MXFP4) and not self.limits.batch_invariant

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
