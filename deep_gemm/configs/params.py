"""The parameter structs that the GEMM kernels share, field for field as in the headers."""

from __future__ import annotations

from enum import IntEnum

from deep_gemm.jit.layout import FLOAT32, INT32, INT64, POINTER, TENSOR_MAP, Struct

BLOCK = 128  # Values of K that share a scale, and rows of `b` that do.
SLAB_ROWS = 64  # Rows of one MMA.
WARP_ROWS = 16
SHARED_BYTES = 232448  # The most that one CTA may have.
HALF_SHARED_BYTES = 115712  # The most that lets a second CTA sit beside it.
THIRD_SHARED_BYTES = 76800
MAX_STAGES = 16
MAX_PARTS = 8  # Of K: the largest portable cluster.


class LayoutKind(IntEnum):
    """`GroupLayout::Kind`."""

    ROW_IDS = 0
    ENDS = 1
    COUNTS = 2
    SIZES = 3


class Route(IntEnum):
    """`Output::Route`."""

    BY_THREADS = 0
    TMA_STORE = 1
    TMA_ADD = 2


_SCALES = Struct.of(data=POINTER, row_stride=INT64, block_stride=INT64, batch_stride=INT64)
_MATRIX = Struct.of(data=POINTER, row_bytes=INT64, batch_bytes=INT64, dtype=INT32)

OPERANDS = Struct.of(
    a=TENSOR_MAP,
    b=TENSOR_MAP,
    scale_a=_SCALES,
    scale_b=_SCALES,
    head_start=Struct.of(b=POINTER, row_stride=INT64, batch_stride=INT64, row_bytes=INT32, bytes=INT32),
    m=INT32,
    n=INT32,
    k_blocks=INT32,
    stages=INT32,
    stream_b=INT32,
)
OUTPUT = Struct.of(
    map=TENSOR_MAP,
    d=_MATRIX,
    c=_MATRIX,
    bias=_MATRIX,
    scale_d=_SCALES,
    signal=POINTER,
    signals_per_batch=INT32,
    columns=INT32,
    alpha=FLOAT32,
    route=INT32,
    has_map=INT32,
    heads=Struct.of(width=INT32, right=INT32, gap=INT32),
)
TEAMWORK = Struct.of(along_m=INT32, along_n=INT32, along_k=INT32)
GROUP_LAYOUT = Struct.of(values=POINTER, kind=INT32, groups=INT32, limit=INT32, alignment=INT32)


def cluster_sum_bytes(tile_elements: int) -> int:
    """The size of `ClusterSum::Shared`."""
    return 4 * tile_elements + (MAX_PARTS - 1) * 512 + 16
