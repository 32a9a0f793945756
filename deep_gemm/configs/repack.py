"""The copy of an FP8 operand into a layout that TMA can read: one kernel for every source."""

from __future__ import annotations

from deep_gemm.configs.launch import Arg, Launch, Scratch, Size, Values, View, count_blocks, product, times, under
from deep_gemm.configs.params import GROUP_LAYOUT, GroupLayout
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


def scratch_for(name: str, x: View, k: Size) -> tuple[Scratch, View]:
    """Room for a K-major copy of `x` with `k` columns, and its rows padded to whole tiles."""
    *batch, rows, _ = x.shape
    pitch = times(count_blocks(k, TILE_SIZE), TILE_SIZE)
    strides = (product(rows, pitch), pitch, 1)[-len(x.shape) :]
    return Scratch(name, product(*batch, rows, pitch)), View(Arg(name), x.dtype, (*batch, rows, k), strides)


def k_major(x: View, out: View) -> Launch:
    """Copies `x`, [batch?, rows, K], to `out`, whose rows are padded to whole tiles."""
    return _launch(x, out, {"source.columns": x.shape[-1]})


def k_major_groups(x: View, out: View, layout: GroupLayout, block_k: int) -> Launch:
    """Gives each `block_k` columns of each group of `x`, [rows, K], a tile's columns of `out`. The rest are zeros."""
    return _launch(x, out, {**under("groups.layout", layout._asdict()), "groups.block_k": block_k})


def _launch(x: View, out: View, more: Values) -> Launch:
    *batch, rows, _ = x.shape
    down, across = count_blocks(rows, TILE_SIZE), count_blocks(out.strides[-2], TILE_SIZE)
    values: Values = {
        "source.address": x.address,
        "source.rows": rows,
        "source.row_stride": x.strides[-2],
        "source.column_stride": x.strides[-1],
        "batch_stride": x.strides[0] if batch else 0,
        "destination.address": out.address,
        "destination.pitch": out.strides[-2],
        "tile_counts.down": down,
        "tile_counts.across": across,
    }
    return Launch(SPEC, {**values, **more}, (product(*batch, down, across),))


def all_specs() -> list[KernelSpec]:
    return [SPEC]
