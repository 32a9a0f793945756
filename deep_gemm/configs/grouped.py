"""The grouped kernels, and the choice among them. Group sizes are on the GPU, so it rests on averages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from deep_gemm.configs import epilogues, loaders, params, schedulers, tactic
from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.epilogues import GATED, STAGED_16, STAGED_32, UNGATED
from deep_gemm.configs.formats import BF16, BF16_NN, BF16_TN, FP8, FP8_PER_ROW, MXFP4
from deep_gemm.configs.kernel import GemmConfig
from deep_gemm.configs.problem import Problem
from deep_gemm.configs.standard import StandardConfig, tiles
from deep_gemm.configs.swap_ab import SwapAbConfig
from deep_gemm.configs.tactic import ClusterShape, Tactic

Config = TypeVar("Config", bound=GemmConfig)

_BY_ROWS, _BY_K = schedulers.M_GROUPED, schedulers.K_GROUPED

M_GROUPED = (
    *tiles(FP8, STAGED_16, {64: (64, 128), 128: (128,), 192: (128,), 256: (128,)}, _BY_ROWS),
    *tiles(FP8, STAGED_32, {64: (64,), 128: (128,)}, _BY_ROWS),
    *tiles(FP8, GATED, {64: (256,), 128: (256,)}, _BY_ROWS),
    *tiles(FP8, UNGATED, {64: (128,), 192: (128,)}, _BY_ROWS),
    *tiles(FP8_PER_ROW, STAGED_16, {64: (64,), 128: (128,)}, _BY_ROWS),
    *tiles(FP8_PER_ROW, STAGED_32, {64: (64,), 128: (128,)}, _BY_ROWS),
    *tiles(MXFP4, STAGED_16, {128: (128,), 256: (128,)}, _BY_ROWS),
    *tiles(MXFP4, STAGED_32, {128: (128,)}, _BY_ROWS),
    *tiles(MXFP4, GATED, {128: (256,), 256: (128,)}, _BY_ROWS),
    *tiles(MXFP4, UNGATED, {128: (128,)}, _BY_ROWS),
    *tiles(BF16, STAGED_16, {64: (128,), 128: (256,), 256: (128,)}, _BY_ROWS),
    *tiles(BF16_NN, STAGED_16, {64: (128,), 128: (256,)}, _BY_ROWS),
    *tiles(BF16, STAGED_32, {128: (128,)}, _BY_ROWS),
    *tiles(BF16_NN, STAGED_32, {128: (128,)}, _BY_ROWS),
)
SWAP_AB = tuple(
    SwapAbConfig(rows, columns, formats, epilogues.SWAP_AB[epilogue], _BY_ROWS, loaders.GATHER)
    for formats, epilogue, rows, columns in (
        (FP8, STAGED_16, 64, 128),
        (FP8, GATED, 64, 256),
        (FP8, UNGATED, 64, 128),
        (MXFP4, STAGED_16, 32, 512),
        (MXFP4, STAGED_16, 64, 128),
        (MXFP4, STAGED_16, 64, 256),
        (MXFP4, STAGED_16, 112, 256),
        (MXFP4, GATED, 56, 256),
        (MXFP4, GATED, 112, 256),
        (MXFP4, UNGATED, 64, 128),
    )
)
GATHERING = tuple(StandardConfig(128, 256, formats, GATED, _BY_ROWS, loaders.GATHER) for formats in (FP8, MXFP4))
K_GROUPED = (
    *tiles(FP8_PER_ROW, STAGED_16, {192: (128,)}, _BY_K),
    *tiles(FP8_PER_ROW, STAGED_32, {192: (128,)}, _BY_K),
    *tiles(BF16_TN, STAGED_16, {128: (256,)}, _BY_K),
    *tiles(BF16_TN, STAGED_32, {128: (256,)}, _BY_K),
)

# A group that expects no more rows than these will usually fit one tile: of 64 rows, and of 128.
_SHORT_TILE_ROWS, ONE_TILE_ROWS = 48, 100
_SHORT_K_BLOCKS, _MIDDLE_K_BLOCKS, _LONG_K_BLOCKS = 4, 16, 32
_STREAMING_OUTPUT_BYTES = 12 << 20  # A larger output would crowd evict-first weights out of L2 before their use.


def suitable(configs: Sequence[Config], problem: Problem) -> list[Config]:
    return [config for config in configs if (config.formats, config.epilogue) == (problem.formats, problem.epilogue)]


def m_grouped_tactic(config: GemmConfig, sms: int, multicast: bool, stream_b: bool) -> Tactic:
    """A tile's rows come in at most four boxes, of which the dead ones stay out."""
    cluster, stages = ClusterShape(n=1 + (multicast or config.is_paired)), config.max_stages
    box_rows = config.rows // 4 if config.rows <= 128 else params.WGMMA_M
    shared_bytes = config.fixed_bytes + stages * config.stage_bytes
    return Tactic(config, sms - sms % cluster.size, stages, shared_bytes, box_rows, cluster, 1024, stream_b)


def expected_rows(kind: params.LayoutKind, groups: int, rows: int, alignment: int, hint: int) -> int:
    """A guess at a group's live rows, from the rows of `a` (of one group, if masked) and the caller's hint."""
    if kind == params.LayoutKind.COUNTS or hint:
        return max(min(hint, rows), 1)
    return max(ceil_div(rows, groups) - (alignment - 1) // 2, 1)  # Half a block of each group is padding.


def choose_m_grouped(problem: Problem, signal_columns: int = 0) -> Tactic:
    """`signal_columns` fixes the tile's width. Every choice gives the same bits."""
    if problem.may_gather and not signal_columns and problem.m <= _most_swap_ab_rows(problem):
        return _few_rows(problem)
    options = [config for config in suitable(M_GROUPED, problem) if signal_columns in (0, config.columns)]
    options = [config for config in options if problem.may_multicast or not config.is_paired]
    rows, few_tiles = _tile_rows(problem), _has_few_tiles(problem)
    config = min(options, key=lambda config: (abs(config.rows - rows), config.columns * (1 if few_tiles else -1)))
    claims = _claims_tiles(problem) and not config.is_paired
    multicast = config.rows > 64 and problem.may_multicast and ceil_div(problem.n, config.columns) % 2 == 0
    multicast &= not claims and not problem.formats.packed  # There the expander sets the pace, not L2.
    stream_b = problem.m <= config.rows and 2 * problem.batches * problem.m * problem.n <= _STREAMING_OUTPUT_BYTES
    return m_grouped_tactic(config, problem.sms, multicast, stream_b)._replace(claims_tiles=claims)


def _claims_tiles(problem: Problem) -> bool:
    """Groups of a few tiles make those unequal. Unless they are claimed, the ones that share weights drift apart.

    Only a long K hides each claim, and the reading of row ids that follows it.
    """
    if problem.formats not in (FP8, MXFP4) or problem.m <= ONE_TILE_ROWS or _has_few_tiles(problem):
        return False
    if problem.k_blocks >= _LONG_K_BLOCKS:
        return problem.m <= 640
    return problem.k_blocks >= _MIDDLE_K_BLOCKS and problem.m <= 320 and not problem.has_row_ids


def _has_few_tiles(problem: Problem) -> bool:
    return problem.batches * ceil_div(problem.n, 128) < 3 * problem.sms


def _most_swap_ab_rows(problem: Problem) -> int:
    """The standard kernel expands MXFP4 through shared memory, which only many rows and a long K repay."""
    if not problem.formats.packed:
        # In a wave or two, the standard kernel's narrower tiles fill the SMs better.
        few_tiles = problem.is_linear and _has_few_tiles(problem)
        return 40 if problem.formats == FP8 and not few_tiles else 0
    if problem.epilogue == UNGATED:
        return _SHORT_TILE_ROWS
    if problem.k_blocks > 2 * _SHORT_K_BLOCKS or not problem.is_linear:
        return 96
    return 56 if 2 < problem.k_blocks <= _SHORT_K_BLOCKS else 80


def _few_rows(problem: Problem) -> Tactic:
    options = suitable(SWAP_AB, problem._replace(epilogue=epilogues.SWAP_AB[problem.epilogue]))
    # The widest tile spreads a tile's fixed costs, which count at short K. It must hold nearly every group.
    if problem.k_blocks > _SHORT_K_BLOCKS or problem.m > 20 or problem.batches * (problem.n // 512) < 4 * problem.sms:
        options = [config for config in options if config.columns < 512]
    few_tiles = problem.batches * ceil_div(problem.n, 128) <= problem.sms
    tall = problem.m > _SHORT_TILE_ROWS and (problem.k_blocks >= _MIDDLE_K_BLOCKS or not problem.is_linear)
    config = min(
        options, key=lambda config: (config.columns * (1 if few_tiles else -1), config.rows * (-1 if tall else 1))
    )
    # An SM expands MXFP4 little faster than its share of memory delivers it, so a short last wave would be slow.
    even_waves = problem.formats.packed and problem.k_blocks >= _LONG_K_BLOCKS
    return m_grouped_tactic(config, problem.sms, False, problem.m <= config.rows)._replace(even_waves=even_waves)


def _tile_rows(problem: Problem) -> int:
    """A tile that holds a whole group reads its weights once. Big groups take the tile with the best main loop."""
    if problem.m <= ONE_TILE_ROWS:
        return 64 if problem.m <= _SHORT_TILE_ROWS else 128
    if problem.formats.packed:
        return 256 if problem.m > 160 or (problem.is_linear and problem.k_blocks > _SHORT_K_BLOCKS) else 128
    if not problem.formats.scaled:
        return 256 if problem.m <= 320 else 128
    return 256 if 150 < problem.m <= 224 and not _claims_tiles(problem) else 192


def choose_k_grouped(problem: Problem) -> Tactic:
    (config,) = suitable(K_GROUPED, problem)
    multicast = problem.may_multicast and ceil_div(problem.n, config.columns) % 2 == 0
    return tactic.persistent(problem, config, ClusterShape(n=1 + multicast))
