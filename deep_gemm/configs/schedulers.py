"""Which tiles a CTA computes: the plug-ins of `schedulers/`."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.gemm import Gemm, KGroups, RowGroups, batches
from deep_gemm.configs.launch import Values, under
from deep_gemm.configs.params import GROUP_LAYOUT
from deep_gemm.configs.plugin import Plugin
from deep_gemm.jit.layout import INT32, Struct

if TYPE_CHECKING:
    from deep_gemm.configs.tactic import Tactic


class Scheduler(Plugin):
    name: ClassVar[str]
    reads_layout: ClassVar[bool] = True

    def values(self, gemm: Gemm, tactic: Tactic) -> Values:
        return {"raster_group": ceil_div(tactic.raster_rows, tactic.config.rows * tactic.cluster.m)}


class Dense(Scheduler):
    name, header, template = "dense", "schedulers/dense.cuh", "DenseScheduler"
    params = Struct.of(batches=INT32, raster_group=INT32)
    reads_layout = False

    def values(self, gemm: Gemm, tactic: Tactic) -> Values:
        return {**super().values(gemm, tactic), "batches": batches(gemm.output.d)}


class MGrouped(Scheduler):
    name, header, template = "m_grouped", "schedulers/m_grouped.cuh", "MGroupedScheduler"
    params = Struct.of(layout=GROUP_LAYOUT, zero_padding=INT32, raster_group=INT32)

    def values(self, gemm: Gemm, tactic: Tactic) -> Values:
        assert isinstance(gemm.groups, RowGroups)
        layout = under("layout", gemm.groups.layout._asdict())
        return {**super().values(gemm, tactic), **layout, "zero_padding": gemm.groups.zero_padding}


class KGrouped(Scheduler):
    name, header, template = "k_grouped", "schedulers/k_grouped.cuh", "KGroupedScheduler"
    params = Struct.of(layout=GROUP_LAYOUT, block_k=INT32, raster_group=INT32, size_multiple=INT32)

    def values(self, gemm: Gemm, tactic: Tactic) -> Values:
        assert isinstance(gemm.groups, KGroups)
        # A K-major group that has a map of its own has its size for a row pitch, which TMA needs aligned.
        own_pitch = gemm.groups.maps is not None and not gemm.a.format.transposed
        return {
            **super().values(gemm, tactic),
            **under("layout", gemm.groups.layout._asdict()),
            "block_k": gemm.groups.block_k,
            "size_multiple": 16 if own_pitch else 1,
        }


DENSE, M_GROUPED, K_GROUPED = Dense(), MGrouped(), KGrouped()
