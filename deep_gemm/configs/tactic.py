"""A kernel together with the choices that are made at launch."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from deep_gemm.configs import params
from deep_gemm.configs.arithmetic import align, ceil_div
from deep_gemm.configs.params import SLAB_ROWS
from deep_gemm.configs.problem import Problem
from deep_gemm.configs.thin import ThinConfig
from deep_gemm.configs.wide import WideConfig

_HEAD_START_BYTES = 3_200_000  # About what memory can deliver in the gap between two kernels.


class Tactic(NamedTuple):
    config: WideConfig | ThinConfig
    grid: tuple[int, ...]
    stages: int
    shared_bytes: int
    box_rows: int  # Rows of `a` in one load.
    along_m: int = 1  # See `Teamwork` in `gemm/operands.cuh`.
    along_n: int = 1
    along_k: int = 1
    band_rows: int = 2048  # Tiles are taken down a band of this many rows, then across.
    stream_b: bool = False  # Each weight is read once, so the time goes into fetching them.
    tail_box_rows: int = 0  # Replaces `box_rows` in a last tile that is no taller, if it is not 0.
    uses_of_a: float = 1.0  # Tiles that one load of `a` serves, on average: see `OperandLoader::holds_a`.

    @property
    def cluster(self) -> int:
        return self.along_m * self.along_n * self.along_k

    @property
    def box_columns(self) -> int:
        """Rows of `b` in one load."""
        if self.config.format.transposed_b:
            return SLAB_ROWS
        gated = isinstance(self.config, WideConfig) and self.config.epilogue == "swiglu"
        return self.config.columns // (2 if gated else self.along_m)

    @property
    def head_start_blocks(self) -> int:
        """Blocks of K of its weights that each CTA pulls into L2 while the previous kernel finishes."""
        block_bytes = prod(self.grid) * self.config.columns * self.config.format.row_bytes
        return 0 if self.config.format.transposed_b else max(round(_HEAD_START_BYTES / block_bytes), 1)

    def __str__(self) -> str:
        return (
            f"{self.config.spec.name}, grid {'x'.join(map(str, self.grid))}, {self.stages} stages, "
            f"cluster {self.along_m}x{self.along_n}x{self.along_k} (M, N, K)"
        )


def thin(problem: Problem, config: ThinConfig, parts: int = 1, room: int = params.HALF_SHARED_BYTES) -> Tactic:
    """A CTA for each tile and part of K, with as many stages as fit in `room` bytes, or as it can use."""
    grid = ceil_div(problem.n, config.columns) * parts, ceil_div(problem.m, config.rows), problem.batches
    fixed = config.fixed_bytes + config.scale_bytes(problem.k_blocks, parts)
    needed = config.blocks_per_part(problem.k_blocks, parts) // config.stage_blocks
    stages = min((room - fixed) // config.stage_bytes, needed, params.MAX_STAGES)
    shared_bytes = fixed + stages * config.stage_bytes
    return Tactic(config, grid, stages, shared_bytes, config.rows, along_k=parts, stream_b=grid[1] == 1)


def persistent(
    problem: Problem, config: WideConfig, team: tuple[int, int, int] = (1, 1, 1), room: int = params.SHARED_BYTES
) -> Tactic:
    """Clusters that take tiles in turn; if they divide K, one for each tile."""
    along_m, along_n, along_k = team
    cluster = along_m * along_n * along_k
    rows, columns = ceil_div(problem.m, config.rows * along_m), ceil_div(problem.n, config.columns * along_n)
    tiles = problem.batches * rows * columns
    waves = 1 if along_k > 1 else ceil_div(tiles, problem.sms // cluster)
    clusters = ceil_div(tiles, waves)  # No more than that many waves need: idle SMs save power.
    stages = min((room - config.fixed_bytes) // config.stage_bytes, config.max_stages)
    band_rows = 4096 if problem.k_blocks * config.format.row_bytes <= 2048 else 2048  # L2 keeps 8 MB of `a`.
    # With a whole number of clusters for each row of a band, a CTA keeps to its rows until the band ends.
    band = min(rows, ceil_div(band_rows, config.rows * along_m))
    aligned, bands, uses_of_a = align(clusters, band), problem.batches * ceil_div(rows, band), 1.0
    may_hold_a = config.scheduler == "dense" and stages == problem.k_blocks and waves > bands
    if may_hold_a and aligned * cluster <= problem.sms:
        clusters, uses_of_a = aligned, waves / bands
    box_rows, tail = min(config.rows, align(problem.m, 16)) // along_n, 0
    if config.format.transposed_a:
        box_rows = SLAB_ROWS
    elif config.scheduler == "dense" and config.rows < problem.m < rows * along_m * config.rows:
        tail = align(problem.m % config.rows or 1, 16) // along_n
    shared_bytes = config.fixed_bytes + stages * config.stage_bytes
    grid = (clusters * cluster,)
    return Tactic(config, grid, stages, shared_bytes, box_rows, *team, band_rows, rows == 1, tail, uses_of_a)
