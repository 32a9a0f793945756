"""A kernel together with the choices that are made at launch, and the launch that follows from them."""

from __future__ import annotations

from typing import NamedTuple

from deep_gemm.configs import params, schedulers
from deep_gemm.configs.arithmetic import align, ceil_div
from deep_gemm.configs.gemm import Gemm, KGroups
from deep_gemm.configs.kernel import GemmConfig
from deep_gemm.configs.launch import Launch, Size, Step, under
from deep_gemm.configs.params import WGMMA_M
from deep_gemm.configs.problem import Problem
from deep_gemm.configs.standard import StandardConfig

_PREFETCHED_BYTES = 3_200_000  # About what memory can deliver in the gap between two kernels.


class ClusterShape(NamedTuple):
    """A pair along M multicasts `b`, and one along N multicasts `a`. Along K it is split-K."""

    m: int = 1
    n: int = 1
    k: int = 1

    @property
    def size(self) -> int:
        return self.m * self.n * self.k


ONE_CTA = ClusterShape()


class Tactic(NamedTuple):
    config: GemmConfig
    ctas: int
    stages: int
    shared_bytes: int
    box_rows: int  # Rows of `a` in one load.
    cluster: ClusterShape = ONE_CTA
    raster_rows: int = 2048  # Tiles are taken down a raster group of this many rows, then across.
    stream_b: bool = False  # Each weight is read once, so the time goes into fetching them.
    tail_box_rows: int = 0  # Replaces `box_rows` in a last tile that is no taller, if it is not 0.
    uses_of_a: float = 1.0  # Tiles that one load of `a` serves, on average: see `TmaLoader::holds_a`.
    even_waves: bool = False  # For this and the next, see `schedulers/m_grouped.cuh`.
    claims_tiles: bool = False

    @property
    def box_columns(self) -> int:
        """Rows of `b` in one load."""
        return WGMMA_M if self.config.formats.b.transposed else self.config.columns // self.cluster.m

    @property
    def prefetched_blocks(self) -> int:
        """Blocks of K of its weights that each CTA pulls into L2 while the previous kernel finishes."""
        b = self.config.formats.b
        return 0 if b.transposed else max(round(_PREFETCHED_BYTES / (self.ctas * self.config.columns * b.row_bytes)), 1)

    def launches(self, gemm: Gemm) -> list[Step]:
        """They serve any M that the grid covers."""
        config, k_groups = self.config, gemm.groups if isinstance(gemm.groups, KGroups) else None
        k_blocks = k_groups.k_blocks if k_groups else ceil_div(gemm.k, gemm.a.format.block_k)
        geometry: dict[str, Size] = {"m": gemm.m, "n": gemm.n, "k_blocks": k_blocks, "stages": self.stages}
        geometry["starts_early"] = gemm.starts_early and config.swap_ab
        values = {
            **under("geometry", {**geometry, **under("cluster", self.cluster._asdict())}),
            **under("scheduler", config.scheduler.values(gemm, self)),
            **under("loader", config.loader.values(gemm, self)),
            **under("scales", config.scale_loader.values(gemm, self)),
            **under("epilogue", config.epilogue.values(gemm, self)),
        }
        launch = Launch(config.spec, values, config.scheduler.grid(gemm, self), self.shared_bytes, self.cluster.size)
        return [*config.scheduler.steps_before(gemm, self), launch]

    def __str__(self) -> str:
        cluster = "x".join(map(str, self.cluster))
        return f"{self.config.spec.name}, {self.ctas} CTAs, {self.stages} stages, cluster {cluster} (M, N, K)"


def one_tile(problem: Problem, config: GemmConfig, splits: int = 1, room: int = params.HALF_SHARED_BYTES) -> Tactic:
    """A CTA for each tile and split of K, with as many stages as fit in `room` bytes, or as it can use."""
    rows, columns = ceil_div(problem.m, config.rows), ceil_div(problem.n, config.columns)
    fixed = config.fixed_bytes + config.resident_bytes(problem.k_blocks, splits)
    needed = config.blocks_per_split(problem.k_blocks, splits) // config.stage_blocks
    stages = min((room - fixed) // config.stage_bytes, needed, config.max_stages)
    ctas, shared_bytes = problem.batches * rows * columns * splits, fixed + stages * config.stage_bytes
    cluster = ClusterShape(k=splits)
    box_rows, tail = _boxes(problem, config, cluster)
    return Tactic(config, ctas, stages, shared_bytes, box_rows, cluster, config.rows, rows == 1, tail)


def persistent(
    problem: Problem, config: StandardConfig, cluster: ClusterShape = ONE_CTA, room: int = params.SHARED_BYTES
) -> Tactic:
    """Clusters that take tiles in turn; if they split K, one for each tile."""
    rows, columns = ceil_div(problem.m, config.rows * cluster.m), ceil_div(problem.n, config.columns * cluster.n)
    tiles, dense = problem.batches * rows * columns, config.scheduler == schedulers.DENSE
    waves = 1 if cluster.k > 1 else ceil_div(tiles, problem.sms // cluster.size)
    clusters = ceil_div(tiles, waves)  # No more than that many waves need: idle SMs save power.
    stages = min((room - config.fixed_bytes) // config.stage_bytes, config.max_stages)
    raster_rows = 4096 if problem.k_blocks * config.formats.a.row_bytes <= 2048 else 2048  # L2 keeps 8 MB of `a`.
    # With a whole number of clusters for each row of a raster group, a CTA keeps to its rows until the group ends.
    height = min(rows, ceil_div(raster_rows, config.rows * cluster.m))
    aligned, groups, uses_of_a = align(clusters, height), problem.batches * ceil_div(rows, height), 1.0
    if dense and stages == problem.k_blocks and waves > groups and aligned * cluster.size <= problem.sms:
        clusters, uses_of_a = aligned, waves / groups
    box_rows, tail = _boxes(problem, config, cluster)
    ctas, shared_bytes = clusters * cluster.size, config.fixed_bytes + stages * config.stage_bytes
    return Tactic(config, ctas, stages, shared_bytes, box_rows, cluster, raster_rows, rows == 1, tail, uses_of_a)


def _boxes(problem: Problem, config: GemmConfig, cluster: ClusterShape) -> tuple[int, int]:
    """`box_rows` and `tail_box_rows`."""
    if config.swap_ab:
        return config.rows, 0
    if config.formats.a.transposed:
        return WGMMA_M, 0
    has_tail = (
        config.scheduler == schedulers.DENSE and problem.m > config.rows and problem.m % (config.rows * cluster.m)
    )
    tail = align(problem.m % config.rows or 1, 16) if has_tail else 0
    return min(config.rows, align(problem.m, 16)) // cluster.n, tail // cluster.n
