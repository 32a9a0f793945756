"""Which tiles a CTA computes: the plug-ins of `schedulers/`."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from deep_gemm.configs import group_maps
from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.gemm import Choices, Gemm, KGroups, Routes, RowGroups, batches
from deep_gemm.configs.launch import Arg, Launch, Scratch, Step, Values, under
from deep_gemm.configs.params import GROUP_LAYOUT, SCALES, scales_values
from deep_gemm.configs.plugin import Plugin
from deep_gemm.jit.layout import INT32, INT64, POINTER, Struct
from deep_gemm.jit.spec import KernelSpec

if TYPE_CHECKING:
    from deep_gemm.configs.kernel import GemmConfig
    from deep_gemm.configs.tactic import Tactic

ZERO_COUNTER = KernelSpec(
    name="zero_counter",
    headers=("deep_gemm/schedulers/zero_counter.cuh",),
    template="ZeroCounter",
    config=(),
    params=Struct.of(counter=POINTER),
    threads=32,
)
_COUNTER = Arg("tile_counter")

CHOICES = Struct.of(
    ids=POINTER,
    expert_map=POINTER,
    first_expert=INT64,
    weights=SCALES,
    **dict.fromkeys(("id_bytes", "map_size", "experts", "tokens", "top_k"), INT32),
)


def choices_values(choices: Choices) -> Values:
    ids, table = choices.ids, choices.expert_map
    return {
        **({"expert_map": table.address, "map_size": table.shape[0]} if table else {}),
        **under("weights", scales_values(choices.weights)),
        "ids": ids.address,
        "id_bytes": ids.itemsize,
        "first_expert": choices.first_expert,
        "experts": choices.experts,
        "tokens": ids.shape[0],
        "top_k": ids.shape[1],
    }


class Scheduler(Plugin):
    name: ClassVar[str]
    reads_layout: ClassVar[bool] = True

    def grid(self, gemm: Gemm, tactic: Tactic) -> tuple[int, ...]:
        return (tactic.ctas,)

    def steps_before(self, gemm: Gemm, tactic: Tactic) -> list[Step]:
        """Those that prepare what it reads."""
        return []

    def values(self, gemm: Gemm, tactic: Tactic) -> Values:
        return {"raster_group": ceil_div(tactic.raster_rows, tactic.config.rows * tactic.cluster.m)}


class Dense(Scheduler):
    name, header, template = "dense", "schedulers/dense.cuh", "DenseScheduler"
    params = Struct.of(batches=INT32, raster_group=INT32)
    reads_layout = False

    def grid(self, gemm: Gemm, tactic: Tactic) -> tuple[int, ...]:
        if not tactic.config.one_tile:
            return super().grid(gemm, tactic)
        across, matrices = ceil_div(gemm.n, tactic.config.columns) * tactic.cluster.k, batches(gemm.output.d)
        return across, tactic.ctas // (across * matrices), matrices

    def values(self, gemm: Gemm, tactic: Tactic) -> Values:
        return {**super().values(gemm, tactic), "batches": batches(gemm.output.d)}


class MGrouped(Scheduler):
    name, header, template = "m_grouped", "schedulers/m_grouped.cuh", "MGroupedScheduler"
    params = Struct.of(
        layout=GROUP_LAYOUT,
        tails=Struct.of(period=INT32, most_rows=INT32, takes_them=INT32),
        claimed=POINTER,
        zero_padding=INT32,
        raster_group=INT32,
        even_waves=INT32,
    )

    def steps_before(self, gemm: Gemm, tactic: Tactic) -> list[Step]:
        assert isinstance(gemm.groups, RowGroups)
        if not tactic.claims_tiles or gemm.groups.claimed:
            return []
        return [Scratch(_COUNTER.name, 4), Launch(ZERO_COUNTER, {"counter": _COUNTER}, (1,))]

    def values(self, gemm: Gemm, tactic: Tactic) -> Values:
        assert isinstance(gemm.groups, RowGroups)
        layout = under("layout", gemm.groups.layout._asdict())
        assert tactic.cluster.size == 1 or not tactic.claims_tiles
        claimed = {"claimed": gemm.groups.claimed or _COUNTER} if tactic.claims_tiles else {}
        return {
            **super().values(gemm, tactic),
            **layout,
            **claimed,
            **under("tails", gemm.groups.tails._asdict()),
            "zero_padding": gemm.groups.zero_padding,
            "even_waves": tactic.even_waves,
        }


class KGrouped(Scheduler):
    name, header, template = "k_grouped", "schedulers/k_grouped.cuh", "KGroupedScheduler"
    params = Struct.of(layout=GROUP_LAYOUT, block_k=INT32, raster_group=INT32, size_multiple=INT32)

    def steps_before(self, gemm: Gemm, tactic: Tactic) -> list[Step]:
        groups = gemm.groups
        assert isinstance(groups, KGroups)
        if not groups.maps:
            return []
        return [group_maps.launch(gemm, groups.layout, groups.maps, tactic.config.loader.maps(gemm, tactic))]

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


class Routed(Scheduler):
    """A matrix of results for each expert that a few tokens chose."""

    name, header, template = "routed", "schedulers/routed.cuh", "RoutedScheduler"
    params = Struct.of(choices=CHOICES)
    along_k: ClassVar[bool] = False
    max_slots: ClassVar[int] = 256

    def arguments(self, config: GemmConfig) -> tuple[str, ...]:
        return (str(self.along_k).lower(),)

    def shared_bytes(self, config: GemmConfig, stages: int) -> int:
        return 128 + 6 * self.max_slots

    def values(self, gemm: Gemm, tactic: Tactic) -> Values:
        assert isinstance(gemm.groups, Routes)
        return under("choices", choices_values(gemm.groups.choices))


class RoutedAlongK(Routed):
    """The sum over those experts."""

    along_k = True


DENSE, M_GROUPED, K_GROUPED, ROUTED, ROUTED_ALONG_K = Dense(), MGrouped(), KGrouped(), Routed(), RoutedAlongK()
