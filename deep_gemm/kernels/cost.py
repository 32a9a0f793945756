"""Estimates a tactic's time from what it makes the hardware do. `benchmarks/fit.py` fits the rates to sweeps."""

from __future__ import annotations

from math import prod
from operator import mul
from typing import NamedTuple

from deep_gemm.kernels import params
from deep_gemm.kernels.arithmetic import ceil_div
from deep_gemm.kernels.params import SLAB_ROWS
from deep_gemm.kernels.problem import Problem
from deep_gemm.kernels.tactic import Tactic
from deep_gemm.kernels.thin import ThinConfig


class Work(NamedTuple):
    """Amounts of work or, in `RATES`, the microseconds that a unit of each takes. A row is 128 bytes."""

    # Six limits, each the sum of a paragraph, run side by side. The first four are those of the busiest SM.
    mma_clocks: float

    shared_rows: float  # What the MMAs read from shared memory, and what TMA writes there.
    exposed_clocks: float  # Of MMAs whose promotion only one other warpgroup can hide.

    loaded_rows: float  # The copy engine, which is slow on rows beyond a tensor.
    missing_rows: float

    stages: float  # One warp's chain of dependent steps.
    exposed_steps: float

    l2_rows_of_a: float
    l2_rows_of_b: float

    memory_rows: float
    reread_rows: float  # Weights that several clusters need.
    memory_trips: float  # The weights, over how many of them are in flight at once.
    uneven_rows: float  # What idle SMs would have read in the last wave.

    # These add to the time.
    launches: float
    cold_starts: float  # The next launch cannot start beside this one ...
    queued_starts: float  # ... and the share of its CTAs that finds no room elsewhere.
    stacked_tiles: float  # Thin tiles above each other, which read the same weights.
    tiles: float
    refills: float  # Of the ring of stages.
    crowded_blocks: float  # Of K, in CTAs that share an SM.
    stored_values: float
    pairings: float
    blocks_sharing_a: float
    blocks_sharing_b: float
    wide_splits: float
    parts: float
    summed_values: float
    operand_energy: float  # Under the power limit, work costs time even when it sets no pace.
    mma_energy: float


RATES = Work(
    mma_clocks=0.00042,
    shared_rows=0.000261,
    exposed_clocks=0.000186,
    loaded_rows=0.000856,
    missing_rows=0.000658,
    stages=0.0841,
    exposed_steps=0.0918,
    l2_rows_of_a=9.63e-06,
    l2_rows_of_b=7.5e-06,
    memory_rows=2.98e-05,
    reread_rows=1.13e-05,
    memory_trips=0.221,
    uneven_rows=3.24e-06,
    launches=1.33,
    cold_starts=0.523,
    queued_starts=0.698,
    stacked_tiles=0.404,
    tiles=0.0745,
    refills=0.183,
    crowded_blocks=0.0208,
    stored_values=4.34e-05,
    pairings=0.271,
    blocks_sharing_a=0.000472,
    blocks_sharing_b=0.00455,
    wide_splits=0.321,
    parts=0.0414,
    summed_values=0.000171,
    operand_energy=4.9e-08,
    mma_energy=4.6e-07,
)
_LIMITS = slice(0, 1), slice(1, 3), slice(3, 5), slice(5, 7), slice(7, 9), slice(9, 13)
_LOOKING_AHEAD = 0.75  # What is left of the exposed clocks in a loop that waits for its next stage under an MMA.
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
    box = tactic.box_rows * tactic.along_n

    if thin := isinstance(config, ThinConfig):
        slabs, width, warpgroups, exposed = columns // SLAB_ROWS, rows, columns // SLAB_ROWS, True
        stage_blocks, resident, missing, live = config.stage_blocks, fit, down * box - m, 1.0
    else:
        width, warpgroups = config.step_columns, config.warpgroups
        slabs, exposed = (
            rows * columns // (SLAB_ROWS * width),
            config.partials == 1 and problem.format.scale_columns > 0,
        )
        stage_blocks, resident = 1, min(fit, 2) if parts > 1 else 1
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
    waiting = _LOOKING_AHEAD if slabs > warpgroups else 1
    return Work(
        mma_clocks=busiest * mma_clocks,
        shared_rows=busiest * (operand_rows + box + columns),
        exposed_clocks=busiest * mma_clocks * (exposed and not thin and warpgroups < 3) * waiting,
        loaded_rows=busiest * (box + columns),
        missing_rows=blocks * (missing + across * columns - n),
        stages=in_turn / stage_blocks,
        exposed_steps=in_turn / stage_blocks * slabs / warpgroups * exposed,
        l2_rows_of_a=everyone * m / down / tactic.along_n,
        l2_rows_of_b=everyone * columns / tactic.along_m,
        memory_rows=weights,
        reread_rows=weights * (down > tactic.along_m),
        memory_trips=weights * down / (min(tiles, sms * resident) * ring * columns * row_size),
        uneven_rows=weights * (per_sm * problem.sms / tiles - 1) * (per_sm > 1),
        launches=1,
        cold_starts=fit < 2,
        queued_starts=min(max(2 - problem.sms * fit / ctas, 0), 1),
        stacked_tiles=thin and down > 1,
        tiles=per_sm,
        refills=in_turn / ring,
        crowded_blocks=blocks * (min(per_sm, resident) > 1),
        stored_values=per_sm * min(rows, m) * columns / parts,
        pairings=tactic.cluster > parts,
        blocks_sharing_a=busiest * (tactic.along_n > 1),
        blocks_sharing_b=busiest * (tactic.along_m > 1),
        wide_splits=parts > 1 and not thin,
        parts=parts - 1,
        summed_values=per_sm * rows * columns * (parts > 1),
        operand_energy=everyone * operand_rows * live,
        mma_energy=everyone * mma_clocks * live,
    )
