"""The cast to block-scaled FP8: one kernel for each input type."""

from __future__ import annotations

from dataclasses import dataclass

from deep_gemm.jit.layout import INT32, INT64, POINTER, Struct
from deep_gemm.jit.spec import KernelSpec
from deep_gemm.kernels.tiles import DESTINATION, SOURCE, TILE_COUNTS, TILE_SIZE, patches_across, tile_threads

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


@dataclass(frozen=True)
class QuantizeConfig:
    element: str  # "bf16", "fp16" or "fp32".
    threads_per_sm: int = 1024  # Sets the register budget.
    band_tiles: int = 1

    def spec(self) -> KernelSpec:
        element_bytes = _ELEMENT_BYTES[self.element]
        threads = tile_threads(element_bytes)
        return KernelSpec(
            name=f"cast_{self.element}_to_fp8",
            headers=("deep_gemm/layout/quantize.cuh",),
            template="layout::Quantize",
            config=(
                ("Words", f"layout::{self.element.capitalize()}Words"),
                ("kMinBlocks", self.threads_per_sm // threads),
                ("kBandTiles", self.band_tiles),
            ),
            params=_PARAMS,
            threads=threads,
            shared_bytes=TILE_SIZE * TILE_SIZE + patches_across(element_bytes) * (TILE_SIZE + 4) * 4,
        )


def all_specs() -> list[KernelSpec]:
    return [QuantizeConfig(element).spec() for element in _ELEMENT_BYTES]
