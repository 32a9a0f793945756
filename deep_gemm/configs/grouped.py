"""The grouped kernels, and the choice among them. Group sizes are on the GPU, so it rests on averages."""

from __future__ import annotations

from deep_gemm.configs import params, tactic
from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.formats import BF16, BF16_NN, BF16_TN, FP8, FP8_PER_COLUMN
from deep_gemm.configs.problem import Problem
from deep_gemm.configs.tactic import Tactic
from deep_gemm.configs.wide import WideConfig, tiles
from deep_gemm.jit.layout import INT32, INT64, POINTER, TENSOR_MAP, Struct
from deep_gemm.jit.spec import KernelSpec

M_GROUPED = (
    *tiles(FP8, "packed", {64: (64, 128), 128: (128,), 192: (128,), 256: (128,)}, "m_grouped"),
    *tiles(FP8, "general", {64: (64,), 128: (128,)}, "m_grouped"),
    *tiles(FP8, "swiglu", {64: (256,), 128: (256,)}, "m_grouped"),
    *tiles(BF16, "packed", {64: (128,), 128: (256,), 256: (128,)}, "m_grouped"),
    *tiles(BF16_NN, "packed", {64: (128,), 128: (256,)}, "m_grouped"),
    *tiles(BF16, "general", {128: (128,)}, "m_grouped"),
    *tiles(BF16_NN, "general", {128: (128,)}, "m_grouped"),
)
K_GROUPED = (
    *tiles(FP8_PER_COLUMN, "packed", {192: (128,)}, "k_grouped"),
    *tiles(FP8_PER_COLUMN, "general", {192: (128,)}, "k_grouped"),
    *tiles(BF16_TN, "packed", {128: (256,)}, "k_grouped"),
    *tiles(BF16_TN, "general", {128: (256,)}, "k_grouped"),
)

_STREAMING_OUTPUT_BYTES = 12 << 20  # A larger output would crowd evict-first weights out of L2 before their use.

GROUP_MAPS = KernelSpec(
    name="write_group_maps",
    headers=("deep_gemm/gemm/group_maps.cuh",),
    template="GroupMaps",
    config=(),
    params=Struct.of(
        a=TENSOR_MAP,
        b=TENSOR_MAP,
        a_data=POINTER,
        b_data=POINTER,
        a_row_bytes=INT64,
        b_row_bytes=INT64,
        maps=POINTER,
        layout=params.GROUP_LAYOUT,
        m=INT32,
        n=INT32,
    ),
    threads=32,
)


def suitable(configs: tuple[WideConfig, ...], problem: Problem) -> list[WideConfig]:
    return [config for config in configs if (config.format, config.epilogue) == (problem.format, problem.epilogue)]


def m_grouped_tactic(config: WideConfig, sms: int, along_n: int, stream_b: bool) -> Tactic:
    """A tile's rows come in at most four boxes, of which the dead ones stay out."""
    shared_bytes = config.fixed_bytes + config.max_stages * config.stage_bytes
    grid, box_rows = (sms // along_n * along_n,), config.rows // 4 if config.rows <= 128 else params.SLAB_ROWS
    return Tactic(
        config, grid, config.max_stages, shared_bytes, box_rows, 1, along_n, band_rows=1024, stream_b=stream_b
    )


def expected_rows(kind: params.LayoutKind, groups: int, rows: int, alignment: int, hint: int) -> int:
    """A guess at a group's live rows, from the rows of `a` (of one group, if masked) and the caller's hint."""
    if kind == params.LayoutKind.COUNTS or hint:
        return max(min(hint, rows), 1)
    return max(ceil_div(rows, groups) - (alignment - 1) // 2, 1)  # Half a block of each group is padding.


def choose_m_grouped(problem: Problem, columns: int = 0) -> Tactic:
    """`problem.m` is a group's expected size, and `columns` fixes the tile's width. All give the same bits."""
    options = [config for config in suitable(M_GROUPED, problem) if columns in (0, config.columns)]
    rows, few_tiles = _tile_rows(problem), problem.batches * ceil_div(problem.n, 128) < 3 * problem.sms
    config = min(options, key=lambda config: (abs(config.rows - rows), config.columns * (1 if few_tiles else -1)))
    along_n = 2 if config.rows > 64 and problem.may_pair and ceil_div(problem.n, config.columns) % 2 == 0 else 1
    stream_b = problem.m <= config.rows and 2 * problem.batches * problem.m * problem.n <= _STREAMING_OUTPUT_BYTES
    return m_grouped_tactic(config, problem.sms, along_n, stream_b)


def _tile_rows(problem: Problem) -> int:
    """A tile that holds a whole group reads its weights once. Big groups take the tile with the best main loop."""
    if problem.m <= 100:
        return 64 if problem.m <= 48 else 128
    if problem.format.dtype == "bf16":
        return 256 if problem.m <= 320 else 128
    # With a long K, the tiles of one group drift so far apart that each reads the weights from memory.
    return 256 if problem.m <= (320 if problem.k_blocks >= 32 else 224) else 192


def choose_k_grouped(problem: Problem) -> Tactic:
    (config,) = suitable(K_GROUPED, problem)
    paired = problem.may_pair and ceil_div(problem.n, config.columns) % 2 == 0
    return tactic.persistent(problem, config, (1, 1 + paired, 1))
