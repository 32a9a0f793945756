"""FP32 scales to packed UE8M0, the format of Blackwell's GEMMs. Programs prepare it on any GPU; ours never read it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from deep_gemm.configs import pack_scales as kernels
from deep_gemm.configs.arithmetic import align, ceil_div
from deep_gemm.configs.launch import Arg, Launch
from deep_gemm.configs.params import GroupLayout, LayoutKind
from deep_gemm.ops import arguments
from deep_gemm.ops.call import Call, view_of
from deep_gemm.ops.checks import MAX_SIZE, Checker
from deep_gemm.ops.operation import operation
from deep_gemm.reference import pack_scales as reference
from deep_gemm.reference.m_grouped import aligned_spans, packed_spans
from deep_gemm.runtime import settings

_BY_ROWS = "get_mn_major_tma_aligned_packed_ue8m0_tensor"
_BY_K_GROUPS = "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor"


def get_mn_major_tma_aligned_packed_ue8m0_tensor(sf: Tensor, psum_layout: Tensor | None = None) -> Tensor:
    """The exponents of `sf` [groups?, rows, blocks], four to an int32, column-major with columns padded to 16 bytes.

    Spare bytes are 0. So are the rows outside every group, if `psum_layout` gives the groups' end rows.
    """
    return _pack_rows(sf, psum_layout)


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
    return _pack_k_groups(
        sf,
        grouped_layout,
        () if ks_cpu is None else arguments.integers(op, "ks_cpu", ks_cpu),
        arguments.integer(op, "gran_k", gran_k, least=1),
        arguments.integer(op, "k_alignment", k_alignment, least=1),
        bool(use_psum_layout),
    )


def _empty_rows(sf: Tensor, ends: Tensor | None) -> Tensor:
    Checker(_BY_ROWS).tensor("sf", sf, (torch.float32,), 3 if sf.dim() > 2 else 2)
    *groups, rows, blocks = sf.shape
    words, pitch = ceil_div(blocks, 4), align(rows, 4)
    return sf.new_empty_strided((*groups, rows, words), (words * pitch, 1, pitch)[-sf.dim() :], dtype=torch.int32)


@operation("pack_scales", label=_BY_ROWS, aliases=lambda _: {"layout": "psum_layout"}, fake=_empty_rows)
def _pack_rows(call: Call, sf: Tensor, layout: Tensor | None) -> Tensor:
    packed, groups = _empty_rows(sf, layout), None
    if layout is not None:
        call.check.indices("psum_layout", layout, layout.numel(), "an entry for each group needs")
        call.check.groups("psum_layout", len(layout))
        groups = GroupLayout(Arg("layout"), LayoutKind.ENDS, len(layout), sf.shape[-2], settings.alignment)
    if call.on_gpu:
        _run(call, sf, packed, 0, groups)
    else:
        reference.by_rows(sf, packed, layout, settings.alignment)
    return packed


def _empty_k_groups(
    sf: Tensor, layout: Tensor, ks: Sequence[int], block_k: int, alignment: int, prefix_sums: bool
) -> Tensor:
    Checker(_BY_K_GROUPS).tensor("sf", sf, (torch.float32,), 2)
    words = sum(ceil_div(size, 4 * block_k) for size in ks) if ks else (sf.shape[0] + 3 * layout.numel()) // 4
    return sf.new_empty((words, sf.shape[1]), dtype=torch.int32)


@operation(
    "pack_k_grouped_scales", label=_BY_K_GROUPS, aliases=lambda _: {"layout": "grouped_layout"}, fake=_empty_k_groups
)
def _pack_k_groups(
    call: Call, sf: Tensor, layout: Tensor, ks: Sequence[int], block_k: int, alignment: int, prefix_sums: bool
) -> Tensor:
    check = call.check
    check.indices("grouped_layout", layout, len(ks) or layout.numel(), "an entry for each size in `ks_cpu` needs")
    check.groups("grouped_layout", len(layout))
    if min(ks, default=0) < 0 or sum(ks) > MAX_SIZE:
        raise check.fail(f"`ks_cpu` is {list(ks)}, but needs sizes that are not negative and total at most {MAX_SIZE}")
    if alignment > settings.MAX_ALIGNMENT:
        raise check.fail(f"`k_alignment` is {alignment}, but must be at most {settings.MAX_ALIGNMENT}")
    packed = _empty_k_groups(sf, layout, ks, block_k, alignment, prefix_sums)
    if ks and not prefix_sums:
        blocks = sum(ceil_div(size, block_k) for size in ks)
        check.shape("sf", sf, (blocks, sf.shape[1]), f"`ks_cpu` in blocks of {block_k} needs")

    if call.on_gpu:
        kind = LayoutKind.ENDS if prefix_sums else LayoutKind.SIZES
        _run(call, sf.T, packed.T, block_k, GroupLayout(Arg("layout"), kind, len(layout), MAX_SIZE, alignment))
    else:
        spans = list(aligned_spans(layout, alignment, MAX_SIZE)) if prefix_sums else packed_spans(layout, MAX_SIZE)
        reference.by_k_groups(sf, packed, spans, block_k)
    return packed


def _run(call: Call, sf: Tensor, packed: Tensor, block_k: int, groups: GroupLayout | None) -> None:
    def steps() -> list[Launch]:
        return [kernels.launch(view_of("sf", sf), view_of("packed", packed), block_k, groups)]

    if packed.numel():
        call.run_by_key((sf.shape, sf.stride(), packed.shape, block_k, groups), steps, packed=packed.data_ptr())
