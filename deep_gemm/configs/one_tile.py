"""The standard tile in the kernel for little work: `gemm_one_tile.cuh`."""

from __future__ import annotations

from functools import cached_property

from deep_gemm.configs import loaders, mainloops, params
from deep_gemm.configs.kernel import GemmConfig
from deep_gemm.configs.params import WGMMA_M


class OneTileConfig(GemmConfig):
    swap_ab, one_tile = False, True
    scale_loader = loaders.RESIDENT_SCALES
    max_stages = 8  # Each has barriers to set up before the first load.

    @property
    def warpgroups(self) -> int:
        return self.rows // WGMMA_M

    @property
    def step_columns(self) -> int:
        return self.columns

    @cached_property
    def stage_blocks(self) -> int:
        """Short blocks fill a row of 128 bytes. A small tile takes two whole ones, or barriers would set its pace."""
        if self.formats.a.row_bytes < params.BLOCK:
            return params.BLOCK // self.formats.a.row_bytes
        return 2 if self.rows * self.columns <= 32 * WGMMA_M else 1

    @property
    def threads(self) -> int:
        return 128 * self.warpgroups + 32

    @property
    def ctas_per_sm(self) -> int:
        """That the registers allow."""
        if self.warpgroups == 1:
            return 3 if self.columns <= 64 else 2
        return 2 if self.stage_blocks == 1 else 1

    @property
    def constants(self) -> dict[str, int | str]:
        shape = f"StandardShape<{self.warpgroups}, 1, 1, {self.columns}, {self.stage_blocks}>"
        return {"Shape": shape, "kMinBlocks": self.ctas_per_sm}

    @property
    def main_loop(self) -> mainloops.OneTileLoop:
        return mainloops.OneTileLoop(min(self.stage_blocks, 128 // self.columns))
