"""The dense kernels, the ways to run a problem on them, and the choice among those."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import lru_cache

from deep_gemm.kernels import cost, params, tactic
from deep_gemm.kernels.arithmetic import ceil_div
from deep_gemm.kernels.formats import BF16, BF16_NN, BF16_TN, BF16_TT, FP8, FP8_FINE, FP8_PER_COLUMN
from deep_gemm.kernels.params import SLAB_ROWS
from deep_gemm.kernels.problem import Problem
from deep_gemm.kernels.tactic import Tactic
from deep_gemm.kernels.thin import ThinConfig
from deep_gemm.kernels.wide import WideConfig, tiles

THIN = (
    *(ThinConfig(rows, columns) for rows in (8, 16, 32, 48, 64) for columns in (64, 128)),
    *(ThinConfig(rows, 64, BF16) for rows in (8, 16, 32, 64)),
)
WIDE = (
    *tiles(
        FP8,
        "packed",
        {
            64: (16, 32, 48, 64, 80, 96, 112, 128),
            128: (32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
            192: (64, 96, 112, 128),
            256: (96, 112, 128),
        },
    ),
    *tiles(FP8, "split", {64: (64, 128), 128: (64, 128)}),
    *tiles(FP8, "general", {64: (64,), 128: (128,), 192: (128,)}),
    *tiles(FP8, "swiglu", {64: (256,), 128: (256,)}),
    *tiles(FP8_PER_COLUMN, "packed", {64: (64,), 128: (128,), 192: (128,)}),
    *tiles(FP8_PER_COLUMN, "general", {64: (64,), 128: (128,), 192: (128,)}),
    *tiles(FP8_FINE, "packed", {64: (64,), 128: (256,)}),
    *tiles(FP8_FINE, "general", {128: (128,)}),
    *tiles(BF16, "packed", {64: (16, 32, 64, 128), 128: (64, 80, 128, 144, 176, 192, 224, 256)}),
    *(
        config
        for operands in (BF16_NN, BF16_TN, BF16_TT)
        for config in tiles(operands, "packed", {64: (64, 128), 128: (128, 256)})
    ),
    *(
        config
        for operands in (BF16, BF16_NN, BF16_TN, BF16_TT)
        for config in tiles(operands, "general", {64: (64,), 128: (256,)})
    ),
)
# Runs `einsum("bmk,bnk->mn")`, under the name that existing benchmarks look for.
BATCH_SUM = WideConfig(128, 128, BF16, "general", name="bmn_bnk_mn_gemm_impl")


def candidates(problem: Problem, thin: Iterable[ThinConfig] = THIN, wide: Iterable[WideConfig] = WIDE) -> list[Tactic]:
    """Every sensible way to run the problem."""
    splits = [parts for parts in (2, 3, 4, 6, 8) if problem.may_split_k and 2 * parts <= problem.k_blocks]
    return list(dict.fromkeys([*_thin_candidates(problem, thin, splits), *_wide_candidates(problem, wide, splits)]))


def _thin_candidates(problem: Problem, configs: Iterable[ThinConfig], splits: list[int]) -> Iterator[Tactic]:
    configs = [config for config in configs if config.format == problem.format]
    if not configs or problem.epilogue == "swiglu" or problem.m > 256 or problem.batches > 65535:
        return
    rows = min(config.rows for config in configs if config.rows >= min(problem.m, SLAB_ROWS))
    for config in configs:
        if config.rows != rows and not 32 == config.rows < problem.m:
            continue
        tiles = problem.batches * ceil_div(problem.m, config.rows) * ceil_div(problem.n, config.columns)
        for parts in (1, *splits):
            if tiles * parts > problem.sms and not (
                problem.all_sms and (parts == 1 or tiles * parts <= 3 * problem.sms)
            ):
                break
            for room in (76800, params.HALF_SHARED_BYTES):
                option = tactic.thin(problem, config, parts, room)
                if option.stages >= min(2, config.blocks_per_part(problem.k_blocks, parts) // config.stage_blocks):
                    yield option


def _wide_candidates(problem: Problem, configs: Iterable[WideConfig], splits: list[int]) -> Iterator[Tactic]:
    configs = [c for c in configs if c.format == problem.format and c.columns % problem.column_multiple == 0]
    fitting = [config for config in configs if config.epilogue == problem.epilogue]
    tallest = max(problem.m + SLAB_ROWS - 1, min(config.rows for config in fitting))
    for config in configs:
        if config.rows > tallest:
            continue
        if config.epilogue == "split" and problem.epilogue != "swiglu":
            tiles = problem.batches * ceil_div(problem.m, config.rows) * ceil_div(problem.n, config.columns)
            teams = [(1, 1, parts) for parts in splits if tiles * parts <= problem.sms]
        elif config.epilogue == problem.epilogue:
            pairs = {(2, 1, 1): problem.m > config.rows, (1, 2, 1): problem.n > config.columns}
            teams = [(1, 1, 1), *(team for team, useful in pairs.items() if useful and problem.sms > 1)]
        else:
            continue
        for team in teams:
            yield tactic.persistent(problem, config, team)
            if (
                config.warpgroups == 1
                and (small := tactic.persistent(problem, config, team, params.HALF_SHARED_BYTES)).stages >= 3
            ):
                yield small


@lru_cache(maxsize=4096)
def choose(problem: Problem) -> Tactic:
    return min(candidates(problem), key=lambda option: cost.microseconds(cost.work_of(problem, option)))
