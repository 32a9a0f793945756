"""The packing of FP32 scales into UE8M0 words: one kernel for every layout."""

from __future__ import annotations

from deep_gemm.configs.params import GROUP_LAYOUT
from deep_gemm.jit.layout import INT32, INT64, POINTER, Struct
from deep_gemm.jit.spec import KernelSpec

TILE_ROWS = 128
TILE_WORDS = 8  # A warp for each.

SPEC = KernelSpec(
    name="pack_fp32_into_ue8m0",
    headers=("deep_gemm/quantize/pack_scales.cuh",),
    template="quantize::PackScales",
    config=(("kTileRows", TILE_ROWS), ("kTileWords", TILE_WORDS)),
    params=Struct.of(
        scales=POINTER,
        batch_stride=INT64,
        row_stride=INT64,
        block_stride=INT64,
        packed=POINTER,
        pitch=INT64,
        rows=INT32,
        blocks=INT32,
        words=INT32,
        block_k=INT32,
        layout=GROUP_LAYOUT,
    ),
    threads=32 * TILE_WORDS,
)


def all_specs() -> list[KernelSpec]:
    return [SPEC]
