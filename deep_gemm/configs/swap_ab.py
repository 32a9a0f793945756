"""The swap-AB tile, for few rows: in `gemm_swap_ab.cuh` for groups, and otherwise in `gemm_one_tile.cuh`."""

from __future__ import annotations

from functools import cached_property

from deep_gemm.configs import loaders, mainloops, params, schedulers
from deep_gemm.configs.kernel import GemmConfig
from deep_gemm.configs.params import WGMMA_M

_MOST_CASTING_BYTES = 140_000  # In the stages of a kernel that casts its rows.


class SwapAbConfig(GemmConfig):
    swap_ab = True
    step_columns = WGMMA_M
    main_loop = mainloops.SwapAbLoop()

    @property
    def one_tile(self) -> bool:
        return not self.scheduler.reads_layout

    @cached_property
    def warpgroups(self) -> int:
        return min(self.columns // WGMMA_M, 4 if self.formats.packed and self.rows <= WGMMA_M else 2)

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
            return 2 if self.steps == 1 else 1
        small = self.rows * self.columns <= 32 * WGMMA_M or (self.formats.packed and self.rows <= 48)
        return (2 if small else 1) * params.BLOCK // self.formats.a.row_bytes

    @cached_property
    def max_stages(self) -> int:
        if isinstance(self.row_loader, loaders.Casting):  # Each stage's scales take room, used or not.
            return _MOST_CASTING_BYTES // self.stage_bytes
        return self.stages_that_fit if self.row_loader else params.MAX_STAGES

    @cached_property
    def ctas_per_sm(self) -> int:
        """That the registers allow."""
        if isinstance(self.row_loader, loaders.Casting):
            return 2 if self.formats.packed else 3
        return 1 if self.row_loader else 2

    @property
    def paired_rows(self) -> int:
        """The most rows for which the registers hold the products of several blocks of K."""
        if self.formats.packed:
            return 16 // self.warpgroups if self.ctas_per_sm > 1 else 24
        return 32 if self.ctas_per_sm > 2 else self.rows

    @property
    def threads(self) -> int:
        return 128 * self.teams * self.warpgroups + 32 * (1 + self.scheduler.reads_layout + self.scale_loader.warps)

    @property
    def constants(self) -> dict[str, int | str]:
        shape = f"SwapAbShape<{self.warpgroups}, {self.steps}, {self.rows}, {self.stage_blocks}, {self.teams}>"
        math, producer = (112, 32) if self.warpgroups == 4 else (232, 40) if self.rows > WGMMA_M else (0, 0)
        registers = {"kMathRegisters": math, "kProducerRegisters": producer}
        return {"Shape": shape, "kMinBlocks": self.ctas_per_sm, "kPairedRows": self.paired_rows, **registers}

    @property
    def scale_loader(self) -> loaders.ScaleLoader:
        return self.row_loader or (loaders.RESIDENT_SCALES if self.formats.scaled else loaders.NO_SCALES)

    @property
    def handover_bytes(self) -> int:
        return 8 * self.rows * self.columns * (self.teams - 1)
