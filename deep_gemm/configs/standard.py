"""The standard kernel, for many rows: `gemm.cuh`."""

from __future__ import annotations

from functools import cached_property

from deep_gemm.configs import loaders, mainloops, schedulers
from deep_gemm.configs.epilogues import Epilogue
from deep_gemm.configs.formats import Formats
from deep_gemm.configs.kernel import GemmConfig
from deep_gemm.configs.params import WGMMA_M
from deep_gemm.configs.plugin import Plugin


class StandardConfig(GemmConfig):
    swap_ab = one_tile = False
    stage_blocks = 1

    @cached_property
    def warpgroups(self) -> int:
        return 2 if self.rows == 256 else self.rows // WGMMA_M

    @cached_property
    def step_columns(self) -> int:
        """Past 192, a partial product would not fit in registers beside the total."""
        return self.columns // 2 if self.columns > 192 and self.formats.scaled else self.columns

    @cached_property
    def steps(self) -> int:
        return self.rows * self.columns // (WGMMA_M * self.warpgroups * self.step_columns)

    @cached_property
    def max_stages(self) -> int:
        return self.stages_that_fit

    @property
    def threads(self) -> int:
        return 128 * (self.warpgroups + 1) + 32 * self.expander.warps

    @property
    def producer_registers(self) -> int:
        expands = self.expander.warps > 0 and not self.epilogue.gated
        crowded = self.warpgroups == 3 or (self.steps > 1 and (self.warpgroups == 1 or expands))
        return 32 if crowded else 40

    @property
    def math_registers(self) -> int:
        """What the producers leave. A kernel of two warpgroups shares its SM with another."""
        total, producers = 256 if self.threads == 256 else 512, self.threads // 128 - self.warpgroups
        return (total - producers * self.producer_registers) // self.warpgroups // 8 * 8

    @property
    def constants(self) -> dict[str, int | str]:
        steps = self.rows // (WGMMA_M * self.warpgroups), self.columns // self.step_columns
        shape = f"StandardShape<{self.warpgroups}, {steps[0]}, {steps[1]}, {self.step_columns}>"
        return {"Shape": shape, "kMathRegisters": self.math_registers, "kProducerRegisters": self.producer_registers}

    @property
    def scale_loader(self) -> loaders.ScaleLoader:
        return self.row_loader or (loaders.STAGED_SCALES if self.formats.scaled else loaders.NO_SCALES)

    @cached_property
    def main_loop(self) -> Plugin:
        if not self.formats.scaled:
            return mainloops.Bf16Loop()
        # What a math thread has left beside its total and one partial product.
        partial = self.step_columns // 2
        spare, per_column = self.math_registers - (self.steps + 1) * partial, self.formats.scale_for_each_column
        held = min(self.step_columns, max(spare - 26, 2) // 2 * 8) if per_column else 0
        hidden = self.warpgroups > 1 and self.columns <= 64  # Another warpgroup's wgmma hides so short a promotion.
        if not hidden and spare >= partial + (partial if per_column else 4 * loaders.scale_groups(self)) + 20:
            return mainloops.Overlapped(2 if self.rows * self.columns >= 128 * (96 if per_column else 128) else 4, held)
        # Longer turns would leave too few registers for the scales of each column.
        return mainloops.Promoting(1 if per_column else 3 if self.steps == 1 else 2, held)


def tiles(
    formats: Formats,
    epilogue: Epilogue,
    widths: dict[int, tuple[int, ...]],
    scheduler: schedulers.Scheduler = schedulers.DENSE,
    k_segments: int = 1,
) -> list[StandardConfig]:
    """A family of kernels: `widths` lists the columns for each number of rows."""
    return [
        StandardConfig(rows, columns, formats, epilogue, scheduler, k_segments=k_segments)
        for rows in widths
        for columns in widths[rows]
    ]
