"""Estimates a tactic's time from what it makes the hardware do. `tools/fit.py` fits the rates to sweeps."""

from __future__ import annotations

from operator import mul
from typing import NamedTuple

from deep_gemm.configs import epilogues, loaders, mainloops, params
from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.one_tile import OneTileConfig
from deep_gemm.configs.params import WGMMA_M
from deep_gemm.configs.problem import Problem
from deep_gemm.configs.standard import StandardConfig
from deep_gemm.configs.swap_ab import SwapAbConfig
from deep_gemm.configs.tactic import Tactic


class Work(NamedTuple):
    """Amounts of work or, in `RATES`, the microseconds that a unit of each takes. A row is 128 bytes."""

    # Six limits, each the sum of a paragraph, run side by side. The first four are those of the busiest SM.
    mma_clocks: float

    shared_rows: float  # What the MMAs read from shared memory, and what TMA writes there.
    exposed_clocks: float  # Of MMAs whose promotion only one other warpgroup can hide ...
    one_warpgroup_clocks: float  # ... and of those with no other warpgroup at all.

    loaded_rows: float  # The copy engine, which is slow on rows beyond a tensor.
    missing_rows: float

    stages: float  # One warp's chain of dependent steps ...
    short_blocks: float  # ... which is longer if a scale covers fewer than 128 values of K.
    short_block_values: float
    one_tile_clocks: float  # Of the MMAs for which a warp of `OneTileLoop` waits.
    one_tile_short_values: float  # Those that its SM promotes, with such scales.

    l2_rows_of_a: float  # Here a shorter row costs as much as a whole one.
    l2_rows_of_b: float

    memory_rows: float
    reread_rows: float  # Weights that several clusters need.
    memory_trips: float  # The weights, over how many of them are in flight at once.
    idle_rows: float  # The weights, times the share of SMs that read none.
    partial_overlap_rows: float  # If the next launch only partly fits beside this one, both pile up in some GPCs.
    second_wave_rows: float  # If a few CTAs find no room at first, they finish alone.

    # These add to the time.
    launches: float
    persistent_launches: float  # Their roles take longer to start.
    swap_ab_launches: float  # Their stores take longer to end.
    cold_starts: float  # The next launch cannot start beside this one.
    tiles: float
    exposed_tiles: float  # With fewer than three warpgroups, the MMAs pause between two tiles.
    refills: float  # Of the ring of stages.
    scale_groups: float  # Each is a product to form for every row.
    stored_values: float
    last_values: float  # Of the last tile, whose store nothing hides.
    last_warpgroup_values: float  # Those that one warpgroup stores, one after another.
    single_tile_rows: float  # The weights, if each SM has one broad tile: memory then reads and writes by turns.
    multicast_tiles: float
    multicast_b_blocks: float
    drifting_rows: float  # Of `b`, in CTAs with no multicast that fall out of step over several waves.
    resident_scales: float  # Those of `a`, which a swap-AB tile fetches at its start, and all its warps then read.
    one_tile_scales: float  # The same in a standard tile, where a warp reads only those of its own rows.
    one_tile_values: float  # Those that such a tile stores.
    one_tile_splits: float
    swap_ab_warpgroups: float  # Beyond the first.
    stacked_tiles: float  # Swap-AB tiles above each other, which read the same weights.
    swap_ab_splits: float
    standard_splits: float
    split_rows: float  # Loaded by split-K clusters above each other, which drift apart.
    large_cluster_blocks: float  # Of K, in clusters so large that they may not spread over the SMs ...
    second_wave_clusters: float  # ... and whether some find no room at first.
    summed_values: float  # Sent from one CTA to another.
    mma_energy: float  # Under the power limit, work costs time even when it sets no pace.


RATES = Work(
    mma_clocks=0.000454,
    shared_rows=2.12e-07,
    exposed_clocks=0.000307,
    one_warpgroup_clocks=0.000548,
    loaded_rows=0.000502,
    missing_rows=0.000696,
    stages=0.0671,
    short_blocks=0.00566,
    short_block_values=0.000598,
    one_tile_clocks=0.000548,
    one_tile_short_values=0.000334,
    l2_rows_of_a=8.8e-06,
    l2_rows_of_b=4.29e-06,
    memory_rows=2.3e-05,
    reread_rows=9.09e-06,
    memory_trips=0.108,
    idle_rows=9.89e-06,
    partial_overlap_rows=2.63e-05,
    second_wave_rows=4.71e-06,
    launches=1.41,
    persistent_launches=0.438,
    swap_ab_launches=0.285,
    cold_starts=0.318,
    tiles=0.168,
    exposed_tiles=0.0738,
    refills=0.172,
    scale_groups=0.00185,
    stored_values=2.67e-05,
    last_values=1.17e-05,
    last_warpgroup_values=1.34e-05,
    single_tile_rows=2.16e-06,
    multicast_tiles=0.217,
    multicast_b_blocks=0.00863,
    drifting_rows=6.16e-07,
    resident_scales=0.000915,
    one_tile_scales=0.000139,
    one_tile_values=1.07e-05,
    one_tile_splits=0.125,
    swap_ab_warpgroups=0.285,
    stacked_tiles=0.304,
    swap_ab_splits=0.124,
    standard_splits=0.278,
    split_rows=5.87e-05,
    large_cluster_blocks=0.00847,
    second_wave_clusters=1.42,
    summed_values=1.96e-06,
    mma_energy=9.1e-07,
)
_LIMITS = slice(0, 1), slice(1, 4), slice(4, 6), slice(6, 11), slice(11, 13), slice(13, 19)
# A split weight gradient takes 0.4 us to accumulate each of a warp's fragments. No sweep has a `c`.
_SPLIT_STORE_COST = 60
_SHARPNESS = 3.5  # Of the soft maximum: limits that nearly tie get in each other's way.


def microseconds(work: Work, rates: Work = RATES) -> float:
    """Uses arithmetic alone, so that the fit can pass tensors."""
    times: list[float] = list(map(mul, work, rates))
    pace: float = sum(sum(times[limit]) ** _SHARPNESS for limit in _LIMITS) ** (1 / _SHARPNESS)
    return pace + sum(times[_LIMITS[-1].stop :])


def work_of(problem: Problem, tactic: Tactic) -> Work:
    config, cluster, (m, n, _, batches), formats = tactic.config, tactic.cluster, problem[:4], problem.formats
    rows, columns, row_size, splits = config.rows, config.columns, formats.a.row_bytes / 128, cluster.k
    down = ceil_div(m, rows * cluster.m) * cluster.m
    across = ceil_div(n, columns * cluster.n) * cluster.n
    tiles, ctas, blocks = batches * down * across * splits, tactic.ctas, ceil_div(problem.k_blocks, splits)
    fit = min(params.SHARED_BYTES // tactic.shared_bytes, 4)  # CTAs on an SM.
    box, scaled = tactic.box_rows * cluster.n, formats.scaled

    swap_ab, one_tile, one_standard_tile = config.swap_ab, config.one_tile, isinstance(config, OneTileConfig)
    if isinstance(config, SwapAbConfig):
        m_tiles, width, warpgroups, exposed = columns // WGMMA_M, rows, columns // WGMMA_M, True
        stage_blocks, resident, missing, live = config.stage_blocks, fit, down * box - m, 1.0
        groups = int(scaled)
    elif isinstance(config, OneTileConfig):
        m_tiles, width, warpgroups, exposed = config.warpgroups, columns, config.warpgroups, True
        stage_blocks, resident, missing, live = config.stage_blocks, min(fit, config.ctas_per_sm), 0, 1.0
        groups = 1
    else:
        assert isinstance(config, StandardConfig)
        width, warpgroups = config.step_columns, config.warpgroups
        m_tiles, exposed = config.steps * warpgroups, type(config.main_loop) is mainloops.Promoting
        stage_blocks, resident = 1, min(fit, 2) if splits > 1 else 1
        groups = loaders.scale_groups(config) if formats.b.block_rows > 1 else int(scaled)
        missing = (down - ceil_div(m, rows)) * (tactic.tail_box_rows or box)
        live = ceil_div(m, WGMMA_M) * WGMMA_M / (down * rows)
    sms = max(params.sms_for_clusters(problem.sms, splits, resident), 1) if one_tile or splits > 1 else ctas

    per_sm, in_turn = ceil_div(tiles, sms), ceil_div(tiles, sms * resident) * blocks
    busiest, everyone = per_sm * blocks * row_size, tiles * blocks * row_size
    boxes = everyone if one_tile else tiles * blocks
    ring = max(tactic.stages - (not exposed), 1) * stage_blocks  # Blocks of K that can be in flight.
    weights, mma_clocks = batches * n * problem.k_blocks * row_size, 2 * m_tiles * width
    operand_rows = m_tiles * (WGMMA_M + width * (2 if formats.scale_for_each_column else 1))  # And column scales.
    fill = ctas / (problem.sms * fit * (0.92 if splits > 2 else 1))  # The share of all room that the launch takes.
    accumulates = formats.scale_for_each_column and problem.epilogue != epilogues.STAGED_16
    store_cost = _SPLIT_STORE_COST if accumulates and splits > 1 else 1
    return Work(
        mma_clocks=busiest * mma_clocks,
        shared_rows=busiest * (operand_rows + box / tactic.uses_of_a + columns),
        exposed_clocks=per_sm * blocks * mma_clocks * (exposed and not one_tile and warpgroups < 3),
        one_warpgroup_clocks=busiest * mma_clocks * (warpgroups == 1 and not one_tile),
        loaded_rows=busiest * (box / tactic.uses_of_a + columns),
        missing_rows=blocks * (missing + across * columns - n),
        stages=in_turn / stage_blocks,
        short_blocks=in_turn * (row_size < 1),
        short_block_values=in_turn * m_tiles * width / warpgroups * (row_size < 1 and not one_standard_tile),
        one_tile_clocks=in_turn * row_size * 2 * width * one_standard_tile,
        one_tile_short_values=per_sm * blocks * m_tiles * width * (row_size < 1 and one_standard_tile),
        l2_rows_of_a=boxes * m / down / cluster.n / tactic.uses_of_a,
        l2_rows_of_b=boxes * columns / cluster.m,
        memory_rows=weights,
        reread_rows=weights * (down > cluster.m),
        memory_trips=weights * down / (min(tiles, sms * resident) * ring * columns * row_size),
        idle_rows=weights * max(1 - ctas / problem.sms, 0),
        partial_overlap_rows=weights * (0.85 - fill) * (0.5 < fill < 0.85 and fit > 1),
        second_wave_rows=weights * (1 < fill < 1.5),
        launches=1,
        persistent_launches=not one_tile,
        swap_ab_launches=swap_ab,
        cold_starts=fit < 2,
        tiles=per_sm,
        exposed_tiles=per_sm * (warpgroups < 3 and not one_tile),
        refills=in_turn / ring,
        scale_groups=per_sm * blocks * m_tiles * groups,
        stored_values=per_sm * min(rows, m) * columns / splits,
        last_values=rows * columns / splits * (not swap_ab),
        last_warpgroup_values=rows * columns / splits / warpgroups * (not swap_ab) * store_cost,
        single_tile_rows=weights * (per_sm == 1 and columns > 128),
        multicast_tiles=per_sm * (cluster.size > splits),
        multicast_b_blocks=busiest * (cluster.m > 1),
        drifting_rows=everyone * columns * (cluster.m == 1 < min(down, per_sm)),
        resident_scales=per_sm * rows * blocks * swap_ab,
        one_tile_scales=per_sm * rows * blocks * one_standard_tile,
        one_tile_values=per_sm * rows * columns * one_standard_tile,
        one_tile_splits=splits > 1 and one_standard_tile,
        swap_ab_warpgroups=(warpgroups - 1) * swap_ab,
        stacked_tiles=swap_ab and down > 1,
        swap_ab_splits=splits > 1 and swap_ab,
        standard_splits=splits > 1 and not one_tile,
        split_rows=blocks * (box + columns) * (splits > 1 and down > 1),
        large_cluster_blocks=blocks * (splits > 4 and ctas > 0.8 * problem.sms),
        second_wave_clusters=splits > 2 and fill > 1,
        summed_values=tiles * rows * columns * (1 - 1 / splits),
        mma_energy=everyone * mma_clocks * live,
    )
