"""The cast to block-scaled FP8: one kernel for each input type."""

from __future__ import annotations

from deep_gemm.configs.tiles import DESTINATION, SOURCE, TILE_COUNTS, TILE_SIZE, patches_across, tile_threads
from deep_gemm.jit.layout import INT32, INT64, POINTER, Struct
from deep_gemm.jit.spec import KernelSpec

# A block is made of whole patches, and a tile of whole blocks.
BLOCK_LENGTHS = (8, 16, 32, 64, 128)

_SCALES = Struct.of(
    address=POINTER,
    line_stride=INT64,
    segment_stride=INT64,
    along_rows=INT32,
    length_log2=INT32,
    width_log2=INT32,
    power_of_two=INT32,
    packed=INT32,
)
_OUTPUT = Struct.of(data=DESTINATION, scales=_SCALES)
_PARAMS = Struct.of(source=SOURCE, tile_counts=TILE_COUNTS, straight=_OUTPUT, transposed=_OUTPUT)
_ELEMENT_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4}


def spec(element: str) -> KernelSpec:
    """`element` is "bf16", "fp16" or "fp32"."""
    element_bytes = _ELEMENT_BYTES[element]
    return KernelSpec(
        name=f"cast_{element}_to_fp8",
        headers=("deep_gemm/quantize/cast.cuh",),
        template="quantize::Cast",
        config=(("Words", f"quantize::{element.capitalize()}Words"),),
        params=_PARAMS,
        threads=tile_threads(element_bytes),
        shared_bytes=TILE_SIZE * TILE_SIZE + patches_across(element_bytes) * (TILE_SIZE + 4) * 4,
    )


def all_specs() -> list[KernelSpec]:
    return [spec(element) for element in _ELEMENT_BYTES]
