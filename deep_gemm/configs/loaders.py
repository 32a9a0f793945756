"""What fills the stages: the plug-ins of `loaders/`."""

from __future__ import annotations

from math import gcd
from typing import TYPE_CHECKING, ClassVar

from deep_gemm.configs import schedulers
from deep_gemm.configs.arithmetic import align, ceil_div
from deep_gemm.configs.formats import Mxfp4
from deep_gemm.configs.gemm import Gemm, KGroups, Operand, Routes, RowGroups, batches
from deep_gemm.configs.launch import Size, TensorMap, Values, times, under
from deep_gemm.configs.params import (
    BLOCK,
    MATRIX,
    SCALES,
    WGMMA_M,
    bias_values,
    byte_strides,
    matrix_values,
    scales_values,
)
from deep_gemm.configs.plugin import Plugin
from deep_gemm.jit.layout import INT32, INT64, POINTER, TENSOR_MAP, Struct

if TYPE_CHECKING:
    from deep_gemm.configs.kernel import GemmConfig
    from deep_gemm.configs.tactic import Tactic

GATE_RUN = 8  # See `kGateRun`.
TILE_QUEUE_DEPTH = 8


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
        b_bytes = a.row_bytes if config.expander.warps else b.row_bytes
        return align(config.stage_blocks * (config.rows * a.row_bytes + config.columns * b_bytes), 1024)

    def values(self, gemm: Gemm, tactic: Tactic) -> Values:
        b, (batch_stride, row_stride, _) = gemm.b, byte_strides(gemm.b.data)
        unit_rows = b.format.unit_rows if isinstance(b.format, Mxfp4) else 1
        maps = gemm.groups.maps if isinstance(gemm.groups, KGroups) else None
        return {
            **self.maps(gemm, tactic),
            **({"tail": _tensor_map(gemm.a, tactic.tail_box_rows, tactic.config)} if tactic.tail_box_rows else {}),
            "l2_prefetch.b": b.data.address,
            "l2_prefetch.row_stride": row_stride,
            "l2_prefetch.batch_stride": batch_stride,
            "l2_prefetch.row_bytes": ceil_div(gemm.k, b.format.block_k) * unit_rows * b.format.row_bytes
            if unit_rows > 1
            else gemm.k * b.data.itemsize,
            "l2_prefetch.bytes": tactic.prefetched_blocks * unit_rows * b.format.row_bytes,
            **({"group_maps": maps} if maps else {}),
            "box_rows": tactic.box_rows,
            "box_columns": tactic.box_columns,
            "tail_box_rows": tactic.tail_box_rows,
            "stream_b": tactic.stream_b,
        }

    def maps(self, gemm: Gemm, tactic: Tactic) -> Values:
        # Fetching 128 bytes at a time is faster on cold weights, but gains the finer recipes nothing.
        config = tactic.config
        in_lines = config.one_tile or config.swap_ab or gemm.b.format.block_rows in (0, 128)
        b = _tensor_map(gemm.b, tactic.box_columns, config, 128 if in_lines else 256)
        if gemm.formats.packed:
            b = _packed_map(gemm, config)
        elif config.epilogue.gated:
            b = _gates_beside_ups(b, gemm.n)
        maps = {"b": b}
        return maps if config.scale_loader.loads_rows else {**maps, "a": _tensor_map(gemm.a, tactic.box_rows, config)}


def _tensor_map(x: Operand, box_rows: int, config: GemmConfig, l2_promotion: int = 256) -> TensorMap:
    """It counts bytes along its first dimension, whatever the dtype."""
    (rows, k), (batch, row, column) = x.data.shape[-2:], byte_strides(x.data)
    width = BLOCK if config.stage_blocks > 1 else x.format.row_bytes  # See `kBoxBlocks`.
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


def _packed_map(gemm: Gemm, config: GemmConfig) -> TensorMap:
    """Each 16 columns are two units: neighbours, or the gates and their up values."""
    (batch, pitch, _), unit = byte_strides(gemm.b.data), Mxfp4.unit_rows * Mxfp4.row_bytes
    pairs, box_pairs = ceil_div(gemm.n, 16), config.columns // 16 // max(config.expander.warps, 1)
    strides = (times(pitch, pairs), pitch) if config.epilogue.gated else (pitch, times(pitch, 2))
    sizes = unit // 4, 2, pairs, ceil_div(gemm.k, Mxfp4.block_k), batches(gemm.b.data)
    box = unit // 4, 2, box_pairs, config.stage_blocks, 1
    return TensorMap("float32", gemm.b.data.address, sizes, (*strides, unit, batch or pitch), box, 0, 128)


class Expander(Plugin):
    """On its own, that of formats which need none."""

    header = "tiles/shared.cuh"
    warps: ClassVar[int] = 0

    def cpp(self, config: GemmConfig) -> str:
        return super().cpp(config) if self.warps else "NoExpander"


class Mxfp4Expander(Expander):
    header, template, warps = "loaders/mxfp4_expander.cuh", "Mxfp4Expander", 4

    def shared_bytes(self, config: GemmConfig, stages: int) -> int:
        return align(8 * stages, 16) + 4 * TILE_QUEUE_DEPTH * config.columns


class ScaleLoader(Plugin):
    """On its own, that of formats with no scales."""

    header = "loaders/scale_loader.cuh"
    loads_rows: ClassVar[bool] = False  # Whether it brings `a` too.
    suffix: ClassVar[str] = ""

    @property
    def warps(self) -> int:
        return 0

    def cpp(self, config: GemmConfig) -> str:
        return super().cpp(config) if config.formats.scaled else "NoScales"

    def values(self, gemm: Gemm, tactic: Tactic) -> Values:
        of_b = gemm.b.row_scales if gemm.formats.packed else gemm.b.scales
        return {**under("a", scales_values(gemm.a.scales)), **under("b", scales_values(of_b))}


class ResidentScales(ScaleLoader):
    header, template = "loaders/resident_scales.cuh", "ResidentScales"
    params = Struct.of(a=SCALES, b=SCALES)


class StagedScales(ScaleLoader):
    header, template = "loaders/scales.cuh", "StagedScales"
    params = Struct.of(a=SCALES, b=SCALES)

    @property
    def warps(self) -> int:
        return 1

    def shared_bytes(self, config: GemmConfig, stages: int) -> int:
        return 4 * (config.rows + 4 + align(scale_groups(config), 4)) * config.stage_blocks * stages


class Gather(StagedScales):
    header, template = "loaders/gather.cuh", "GatherLoader"
    params = Struct.of(a=SCALES, b=SCALES, data=POINTER, batch_bytes=INT64, sources=POINTER, row_bytes=INT32, k=INT32)
    loads_rows, suffix = True, "_gather"

    @property
    def warps(self) -> int:
        return 2

    def values(self, gemm: Gemm, tactic: Tactic) -> Values:
        assert isinstance(gemm.groups, RowGroups)
        batch_bytes, row_bytes, _ = byte_strides(gemm.a.data)
        rows: dict[str, Size] = {"data": gemm.a.data.address, "batch_bytes": batch_bytes, "row_bytes": row_bytes}
        sources = {"sources": gemm.groups.sources} if gemm.groups.sources else {}
        return {**super().values(gemm, tactic), **rows, **sources, "k": gemm.k}


class Casting(ScaleLoader):
    header, template = "loaders/casting.cuh", "CastingLoader"
    params = Struct.of(a=MATRIX, b=SCALES, bias=MATRIX, k=INT32, scale_rows_log2=INT32, weighs_rows=INT32)
    loads_rows = True

    @property
    def warps(self) -> int:
        return 4

    def shared_bytes(self, config: GemmConfig, stages: int) -> int:
        values, sums = config.rows + config.columns, config.scheduler == schedulers.ROUTED_ALONG_K
        return (8 * values + 16 + (4 * values if sums else 16)) * stages

    def values(self, gemm: Gemm, tactic: Tactic) -> Values:
        assert isinstance(gemm.groups, Routes)
        scales, per_row = gemm.b.scales, gemm.b.row_scales
        if per_row is not None:  # The same for every block of K.
            scales = per_row._replace(strides=(*per_row.strides[:-1], 0))
        return {
            **under("a", matrix_values(gemm.a.data)),
            **under("b", scales_values(scales)),
            **under("bias", bias_values(gemm.groups.bias)),
            "k": gemm.k,
            "scale_rows_log2": 0 if per_row else gemm.b.format.block_rows.bit_length() - 1,
            "weighs_rows": gemm.groups.weighs_rows,
        }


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
NO_EXPANDER, MXFP4_EXPANDER = Expander(), Mxfp4Expander()
