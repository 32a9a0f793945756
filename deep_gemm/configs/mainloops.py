"""How a math warpgroup walks a tile's K: the plug-ins of `mainloops/`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from deep_gemm.configs.plugin import Plugin

if TYPE_CHECKING:
    from deep_gemm.configs.kernel import GemmConfig


@dataclass(frozen=True)
class Promoting(Plugin):
    """FP8, with one partial product."""

    header, template = "mainloops/promoting.cuh", "PromotingLoop"

    unroll: int  # Blocks of K in a turn of the loop. Long turns stall less, but their code takes time to fetch.
    held_columns: int  # If each column has a scale: how many of them stay in registers during the wgmma.

    def arguments(self, config: GemmConfig) -> tuple[int, ...]:
        return self.unroll, self.held_columns


class Overlapped(Promoting):
    """FP8, with two partial products: one is promoted under the next wgmma, but each stage is kept for longer."""

    header, template = "mainloops/overlapped.cuh", "OverlappedLoop"


class Bf16Loop(Plugin):
    header, template = "mainloops/bf16.cuh", "Bf16Loop"

    def arguments(self, config: GemmConfig) -> tuple[int, ...]:
        return (config.k_segments,)


@dataclass(frozen=True)
class OneTileLoop(Plugin):
    header, template = "mainloops/one_tile.cuh", "OneTileLoop"

    partials: int  # Products that the registers hold.

    def arguments(self, config: GemmConfig) -> tuple[int, ...]:
        return (self.partials,)


class SwapAbLoop(Plugin):
    header, template = "mainloops/swap_ab.cuh", "SwapAbLoop"

    def arguments(self, config: GemmConfig) -> tuple[str, ...]:
        return ("Mxfp4Weights<Config>" if config.formats.packed else "SharedWeights<Config>",)
