"""GEMMs whose K is divided among groups, as in the weight gradients of experts: `d[g] = c[g] + alpha * P_g`.

`d` is [G, M, N]. Both operands have a scale for each channel and block of K, and each group starts a new block. An
empty group gives `c[g]`, or zeros. Sizes live on the GPU, where they cannot be checked without waiting, so a negative
one counts as 0, and a group ends no later than the data or the scales do.
"""

from torch import Tensor

from deep_gemm.reference.dense import BLOCK, gemm, part
from deep_gemm.reference.m_grouped import aligned_spans, packed_spans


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
    """`a` is a flat run of row-major [M, k_g] slabs, with scales [M, sum of ceil(k_g / 128)]; `b` likewise with N."""
    if d.numel() == 0:
        return
    _, m, n = d.shape
    a, b = a.flatten(), b.flatten()
    spans = packed_spans(sizes, len(a) // m)
    for group, (ks, blocks) in enumerate(_with_scale_blocks(spans, BLOCK, scale_a.shape[1])):
        slab_a = a[m * ks.start : m * ks.stop].reshape(m, ks.stop - ks.start)
        slab_b = b[n * ks.start : n * ks.stop].reshape(n, ks.stop - ks.start)
        gemm(slab_a, scale_a[:, blocks], slab_b, scale_b[:, blocks], d[group], part(c, group), alpha, block_n=1)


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
    spans = list(aligned_spans(layout, alignment, len(a))) if prefix_sums else packed_spans(layout, len(a))
    if scale_a is None or scale_b is None:
        for group, (start, end) in enumerate(spans):
            gemm(a[start:end].T, None, b[start:end].T, None, d[group], part(c, group), alpha)
        return
    for group, (ks, blocks) in enumerate(_with_scale_blocks(spans, block_k, len(scale_a))):
        operands = a[ks].T, scale_a[blocks].T, b[ks].T, scale_b[blocks].T
        gemm(*operands, d[group], part(c, group), alpha, block_n=1, block_k=block_k)


def _with_scale_blocks(spans: list[tuple[int, int]], block_k: int, total_blocks: int) -> list[tuple[slice, slice]]:
    """Each group's range of K, and its range of scale blocks."""
    ranges, first = [], 0
    for start, end in spans:
        size = min(end - start, (total_blocks - first) * block_k)
        last = first + (size + block_k - 1) // block_k
        ranges.append((slice(start, start + size), slice(first, last)))
        first = last
    return ranges
