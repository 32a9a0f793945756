"""Operands whose K is divided among groups, laid out K-major with every block of scales in columns of its own."""

from __future__ import annotations

from torch import Tensor

from deep_gemm.reference.dense import BLOCK
from deep_gemm.reference.m_grouped import aligned_spans, packed_spans


def k_major_groups(x: Tensor, out: Tensor, layout: Tensor, block_k: int, alignment: int, prefix_sums: bool) -> None:
    """`x` is [K, rows]. `layout` holds sizes or, with `prefix_sums`, the ends of groups with aligned starts."""
    spans = aligned_spans(layout, alignment, len(x)) if prefix_sums else packed_spans(layout, len(x))
    groups = (x[start:end].T for start, end in spans)
    blocks = (group[:, k : k + block_k] for group in groups for k in range(0, group.shape[1], block_k))
    for block, columns in zip(blocks, out.zero_().split(BLOCK, dim=1), strict=False):
        columns[:, : block.shape[1]] = block
