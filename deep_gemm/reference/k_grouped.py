"""GEMMs whose K is divided among groups, as in the weight gradients of experts: `d[g] = c[g] + alpha * P_g`.

`d` is [G, M, N]. Both operands have a scale for each channel and block of K, and each group starts a new block. An
empty group gives `c[g]`, or zeros. Sizes live on the GPU, where they cannot be checked without waiting, so a negative
one counts as 0, and a group that cannot be computed gives NaN in all of `d[g]`: one that runs past the end of the data
or of the scales, and in `nt` one whose start or size is no multiple of 16.
"""

import sys
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from deep_gemm.reference.dense import BLOCK, gemm, part
from deep_gemm.reference.m_grouped import aligned_spans, packed_spans

_NT_MULTIPLE = 16  # TMA needs a matrix's address and its row pitch in multiples of 16 bytes.


@torch.no_grad()
def nt(
    a: Tensor,
    scale_a: Tensor,
    b: Tensor,
    scale_b: Tensor,
    d: Tensor,
    c: Tensor | None,
    sizes: Tensor,
    alpha: float = 1.0,
) -> None:
    """`a` is a flat run of row-major [M, k_g] matrices, with scales [M, sum of ceil(k_g / 128)]; `b` likewise."""
    if d.numel() == 0:
        return
    _, m, n = d.shape
    a, b = a.flatten(), b.flatten()
    for group, (ks, blocks) in enumerate(_with_scale_blocks(packed_spans(sizes, sys.maxsize), BLOCK)):
        size = ks.stop - ks.start
        misaligned = ks.start % _NT_MULTIPLE or size % _NT_MULTIPLE
        if misaligned or ks.stop > len(a) // m or blocks.stop > scale_a.shape[1]:
            d[group] = torch.nan
            continue
        a_g, b_g = a[m * ks.start : m * ks.stop].reshape(m, size), b[n * ks.start : n * ks.stop].reshape(n, size)
        gemm(a_g, scale_a[:, blocks], b_g, scale_b[:, blocks], d[group], part(c, group), alpha, block_n=1)


@torch.no_grad()
def tn(
    a: Tensor,
    scale_a: Tensor | None,
    b: Tensor,
    scale_b: Tensor | None,
    d: Tensor,
    c: Tensor | None,
    layout: Tensor,
    block_k: int,
    alignment: int,
    prefix_sums: bool,
    alpha: float = 1.0,
) -> None:
    """`a` is [K, M], with scales [sum of ceil(k_g / block_k), M] or, in BF16, None; `b` likewise with N.

    `layout` holds the sizes k_g or, with `prefix_sums`, the ends of groups that start at multiples of `alignment`.
    """
    spans = aligned_spans(layout, alignment, sys.maxsize) if prefix_sums else packed_spans(layout, sys.maxsize)
    for group, (ks, blocks) in enumerate(_with_scale_blocks(spans, block_k)):
        if ks.stop > len(a) or (scale_a is not None and blocks.stop > len(scale_a)):
            d[group] = torch.nan
            continue
        scales_a, scales_b = (None if x is None else x[blocks].T for x in (scale_a, scale_b))
        gemm(a[ks].T, scales_a, b[ks].T, scales_b, d[group], part(c, group), alpha, block_n=1, block_k=block_k)


def _with_scale_blocks(spans: Iterable[tuple[int, int]], block_k: int) -> Iterator[tuple[slice, slice]]:
    """Each group's range of K, and its range of scale blocks. An empty group's lie at 0, where they break no rule."""
    first = 0
    for start, end in spans:
        last = first + (end - start + block_k - 1) // block_k
        yield (slice(start, end), slice(first, last)) if start < end else (slice(0, 0), slice(0, 0))
        first = last
