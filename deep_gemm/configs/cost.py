"""Estimates a tactic's time from what it makes the hardware do. `tools/fit.py` fits the rates to sweeps."""

from __future__ import annotations

from math import prod
from operator import mul
from typing import NamedTuple

from deep_gemm.configs import params
from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.params import SLAB_ROWS
from deep_gemm.configs.problem import Problem
from deep_gemm.configs.tactic import Tactic
from deep_gemm.configs.thin import ThinConfig


class Work(NamedTuple):
    """Amounts of work or, in `RATES`, the microseconds that a unit of each takes. A row is 128 bytes."""

    # Six limits, each the sum of a paragraph, run side by side. The first four are those of the busiest SM.
    mma_clocks: float

    shared_rows: float  # What the MMAs read from shared memory, and what TMA writes there.
    exposed_clocks: float  # Of MMAs whose promotion only one other warpgroup can hide ...
    lonely_clocks: float  # ... and of those with no other warpgroup at all.

    loaded_rows: float  # The copy engine, which is slow on rows beyond a tensor.
    missing_rows: float

    stages: float  # One warp's chain of dependent steps.

    l2_rows_of_a: float  # Here a shorter row costs as much as a whole one.
    l2_rows_of_b: float

    memory_rows: float
    reread_rows: float  # Weights that several clusters need.
    memory_trips: float  # The weights, over how many of them are in flight at once.
    idle_rows: float  # The weights, times the share of SMs that read none.
    lopsided_rows: float  # If the next launch only partly fits beside this one, both pile up in some GPCs.
    late_rows: float  # If a few CTAs find no room at first, they finish alone.

    # These add to the time.
    launches: float
    cold_starts: float  # The next launch cannot start beside this one.
    tiles: float
    exposed_tiles: float  # With fewer than three warpgroups, the MMAs pause between two tiles.
    refills: float  # Of the ring of stages.
    scale_runs: float  # Each is a product to form for every row.
    stored_values: float
    last_values: float  # Of the last tile, whose store nothing hides.
    lone_rows: float  # The weights, if each SM has one broad tile: memory then reads and writes by turns.
    paired_tiles: float
    blocks_sharing_b: float
    drifting_rows: float  # Of `b`, in unpaired CTAs that fall out of step over several waves.
    thin_scales: float  # Products of two scales, which a thin kernel forms at its start.
    thin_warpgroups: float  # Beyond the first.
    stacked_tiles: float  # Thin tiles above each other, which read the same weights.
    wide_splits: float
    split_rows: float  # Loaded by parts of K above each other, which drift apart.
    crowded_blocks: float  # Of K, in clusters so large that they may not spread over the SMs ...
    late_clusters: float  # ... and whether some find no room at first.
    summed_values: float  # Sent from one CTA to another.
    mma_energy: float  # Under the power limit, work costs time even when it sets no pace.


RATES = Work(
    mma_clocks=0.000475,
    shared_rows=2.12e-07,
    exposed_clocks=0.000328,
    lonely_clocks=0.000626,
    loaded_rows=0.000557,
    missing_rows=0.000777,
    stages=0.0816,
    l2_rows_of_a=9.49e-06,
    l2_rows_of_b=5.35e-06,
    memory_rows=2.79e-05,
    reread_rows=7.88e-06,
    memory_trips=0.168,
    idle_rows=1.17e-05,
    lopsided_rows=2.58e-05,
    late_rows=4e-06,
    launches=1.56,
    cold_starts=0.409,
    tiles=0.09,
    exposed_tiles=0.0945,
    refills=0.142,
    scale_runs=0.00184,
    stored_values=3.49e-05,
    last_values=1.28e-05,
    lone_rows=3.07e-06,
    paired_tiles=0.253,
    blocks_sharing_b=0.00478,
    drifting_rows=6.36e-07,
    thin_scales=0.00105,
    thin_warpgroups=0.263,
    stacked_tiles=0.366,
    wide_splits=0.327,
    split_rows=9.48e-05,
    crowded_blocks=0.0217,
    late_clusters=1.17,
    summed_values=1.77e-06,
    mma_energy=7.04e-07,
)
_LIMITS = slice(0, 1), slice(1, 4), slice(4, 6), slice(6, 7), slice(7, 9), slice(9, 15)
_SHARPNESS = 3.5  # Of the soft maximum: limits that nearly tie get in each other's way.


def microseconds(work: Work, rates: Work = RATES) -> float:
    """Uses arithmetic alone, so that the fit can pass tensors."""
    times: list[float] = list(map(mul, work, rates))
    pace: float = sum(sum(times[limit]) ** _SHARPNESS for limit in _LIMITS) ** (1 / _SHARPNESS)
    return pace + sum(times[_LIMITS[-1].stop :])


def work_of(problem: Problem, tactic: Tactic) -> Work:
    config, (m, n, _, batches), parts = tactic.config, problem[:4], tactic.along_k
    rows, columns, row_size = config.rows, config.columns, problem.format.row_bytes / 128
    down = ceil_div(m, rows * tactic.along_m) * tactic.along_m
    across = ceil_div(n, columns * tactic.along_n) * tactic.along_n
    tiles, ctas, blocks = batches * down * across * parts, prod(tactic.grid), ceil_div(problem.k_blocks, parts)
    fit = min(params.SHARED_BYTES // tactic.shared_bytes, 4)  # CTAs on an SM.
    box, scaled = tactic.box_rows * tactic.along_n, problem.format.scale_columns > 0

    if thin := isinstance(config, ThinConfig):
        slabs, width, warpgroups, exposed = columns // SLAB_ROWS, rows, columns // SLAB_ROWS, True
        stage_blocks, resident, missing, live = config.stage_blocks, fit, down * box - m, 1.0
        runs = int(scaled)
    else:
        width, warpgroups = config.step_columns, config.warpgroups
        slabs, exposed = config.steps * warpgroups, config.partials == 1 and scaled
        stage_blocks, resident = 1, min(fit, 2) if parts > 1 else 1
        runs = config.runs if problem.format.scale_columns > 1 else int(scaled)
        missing = (down - ceil_div(m, rows)) * (tactic.tail_box_rows or box)
        live = ceil_div(m, SLAB_ROWS) * SLAB_ROWS / (down * rows)
    sms = problem.sms if thin or parts > 1 else ctas
    if parts > 2:  # A cluster stays within one GPC of 16 or 18 SMs, so large ones leave some SMs over.
        sms = max(sms * (16 * resident // parts * parts) // (17 * resident), 1)

    per_sm, in_turn = ceil_div(tiles, sms), ceil_div(tiles, sms * resident) * blocks
    busiest, everyone = per_sm * blocks * row_size, tiles * blocks * row_size
    ring = max(tactic.stages - (not exposed), 1) * stage_blocks  # Blocks of K that can be in flight.
    weights, mma_clocks = batches * n * problem.k_blocks * row_size, 2 * slabs * width
    operand_rows = slabs * (SLAB_ROWS + width * (2 if problem.format.scale_columns == 1 else 1))  # And column scales.
    fill = ctas / (problem.sms * fit * (0.92 if parts > 2 else 1))  # The share of all room that the launch takes.
    return Work(
        mma_clocks=busiest * mma_clocks,
        shared_rows=busiest * (operand_rows + box / tactic.uses_of_a + columns),
        exposed_clocks=per_sm * blocks * mma_clocks * (exposed and not thin and warpgroups < 3),
        lonely_clocks=busiest * mma_clocks * (warpgroups == 1 and not thin),
        loaded_rows=busiest * (box / tactic.uses_of_a + columns),
        missing_rows=blocks * (missing + across * columns - n),
        stages=in_turn / stage_blocks,
        l2_rows_of_a=tiles * blocks * m / down / tactic.along_n / tactic.uses_of_a,
        l2_rows_of_b=tiles * blocks * columns / tactic.along_m,
        memory_rows=weights,
        reread_rows=weights * (down > tactic.along_m),
        memory_trips=weights * down / (min(tiles, sms * resident) * ring * columns * row_size),
        idle_rows=weights * max(1 - ctas / problem.sms, 0),
        lopsided_rows=weights * (0.85 - fill) * (0.5 < fill < 0.85 and fit > 1),
        late_rows=weights * (1 < fill < 1.5),
        launches=1,
        cold_starts=fit < 2,
        tiles=per_sm,
        exposed_tiles=per_sm * (warpgroups < 3 and not thin),
        refills=in_turn / ring,
        scale_runs=per_sm * blocks * slabs * runs,
        stored_values=per_sm * min(rows, m) * columns / parts,
        last_values=rows * columns / parts * (not thin),
        lone_rows=weights * (per_sm == 1 and columns > 128),
        paired_tiles=per_sm * (tactic.cluster > parts),
        blocks_sharing_b=busiest * (tactic.along_m > 1),
        drifting_rows=everyone * columns * (tactic.along_m == 1 < min(down, per_sm)),
        thin_scales=per_sm * rows * blocks * thin,
        thin_warpgroups=(warpgroups - 1) * thin,
        stacked_tiles=thin and down > 1,
        wide_splits=parts > 1 and not thin,
        split_rows=blocks * (box + columns) * (parts > 1 and down > 1),
        crowded_blocks=blocks * (parts > 4 and ctas > 0.8 * problem.sms),
        late_clusters=parts > 2 and fill > 1,
        summed_values=tiles * rows * columns * (1 - 1 / parts),
        mma_energy=everyone * mma_clocks * live,
    )
