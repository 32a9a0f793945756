"""A kernel together with the choices that are made at launch."""

from __future__ import annotations

from typing import NamedTuple

from deep_gemm.kernels.thin import ThinConfig
from deep_gemm.kernels.wide import WideConfig


class Tactic(NamedTuple):
    config: WideConfig | ThinConfig
    grid: tuple[int, int]
    stages: int
    shared_bytes: int
    along_m: int = 1  # See `Teamwork` in `gemm/operands.cuh`.
    along_n: int = 1
    along_k: int = 1
    box_rows: int = 0  # Rows of `a` in one load.
    band_rows: int = 2048  # Tiles are taken down a band of this many rows, then across.
    prefetch_blocks: int = 0
    stream_b: bool = False
    late: int = 0

    @property
    def cluster(self) -> int:
        return self.along_m * self.along_n * self.along_k

    def __str__(self) -> str:
        return (
            f"{self.config.spec.name}, grid {self.grid[0]}x{self.grid[1]}, {self.stages} stages, "
            f"cluster {self.along_m}x{self.along_n}x{self.along_k} (M, N, K)"
        )
