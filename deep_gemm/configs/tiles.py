"""What the casts and the repacking kernels share: a mirror of `quantize/tiles.cuh` and `quantize/patch.cuh`."""

from __future__ import annotations

from deep_gemm.jit.layout import INT32, INT64, POINTER, Struct

TILE_SIZE = 128
_PATCH_ROWS = 8
_PATCH_ROW_BYTES = 16

SOURCE = Struct.of(address=POINTER, row_stride=INT64, column_stride=INT64, rows=INT64, columns=INT64)
DESTINATION = Struct.of(address=POINTER, pitch=INT64)
TILE_COUNTS = Struct.of(down=INT32, across=INT32)


def patches_across(element_bytes: int) -> int:
    return TILE_SIZE * element_bytes // _PATCH_ROW_BYTES


def tile_threads(element_bytes: int) -> int:
    return TILE_SIZE // _PATCH_ROWS * patches_across(element_bytes)
