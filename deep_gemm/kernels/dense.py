"""The dense kernels, the ways to run a problem on them, and the choice among those."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from deep_gemm.kernels import params
from deep_gemm.kernels.arithmetic import align, ceil_div
from deep_gemm.kernels.params import BLOCK, SLAB_ROWS
from deep_gemm.kernels.tactic import Tactic
from deep_gemm.kernels.thin import ThinConfig
from deep_gemm.kernels.wide import WideConfig

THIN = tuple(ThinConfig(rows, columns) for rows in (8, 16, 32, 48, 64) for columns in (64, 128))
WIDE = (
    *(WideConfig(64, columns) for columns in (16, 32, 48, 64, 80, 96, 112, 128)),
    *(WideConfig(128, columns) for columns in (32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256)),
    *(WideConfig(192, columns) for columns in (64, 96, 112, 128)),
    *(WideConfig(256, columns) for columns in (96, 112, 128)),
    *(WideConfig(rows, columns, "split") for rows, columns in ((64, 64), (64, 128), (128, 64), (128, 128))),
    *(WideConfig(rows, columns, "general") for rows, columns in ((64, 64), (128, 128), (192, 128))),
    *(
        WideConfig(rows, columns, epilogue, column_scales=True)
        for rows, columns in ((64, 64), (128, 128), (192, 128))
        for epilogue in ("packed", "general")
    ),
)


class Problem(NamedTuple):
    """All that the choice depends on."""

    m: int
    n: int
    k: int
    sms: int = 132
    all_sms: bool = True  # False under a budget: no more CTAs than `sms` may then exist.
    packed: bool = True  # The output is 16-bit, TMA can store it, and there is no `c`.
    column_scales: bool = False
    batch_invariant: bool = False


def bucket(m: int) -> int:
    """The largest M that shares its plan with `m`."""
    if m <= SLAB_ROWS:
        return 8 if m <= 8 else (m + 15) & -16
    step = max(SLAB_ROWS, 1 << (m - 1).bit_length() >> 6)
    return (m + step - 1) & -step


def thin_tactic(problem: Problem, config: ThinConfig, parts: int, room: int) -> Tactic | None:
    k_blocks = ceil_div(problem.k, BLOCK)
    grid = ceil_div(problem.n, config.columns) * parts, ceil_div(problem.m, config.rows)
    fixed = config.fixed_bytes + config.scale_bytes(k_blocks, parts)
    needed = config.blocks_per_part(k_blocks, parts) // config.stage_blocks
    stages = min((room - fixed) // config.stage_bytes, needed, params.MAX_STAGES)
    if stages < min(needed, 2) or k_blocks < parts * config.stage_blocks - config.stage_blocks + 1:
        return None
    if not problem.all_sms and grid[0] * grid[1] > problem.sms:
        return None
    shared_bytes = fixed + stages * config.stage_bytes
    return Tactic(config, grid, stages, shared_bytes, along_k=parts, box_rows=config.rows, stream_b=grid[1] == 1)


def wide_tactic(
    problem: Problem, config: WideConfig, team: tuple[int, int, int], room: int = params.SHARED_BYTES, groups: int = 1
) -> Tactic | None:
    along_m, along_n, along_k = team
    cluster, k_blocks = along_m * along_n * along_k, ceil_div(problem.k, BLOCK)
    rows, columns = ceil_div(problem.m, config.rows * along_m), ceil_div(problem.n, config.columns * along_n)
    tiles, slots = groups * rows * columns, problem.sms // cluster
    stages = min((room - config.fixed_bytes) // config.stage_bytes, config.max_stages)
    if slots == 0 or stages < 3 or (along_k > 1 and (tiles > slots or k_blocks < along_k)):
        return None
    clusters = ceil_div(tiles, ceil_div(tiles, slots))  # No more than the number of waves needs: idle SMs save power.
    return Tactic(
        config,
        (clusters * cluster, 1),
        stages,
        config.fixed_bytes + stages * config.stage_bytes,
        *team,
        box_rows=min(config.rows, align(problem.m, 16)) // along_n,
        stream_b=rows == 1,
    )


def candidates(problem: Problem) -> Iterator[Tactic]:
    """Every sensible way to run the problem."""
    tactics: list[Tactic | None] = []
    splits = (1,) if problem.batch_invariant else (1, 2, 3, 4, 6, 8)
    if not problem.column_scales and problem.m <= 256:
        rows = min(config.rows for config in THIN if config.rows >= min(problem.m, 64))
        for thin in THIN:
            if thin.rows == rows or (thin.rows == 32 and problem.m > 32):
                tiles = ceil_div(problem.m, thin.rows) * ceil_div(problem.n, thin.columns)
                for parts in splits:
                    if parts == 1 or tiles * parts <= 3 * problem.sms:
                        tactics += [
                            thin_tactic(problem, thin, parts, room) for room in (76800, params.HALF_SHARED_BYTES)
                        ]
    for wide in WIDE:
        if wide.column_scales != problem.column_scales or wide.rows >= problem.m + SLAB_ROWS:
            continue
        if wide.epilogue == "split":
            teams = [(1, 1, parts) for parts in splits[1:]]
        elif (wide.epilogue == "packed") == problem.packed:
            teams = [(1, 1, 1), *[(2, 1, 1)] * (problem.m > wide.rows), *[(1, 2, 1)] * (problem.n > wide.columns)]
        else:
            continue
        rooms = (params.SHARED_BYTES, params.HALF_SHARED_BYTES)[: 1 + (wide.warpgroups == 1)]
        tactics += [wide_tactic(problem, wide, team, room) for team in teams for room in rooms]
    yield from dict.fromkeys(filter(None, tactics))


def rough(problem: Problem, t: Tactic) -> float:
    c = t.config
    tiles = ceil_div(problem.m, c.rows * t.along_m) * ceil_div(problem.n, c.columns * t.along_n) * t.cluster
    step = max(
        max(c.rows * c.columns / 32, 2.3 * (c.rows / t.along_n + c.columns / t.along_m)),
        (c.rows + c.columns) + c.rows * c.columns / 64 * 1.5,
    )
    waves = ceil_div(tiles, problem.sms)
    main = waves * (ceil_div(ceil_div(problem.k, BLOCK), t.along_k) * step + 300) / 1700
    return max(main, problem.n * problem.k / 3e6) + 0.05 * main + 2 + 0.5 * (t.along_k > 1)


@lru_cache(maxsize=4096)
def choose(problem: Problem) -> Tactic:
    return min(candidates(problem), key=lambda tactic: rough(problem, tactic))
