"""The copy of an FP8 operand into a layout that TMA can read: one kernel for every source."""

from __future__ import annotations

from deep_gemm.configs.params import GROUP_LAYOUT
from deep_gemm.configs.tiles import DESTINATION, SOURCE, TILE_COUNTS, TILE_SIZE, tile_threads
from deep_gemm.jit.layout import INT32, INT64, Struct
from deep_gemm.jit.spec import KernelSpec

_PARAMS = Struct.of(
    source=SOURCE,
    batch_stride=INT64,
    groups=Struct.of(layout=GROUP_LAYOUT, block_k=INT32),
    destination=DESTINATION,
    tile_counts=TILE_COUNTS,
)
SPEC = KernelSpec(
    name="repack_fp8",
    headers=("deep_gemm/quantize/repack.cuh",),
    template="quantize::Repack",
    config=(),
    params=_PARAMS,
    threads=tile_threads(element_bytes=1),
    shared_bytes=TILE_SIZE * TILE_SIZE,
)


def all_specs() -> list[KernelSpec]:
    return [SPEC]
