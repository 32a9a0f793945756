"""The kernel for few rows: `gemm/thin.cuh`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from deep_gemm.configs import params
from deep_gemm.configs.arithmetic import align, ceil_div
from deep_gemm.configs.formats import FP8, Format
from deep_gemm.configs.params import BLOCK, SLAB_ROWS
from deep_gemm.jit.layout import INT32, Struct
from deep_gemm.jit.spec import KernelSpec


@dataclass(frozen=True)
class ThinConfig:
    """What is compiled into a thin kernel. Sizes, strides, stage count and the parts of K come at launch."""

    rows: int  # Tokens.
    columns: int
    format: Format = FP8

    @cached_property
    def stage_blocks(self) -> int:
        """Blocks of K in a stage. Two halve the barrier traffic, where registers and shared memory allow."""
        return 2 if self.rows <= 32 else 1

    @cached_property
    def stage_bytes(self) -> int:
        return self.stage_blocks * (self.rows + self.columns) * BLOCK

    @cached_property
    def fixed_bytes(self) -> int:
        """The size of `ThinGemm::Shared`."""
        return align(params.cluster_sum_bytes(self.rows * self.columns) + 16 * params.MAX_STAGES, 1024)

    def blocks_per_part(self, k_blocks: int, parts: int) -> int:
        """The most blocks of K that one CTA multiplies."""
        return ceil_div(ceil_div(k_blocks, self.stage_blocks), parts) * self.stage_blocks

    def scale_bytes(self, k_blocks: int, parts: int) -> int:
        return 4 * self.rows * self.blocks_per_part(k_blocks, parts) if self.format.scale_columns else 0

    @cached_property
    def spec(self) -> KernelSpec:
        warpgroups = self.columns // SLAB_ROWS
        return KernelSpec(
            name=f"{self.format.dtype}_gemm_thin_{self.rows}x{self.columns}",
            headers=("deep_gemm/gemm/thin.cuh",),
            template="ThinGemm",
            config=(
                ("kTokens", self.rows),
                ("kWarpgroups", warpgroups),
                ("kStageBlocks", self.stage_blocks),
                ("kScaled", self.format.scale_columns > 0),
            ),
            params=Struct.of(operands=params.OPERANDS, output=params.OUTPUT, parts=INT32),
            threads=128 * warpgroups + 32,
            shared_bytes=self.fixed_bytes,
        )
