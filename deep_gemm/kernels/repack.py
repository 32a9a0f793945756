"""The copy of an FP8 operand into a layout that TMA can read: one kernel for every source."""

from __future__ import annotations

from dataclasses import dataclass

from deep_gemm.jit.layout import INT32, INT64, Struct
from deep_gemm.jit.spec import KernelSpec
from deep_gemm.kernels.params import GROUP_LAYOUT
from deep_gemm.kernels.tiles import DESTINATION, SOURCE, TILE_COUNTS, TILE_SIZE, tile_threads

_PARAMS = Struct.of(
    source=SOURCE,
    batch_stride=INT64,
    groups=Struct.of(layout=GROUP_LAYOUT, block_k=INT32),
    destination=DESTINATION,
    tile_counts=TILE_COUNTS,
)


@dataclass(frozen=True)
class RepackConfig:
    threads_per_sm: int = 1024  # Sets the register budget.
    band_tiles: int = 1

    def spec(self) -> KernelSpec:
        threads = tile_threads(element_bytes=1)
        return KernelSpec(
            name="repack_fp8",
            headers=("deep_gemm/layout/repack.cuh",),
            template="layout::Repack",
            config=(("kMinBlocks", self.threads_per_sm // threads), ("kBandTiles", self.band_tiles)),
            params=_PARAMS,
            threads=threads,
            shared_bytes=TILE_SIZE * TILE_SIZE,
        )


def all_specs() -> list[KernelSpec]:
    return [RepackConfig().spec()]
