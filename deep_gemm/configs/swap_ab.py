"""The swap-AB kernel, for few rows: `gemm_swap_ab.cuh`."""

from __future__ import annotations

from functools import cached_property

from deep_gemm.configs import loaders, mainloops, params, schedulers
from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.kernel import GemmConfig
from deep_gemm.configs.params import WGMMA_M


class SwapAbConfig(GemmConfig):
    header, template, swap_ab = "gemm_swap_ab.cuh", "SwapAbGemm", True
    step_columns = WGMMA_M
    main_loop = mainloops.SwapAbLoop()

    @cached_property
    def warpgroups(self) -> int:
        return min(self.columns // WGMMA_M, 4 if self.formats.packed else 2)

    @cached_property
    def teams(self) -> int:
        """One warpgroup cannot expand weights as fast as its SM's share of memory delivers them."""
        return 2 if self.formats.packed and isinstance(self.row_loader, loaders.Casting) else 1

    @cached_property
    def steps(self) -> int:
        return self.columns // (WGMMA_M * self.warpgroups)

    @cached_property
    def stage_blocks(self) -> int:
        """Two halve the barrier traffic, where registers and shared memory allow."""
        if self.scheduler == schedulers.M_GROUPED:
            return 2 if self.formats.packed or self.columns < 256 else 1
        return 2 if self.rows * self.columns <= 32 * WGMMA_M or (self.formats.packed and self.rows <= 48) else 1

    @cached_property
    def max_stages(self) -> int:
        return self.stages_that_fit if self.row_loader else params.MAX_STAGES

    @cached_property
    def ctas_per_sm(self) -> int:
        """That the registers allow."""
        if isinstance(self.row_loader, loaders.Casting):
            return 2 if self.formats.packed else 3
        return 1 if self.row_loader else 2

    @property
    def threads(self) -> int:
        return 128 * self.teams * self.warpgroups + 32 * (1 + self.scheduler.reads_layout + self.scale_loader.warps)

    @property
    def constants(self) -> dict[str, int | str]:
        shape = f"SwapAbShape<{self.warpgroups}, {self.steps}, {self.rows}, {self.stage_blocks}, {self.teams}>"
        paired = 16 // self.warpgroups if self.ctas_per_sm > 1 else 24
        return {"Shape": shape, "kMinBlocks": self.ctas_per_sm, "kPairedRows": paired}

    @property
    def scale_loader(self) -> loaders.ScaleLoader:
        return self.row_loader or (loaders.RESIDENT_SCALES if self.formats.scaled else loaders.NO_SCALES)

    @property
    def handover_bytes(self) -> int:
        return 8 * self.rows * self.columns * (self.teams - 1)

    def blocks_per_split(self, k_blocks: int, splits: int) -> int:
        """The most blocks of K that one CTA multiplies."""
        return ceil_div(ceil_div(k_blocks, self.stage_blocks), splits) * self.stage_blocks

    def resident_bytes(self, k_blocks: int, splits: int) -> int:
        """The scales that follow the stages."""
        return 4 * self.rows * self.blocks_per_split(k_blocks, splits) * (self.scale_loader == loaders.RESIDENT_SCALES)
