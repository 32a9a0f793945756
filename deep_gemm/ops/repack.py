"""Copies of FP8 operands in the one layout that TMA and the tensor cores take: K-major, with aligned rows.

These serve the GEMMs, which have already checked the arguments and decided that a copy is needed.
"""

from __future__ import annotations

from torch import Tensor

from deep_gemm.configs.arithmetic import ceil_div
from deep_gemm.configs.params import LayoutKind
from deep_gemm.configs.repack import SPEC
from deep_gemm.configs.tiles import TILE_SIZE
from deep_gemm.reference import repack as reference
from deep_gemm.runtime import device, settings
from deep_gemm.runtime.positional import Arg, Plan, make_plan

_ARGUMENTS = (
    "destination.address",
    "destination.pitch",
    "source.address",
    "source.rows",
    "source.columns",
    "batch_stride",
    "source.row_stride",
    "source.column_stride",
    "groups.layout.values",
    "groups.layout.kind",
    "groups.layout.groups",
    "groups.layout.limit",
    "groups.layout.alignment",
    "groups.block_k",
)
_NO_GROUPS = (0,) * 6

_plans: dict[int, Plan] = settings.plan_cache()


def k_major(x: Tensor) -> Tensor:
    """A copy of `x`, [rows, K] or [batch, rows, K] with any strides, as a view of a buffer with K padded to 128."""
    k = x.shape[-1]
    out = x.new_empty((*x.shape[:-1], ceil_div(k, TILE_SIZE) * TILE_SIZE))
    if device.runs_kernels("k_major", x.device):
        _launch(x, out, k, (0, *x.stride())[-3:], _NO_GROUPS)
        return out[..., :k]
    return out[..., :k].copy_(x)


def k_major_groups(
    x: Tensor, layout: Tensor, block_k: int, alignment: int, prefix_sums: bool, scale_rows: int
) -> Tensor:
    """Spreads `x` [total K, rows] over [rows, 128 * scale_rows]: 128 columns for each row of scales, padded with zeros.

    Each group starts a new row of scales, and a row covers up to `block_k` <= 128 of its elements. `layout` holds the
    groups' sizes or, with `prefix_sums`, the ends of groups that start at multiples of `alignment`. It may hold
    anything: groups are cut to lie inside `x`.
    """
    total_k, rows = x.shape
    out = x.new_empty((rows, scale_rows * TILE_SIZE))
    if device.runs_kernels("k_major_groups", x.device):
        kind = LayoutKind.ENDS if prefix_sums else LayoutKind.SIZES
        groups = layout.data_ptr(), kind, layout.numel(), total_k, alignment, block_k
        _launch(x, out, 0, (0, x.stride(1), x.stride(0)), groups)
    elif out.numel():
        reference.k_major_groups(x, out, layout, block_k, alignment, prefix_sums)
    return out


def _launch(x: Tensor, out: Tensor, k: int, strides: tuple[int, ...], groups: tuple[int, ...]) -> None:
    """`strides` are those of batch, rows and K. Grouped calls pass `k` = 0, so that an empty layout gives zeros."""
    if (elements := out.numel()) == 0:
        return
    rows, pitch = out.shape[-2:]
    tiles = elements // (rows * TILE_SIZE) * ceil_div(rows, TILE_SIZE)
    index = x.device.index or 0
    plan = _plans.get(index) or _plans.setdefault(index, _plan(index))
    plan.launch(device.current_stream(index), out.data_ptr(), pitch, x.data_ptr(), rows, k, *strides, *groups, tiles)


def _plan(index: int) -> Plan:
    values = {path: Arg(position) for position, path in enumerate(_ARGUMENTS)}
    values["tile_counts.down"] = values["source.rows"]._replace(per=TILE_SIZE)
    values["tile_counts.across"] = values["destination.pitch"]._replace(per=TILE_SIZE)
    return make_plan(SPEC, index, values, grid=(Arg(len(_ARGUMENTS)),))
