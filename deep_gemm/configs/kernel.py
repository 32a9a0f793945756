"""A GEMM kernel as a value: a tile, the operands' formats, and a plug-in for each role."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from deep_gemm.configs import epilogues, loaders, params, schedulers
from deep_gemm.configs.arithmetic import align, ceil_div
from deep_gemm.configs.formats import FP8, Formats
from deep_gemm.configs.plugin import Plugin
from deep_gemm.jit.layout import INT32, Struct
from deep_gemm.jit.spec import KernelSpec

_GEOMETRY = Struct.of(
    **dict.fromkeys(("m", "n", "k_blocks", "stages"), INT32),
    cluster=Struct.of(m=INT32, n=INT32, k=INT32),
    starts_early=INT32,
)
_STANDARD, _SWAP_AB = ("gemm.cuh", "Gemm"), ("gemm_swap_ab.cuh", "SwapAbGemm")
_ONE_TILE = "gemm_one_tile.cuh", "OneTileGemm"
_SINK_BYTES = 16
_TILE_QUEUE_BYTES = 48 * loaders.TILE_QUEUE_DEPTH


@dataclass(frozen=True)
class GemmConfig(ABC):
    """What is compiled in. Sizes, strides, the number of stages and the cluster's shape come at launch."""

    rows: int
    columns: int
    formats: Formats = FP8
    epilogue: epilogues.Epilogue = epilogues.STAGED_16
    scheduler: schedulers.Scheduler = schedulers.DENSE
    row_loader: loaders.ScaleLoader | None = None  # Brings `a` and all scales, in place of the usual loaders.
    name: str = ""
    k_segments: int = 1  # See `Problem.k_segments`.

    swap_ab: ClassVar[bool]

    @property
    @abstractmethod
    def one_tile(self) -> bool:
        """Whether it runs `gemm_one_tile.cuh`, and not a persistent kernel."""

    @property
    @abstractmethod
    def warpgroups(self) -> int:
        """Those that multiply."""

    @property
    @abstractmethod
    def step_columns(self) -> int:
        """The columns of one wgmma's result."""

    @property
    @abstractmethod
    def stage_blocks(self) -> int:
        """Blocks of K in a stage."""

    @property
    @abstractmethod
    def max_stages(self) -> int: ...

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    @abstractmethod
    def constants(self) -> dict[str, int | str]:
        """The members of `Config` that this template alone has, its `Shape` among them."""

    @property
    @abstractmethod
    def scale_loader(self) -> loaders.ScaleLoader: ...

    @property
    @abstractmethod
    def main_loop(self) -> Plugin: ...

    @property
    def loader(self) -> loaders.Tma:
        return loaders.TMA

    @property
    def expander(self) -> loaders.Expander:
        return loaders.MXFP4_EXPANDER if self.formats.packed and not self.swap_ab else loaders.NO_EXPANDER

    @property
    def is_paired(self) -> bool:
        """Whether it must run in pairs along N, since a tile has only half of a block of the output's scales."""
        return self.epilogue == epilogues.GATED and self.columns < 2 * params.BLOCK

    @cached_property
    def stage_bytes(self) -> int:
        return self.loader.stage_bytes(self)

    @cached_property
    def fixed_bytes(self) -> int:
        """The size of `SharedStorage`, which the stages follow."""
        return self.storage_bytes(self.max_stages)

    @property
    def handover_bytes(self) -> int:
        """See `SharedStorage::handover`."""
        return 0

    @property
    def stages_that_fit(self) -> int:
        stages = range(params.MAX_STAGES, 1, -1)
        return next(s for s in stages if self.storage_bytes(s) + s * self.stage_bytes <= params.SHARED_BYTES)

    def storage_bytes(self, stages: int) -> int:
        queue = 0 if self.one_tile else _TILE_QUEUE_BYTES
        owned = [
            plugin.shared_bytes(self, stages)
            for plugin in (self.epilogue, self.scale_loader, self.scheduler, self.expander)
        ]
        parts = *owned, self.handover_bytes, _SINK_BYTES, 16 * stages, queue
        end = 0
        for size in parts:  # An empty struct takes a byte, and the others start at a multiple of 16.
            end = align(end, 16) + size if size else end + 1
        return align(end, 1024)

    def blocks_per_split(self, k_blocks: int, splits: int) -> int:
        """The most blocks of K that one CTA multiplies."""
        unit = self.stage_blocks if self.formats.scaled else 2
        return ceil_div(ceil_div(k_blocks, unit), splits) * unit

    def resident_bytes(self, k_blocks: int, splits: int) -> int:
        """The scales that follow the stages."""
        if self.scale_loader != loaders.RESIDENT_SCALES:
            return 0
        return 4 * (self.rows + 2) * self.blocks_per_split(k_blocks, splits)

    @cached_property
    def spec(self) -> KernelSpec:
        plugins = {
            "Scheduler": self.scheduler,
            "Loader": self.loader,
            "ScaleLoader": self.scale_loader,
            "Expander": self.expander,
            "MainLoop": self.main_loop,
            "Epilogue": self.epilogue,
        }
        header, template = _ONE_TILE if self.one_tile else _SWAP_AB if self.swap_ab else _STANDARD
        headers = [header, *(part.header for part in plugins.values())]
        headers += ["mainloops/mxfp4_weights.cuh"] * (self.formats.packed and self.swap_ab)
        tile = "_swap_ab" if self.swap_ab else "_one_tile" * self.one_tile
        kind = f"{self.scheduler.name}{tile}{self.formats.suffix}{self.scale_loader.suffix}"
        kind += "_segmented" * (self.k_segments > 1)
        return KernelSpec(
            name=self.name or f"{self.formats.a.name}_gemm_{kind}_{self.rows}x{self.columns}_{self.epilogue.name}",
            headers=tuple(dict.fromkeys(f"deep_gemm/{header}" for header in headers)),
            template=template,
            config=(
                ("FormatA", self.formats.a.cpp),
                ("FormatB", self.formats.b.cpp),
                ("kOneTile", self.one_tile),
                ("kMaxStages", self.max_stages),
                *self.constants.items(),
                *((role, plugin.cpp(self)) for role, plugin in plugins.items()),
            ),
            params=Struct.of(
                loader=self.loader.params,
                epilogue=self.epilogue.params,
                geometry=_GEOMETRY,
                scheduler=self.scheduler.params,
                scales=self.scale_loader.params,
            ),
            threads=self.threads,
            shared_bytes=self.fixed_bytes,
        )
