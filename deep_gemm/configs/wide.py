"""The kernel for many rows: `gemm/wide.cuh`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import gcd
from typing import Literal

from deep_gemm.configs import params
from deep_gemm.configs.arithmetic import align
from deep_gemm.configs.formats import FP8, Format
from deep_gemm.configs.params import SLAB_ROWS, WARP_ROWS
from deep_gemm.jit.layout import INT32, POINTER, TENSOR_MAP, Struct
from deep_gemm.jit.spec import KernelSpec

Scheduler = Literal["dense", "m_grouped", "k_grouped"]
# Rows staged in a 16-bit output's own type; rows staged in FP32, for any output; K divided over a cluster;
# or SwiGLU and a cast to FP8.
Epilogue = Literal["packed", "general", "split", "swiglu"]

_SCHEDULERS = {
    "dense": ("DenseScheduler", Struct.of(batches=INT32)),
    "m_grouped": ("MGroupedScheduler", Struct.of(layout=params.GROUP_LAYOUT, zero_padding=INT32)),
    "k_grouped": ("KGroupedScheduler", Struct.of(layout=params.GROUP_LAYOUT, maps=POINTER, block_k=INT32)),
}
_EPILOGUES = {
    "packed": "StagedEpilogue<Config, 2>",
    "general": "StagedEpilogue<Config, 4>",
    "split": "SplitEpilogue<Config>",
    "swiglu": "SwigluEpilogue<Config>",
}
_TILE_QUEUE_BYTES = 384


@dataclass(frozen=True)
class WideConfig:
    """What is compiled into a wide kernel. Sizes, strides, stage count and cluster shape come at launch."""

    rows: int
    columns: int
    format: Format = FP8
    epilogue: Epilogue = "packed"
    scheduler: Scheduler = "dense"
    name: str = ""

    @cached_property
    def warpgroups(self) -> int:
        return 2 if self.rows == 256 else self.rows // SLAB_ROWS

    @cached_property
    def step_columns(self) -> int:
        """The width of one MMA. Past 192 its result would not fit in registers beside the total."""
        return self.columns if self.columns <= 192 or not self.format.scale_columns else self.columns // 2

    @cached_property
    def steps(self) -> int:
        """`WideShape::kSteps`."""
        return self.rows * self.columns // (SLAB_ROWS * self.warpgroups * self.step_columns)

    @cached_property
    def runs(self) -> int:
        """`WideShape::kRuns`."""
        return self.columns // gcd(self.step_columns, self.format.scale_columns)

    @cached_property
    def _spare_registers(self) -> int:
        """What a math thread has left beside its total and one partial product."""
        budget = {1: 216, 2: 232, 3: 160}[self.warpgroups]
        return budget - self.rows * self.columns // (128 * self.warpgroups) - self.step_columns // 2

    @cached_property
    def partials(self) -> int:
        """Two let a product be promoted under the next MMA, but keep each stage for longer."""
        if self.warpgroups > 1 and self.columns <= 64:  # Another warpgroup's MMA hides so short a promotion.
            return 1
        scales = self.step_columns // 2 if self.format.scale_columns == 1 else 4 * self.runs
        return 2 if self._spare_registers >= self.step_columns // 2 + scales + 20 else 1

    @cached_property
    def held_columns(self) -> int:
        """Columns whose scales stay in registers during the MMA."""
        return min(self.step_columns, max(self._spare_registers - 26, 2) // 2 * 8)

    @cached_property
    def unroll(self) -> int:
        """Blocks of K in one turn of the main loop. Long turns stall less, but their code takes time to fetch."""
        if self.partials == 2:
            return 2 if self.rows * self.columns >= 128 * 128 else 4
        if self.format.scale_columns == 1:  # Longer turns leave too few registers for the scales.
            return 1
        return 3 if self.steps == 1 else 2

    @cached_property
    def store_columns(self) -> int:
        """Columns that a warp stages at a time: a whole step, unless that would cost a big tile its fourth stage."""
        if self.step_columns == 256:
            return 128 if self.epilogue == "packed" else 64
        tall = self.rows >= (256 if self.epilogue == "packed" else 192)
        return 64 if tall and self.columns == 128 and self.format.scale_columns else self.step_columns

    @cached_property
    def store_box_bytes(self) -> int:
        """`StagedEpilogue::kBoxBytes`."""
        return next((box for box in (128, 64) if self._staged_row_bytes % box == 0), self._staged_row_bytes)

    @cached_property
    def _staged_row_bytes(self) -> int:
        return self.store_columns * (2 if self.epilogue == "packed" else 4)

    @cached_property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * self.format.row_bytes

    @cached_property
    def max_stages(self) -> int:
        stages = range(params.MAX_STAGES, 1, -1)
        return next(s for s in stages if self._fixed_bytes(s) + s * self.stage_bytes <= params.SHARED_BYTES)

    @cached_property
    def fixed_bytes(self) -> int:
        """The size of `WideShared`."""
        return self._fixed_bytes(self.max_stages)

    def _fixed_bytes(self, stages: int) -> int:
        if self.epilogue == "split":
            epilogue = params.cluster_sum_bytes(self.rows * self.columns)
        elif self.epilogue == "swiglu":
            epilogue = self.rows * 144
        else:
            epilogue = align(4 * self.warpgroups * WARP_ROWS * self._staged_row_bytes, 1024)
        scales = 4 * (self.rows + 4 + align(self.runs, 4)) * (stages if self.format.scale_columns else 1)
        return align(epilogue + scales + 16 * stages + _TILE_QUEUE_BYTES, 1024)

    @cached_property
    def spec(self) -> KernelSpec:
        scheduler, scheduler_params = _SCHEDULERS[self.scheduler]
        operands, tile = self.format, f"{self.rows}x{self.columns}"
        return KernelSpec(
            name=self.name or f"{operands.dtype}_gemm_{self.scheduler}{operands.suffix}_{tile}_{self.epilogue}",
            headers=("deep_gemm/gemm/wide.cuh",),
            template="WideGemm",
            config=(
                ("kWarpgroups", self.warpgroups),
                ("kRowSteps", self.rows // (SLAB_ROWS * self.warpgroups)),
                ("kColumnSteps", self.columns // self.step_columns),
                ("kStepColumns", self.step_columns),
                ("kStoreColumns", self.store_columns),
                ("kPartials", self.partials),
                ("kUnroll", self.unroll),
                ("kMaxStages", self.max_stages),
                ("kRowBytes", operands.row_bytes),
                ("kTransposedA", operands.transposed_a),
                ("kTransposedB", operands.transposed_b),
                ("kScaleColumns", operands.scale_columns),
                ("kHeldColumns", self.held_columns if operands.scale_columns == 1 else 0),
                ("Scheduler", scheduler),
                ("Epilogue", _EPILOGUES[self.epilogue]),
            ),
            params=Struct.of(
                operands=params.OPERANDS,
                output=params.OUTPUT,
                tail=TENSOR_MAP,
                scheduler=scheduler_params,
                team=params.TEAMWORK,
                box_rows=INT32,
                box_columns=INT32,
                tail_box_rows=INT32,
                band_tiles=INT32,
            ),
            threads=128 * (self.warpgroups + 1),
            shared_bytes=self.fixed_bytes,
        )


def tiles(
    operands: Format, epilogue: Epilogue, widths: dict[int, tuple[int, ...]], scheduler: Scheduler = "dense"
) -> list[WideConfig]:
    """A family of kernels: `widths` lists the columns for each number of rows."""
    return [WideConfig(rows, columns, operands, epilogue, scheduler) for rows in widths for columns in widths[rows]]
