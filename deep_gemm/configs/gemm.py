"""One GEMM as a plan knows it: its operands, what becomes of the product, and how it is divided into groups."""

from __future__ import annotations

import math
from enum import IntEnum
from typing import NamedTuple

from deep_gemm.configs.formats import Format, Formats
from deep_gemm.configs.launch import Arg, Size, View
from deep_gemm.configs.params import GroupLayout


class Operand(NamedTuple):
    """`data` is `[batch?, rows, K]`, as TMA can read it. Scales are `[batch?, rows, blocks]`, at any strides."""

    format: Format
    data: View
    scales: View | None = None
    row_scales: View | None = None  # Of experts' weights, `[groups, N, 1]`, in place of the format's own.


class Store(IntEnum):
    """The fastest way for rows to reach `d`."""

    BY_THREADS = 0
    TMA_STORE = 1  # Rows of `d` are whole vectors of 16 bytes, and there is no `c`.
    TMA_ADD = 2  # The same, but `d` is FP32 and `c` is `d`.
    TMA_STORE_SUM = 3  # The same, but `c` has the 16-bit dtype of `d`, and rows like it.


class HeadGaps(NamedTuple):
    """`gap` columns of `d` stay untouched inside each head of `width`, before its last `right`."""

    width: int = 0
    right: int = 0
    gap: int = 0


class LinearOutput(NamedTuple):
    """`d = alpha * product + bias + c`. `d`, `c` and `bias` have a last stride of 1."""

    d: View
    store: Store
    c: View | None = None
    bias: View | None = None  # `[groups?, N]`.
    alpha: float | Arg = 1.0
    signal: Arg | None = None  # The address of the masked GEMM's counters.
    head_gaps: HeadGaps = HeadGaps()


class Activation(NamedTuple):
    """The constants of `epilogues/activation_function.cuh`. The defaults are SwiGLU's."""

    gated: bool = True
    gate_limit: float = math.inf
    up_limit: float = math.inf
    output_limit: float = math.inf
    alpha: float = 1.0
    cubic: float = 0.0
    beta: float = 0.0
    soft_caps: bool = False


class ActivatedOutput(NamedTuple):
    """The activation of `product + bias`: E4M3 in `d` with FP32 `scales` for blocks of 1x128, or BF16 with none."""

    d: View
    scales: View | None
    activation: Activation = Activation()
    bias: View | None = None


class Tails(NamedTuple):
    """How two launches share the rows of groups: see `schedulers/m_grouped.cuh`."""

    period: int = 0
    most_rows: int = 0
    takes_them: bool = False


class RowGroups(NamedTuple):
    """Each group of rows has its own matrix of `b`."""

    layout: GroupLayout
    zero_padding: bool = False
    sources: Arg | None = None  # The address of each row's index in `a`, if they are to be gathered.
    claimed: Arg | None = None  # That of an int32 zero, if the caller has one with which CTAs can claim tiles.
    tails: Tails = Tails()


class KGroups(NamedTuple):
    """Each group along K has its own matrix of `d`."""

    layout: GroupLayout
    block_k: int  # Values of K under one scale.
    k_blocks: Size  # In all groups together, at most.
    maps: Arg | None = None  # Room for two tensor maps a group, unless the operands have every group in whole blocks.


class Choices(NamedTuple):
    """What a router chose: `ids`, which are contiguous, and `weights` are `[tokens, top_k]`."""

    ids: View
    weights: View
    experts: int  # On this GPU.
    first_expert: Size = 0
    expert_map: View | None = None


class Routes(NamedTuple):
    """Each chosen expert multiplies the 16-bit rows of the tokens that chose it: see `schedulers/routed.cuh`."""

    choices: Choices
    weighs_rows: bool  # Whether this GEMM applies the routing weights.
    bias: View | None = None  # `[experts, N]`, for a GEMM that sums over experts.


class Gemm(NamedTuple):
    a: Operand
    b: Operand
    output: LinearOutput | ActivatedOutput
    groups: RowGroups | KGroups | Routes | None = None
    starts_early: bool = False  # See `Geometry::starts_early`.

    @property
    def formats(self) -> Formats:
        return Formats(self.a.format, self.b.format)

    @property
    def m(self) -> Size:
        return self.output.d.shape[-2]

    @property
    def n(self) -> int:
        return fixed(self.b.data.shape[-2])

    @property
    def k(self) -> int:
        return fixed(self.b.data.shape[-1])


def fixed(size: Size) -> int:
    """A size that a plan must know beforehand."""
    if isinstance(size, Arg):
        raise TypeError(f"a GEMM cannot take {size} at launch")
    return size


def batches(x: View) -> int:
    return fixed(x.shape[0]) if len(x.shape) == 3 else 1
