"""The packing of FP32 scales into UE8M0 words: one kernel for every layout."""

from __future__ import annotations

from deep_gemm.configs.launch import Launch, Values, View, count_blocks, product, under
from deep_gemm.configs.params import GROUP_LAYOUT, GroupLayout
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


def launch(scales: View, packed: View, block_k: int, layout: GroupLayout | None) -> Launch:
    """`scales` is [batch?, rows, blocks] and `packed` [batch?, rows, words]. `block_k` is 0 unless groups divide K."""
    *batch, rows, words = packed.shape
    values: Values = {
        "scales": scales.address,
        "batch_stride": scales.strides[0] if batch else 0,
        "row_stride": scales.strides[-2],
        "block_stride": scales.strides[-1],
        "packed": packed.address,
        "pitch": packed.strides[-1],
        "rows": rows,
        "blocks": scales.shape[-1],
        "words": words,
        "block_k": block_k,
        **under("layout", layout._asdict() if layout else {}),
    }
    return Launch(SPEC, values, (product(*batch, count_blocks(rows, TILE_ROWS), count_blocks(words, TILE_WORDS)),))


def all_specs() -> list[KernelSpec]:
    return [SPEC]
