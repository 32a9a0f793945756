"""The dense kernels, the ways to run a problem on them, and the choice among those."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, lru_cache

from deep_gemm.configs import cost, params, tactic
from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.formats import BF16, BF16_NN, BF16_TN, BF16_TT, FP8, FP8_FINE, FP8_PER_COLUMN, Format
from deep_gemm.configs.params import SLAB_ROWS
from deep_gemm.configs.problem import Problem
from deep_gemm.configs.tactic import Tactic
from deep_gemm.configs.thin import ThinConfig
from deep_gemm.configs.wide import Epilogue, WideConfig, tiles

_TRANSPOSED = BF16_NN, BF16_TN, BF16_TT

THIN = (
    *(ThinConfig(rows, 64) for rows in (8, 16, 32, 48, 64)),
    *(ThinConfig(rows, 128) for rows in (8, 16)),
    *(ThinConfig(rows, 64, BF16) for rows in (8, 16, 32, 64)),
)
WIDE = (
    *tiles(
        FP8,
        "packed",
        {
            64: (16, 32, 48, 64, 80, 96, 112, 128),
            128: (64, 80, 96, 128, 144, 160, 176, 192, 256),
            192: (96, 128),
            256: (112,),
        },
    ),
    *tiles(FP8, "split", {64: (32, 48, 64, 128), 128: (48, 64, 96, 128)}),
    *tiles(FP8, "general", {64: (64,), 128: (128,), 192: (128,)}),
    *tiles(FP8, "swiglu", {64: (256,), 128: (256,)}),
    *tiles(FP8_PER_COLUMN, "packed", {64: (64,), 128: (128,), 192: (128,)}),
    *tiles(FP8_PER_COLUMN, "general", {64: (64,), 128: (128,), 192: (128,)}),
    *tiles(FP8_FINE, "packed", {64: (64,), 128: (256,)}),
    *tiles(FP8_FINE, "general", {128: (128,)}),
    *tiles(BF16, "packed", {64: (16, 32, 64, 128), 128: (64, 80, 128, 144, 160, 176, 192, 224, 256)}),
    *tiles(BF16, "general", {64: (64,), 128: (256,)}),
    *(config for order in _TRANSPOSED for config in tiles(order, "packed", {64: (64, 128), 128: (128, 256)})),
    *(config for order in _TRANSPOSED for config in tiles(order, "general", {64: (64,), 128: (256,)})),
)
# Runs `einsum("bmk,bnk->mn")`, under the name that existing benchmarks look for.
BATCH_SUM = WideConfig(128, 128, BF16, "general", name="bmn_bnk_mn_gemm_impl")


@lru_cache(maxsize=4096)
def choose(problem: Problem) -> Tactic:
    return min(candidates(problem), key=lambda option: cost.microseconds(cost.work_of(problem, option)))


def candidates(problem: Problem, shortlist: int | None = 7) -> list[Tactic]:
    """The sensible ways to run the problem. Choosing delays a call, so only the most promising tiles are weighed."""
    splits = [parts for parts in (2, 3, 4, 5, 6, 8) if problem.may_split_k and 2 * parts <= problem.k_blocks]
    tactics = *_thin(problem, splits), *_split(problem, splits), *_persistent(problem, shortlist)
    return list(dict.fromkeys(tactics))


def _thin(problem: Problem, splits: list[int]) -> Iterator[Tactic]:
    configs = [config for config in THIN if config.format == problem.format]
    if not configs or problem.epilogue == "swiglu" or problem.m > 128 or problem.batches > 65535:
        return
    rows = min(config.rows for config in configs if config.rows >= min(problem.m, SLAB_ROWS))
    for config in configs:
        if config.rows != rows and not 32 == config.rows < problem.m:
            continue
        for parts in (1, *splits):
            limit = problem.sms if not problem.all_sms else 3 * problem.sms if parts > 1 else 2**31
            if _tiles(problem, config) * parts > limit:
                break
            for room in (params.THIRD_SHARED_BYTES, params.HALF_SHARED_BYTES):
                option = tactic.thin(problem, config, parts, room)
                if option.stages >= min(2, config.blocks_per_part(problem.k_blocks, parts) // config.stage_blocks):
                    yield option


def _split(problem: Problem, splits: list[int]) -> Iterator[Tactic]:
    if problem.epilogue == "swiglu" or problem.m <= 16:
        return
    for config in _family(problem.format, "split"):
        fitting = [parts for parts in splits if _tiles(problem, config) * parts <= problem.sms]
        for parts in fitting[-3:] if config.rows < problem.m + SLAB_ROWS else ():
            yield from _at_each_depth(problem, config, (1, 1, parts))


def _persistent(problem: Problem, shortlist: int | None) -> Iterator[Tactic]:
    def promise(config: WideConfig) -> int:
        """Waves of tiles, each costing its area and its loads."""
        load = min(config.rows, problem.m) + config.columns
        return ceil_div(_tiles(problem, config), problem.sms) * (config.rows * config.columns + 40 * load)

    configs = [c for c in _family(problem.format, problem.epilogue) if c.columns % problem.column_multiple == 0]
    # The tallest tiles save reads of the weights where there are few rows. With many, their slower stores count more.
    tallest = problem.m + SLAB_ROWS - 1 if problem.m <= 1024 else 192
    configs = [config for config in configs if config.rows <= tallest] or configs
    for config in sorted(configs, key=promise)[:shortlist]:
        yield from _at_each_depth(problem, config, (1, 1, 1))
        if problem.may_pair and problem.m > config.rows:
            yield from _at_each_depth(problem, config, (2, 1, 1))
        if problem.may_pair and problem.n > config.columns and problem.m > min(problem.n, 1024):  # Or `a` is small.
            yield from _at_each_depth(problem, config, (1, 2, 1))


def _at_each_depth(problem: Problem, config: WideConfig, team: tuple[int, int, int]) -> Iterator[Tactic]:
    """With all the stages that fit, with just those that hold `a`, and with room for the next launch beside it."""
    yield tactic.persistent(problem, config, team)
    if 4 <= problem.k_blocks < config.max_stages:
        option = tactic.persistent(problem, config, team, config.fixed_bytes + problem.k_blocks * config.stage_bytes)
        if option.uses_of_a > 1:
            yield option
    if config.warpgroups == 1 and config.fixed_bytes + 4 * config.stage_bytes <= params.HALF_SHARED_BYTES:
        yield tactic.persistent(problem, config, team, params.HALF_SHARED_BYTES)


@cache
def _family(operands: Format, epilogue: Epilogue) -> list[WideConfig]:
    return [config for config in WIDE if (config.format, config.epilogue) == (operands, epilogue)]


def _tiles(problem: Problem, config: ThinConfig | WideConfig) -> int:
    return problem.batches * ceil_div(problem.m, config.rows) * ceil_div(problem.n, config.columns)
