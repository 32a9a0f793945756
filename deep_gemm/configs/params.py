"""Constants of the hardware, and the parameter structs that several kernels share."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from deep_gemm.configs.launch import Arg, Size, Values, View, times
from deep_gemm.jit.layout import INT32, INT64, POINTER, Enum, Struct

BLOCK = 128  # Values of K that share a scale, and rows of `b` that do.
WGMMA_M = 64
WARP_ROWS = 16
SHARED_BYTES = 232448  # The most that one CTA may have.
HALF_SHARED_BYTES = 115712  # The most that lets a second CTA sit beside it.
THIRD_SHARED_BYTES = 76800
MAX_STAGES = 16
MAX_CLUSTER = 8  # The largest portable one.


class Dtype(IntEnum):
    """Members have torch's names."""

    BFLOAT16 = 0
    FLOAT16 = 1
    FLOAT32 = 2
    FLOAT8_E8M0FNU = 3


class LayoutKind(IntEnum):
    ROW_IDS = 0
    ENDS = 1
    COUNTS = 2
    SIZES = 3


class GroupLayout(NamedTuple):
    """A tensor on the GPU that divides a dimension into groups: see `schedulers/extents.cuh`."""

    values: Arg
    kind: LayoutKind
    groups: Size
    limit: Size  # The length of that dimension.
    alignment: Size


GROUP_LAYOUT = Struct.of(values=POINTER, kind=Enum(LayoutKind), groups=INT32, limit=INT32, alignment=INT32)
SCALES = Struct.of(data=POINTER, row_bytes=INT64, block_bytes=INT64, batch_bytes=INT64, dtype=Enum(Dtype))
MATRIX = Struct.of(data=POINTER, row_bytes=INT64, batch_bytes=INT64, dtype=Enum(Dtype))


def byte_strides(x: View) -> tuple[Size, Size, Size]:
    """Those of batch, rows and columns. A lone matrix is a batch of one."""
    batch, row, column = (times(stride, x.itemsize) for stride in (0, *x.strides)[-3:])
    return batch, row, column


def scales_values(x: View | None) -> Values:
    if x is None:
        return {}
    batch, row, block = byte_strides(x)
    dtype = Dtype[x.dtype.upper()]
    return {"data": x.address, "row_bytes": row, "block_bytes": block, "batch_bytes": batch, "dtype": dtype}


def matrix_values(x: View | None) -> Values:
    if x is None:
        return {}
    batch, row, _ = byte_strides(x)
    dtype = {"dtype": Dtype[x.dtype.upper()]} if x.itemsize > 1 else {}  # An epilogue that writes FP8 knows so.
    return {"data": x.address, "row_bytes": row, "batch_bytes": batch, **dtype}


def bias_values(x: View | None) -> Values:
    """Each matrix of `b` has a matrix of one row."""
    return matrix_values(x and x._replace(strides=(*x.strides[:-1], 0, 1)))


def sms_for_clusters(sms: int, size: int, ctas_per_sm: int = 1) -> int:
    """The SMs that clusters of this size can fill. Each stays within a GPC of 16 or 18, so some may be left over."""
    return sms if size <= 2 else sms * (16 * ctas_per_sm // size * size) // (17 * ctas_per_sm)


def cluster_sum_bytes(tile_elements: int) -> int:
    """The size of `ClusterSum::Shared`."""
    return 4 * tile_elements + (MAX_CLUSTER - 1) * 512 + 16
