"""The dense kernels, the ways to run a problem on them, and the choice among those."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, lru_cache

from deep_gemm.configs import cost, params, tactic
from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.epilogues import DIRECT, GATED, SPLIT_K, STAGED_16, STAGED_16_SUM, STAGED_32, UNGATED, Epilogue
from deep_gemm.configs.formats import BF16, BF16_NN, BF16_TN, BF16_TT, FP8, FP8_32X32, FP8_PER_ROW, MXFP4, Formats
from deep_gemm.configs.kernel import GemmConfig
from deep_gemm.configs.one_tile import OneTileConfig
from deep_gemm.configs.params import WGMMA_M
from deep_gemm.configs.problem import NARROW_SEGMENTS, Problem
from deep_gemm.configs.standard import StandardConfig, tiles
from deep_gemm.configs.swap_ab import SwapAbConfig
from deep_gemm.configs.tactic import ClusterShape, Tactic

_TRANSPOSED = BF16_NN, BF16_TN, BF16_TT
_MOST_WAVES = 8  # Of CTAs with one standard tile each. More cannot beat a persistent kernel.

SWAP_AB = (
    *(SwapAbConfig(rows, 64, FP8, each) for rows in (8, 16, 32) for each in (SPLIT_K, DIRECT)),
    *(SwapAbConfig(rows, 64, FP8, SPLIT_K) for rows in (48, 64)),
    *(SwapAbConfig(rows, 128, FP8, each) for rows in (8, 16) for each in (SPLIT_K, DIRECT)),
    *(SwapAbConfig(rows, 64, FP8_32X32, SPLIT_K) for rows in (8, 16, 32)),
    *(SwapAbConfig(rows, 64, MXFP4, SPLIT_K) for rows in (8, 16, 32, 64)),
    *(SwapAbConfig(rows, 128, MXFP4, SPLIT_K) for rows in (8, 16)),
    *(SwapAbConfig(rows, 64, BF16, SPLIT_K) for rows in (8, 16, 32, 64)),
)
ONE_TILE = (
    *(OneTileConfig(64, columns) for columns in (16, 32, 64, 128)),
    OneTileConfig(128, 64),
    OneTileConfig(64, 32, FP8, SPLIT_K),
    *(OneTileConfig(64, columns, FP8_32X32, each) for columns in (32, 64) for each in (STAGED_16, SPLIT_K)),
    OneTileConfig(128, 64, FP8_32X32),
)
STANDARD = (
    *tiles(
        FP8,
        STAGED_16,
        {
            64: (16, 32, 48, 64, 80, 96, 112, 128),
            128: (64, 80, 96, 128, 144, 160, 176, 192, 256),
            192: (96, 128),
            256: (112,),
        },
    ),
    *tiles(FP8, SPLIT_K, {64: (48, 64, 128), 128: (48, 64, 96, 128), 192: (128,)}),
    *tiles(FP8, STAGED_16_SUM, {64: (64, 128), 128: (64, 128, 256), 192: (128,)}),
    *tiles(FP8, STAGED_32, {64: (64,), 128: (128,), 192: (128,)}),
    *tiles(FP8, GATED, {64: (256,), 128: (256,)}),
    *tiles(FP8, UNGATED, {64: (128,), 192: (128,)}),
    *tiles(FP8_PER_ROW, STAGED_16, {64: (64,), 128: (96, 128), 192: (128,)}),
    *tiles(FP8_PER_ROW, STAGED_32, {64: (64,), 128: (96, 128), 192: (128,)}),
    *tiles(FP8_PER_ROW, SPLIT_K, {64: (64, 128), 128: (96, 128)}),
    *tiles(FP8_32X32, STAGED_16, {64: (64,), 128: (256,)}),
    *tiles(FP8_32X32, STAGED_32, {128: (128,)}),
    *tiles(MXFP4, STAGED_16, {128: (128,), 256: (128,)}),
    *tiles(MXFP4, STAGED_32, {128: (128,)}),
    *tiles(MXFP4, GATED, {128: (256,)}),
    *tiles(MXFP4, UNGATED, {128: (128,)}),
    *tiles(BF16, STAGED_16, {64: (16, 32, 64, 128), 128: (64, 80, 128, 144, 160, 176, 192, 224, 256)}),
    *tiles(BF16, SPLIT_K, {64: (64, 96), 128: (64, 96, 128, 192)}),
    *tiles(BF16, STAGED_16_SUM, {64: (64,), 128: (128, 256)}),
    *tiles(BF16, STAGED_32, {64: (64,), 128: (256,)}),
    *tiles(
        BF16, STAGED_16, {64: (16, 32, 64, 128), 128: (64, 80, 128, 144, 160, 176, 192)}, k_segments=NARROW_SEGMENTS
    ),
    *tiles(BF16, STAGED_16_SUM, {64: (64,), 128: (128,)}, k_segments=NARROW_SEGMENTS),
    *tiles(BF16, STAGED_32, {64: (64,), 128: (128,)}, k_segments=NARROW_SEGMENTS),
    *tiles(BF16_TT, STAGED_16, {64: (64,), 128: (128,)}, k_segments=NARROW_SEGMENTS),
    *tiles(BF16_TT, STAGED_32, {128: (128,)}, k_segments=NARROW_SEGMENTS),
    *(config for order in _TRANSPOSED for config in tiles(order, STAGED_16, {64: (64, 128), 128: (128, 256)})),
    *(config for order in _TRANSPOSED for config in tiles(order, STAGED_32, {64: (64,), 128: (256,)})),
)
# Runs `einsum("bmk,bnk->mn")`, under the name that existing benchmarks look for.
BATCH_SUM = StandardConfig(128, 128, BF16, STAGED_32, name="bmn_bnk_mn_gemm_impl")
CONFIGS: tuple[GemmConfig, ...] = (*SWAP_AB, *ONE_TILE, *STANDARD, BATCH_SUM)


@lru_cache(maxsize=4096)
def choose(problem: Problem) -> Tactic:
    return min(candidates(problem), key=lambda option: cost.microseconds(cost.work_of(problem, option)))


def candidates(problem: Problem, shortlist: int | None = 7) -> list[Tactic]:
    """The sensible ways to run the problem. Choosing delays a call, so only the most promising tiles are weighed."""
    splits = problem.k_splits
    tactics = *_one_tile(problem, splits), *_split_k(problem, splits), *_persistent(problem, shortlist)
    return list(dict.fromkeys(tactics))


def _one_tile(problem: Problem, splits: list[int]) -> Iterator[Tactic]:
    if not problem.is_linear or problem.batches > 65535:
        return
    configs = [*_swap_ab_tiles(problem), *_standard_tiles(problem)]
    # The other epilogues are faster than that of split-K, which takes a whole K only in tiles that have none of them.
    unsplit = {(config.swap_ab, config.rows, config.columns) for config in configs if config.epilogue != SPLIT_K}
    for config in configs:
        has_twin = (config.swap_ab, config.rows, config.columns) in unsplit
        for count in splits:
            if (config.epilogue == SPLIT_K) != (count > 1 or not has_twin):
                continue
            ctas = _tiles(problem, config) * count
            if ctas > _most_ctas(problem, config, count):
                break
            may_fill_sm = ctas <= problem.sms and not config.swap_ab
            for room in params.HALF_SHARED_BYTES, params.SHARED_BYTES if may_fill_sm else params.THIRD_SHARED_BYTES:
                option = tactic.one_tile(problem, config, count, room)
                if option.stages >= min(2, config.blocks_per_split(problem.k_blocks, count) // config.stage_blocks):
                    yield option


def _swap_ab_tiles(problem: Problem) -> list[GemmConfig]:
    configs = [config for config in SWAP_AB if config.formats == problem.formats and problem.m <= 128]
    rows = min((config.rows for config in configs if config.rows >= min(problem.m, WGMMA_M)), default=0)
    return [config for config in configs if config.rows == rows or 32 == config.rows < problem.m]


def _standard_tiles(problem: Problem) -> list[GemmConfig]:
    configs = [c for c in ONE_TILE if c.formats == problem.formats and problem.m > max(c.rows - WGMMA_M, 16)]
    return [
        config
        for config in configs
        if config.epilogue == SPLIT_K
        or (config.epilogue == problem.epilogue and config.columns % problem.column_multiple == 0)
    ]


def _most_ctas(problem: Problem, config: GemmConfig, splits: int) -> int:
    if not problem.limits.all_sms:
        return problem.sms
    if splits > 1 or config.columns < WGMMA_M:
        return 3 * problem.sms
    return 2**31 - 1 if config.swap_ab else _MOST_WAVES * problem.sms


def _split_k(problem: Problem, splits: list[int]) -> Iterator[Tactic]:
    if not problem.is_linear or problem.m <= 16:
        return
    for config in _family(problem.formats, SPLIT_K, 1):
        fitting = [count for count in splits if count > 1 and _tiles(problem, config) * count <= problem.sms]
        for count in fitting[-3:] if config.rows < problem.m + WGMMA_M else ():
            yield from _at_each_depth(problem, config, ClusterShape(k=count))


def _persistent(problem: Problem, shortlist: int | None) -> Iterator[Tactic]:
    def promise(config: StandardConfig) -> int:
        """Waves of tiles, each costing its area and its loads."""
        load = min(config.rows, problem.m) + config.columns
        return ceil_div(_tiles(problem, config), problem.sms) * (config.rows * config.columns + 40 * load)

    family = _family(problem.formats, problem.epilogue, problem.k_segments)
    family = family or _family(problem.formats, STAGED_32, problem.k_segments)  # It can add any `c`.
    configs = [c for c in family if c.columns % problem.column_multiple == 0]
    # The tallest tiles save reads of the weights where there are few rows. With many, their slower stores count more.
    tallest = problem.m + WGMMA_M - 1 if problem.m <= 1024 else 192
    configs = [config for config in configs if config.rows <= tallest] or configs
    for config in sorted(configs, key=promise)[:shortlist]:
        yield from _at_each_depth(problem, config, tactic.ONE_CTA)
        if problem.may_multicast and problem.m > config.rows and not problem.formats.packed:
            yield from _at_each_depth(problem, config, ClusterShape(m=2))
        if (
            problem.may_multicast and problem.n > config.columns and problem.m > min(problem.n, 1024)
        ):  # Or `a` is small.
            yield from _at_each_depth(problem, config, ClusterShape(n=2))


def _at_each_depth(problem: Problem, config: StandardConfig, cluster: ClusterShape) -> Iterator[Tactic]:
    """With all the stages that fit, with just those that hold `a`, and with room for the next launch beside it."""
    yield tactic.persistent(problem, config, cluster)
    if 4 <= problem.k_blocks < config.max_stages:
        option = tactic.persistent(problem, config, cluster, config.fixed_bytes + problem.k_blocks * config.stage_bytes)
        if option.uses_of_a > 1:
            yield option
    if config.warpgroups == 1 and config.fixed_bytes + 4 * config.stage_bytes <= params.HALF_SHARED_BYTES:
        yield tactic.persistent(problem, config, cluster, params.HALF_SHARED_BYTES)


@cache
def _family(formats: Formats, epilogue: Epilogue, k_segments: int) -> list[StandardConfig]:
    return [c for c in STANDARD if (c.formats, c.epilogue, c.k_segments) == (formats, epilogue, k_segments)]


def _tiles(problem: Problem, config: GemmConfig) -> int:
    return problem.batches * ceil_div(problem.m, config.rows) * ceil_div(problem.n, config.columns)
