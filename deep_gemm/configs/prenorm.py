"""The hyper-connection GEMM, `prenorm/gemm.cuh`, and the choice of its tile and cluster."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from deep_gemm.configs.arithmetic import align, ceil_div
from deep_gemm.configs.gemm import batches, fixed
from deep_gemm.configs.launch import Arg, Launch, Limits, TensorMap, Values, View, count_blocks, times, under
from deep_gemm.configs.params import HALF_SHARED_BYTES, SHARED_BYTES, cluster_sum_bytes
from deep_gemm.jit.layout import INT32, INT64, POINTER, TENSOR_MAP, Struct
from deep_gemm.jit.spec import KernelSpec

BLOCK_K = 64  # Splits and parts are runs of such blocks.
MAX_STAGES = 32
STORE_BYTES = 8  # The kernel stores two columns of `d` at a time.
_FRAGMENT = 128  # Floats: four in each lane.
_INVARIANT_TURNS = 1

# Rough rates in bytes a microsecond, which only rank the candidates.
_SM_RATE = 60e3
_L2_RATE = 5e6
_MEMORY_RATE = 3.5e6
_SUM_RATE = 10e3  # At which a CTA adds up its results and passes them on.
_CLUSTER_MICROSECONDS = 0.2
_STAGE_MICROSECONDS = 0.015
_L2_BYTES = 32 << 20  # An `a` above this will not be in the L2 for its next reader anyway.

_DIVISOR = Struct.of(value=INT32, shift=INT32, multiplier=INT64)
_PROBLEM = Struct.of(
    a=TENSOR_MAP,
    b=TENSOR_MAP,
    d=POINTER,
    squares=POINTER,
    **dict.fromkeys(("d_split_stride", "d_row_stride", "squares_split_stride", "squares_row_stride"), INT64),
    **dict.fromkeys(("column_tiles", "splits", "parts"), _DIVISOR),
    **dict.fromkeys(("m", "n", "tiles", "split_blocks", "long_splits"), INT32),
)
_PARAMS = Struct.of(problem=_PROBLEM, stages=INT32, stream_a=INT32)


def divisor(name: str, value: int) -> dict[str, int]:
    """The fields of the `Divisor` called `name`."""
    shift = 31 + (value - 1).bit_length()
    return {f"{name}.value": value, f"{name}.shift": shift, f"{name}.multiplier": ceil_div(1 << shift, value)}


@dataclass(frozen=True)
class PrenormConfig:
    """What is compiled into a kernel."""

    rows: int
    columns: int
    teams: int  # Each has 32 or 64 of the rows, or all 16.
    turns: int  # Pairs of warps in a team, which take the blocks of K in turn.

    @cached_property
    def stage_bytes(self) -> int:
        return BLOCK_K * (2 * self.rows + 4 * self.columns)

    @cached_property
    def ctas_per_sm(self) -> int:
        """Room for two lets the next launch start early, and big clusters reach every SM. Some lack the registers."""
        return 1 if self.rows * self.columns * self.turns > 128 * 24 else 2

    @cached_property
    def sum_floats(self) -> int:
        """The floats that hold a tile's products and squares."""
        return self.rows * self.columns + ceil_div(self.rows, 32) * _FRAGMENT

    def shared_bytes(self, stages: int, parts: int) -> int:
        fixed = align(4 * self.sum_floats * (2 * self.turns - 1) + 16 * MAX_STAGES, 1024)
        return fixed + stages * self.stage_bytes + (cluster_sum_bytes(self.sum_floats) if parts > 1 else 0)

    def stages(self, parts: int) -> int:
        """The most that fit."""
        limit = SHARED_BYTES if self.ctas_per_sm == 1 else HALF_SHARED_BYTES
        most = min((limit - self.shared_bytes(0, parts)) // self.stage_bytes, MAX_STAGES)
        return most - most % self.turns

    def tiles(self, m: int, n: int, splits: int) -> int:
        return ceil_div(m, self.rows) * ceil_div(n, self.columns) * splits

    @cached_property
    def spec(self) -> KernelSpec:
        return KernelSpec(
            name=f"tf32_hc_prenorm_gemm_{self.rows}x{self.columns}",
            headers=("deep_gemm/prenorm/gemm.cuh",),
            template="prenorm::Gemm",
            config=(
                ("kRows", self.rows),
                ("kColumns", self.columns),
                ("kTeams", self.teams),
                ("kTurns", self.turns),
                ("kMinBlocks", self.ctas_per_sm),
            ),
            params=_PARAMS,
            threads=64 * self.teams * self.turns + 32,
            shared_bytes=self.shared_bytes(stages=0, parts=1),
        )


_NARROW = PrenormConfig(16, 8, teams=1, turns=4)  # Spreads a few rows over more SMs than one cluster has.
_HEIGHTS = ((16, 1, 2), (32, 1, 2), (64, 2, 1), (128, 2, 1))  # Rows, teams and turns.
CONFIGS = (_NARROW, *(PrenormConfig(rows, columns, *warps) for columns in (24, 32) for rows, *warps in _HEIGHTS))


@dataclass(frozen=True)
class PrenormTuning:
    """A kernel and how it is launched. The bits of a result depend only on `config.turns` and `parts`."""

    config: PrenormConfig
    parts: int  # CTAs that divide a split. Above 1, all the tiles' clusters must fit the SM budget at once.
    stages: int
    stream_a: bool = False  # Whether `a` is the first thing that the L2 evicts.


def covering_rows(m: int) -> int:
    """The top of the range of M that shares a tuning with `m`. There are four ranges to an octave."""
    return align(m, max(16, 1 << max(m.bit_length() - 3, 0)))


def choose(m: int, n: int, k: int, splits: int, limits: Limits) -> PrenormTuning:
    """A tuning for up to `m` rows. Tall tiles read `b` less often; short ones and clusters put more SMs to work."""
    blocks, sms = ceil_div(ceil_div(k, BLOCK_K), splits), limits.sms

    def microseconds(candidate: tuple[PrenormConfig, int]) -> float:
        config, parts = candidate
        tiles = config.tiles(m, n, splits)
        per_sm = ceil_div(tiles, sms) * ceil_div(blocks, parts) * (config.stage_bytes / _SM_RATE + _STAGE_MICROSECONDS)
        loading = max(per_sm, tiles * blocks * config.stage_bytes / _L2_RATE, k * (2 * m + 4 * n) / _MEMORY_RATE)
        summing = 4 * config.sum_floats / _SUM_RATE
        return loading + summing + (summing + _CLUSTER_MICROSECONDS * math.sqrt(parts)) * (parts > 1)

    candidates = [
        (config, parts)
        for config in CONFIGS
        for parts in (1, 2, 4, 8)
        if parts == 1 or (config.tiles(m, n, splits) * parts <= sms and (parts == 2 or config.ctas_per_sm == 2))
        if parts <= limits.max_cluster
        if not limits.batch_invariant or (parts == 1 and config.turns == _INVARIANT_TURNS)
    ]
    config, parts = min(candidates, key=microseconds)
    return PrenormTuning(config, parts, config.stages(parts), stream_a=2 * m * k > _L2_BYTES)


def launch(a: View, b: View, d: View, squares: View, tuning: PrenormTuning, most_rows: int, sms: int) -> Launch:
    """`d` is [splits?, M, N] and `squares` [splits?, M]. Only M and the strides of the outputs may vary."""
    config, parts, m = tuning.config, tuning.parts, a.shape[0]
    n, k, splits = fixed(b.shape[0]), fixed(b.shape[1]), batches(d)
    split_blocks, long_splits = divmod(ceil_div(k, BLOCK_K), splits)
    tiles = times(count_blocks(m, config.rows), config.tiles(1, n, splits))
    split_stride = d.strides[0] if splits > 1 else 0
    problem: Values = {
        "a": _tensor_map("bfloat16", a, k, (BLOCK_K, config.rows, 1)),
        "b": _tensor_map("float32", b, k, (BLOCK_K // 2, config.columns, 1)),
        "d": d.address,
        "d_split_stride": split_stride._replace(multiple_of=2) if isinstance(split_stride, Arg) else split_stride,
        "d_row_stride": d.strides[-2],
        "squares": squares.address,
        "squares_split_stride": squares.strides[0] if splits > 1 else 0,
        "squares_row_stride": squares.strides[-1],
        "m": m,
        "n": n,
        "tiles": tiles,
        "split_blocks": split_blocks,
        "long_splits": long_splits,
        **divisor("column_tiles", ceil_div(n, config.columns)),
        **divisor("splits", splits),
        **divisor("parts", parts),
    }
    values = {**under("problem", problem), "stages": tuning.stages, "stream_a": tuning.stream_a}
    ctas = times(tiles, parts) if parts > 1 or config.tiles(most_rows, n, splits) <= sms else sms
    return Launch(config.spec, values, (ctas,), config.shared_bytes(tuning.stages, parts), parts)


def _tensor_map(dtype: Literal["bfloat16", "float32"], x: View, k: int, box: tuple[int, ...]) -> TensorMap:
    pitch = align(max(fixed(x.strides[0]), k) * x.itemsize, 16)  # The stride of a single row may be anything.
    return TensorMap(dtype, x.address, (k, x.shape[0], 1), (pitch, pitch), box, 128, 256)


def all_specs() -> list[KernelSpec]:
    return [config.spec for config in CONFIGS]
