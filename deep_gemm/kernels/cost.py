"""Estimates a tactic's time from what it makes the hardware do. `benchmarks/fit.py` fits the rates to sweeps."""

from __future__ import annotations

from typing import NamedTuple

from deep_gemm.kernels import params
from deep_gemm.kernels.arithmetic import ceil_div
from deep_gemm.kernels.params import SLAB_ROWS
from deep_gemm.kernels.problem import Problem
from deep_gemm.kernels.tactic import Tactic
from deep_gemm.kernels.thin import ThinConfig


class Work(NamedTuple):
    """Amounts of work or, in `RATES`, the microseconds that a unit of each takes."""

    # These run side by side, so the slowest sets the pace. All but the last two are those of the busiest SM.
    tensor_clocks: float
    shared_bytes: float
    load_bytes: float
    round_trips: float  # To memory: how often the ring of stages must be refilled.
    l2_bytes: float
    memory_bytes: float

    # So does one warpgroup's chain of dependent steps, which is the sum of these.
    stages: float
    exposed_steps: float  # Those whose promotion no other MMA of the warpgroup hides.
    exposed_columns: float
    chained_columns: float

    # These add to the time.
    launches: float
    thin_launches: float
    cold_starts: float  # The next launch cannot start beside this one.
    tiles: float
    stored_values: float
    last_values: float  # Of the last tile, whose stores nothing hides.
    pairings: float
    splits: float
    parts: float
    summed_values: float
    crowding: float  # Blocks of K that CTAs multiply while they share an SM.
    l2_energy: float  # Under the power limit, traffic and padding cost time even when they set no pace.
    mma_energy: float


RATES = Work(
    tensor_clocks=5.6e-4,
    shared_bytes=4.2e-6,
    load_bytes=8e-6,
    round_trips=0.6,
    l2_bytes=7e-8,
    memory_bytes=3.3e-7,
    stages=0.06,
    exposed_steps=0.06,
    exposed_columns=1.8e-3,
    chained_columns=1e-3,
    launches=1.2,
    thin_launches=0.01,
    cold_starts=0.6,
    tiles=0.1,
    stored_values=5e-6,
    last_values=3e-5,
    pairings=0.2,
    splits=0.4,
    parts=0.03,
    summed_values=4e-5,
    crowding=2e-3,
    l2_energy=8e-9,
    mma_energy=2e-7,
)
_SHARPNESS = 8  # Of the soft maximum: limits that nearly tie get in each other's way.


def microseconds(work: Work, rates: Work = RATES) -> float:
    """Uses arithmetic alone, so that the fit can pass tensors."""
    times = [amount * rate for amount, rate in zip(work, rates, strict=True)]
    limits = *times[:6], sum(times[6:10])
    pace: float = sum(time**_SHARPNESS for time in limits) ** (1 / _SHARPNESS)
    return pace + sum(times[10:])


def work_of(problem: Problem, tactic: Tactic) -> Work:
    config, (m, n, _, batches), parts = tactic.config, problem[:4], tactic.along_k
    rows, columns, row_bytes = config.rows, config.columns, problem.format.row_bytes
    tiles = batches * ceil_div(m, rows * tactic.along_m) * ceil_div(n, columns * tactic.along_n) * tactic.cluster
    blocks = ceil_div(problem.k_blocks, parts)
    beside = tactic.shared_bytes <= params.HALF_SHARED_BYTES

    if thin := isinstance(config, ThinConfig):
        slabs, width, steps, exposed = columns // SLAB_ROWS, rows, 1.0, True
        stage_blocks, resident = config.stage_blocks, params.SHARED_BYTES // tactic.shared_bytes
    else:
        slabs, width = rows * columns // (SLAB_ROWS * config.step_columns), config.step_columns
        steps, exposed = slabs / config.warpgroups, config.partials == 1 and problem.format.scale_columns > 0
        stage_blocks, resident = 1, 1 + (beside and parts > 1)
    sms = problem.sms if thin or parts > 1 else tactic.grid[0]
    if parts > 2:  # A cluster stays within one GPC of 16 or 18 SMs, so large ones leave some SMs over.
        sms = max(sms * (16 * resident // parts * parts) // (17 * resident), 1)
    per_sm = ceil_div(tiles, sms)
    in_turn = ceil_div(per_sm, resident) * blocks

    live_rows = min(rows, m)
    loaded = (live_rows + columns) * row_bytes
    fetched = (live_rows / tactic.along_n + columns / tactic.along_m) * row_bytes
    mma_clocks = slabs * width * row_bytes / 64
    return Work(
        tensor_clocks=per_sm * blocks * mma_clocks,
        shared_bytes=per_sm * blocks * (slabs * (SLAB_ROWS + width) + rows + columns) * row_bytes,
        load_bytes=per_sm * blocks * (loaded + fetched) / 2,
        round_trips=in_turn / (tactic.stages * stage_blocks),
        l2_bytes=tiles * blocks * fetched,
        memory_bytes=batches * (n * problem.k_blocks * row_bytes + m * n),
        stages=in_turn / stage_blocks,
        exposed_steps=in_turn / stage_blocks * steps * exposed,
        exposed_columns=in_turn * steps * width * exposed,
        chained_columns=in_turn * steps * width * (not exposed),
        launches=1,
        thin_launches=thin,
        cold_starts=not beside,
        tiles=per_sm,
        stored_values=per_sm * live_rows * columns / parts,
        last_values=live_rows * columns / parts,
        pairings=tactic.cluster > parts,
        splits=parts > 1,
        parts=parts - 1,
        summed_values=per_sm * rows * columns * (parts > 1),
        crowding=(min(per_sm, resident) - 1) * blocks,
        l2_energy=tiles * blocks * fetched,
        mma_energy=tiles * blocks * mma_clocks,
    )
