"""The layout in which the kernels read scales fastest, and the alignment of groups."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from deep_gemm.compat.pack_scales import (
    get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor,
    get_mn_major_tma_aligned_packed_ue8m0_tensor,
)
from deep_gemm.compat.settings import get_theoretical_mk_alignment_for_contiguous_layout
from deep_gemm.configs.arithmetic import align, ceil_div
from deep_gemm.errors import InputError
from deep_gemm.ops.checks import SCALE_DTYPES, TMA_ALIGNMENT, Checker
from deep_gemm.runtime.settings import (
    get_mk_alignment_for_contiguous_layout,
    set_mk_alignment_for_contiguous_layout,
)

__all__ = [
    "get_k_alignment_for_contiguous_layout",
    "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_mn_major_tma_aligned_tensor",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "set_mk_alignment_for_contiguous_layout",
    "transform_sf_into_required_layout",
]


def get_tma_aligned_size(x: int, element_size: int) -> int:
    """The least count of at least `x` elements that fills a multiple of 16 bytes."""
    if element_size < 1 or TMA_ALIGNMENT % element_size:
        raise InputError(f"get_tma_aligned_size: `element_size` is {element_size}, but must divide {TMA_ALIGNMENT}")
    return align(x, TMA_ALIGNMENT // element_size)


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """Scales [rows, blocks] or [groups, rows, blocks], column-major, each column padded to 16 bytes.

    Returns `sf` itself if it is already so.
    """
    op = "get_mn_major_tma_aligned_tensor"
    _check_scales(op, sf)
    if sf.dim() not in (2, 3):
        raise InputError(f"{op}: `sf` has shape {tuple(sf.shape)}, but must have 2 or 3 dimensions")
    pitch = get_tma_aligned_size(sf.shape[-2], sf.element_size())
    strides = (sf.shape[-1] * pitch, 1, pitch)[-sf.dim() :]
    if sf.stride() == strides:
        return sf
    return sf.new_empty_strided(sf.shape, strides).copy_(sf)


def transform_sf_into_required_layout(
    sf: Tensor,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: Tensor | None = None,
) -> Tensor:
    """Checks the scales of an `mn` x `k` operand. Per-row scales come back column-major, and block scales unchanged.

    `recipe` is this operand's block, or the whole product's `(m, n, k)` with `is_sfa` saying whether it is `a`. The
    last two arguments concern packed scales, which Hopper does not use.
    """
    op = "transform_sf_into_required_layout"
    _check_scales(op, sf)
    if len(recipe) != (2 if is_sfa is None else 3) or min(recipe) < 1:
        raise InputError(
            f"{op}: `recipe` is {tuple(recipe)} and `is_sfa` is {is_sfa}, "
            "but it needs three positive sizes with `is_sfa`, or two without"
        )
    block_rows, block_k = recipe[0 if is_sfa else -2], recipe[-1]
    groups = () if num_groups is None else (num_groups,)
    expected = (*groups, ceil_div(mn, block_rows), ceil_div(k, block_k))
    if sf.shape != expected:
        raise InputError(
            f"{op}: `sf` has shape {tuple(sf.shape)}, "
            f"but a {mn}x{k} operand in {block_rows}x{block_k} blocks needs {expected}"
        )
    return get_mn_major_tma_aligned_tensor(sf) if block_rows == 1 else sf


get_m_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout


def _check_scales(op: str, sf: Tensor) -> None:
    check = Checker(op)
    check.strided("sf", sf)
    check.tensor("sf", sf, SCALE_DTYPES, None)
