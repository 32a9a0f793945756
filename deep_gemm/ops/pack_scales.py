"""FP32 scales to packed UE8M0, the format of Blackwell's GEMMs. Programs prepare it on any GPU; ours never read it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from deep_gemm.configs.arithmetic import align, ceil_div
from deep_gemm.configs.pack_scales import SPEC, TILE_ROWS, TILE_WORDS
from deep_gemm.configs.params import LayoutKind
from deep_gemm.ops import arguments
from deep_gemm.ops.checks import MAX_SIZE, Checker
from deep_gemm.ops.library import operator
from deep_gemm.reference import pack_scales as reference
from deep_gemm.reference.m_grouped import aligned_spans, packed_spans
from deep_gemm.runtime import device, settings
from deep_gemm.runtime.positional import Arg, Plan, make_plan

_BY_ROWS = "get_mn_major_tma_aligned_packed_ue8m0_tensor"
_BY_K_GROUPS = "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor"
_NO_GROUPS = (0,) * 5

_plans: dict[int, Plan] = settings.plan_cache()


def get_mn_major_tma_aligned_packed_ue8m0_tensor(sf: Tensor, psum_layout: Tensor | None = None) -> Tensor:
    """The exponents of `sf` [groups?, rows, blocks], four to an int32, column-major with columns padded to 16 bytes.

    Spare bytes are 0. So are the rows outside every group, if `psum_layout` gives the groups' end rows.
    """
    return (_pack_rows.traced if torch.compiler.is_compiling() else _pack_rows.eager)(
        arguments.tensor(_BY_ROWS, "sf", sf), arguments.optional_tensor(_BY_ROWS, "psum_layout", psum_layout)
    )


def get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: Tensor,
    grouped_layout: Tensor,
    ks_cpu: Sequence[int] | None,
    gran_k: int,
    k_alignment: int,
    use_psum_layout: bool = False,
) -> Tensor:
    """The exponents of a K-grouped operand's scales [blocks, M or N], four blocks to a row of int32, group by group.

    `grouped_layout` holds the groups' sizes or, with `use_psum_layout`, the ends of groups that start at multiples of
    `k_alignment`. Without `ks_cpu` the result has room for any division into groups; spare rows and bytes are 0.
    """
    op = _BY_K_GROUPS
    return (_pack_k_groups.traced if torch.compiler.is_compiling() else _pack_k_groups.eager)(
        arguments.tensor(op, "sf", sf),
        arguments.tensor(op, "grouped_layout", grouped_layout),
        [] if ks_cpu is None else arguments.integers(op, "ks_cpu", ks_cpu),
        arguments.integer(op, "gran_k", gran_k, least=1),
        arguments.integer(op, "k_alignment", k_alignment, least=1),
        bool(use_psum_layout),
    )


def _empty_rows(sf: Tensor, ends: Tensor | None) -> Tensor:
    Checker(_BY_ROWS, sf).tensor("`sf`", sf, (torch.float32,), 3 if sf.dim() > 2 else 2)
    *groups, rows, blocks = sf.shape
    words, pitch = ceil_div(blocks, 4), align(rows, 4)
    return sf.new_empty_strided((*groups, rows, words), (words * pitch, 1, pitch)[-sf.dim() :], dtype=torch.int32)


@operator("pack_scales", fake=_empty_rows)
def _pack_rows(sf: Tensor, ends: Tensor | None) -> Tensor:
    packed = _empty_rows(sf, ends)
    groups: tuple[int, ...] = _NO_GROUPS
    if ends is not None:
        check = Checker(_BY_ROWS, sf)
        check.indices("psum_layout", ends, ends.numel(), "an entry for each group needs")
        check.groups("psum_layout", len(ends))
        groups = ends.data_ptr(), LayoutKind.ENDS, len(ends), sf.shape[-2], settings.alignment
    if device.runs_kernels(_BY_ROWS, sf.device):
        _launch(sf, packed, 0, groups)
    else:
        reference.by_rows(sf, packed, ends, settings.alignment)
    return packed


def _empty_k_groups(
    sf: Tensor, layout: Tensor, ks: Sequence[int], block_k: int, alignment: int, prefix_sums: bool
) -> Tensor:
    Checker(_BY_K_GROUPS, sf).tensor("`sf`", sf, (torch.float32,), 2)
    words = sum(ceil_div(size, 4 * block_k) for size in ks) if ks else (sf.shape[0] + 3 * layout.numel()) // 4
    return sf.new_empty((words, sf.shape[1]), dtype=torch.int32)


@operator("pack_k_grouped_scales", fake=_empty_k_groups)
def _pack_k_groups(
    sf: Tensor, layout: Tensor, ks: Sequence[int], block_k: int, alignment: int, prefix_sums: bool
) -> Tensor:
    check = Checker(_BY_K_GROUPS, sf)
    check.indices("grouped_layout", layout, len(ks) or layout.numel(), "an entry for each size in `ks_cpu` needs")
    check.groups("grouped_layout", len(layout))
    if min(ks, default=0) < 0 or sum(ks) > MAX_SIZE:
        raise check.fail(f"`ks_cpu` is {list(ks)}, but needs sizes that are not negative and total at most {MAX_SIZE}")
    if alignment > settings.MAX_ALIGNMENT:
        raise check.fail(f"`k_alignment` is {alignment}, but must be at most {settings.MAX_ALIGNMENT}")
    packed = _empty_k_groups(sf, layout, ks, block_k, alignment, prefix_sums)
    if ks and not prefix_sums:
        blocks = sum(ceil_div(size, block_k) for size in ks)
        check.shape("`sf`", sf, (blocks, sf.shape[1]), f"`ks_cpu` in blocks of {block_k} needs")

    if device.runs_kernels(_BY_K_GROUPS, sf.device):
        kind = LayoutKind.ENDS if prefix_sums else LayoutKind.SIZES
        _launch(sf.T, packed.T, block_k, (layout.data_ptr(), kind, len(layout), MAX_SIZE, alignment))
    else:
        spans = list(aligned_spans(layout, alignment, MAX_SIZE)) if prefix_sums else packed_spans(layout, MAX_SIZE)
        reference.by_k_groups(sf, packed, spans, block_k)
    return packed


def _launch(sf: Tensor, packed: Tensor, block_k: int, groups: tuple[int, ...]) -> None:
    """`sf` is [batch?, rows, blocks]. The launch takes the kernel's parameters in their order, and then the grid."""
    if packed.numel() == 0:
        return
    index, (rows, words) = sf.get_device(), packed.shape[-2:]
    if (plan := _plans.get(index)) is None:
        values = {path: Arg(position) for position, path in enumerate(SPEC.params.leaves)}
        plan = _plans[index] = make_plan(SPEC, index, values, grid=(Arg(len(values)),))
    tiles = packed.numel() // (rows * words) * ceil_div(rows, TILE_ROWS) * ceil_div(words, TILE_WORDS)
    tensors = sf.data_ptr(), *(0, *sf.stride())[-3:], packed.data_ptr(), packed.stride(-1)
    plan.launch(device.current_stream(index), *tensors, rows, sf.shape[-1], words, block_k, *groups, tiles)
