"""Copies of FP8 operands in the one layout that TMA and the tensor cores take: K-major, with aligned rows.

The GEMMs make such copies within their own plans. These functions make one that can be kept.
"""

from __future__ import annotations

import torch
from torch import Tensor

from deep_gemm.configs import repack as kernels
from deep_gemm.configs.arithmetic import align
from deep_gemm.configs.launch import Arg, Launch
from deep_gemm.configs.params import GroupLayout, LayoutKind
from deep_gemm.configs.tiles import TILE_SIZE
from deep_gemm.ops import arguments
from deep_gemm.ops.call import Call, view_of
from deep_gemm.ops.operation import operation
from deep_gemm.reference import repack as reference

_BYTES = torch.float8_e4m3fn, torch.uint8, torch.int8


def k_major(x: Tensor) -> Tensor:
    """A copy of `x`, [rows, K] or [batch, rows, K] with any strides, as a view of a buffer with K padded to 128."""
    return _k_major(x)[..., : x.shape[-1]]


def k_major_groups(
    x: Tensor, layout: Tensor, block_k: int, alignment: int, prefix_sums: bool, scale_rows: int
) -> Tensor:
    """Spreads `x` [total K, rows] over [rows, 128 * scale_rows]: 128 columns for each row of scales, padded with zeros.

    Each group starts a new row of scales, and a row covers up to `block_k` <= 128 of its elements. `layout` holds the
    groups' sizes or, with `prefix_sums`, the ends of groups that start at multiples of `alignment`. It may hold
    anything: groups are cut to lie inside `x`.
    """
    op = "k_major_groups"
    block_k, alignment = arguments.integer(op, "block_k", block_k, 1), arguments.integer(op, "alignment", alignment, 1)
    scale_rows = arguments.integer(op, "scale_rows", scale_rows)
    return _k_major_groups(x, layout, block_k, alignment, bool(prefix_sums), scale_rows)


def _empty(x: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], align(x.shape[-1], TILE_SIZE)))


@operation("k_major", label="k_major", fake=_empty)
def _k_major(call: Call, x: Tensor) -> Tensor:
    call.check.tensor("x", x, _BYTES, 3 if x.dim() > 2 else 2)
    out = _empty(x)
    if not call.on_gpu:
        out[..., : x.shape[-1]] = x
    elif out.numel():
        key = x.shape, x.stride()
        call.run_by_key(key, lambda: [kernels.k_major(view_of("x", x), view_of("out", out))], out=out.data_ptr())
    return out


def _empty_groups(
    x: Tensor, layout: Tensor, block_k: int, alignment: int, prefix_sums: bool, scale_rows: int
) -> Tensor:
    return x.new_empty((x.shape[1], scale_rows * TILE_SIZE))


@operation("k_major_groups", label="k_major_groups", fake=_empty_groups)
def _k_major_groups(
    call: Call, x: Tensor, layout: Tensor, block_k: int, alignment: int, prefix_sums: bool, scale_rows: int
) -> Tensor:
    call.check.tensor("x", x, _BYTES, 2)
    call.check.indices("layout", layout, layout.numel(), "an entry for each group needs")
    if block_k > TILE_SIZE:
        raise call.check.fail(f"`block_k` is {block_k}, but may be at most {TILE_SIZE}")
    out = _empty_groups(x, layout, block_k, alignment, prefix_sums, scale_rows)
    kind = LayoutKind.ENDS if prefix_sums else LayoutKind.SIZES
    groups = GroupLayout(Arg("layout"), kind, len(layout), len(x), alignment)

    def steps() -> list[Launch]:
        return [kernels.k_major_groups(view_of("x", x.T), view_of("out", out), groups, block_k)]

    if call.on_gpu and out.numel():
        call.run_by_key((x.stride(), out.shape, groups, block_k), steps, out=out.data_ptr())
    elif out.numel():
        reference.k_major_groups(x, out, layout, block_k, alignment, prefix_sums)
    return out
