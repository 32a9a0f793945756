"""What fills the stages: the plug-ins of `loaders/`."""

from __future__ import annotations

from math import gcd
from typing import TYPE_CHECKING, ClassVar

from deep_gemm.configs.arithmetic import align
from deep_gemm.configs.gemm import Gemm, KGroups, Operand, RowGroups, batches
from deep_gemm.configs.launch import Size, TensorMap, Values, times, under
from deep_gemm.configs.params import SCALES, WGMMA_M, byte_strides, scales_values
from deep_gemm.configs.plugin import Plugin
from deep_gemm.jit.layout import INT32, INT64, POINTER, TENSOR_MAP, Struct

if TYPE_CHECKING:
    from deep_gemm.configs.kernel import GemmConfig
    from deep_gemm.configs.tactic import Tactic

GATE_RUN = 8  # See `kGateRun`.


class Tma(Plugin):
    header, template = "loaders/tma.cuh", "TmaLoader"
    params = Struct.of(
        **dict.fromkeys(("a", "b", "tail"), TENSOR_MAP),
        l2_prefetch=Struct.of(b=POINTER, row_stride=INT64, batch_stride=INT64, row_bytes=INT32, bytes=INT32),
        group_maps=POINTER,
        **dict.fromkeys(("box_rows", "box_columns", "tail_box_rows", "stream_b"), INT32),
    )

    def stage_bytes(self, config: GemmConfig) -> int:
        a, b = config.formats
        return config.stage_blocks * (config.rows * a.row_bytes + config.columns * b.row_bytes)

    def values(self, gemm: Gemm, tactic: Tactic) -> Values:
        b, (batch_stride, row_stride, _) = gemm.b, byte_strides(gemm.b.data)
        maps = gemm.groups.maps if isinstance(gemm.groups, KGroups) else None
        return {
            **self.maps(gemm, tactic),
            **({"tail": _tensor_map(gemm.a, tactic.tail_box_rows, 256)} if tactic.tail_box_rows else {}),
            "l2_prefetch.b": b.data.address,
            "l2_prefetch.row_stride": row_stride,
            "l2_prefetch.batch_stride": batch_stride,
            "l2_prefetch.row_bytes": gemm.k * b.data.itemsize,
            "l2_prefetch.bytes": tactic.prefetched_blocks * b.format.row_bytes,
            **({"group_maps": maps} if maps else {}),
            "box_rows": tactic.box_rows,
            "box_columns": tactic.box_columns,
            "tail_box_rows": tactic.tail_box_rows,
            "stream_b": tactic.stream_b,
        }

    def maps(self, gemm: Gemm, tactic: Tactic) -> Values:
        # Fetching 128 bytes at a time is faster on cold weights, but gains the finer recipes nothing.
        b = _tensor_map(gemm.b, tactic.box_columns, 128 if gemm.b.format.block_rows in (0, 128) else 256)
        maps = {"b": _gates_beside_ups(b, gemm.n) if tactic.config.epilogue.gated else b}
        return (
            maps if tactic.config.scale_loader.loads_rows else {**maps, "a": _tensor_map(gemm.a, tactic.box_rows, 256)}
        )


def _tensor_map(x: Operand, box_rows: int, l2_promotion: int) -> TensorMap:
    """It counts bytes along its first dimension, whatever the dtype."""
    (rows, k), (batch, row, column), width = x.data.shape[-2:], byte_strides(x.data), x.format.row_bytes
    inner, outer, pitch = (rows, k, column) if x.format.transposed else (k, rows, row)
    sizes = times(inner, x.data.itemsize), outer, batches(x.data)
    box = width, WGMMA_M if x.format.transposed else box_rows, 1
    return TensorMap("uint8", x.data.address, sizes, (pitch, batch or pitch), box, width, l2_promotion)


def _gates_beside_ups(plain: TensorMap, n: int) -> TensorMap:
    """Reads a run of rows from each half of the matrix in turn."""
    (k, _, matrices), (row, batch), (width, box_rows, _) = plain.sizes, plain.strides, plain.box
    return plain._replace(
        sizes=(k, GATE_RUN, 2, n // (2 * GATE_RUN), matrices),
        strides=(row, times(row, n // 2), times(row, GATE_RUN), batch),
        box=(width, GATE_RUN, 2, box_rows // (2 * GATE_RUN), 1),
    )


class ScaleLoader(Plugin):
    """On its own, that of formats with no scales."""

    header = "loaders/scale_loader.cuh"
    warps: ClassVar[int] = 0
    loads_rows: ClassVar[bool] = False  # Whether it brings `a` too.
    suffix: ClassVar[str] = ""

    def cpp(self, config: GemmConfig) -> str:
        return super().cpp(config) if config.formats.scaled else "NoScales"

    def values(self, gemm: Gemm, tactic: Tactic) -> Values:
        return {**under("a", scales_values(gemm.a.scales)), **under("b", scales_values(gemm.b.scales))}


class ResidentScales(ScaleLoader):
    header, template = "loaders/resident_scales.cuh", "ResidentScales"
    params = Struct.of(a=SCALES, b=SCALES)


class StagedScales(ScaleLoader):
    header, template = "loaders/scales.cuh", "StagedScales"
    params = Struct.of(a=SCALES, b=SCALES)
    warps = 1

    def shared_bytes(self, config: GemmConfig, stages: int) -> int:
        return 4 * (config.rows + 4 + align(scale_groups(config), 4)) * config.stage_blocks * stages


class Gather(StagedScales):
    header, template = "loaders/gather.cuh", "GatherLoader"
    params = Struct.of(a=SCALES, b=SCALES, data=POINTER, batch_bytes=INT64, sources=POINTER, row_bytes=INT32, k=INT32)
    loads_rows, suffix = True, "_gather"

    def values(self, gemm: Gemm, tactic: Tactic) -> Values:
        assert isinstance(gemm.groups, RowGroups)
        batch_bytes, row_bytes, _ = byte_strides(gemm.a.data)
        rows: dict[str, Size] = {"data": gemm.a.data.address, "batch_bytes": batch_bytes, "row_bytes": row_bytes}
        sources = {"sources": gemm.groups.sources} if gemm.groups.sources else {}
        return {**super().values(gemm, tactic), **rows, **sources, "k": gemm.k}


def scale_groups(config: GemmConfig) -> int:
    """`BlockScales::kGroups`."""
    period = config.columns if config.swap_ab else config.step_columns
    return 2 if config.epilogue.gated else config.columns // gcd(period, config.formats.b.block_rows)


TMA, NO_SCALES, RESIDENT_SCALES, STAGED_SCALES, GATHER = (
    Tma(),
    ScaleLoader(),
    ResidentScales(),
    StagedScales(),
    Gather(),
)
